"""The base of all settings, and dotted overrides such as ``optim.lr=0.001``."""

import re
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from fewsight.core.errors import FewsightError, unknown_name

Overrides: TypeAlias = Mapping[str, Any] | Sequence[str] | None
"""Dotted keys with values, or the ``a.b=value`` strings that ``--set`` takes."""


MAX_DEPTH = 32
"""How deeply settings may nest, counting each part of a dotted key, each table and each list."""
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_OVERLONG_KEY = re.compile(rf"(?:\.[ \t]*+{_KEY_PART}[ \t]*+){{{MAX_DEPTH}}}")

ADDED_LATER = object()
"""Marks a key that release 0.1.0 did not have, as in ``fit: Annotated[str, ADDED_LATER] = "stretch"``.

Its default must give the results that there were without it, and must never change: see :func:`identity`.
"""


class Config(BaseModel):
    """Frozen settings that reject unknown keys and non-finite numbers."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @field_validator("*", mode="wrap")
    @classmethod
    def _refuse_booleans_as_numbers(cls, given: Any, convert: Callable[[Any], Any]) -> Any:
        value = convert(given)
        if isinstance(given, bool) and not isinstance(value, bool):
            raise ValueError("Input should be a number")
        return value


ConfigT = TypeVar("ConfigT", bound=Config)


class ExtensibleConfig(Config):
    """Settings that also take a table for each plugin. A plugin that is not used leaves no trace in them."""

    model_config = ConfigDict(extra="allow")

    @classmethod
    def table_types(cls) -> Mapping[str, type[Config]]:
        """Return the settings class of each registered plugin, by the plugin's name."""
        raise NotImplementedError

    @property
    def tables(self) -> dict[str, Any]:
        """The settings of the plugins in use, by name."""
        return self.model_extra or {}

    @classmethod
    def with_checked_tables(cls, given: Any) -> Any:
        """Validate each plugin's table in ``given``, and put those tables in the order of their names."""
        if not isinstance(given, Mapping):
            return given
        names = sorted(given.keys() - cls.model_fields.keys())
        if not names:
            return given
        known = cls.table_types()
        checked = {key: value for key, value in given.items() if key not in names}
        for name in names:
            if name not in known:
                raise ValueError(f"nothing is registered as '{name}'")
            try:
                checked[name] = known[name].model_validate(given[name])
            except ValidationError as error:
                raise _explained(error, name) from None
        return checked


def identity(config: BaseModel, exclude: Iterable[str] = ()) -> dict[str, Any]:
    """Return the settings as JSON values, to be stored or hashed as what a result was made with.

    A key marked ``ADDED_LATER`` is left out, at any depth, while it is at its default. So a new setting
    makes nothing stale. The result, dumped by pydantic, gives the bytes of ``model_dump_json``.
    """
    left_out = _later_keys_at_default(config) | dict.fromkeys(exclude, True)
    return config.model_dump(mode="json", exclude=left_out)


def _later_keys_at_default(config: BaseModel) -> dict[str, Any]:
    """Return those keys as the nested table that pydantic's ``exclude`` takes."""
    keys: dict[str, Any] = {}
    for name, field in type(config).model_fields.items():
        value = getattr(config, name)
        if ADDED_LATER in field.metadata and value == field.get_default(call_default_factory=True):
            keys[name] = True
        elif isinstance(value, BaseModel):
            keys[name] = _later_keys_at_default(value)
    return keys


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn nested tables into one table with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def parse_toml(text: str, source: str) -> dict[str, Any]:
    """Read TOML that nests no deeper than ``MAX_DEPTH``. ``source`` opens the message if it does."""
    # The parser's time and memory grow with the square of a key's parts, so those are counted first.
    if _OVERLONG_KEY.search(text):
        raise _too_deep(source)
    try:
        tree = tomllib.loads(text)
    except RecursionError:
        raise _too_deep(source) from None
    _check_depth(tree, source)
    return tree


def _check_depth(value: Any, source: str, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise _too_deep(source)
    if isinstance(value, Mapping):
        for key, item in value.items():
            _check_depth(item, source, depth + 1 + str(key).count("."))
    elif isinstance(value, list | tuple):
        for item in value:
            _check_depth(item, source, depth + 1)


def _too_deep(source: str) -> FewsightError:
    return FewsightError(
        f"{source} is nested more than {MAX_DEPTH} levels deep. Look for a key with many dots, or for "
        "lists or tables within each other. A setting is written like optim.lr = 0.001."
    )


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    """Return dotted keys with their values. Text after ``=`` is read as TOML, or else kept as text."""
    if isinstance(overrides, Mapping):
        _check_depth(overrides, "A setting")
        return flatten(overrides)
    parsed: dict[str, Any] = {}
    if isinstance(overrides, str):
        overrides = [overrides]
    for item in overrides or ():
        key, equals, text = item.partition("=")
        if not equals or not key.strip():
            raise FewsightError(f"The setting '{item}' has no value. Write it as --set name=value.")
        try:
            parsed[key.strip()] = parse_toml(f"value = {text}", "A setting")["value"]
        except ValueError:
            parsed[key.strip()] = text.strip()
    _check_depth(parsed, "A setting")
    return parsed


def setting_names(kind: type[Config], prefix: str = "") -> Iterator[str]:
    """Yield every dotted key that ``kind`` accepts."""
    for name, field in kind.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Config):
            yield from setting_names(field.annotation, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}"
    if issubclass(kind, ExtensibleConfig):
        for name, table in kind.table_types().items():
            yield from setting_names(table, f"{prefix}{name}.")


def check_names(kind: type[Config], keys: Iterable[str]) -> None:
    """Refuse any dotted key that ``kind`` does not accept."""
    known = list(setting_names(kind))
    for key in keys:
        if key not in known:
            raise _unknown_setting(key, known)


def build_config(kind: type[ConfigT], *layers: Overrides) -> ConfigT:
    """Make settings of this ``kind`` from layers of overrides, of which later ones win."""
    tree: dict[str, Any] = {}
    for layer in map(parse_overrides, layers):
        check_names(kind, layer)
        for key, value in layer.items():
            *tables, leaf = key.split(".")
            branch = tree
            for table in tables:
                branch = branch.setdefault(table, {})
            branch[leaf] = value
    try:
        return kind.model_validate(tree)
    except ValidationError as error:
        raise _explained(error) from None


def _explained(error: ValidationError, *tables: str) -> FewsightError:
    """Turn pydantic's first complaint into an error for the user."""
    problem = error.errors()[0]
    key = ".".join(str(part) for part in (*tables, *problem["loc"]))
    reason = problem["msg"].removeprefix("Value error, ")
    if isinstance(problem["input"], Mapping):
        place = f" under {key}" if key else ""
        return FewsightError(f"The settings{place} clash: {reason}.")
    return FewsightError(f"The setting {key} cannot be {problem['input']!r}. {reason}.")


def _unknown_setting(key: str, known: list[str]) -> FewsightError:
    # People often drop or misplace the table, so the last part of a name is matched first.
    leaf = key.rpartition(".")[2]
    same_leaf = [name for name in known if name.rpartition(".")[2] == leaf]
    if same_leaf:
        return FewsightError(f"Unknown setting '{key}'. Did you mean {' or '.join(map(repr, same_leaf))}?")
    return unknown_name("setting", key, known)


def describe_changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """Return a line for each dotted key whose value differs."""
    old = flatten(before)
    new = flatten(after)
    return [
        f"{key}: was {_shown(old.get(key))}, now {_shown(new.get(key))}"
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key)
    ]


def _shown(value: Any) -> str:
    return "unset" if value is None else repr(value)
