"""What the user says of how files make samples, samples make groups and batches, and what is predicted."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeAlias, get_args

from fewsight.core.errors import FewsightError, unknown_name
from fewsight.core.results import Record
from fewsight.data.decoding.projection import Projection
from fewsight.data.io.file_names import as_unicode
from fewsight.data.names import as_text
from fewsight.targets.anomalies import Anomalies
from fewsight.targets.classes import Classes
from fewsight.targets.grades import Grades
from fewsight.targets.masks import Masks
from fewsight.targets.registry import TARGETS

Titles: TypeAlias = str | Sequence[str] | None
GroupColumns: TypeAlias = Titles
Order: TypeAlias = str | Sequence[str | float] | None
Values: TypeAlias = str | int | Sequence[str | int] | None

OFF = "none"
"""As ``--channel-pattern`` or ``--batch``, it says that there is no such thing to look for."""
_LONGEST_PATTERN = 500
_IMPLIED_TASKS = {
    "--order": (Grades.kind, "grades"),
    "--masks": (Masks.kind, "masks"),
    "--void": (Masks.kind, "a value of masks"),
    "--normal": (Anomalies.kind, "the good class"),
}


class Structure(Record):
    """The options that DATA is read by. A model stores them, and reads new images by the same."""

    group: tuple[str, ...] = ()
    group_pattern: str | None = None
    batch: str | None = None
    channel_pattern: str | None = None
    z: Projection | None = None
    task: str | None = None
    column: tuple[str, ...] = ()
    order: tuple[str, ...] = ()
    masks: str | None = None
    void: tuple[str, ...] = ()
    normal: tuple[str, ...] = ()
    unit: str = ""
    """No option: what a model's numbers were written with."""

    @classmethod
    def of(
        cls,
        group: GroupColumns = None,
        group_pattern: str | None = None,
        batch: str | None = None,
        channel_pattern: str | None = None,
        z: str | None = None,
        task: str | None = None,
        column: Titles = None,
        order: Order = None,
        masks: str | Path | None = None,
        void: Values = None,
        normal: Values = None,
    ) -> Self:
        """Check the options as a user gave them."""
        if z is not None and z not in get_args(Projection):
            raise unknown_name("choice of --z", z, get_args(Projection))
        if batch is not None and not isinstance(batch, str):
            raise FewsightError("batch= names one column. Give each image's own batch in that column.")
        grades = _grades(order)
        return cls(
            task=_checked_task(
                task,
                {"--order": grades, "--normal": _values(normal), "--void": _values(void), "--masks": masks},
            ),
            masks=None if masks is None else as_unicode(str(masks)),
            void=_values(void),
            normal=_values(normal),
            column=_column_titles(column),
            order=grades,
            group=_group_titles(group),
            group_pattern=_checked_pattern("--group-pattern", group_pattern),
            batch=batch and as_unicode(batch),
            channel_pattern=_checked_pattern("--channel-pattern", channel_pattern),
            z=z,
        )

    def given(self) -> dict[str, Any]:
        """Return the options that are set, by the names of their arguments."""
        return self.model_dump(mode="json", exclude_defaults=True, exclude={"unit"})

    def as_flags(self) -> dict[str, Any]:
        """Return the options that are set, for :func:`command_line`."""
        separator = ";" if any("," in name for name in self.order) else ","
        return self.given() | ({"order": separator.join(self.order)} if self.order else {})

    def as_settled(self, task: str, column: str | None, unit: str) -> Self:
        """Return these options with what was found of the labels, to infer it only once."""
        found: dict[str, Any] = {} if task == Classes.kind else {"task": task, "unit": unit}
        # New images have masks of their own.
        found["masks"] = None
        return self.model_copy(update=found | ({"column": (column,)} if column and not self.column else {}))

    def over(self, usual: "Structure") -> Self:
        """Return these options, with the ``usual`` ones wherever none is set. Group columns add up."""
        groups = tuple(dict.fromkeys((*self.group, *usual.group)))
        joined = usual.given() | self.given() | {"group": groups}
        if joined.get("task") != Grades.kind:
            joined.pop("order", None)
        return self.model_validate(joined)


def _checked_task(task: str | None, options: Mapping[str, object]) -> str | None:
    """Return the task that was named, or that one of the ``options`` implies."""
    implying = [option for option, value in options.items() if value]
    kind = None if task is None else str(task).strip().casefold().replace("-", "").replace("_", "")
    if kind is not None and kind not in TARGETS:
        raise unknown_name("task", str(task), TARGETS)
    for option in implying:
        implied, what = _IMPLIED_TASKS[option]
        kind = kind or implied
        # Under any task, --masks keeps the masks from being counted as images.
        if kind != implied and option != "--masks":
            raise FewsightError(
                f"{option} names {what}, and --task {kind} has none. Leave one of the two out."
            )
    return kind


def _values(given: Values) -> tuple[str, ...]:
    values = [] if given is None else given if isinstance(given, list | tuple) else [given]
    return tuple(as_unicode(str(each)) for each in values)


def _column_titles(column: Titles) -> tuple[str, ...]:
    titles = [column] if isinstance(column, str) else [] if column is None else list(column)
    if not all(isinstance(title, str) and title.strip() for title in titles):
        raise FewsightError("--column takes the title of the column that holds the labels.")
    return tuple(dict.fromkeys(map(as_unicode, titles)))


def _grades(order: Order) -> tuple[str, ...]:
    if order is None:
        return ()
    names = [order] if isinstance(order, str) else [as_text(each) or "" for each in order]
    if len(names) == 1:
        names = names[0].split(";" if ";" in names[0] else ",")
    grades = tuple(as_unicode(name.strip()) for name in names)
    if grades and (not all(grades) or not 2 <= len({name.casefold() for name in grades}) == len(grades)):
        raise FewsightError(
            f"--order '{','.join(grades)}' should name two or more grades, each once, from the lowest to the "
            "highest, as in none,mild,severe."
        )
    return grades


def _group_titles(group: GroupColumns) -> tuple[str, ...]:
    titles = [group] if isinstance(group, str) else [] if group is None else list(group)
    if not all(isinstance(title, str) for title in titles) or len(set(titles)) * 2 < len(titles):
        raise FewsightError(
            "group= names the columns that identify a subject. Give each image's own group in a column, or "
            "as (images, labels, groups)."
        )
    return tuple(map(as_unicode, titles))


def _checked_pattern(option: str, pattern: str | re.Pattern[str] | None) -> str | None:
    if pattern is None:
        return None
    text = as_unicode(pattern if isinstance(pattern, str) else pattern.pattern)
    if not 0 < len(text) <= _LONGEST_PATTERN:
        raise FewsightError(f"{option} takes a regular expression of 1 to {_LONGEST_PATTERN} characters.")
    try:
        re.compile(text)
    except (re.error, RecursionError, OverflowError) as error:
        raise FewsightError(
            f"{option} '{text}' is not a regular expression ({error}). Put brackets around the part that is "
            r"meant, as in '_(ch\d)'."
        ) from None
    return text


def search_path(pattern: re.Pattern[str], path: str) -> tuple[re.Match[str] | None, int]:
    """Look for a pattern in a file's name, and then in its path. Also give where the searched text starts."""
    start = path.rfind("/") + 1
    if found := pattern.search(path[start:]):
        return found, start
    return pattern.search(path), 0
