"""Keeps this machine's paths out of every page, and the user's names out of what is made for sharing."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from fewsight.core.messages import shareable_lines

RecordT = TypeVar("RecordT", bound=BaseModel)

_START_OF_WORD = r"""(?<![^\s'"(=\[])"""
_FOLDERS_OF_AN_ABSOLUTE_PATH = re.compile(_START_OF_WORD + r"(?:[A-Za-z]:[\\/]|/)(?:[^\s/\\]+[\\/])+")
_ABSOLUTE_PATH = re.compile(_FOLDERS_OF_AN_ABSOLUTE_PATH.pattern + r"""[^\s'"(),;]*""")
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.:-]+)?")
_FIELDS_THAT_NAME_MODELS = ("encoder", "reference", "outside_weights", "name")
_FIELDS_THAT_NAME_FILES = ("path", "command", "exact_command", "out", "report", "parent")


def with_relative_paths(text: str, base: Path | None = None) -> str:
    """Rewrite the absolute paths in ``text`` to start from ``base``, or else cut them to their last part."""
    if "/" not in text and "\\" not in text:
        return text
    ancestors = [] if base is None else [base, *base.parents][:-1]
    for steps_up, ancestor in enumerate(ancestors):
        text = re.sub(_START_OF_WORD + re.escape(str(ancestor)) + r"[\\/]", "../" * steps_up, text)
    return _FOLDERS_OF_AN_ABSOLUTE_PATH.sub("…/", text)


def without_paths(text: str) -> str:
    """Take any absolute path out of ``text``."""
    return _ABSOLUTE_PATH.sub("a local path", text)


def for_sharing(record: RecordT, models_of: BaseModel | None = None) -> RecordT:
    """Copy a result without its file names, paths and groups. Notices shrink to their kinds and counts.

    Models in local folders are numbered in the order of ``models_of``, or else of ``record``.
    """
    named = models_of or record
    # Where DATA is a file of features, it stands for the encoder too.
    dataset = getattr(named, "dataset", None)
    local_models = [name for name in _model_names(named) if _is_local(name) or name == dataset]
    return _anonymous(record, _aliases(local_models))


def rows_for_sharing(rows: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> list[dict[str, Any]]:
    """Copy a study's rows without the paths that stand in these ``columns``."""
    names = [row.get(column) for row in rows for column in columns]
    aliases = _aliases([name for name in names if isinstance(name, str) and _is_local(name)])
    return [{column: _anonymous(value, aliases) for column, value in row.items()} for row in rows]


def _aliases(models: Sequence[str]) -> dict[str, str]:
    return {name: f"local model {number}" for number, name in enumerate(dict.fromkeys(models), start=1)}


def _model_names(value: Any, field: str = "") -> Iterator[str]:
    if isinstance(value, BaseModel):
        for name, member in dict(value).items():
            yield from _model_names(member, name)
    elif isinstance(value, list):
        for member in value:
            yield from _model_names(member, field)
    elif isinstance(value, str) and field in _FIELDS_THAT_NAME_MODELS:
        yield value


def _is_local(model: str) -> bool:
    """Tell the path of a model's folder from a name on a hub, which also has a slash."""
    if model.lower().endswith((".npz", ".parquet")):
        return True
    if "/" not in model and "\\" not in model:
        return False
    return Path(model).exists() or not _HUB_NAME.fullmatch(model.partition(" ")[0])


def _anonymous(value: Any, aliases: dict[str, str], field: str = "") -> Any:
    """Copy a value of the named ``field`` without anything that names the user's data or models."""
    if field == "notices":
        return shareable_lines(value)
    if field == "dataset":
        return "these data"
    if field in _FIELDS_THAT_NAME_FILES:
        return ""
    if isinstance(value, BaseModel):
        members = {name: _anonymous(member, aliases, name) for name, member in dict(value).items()}
        return value.model_copy(update=members)
    if isinstance(value, list):
        return [_anonymous(member, aliases, field) for member in value]
    if isinstance(value, str) and field not in ("label", "classes"):
        # The shortest goes first, as a candidate's name holds that of the model which it starts from.
        for name in sorted(aliases, key=len):
            value = re.sub(rf"(?<![\w/-]){re.escape(name)}(?![\w/-])", aliases[name], value)
        return without_paths(value)
    return value
