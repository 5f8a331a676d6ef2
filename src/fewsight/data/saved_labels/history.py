"""The history of a table: a line of JSON for each change, from which any earlier state can be rebuilt."""

import os
import secrets
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, Self, TypeAlias

from pydantic import BaseModel, ValidationError

from fewsight.core.files import unwritable
from fewsight.data.saved_labels.table import Cells

Edits: TypeAlias = dict[str, Cells | None]
"""For each image, the cells that change, where an empty text empties one. ``None`` deletes its row."""


class LabelSettings(BaseModel, frozen=True):
    """What holds for the whole table."""

    task: str | None = None
    classes: tuple[str, ...] = ()
    """In the order of their number keys. Grades rise in this order."""
    folders_are_classes: bool | None = None
    group: tuple[str, ...] = ()
    group_pattern: str | None = None
    """The options by which the groups of the checks were drawn."""


class SavedChange(BaseModel, frozen=True):
    """One line of the history. Fields that a later release adds are passed over."""

    revision: str
    time: str
    by: Literal["page", "undo", "table", "files"]
    rows: Edits = {}
    settings: LabelSettings | None = None
    base: str | None = None
    """For edits that were made in the table: the revision that it showed, or else a hash of it."""

    @classmethod
    def now(cls, number: int, **fields: object) -> Self:
        """Make a change. Its revision is text to a spreadsheet, and is not that of another history."""
        time = datetime.now(UTC).isoformat(timespec="seconds")
        return cls.model_validate({"revision": f"r{number}-{secrets.token_hex(3)}", "time": time, **fields})


def read_history(path: Path) -> list[SavedChange]:
    """Read the changes. A line that a kill or a full disk cut off was never reported as saved."""
    changes = []
    with suppress(FileNotFoundError):
        for line in path.read_bytes().splitlines():
            with suppress(ValidationError):
                changes.append(SavedChange.model_validate_json(line))
    return changes


def append_change(path: Path, change: SavedChange) -> None:
    """Add a line, and return once it would survive a power cut."""
    try:
        with path.open("ab") as history:
            # The line break comes first, so that a line which was cut off does not spoil this one.
            history.write(b"\n" + change.model_dump_json(exclude_defaults=True).encode())
            history.flush()
            os.fsync(history.fileno())
    except OSError as error:
        raise unwritable(path, error) from error


def apply_edits(rows: dict[str, Cells], edits: Edits) -> None:
    """Change ``rows`` in place. A row that changes is replaced, so earlier copies of ``rows`` stay true."""
    for name, cells in edits.items():
        if cells is None:
            rows.pop(name, None)
        else:
            rows[name] = {title: text for title, text in (rows.get(name, {}) | cells).items() if text}


def rows_after(changes: Iterable[SavedChange]) -> dict[str, Cells]:
    """Return the rows that these changes leave, in the order in which they were first saved."""
    rows: dict[str, Cells] = {}
    for change in changes:
        apply_edits(rows, change.rows)
    return rows


def settings_after(changes: Sequence[SavedChange]) -> LabelSettings:
    """Return the settings that these changes leave."""
    return next((change.settings for change in reversed(changes) if change.settings), LabelSettings())


def edits_between(old: Mapping[str, Cells], new: Mapping[str, Cells]) -> Edits:
    """Return the edits that turn the ``old`` rows into the ``new``."""
    edits: Edits = {name: None for name in old if name not in new}
    for name, cells in new.items():
        if cells != old.get(name):
            before = old.get(name, {})
            titles = [title for title in before | cells if before.get(title) != cells.get(title)]
            edits[name] = {title: cells.get(title, "") for title in titles}
    return edits
