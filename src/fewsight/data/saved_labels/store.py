"""A table together with its history, for any number of processes that read and save labels."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fewsight.core.errors import FewsightError, MachineFault
from fewsight.core.files import atomic_path, disk_faults_explained
from fewsight.data.io.keyed_store import key_of
from fewsight.data.saved_labels.files import history_of
from fewsight.data.saved_labels.history import (
    Edits,
    LabelSettings,
    SavedChange,
    append_change,
    apply_edits,
    edits_between,
    read_history,
    rows_after,
    settings_after,
)
from fewsight.data.saved_labels.table import ASKED, LABEL, Cells, TableContent, read_table, table_bytes

_SECONDS_FOR_THE_LOCK = 10


class LabelStore:
    """The saved labels of one target. One thread at a time may use it."""

    rows: dict[str, Cells]
    """What the history says, with the edits that were made in the table since."""
    settings: LabelSettings
    table_fault: str
    """Why the table cannot be read or written just now. The history still takes every change."""
    version: int
    """It grows whenever ``rows`` or ``settings`` may have changed."""

    def __init__(self, table: Path, encoding: str | None = None) -> None:
        self.table = table
        self.history = history_of(table)
        self.table_fault = ""
        self.version = 0
        self._encoding = encoding
        self._state_read: tuple[bytes | None, tuple[int, ...]] | None = None
        self.refresh()
        if self.table_fault:
            raise FewsightError(self.table_fault)

    def refresh(self) -> None:
        """Take in what other servers and spreadsheets have written. Nothing is written."""
        state = self._state_on_disk()
        if state == self._state_read:
            return
        self._state_read = state
        self.version += 1
        self.table_fault = ""
        self._is_table_readable = True
        content = TableContent({}, None)
        # A save writes the history first, so in this order the history holds the table's revision.
        try:
            content = content if state[0] is None else read_table(self.table, self._encoding)
        except FewsightError as error:
            self.table_fault = str(error)
            self._is_table_readable = False
        with disk_faults_explained(self.history):
            self._changes = read_history(self.history)
        self.rows = rows_after(self._changes)
        self.settings = settings_after(self._changes)
        is_known = any(change.revision == content.revision for change in self._changes)
        self._base = content.revision if is_known else f"{key_of(state[0] or b''):016x}"
        self._unrecorded = self._edits_since_revision(content) if is_known else self._additions(content)
        apply_edits(self.rows, self._unrecorded)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other servers from saving, so that what is decided inside rests on the latest labels."""
        lock = FileLock(self.table.with_name(f".{self.table.name}.lock"), timeout=_SECONDS_FOR_THE_LOCK)
        try:
            with disk_faults_explained(self.table.parent), lock:
                self.refresh()
                yield
        except Timeout:
            raise MachineFault(f"Another program is saving to {self.table}. Try again.") from None

    def save(self, edits: Edits, settings: LabelSettings | None = None, by: str = "page") -> str:
        """Put a change safely on disk, under :meth:`locked`, and return its revision."""
        self._record_table_edits()
        revision = self._append(by=by, rows=edits, settings=None if settings == self.settings else settings)
        self._write_table()
        return revision

    def bring_table_up_to_date(self) -> None:
        """Write the table again if it lacks a change, as after a kill or a save from a spreadsheet."""
        if not self._changes:
            return
        with self.locked():
            if self._unrecorded or self._base != self._changes[-1].revision:
                self._record_table_edits()
                self._write_table()

    def undo(self, revision: str) -> None:
        """Take a change back under :meth:`locked`, but for rows that have changed since."""
        index = next((i for i, each in enumerate(self._changes) if each.revision == revision), None)
        if index is None:
            raise FewsightError("That change is no longer in the history, so it cannot be undone.")
        before = rows_after(self._changes[:index])
        after = dict(before)
        apply_edits(after, self._changes[index].rows)
        edits = {
            name: cells
            for name, cells in edits_between(after, before).items()
            if self.rows.get(name) == after.get(name)
        }
        has_same_settings = self._changes[index].settings == self.settings
        self.save(edits, settings_after(self._changes[:index]) if has_same_settings else None, by="undo")

    def _additions(self, content: TableContent) -> Edits:
        """Return what a table of unknown origin adds or changes. What it lacks may never have been in it."""
        if any(change.base == self._base for change in self._changes):
            return {}
        known = {name: self.rows[name] for name in content.rows if name in self.rows}
        merged = {
            name: known.get(name, {}) | cells | _asking_in(known.get(name, {}))
            for name, cells in content.rows.items()
        }
        return edits_between(known, merged)

    def _edits_since_revision(self, content: TableContent) -> Edits:
        """Return what was edited in the table, and is not yet in the history."""
        count = [change.revision for change in self._changes].index(str(content.revision)) + 1
        # A spreadsheet that stays open saves its earlier edits again and again.
        earlier_saves = [change for change in self._changes[count:] if change.base == content.revision]
        start = rows_after([*self._changes[:count], *earlier_saves])
        kept = {name: cells | _asking_in(start.get(name, {})) for name, cells in content.rows.items()}
        return edits_between(start, kept)

    def _record_table_edits(self) -> None:
        if self._unrecorded:
            self._append(by="table", rows=self._unrecorded, base=self._base)
            self._unrecorded = {}

    def _append(self, **fields: object) -> str:
        change = SavedChange.now(len(self._changes) + 1, **fields)
        append_change(self.history, change)
        self._changes.append(change)
        apply_edits(self.rows, change.rows)
        self.settings = change.settings or self.settings
        self.version += 1
        return change.revision

    def _write_table(self) -> None:
        """Write the latest state, unless that would replace an edit which the history does not hold."""
        assert self._state_read is not None
        if not self._is_table_readable:
            return
        revision = self._changes[-1].revision
        content = table_bytes(TableContent(self.rows, revision))
        try:
            with atomic_path(self.table) as scratch:
                scratch.write_bytes(content)
                if self._state_on_disk()[0] != self._state_read[0]:
                    raise MachineFault(f"{self.table} was edited during a save. The next save merges that.")
        except MachineFault as fault:
            self.table_fault = str(fault)
            return
        self.table_fault = ""
        self._base = revision
        self._state_read = (content, _status_of(self.history))

    def _state_on_disk(self) -> tuple[bytes | None, tuple[int, ...]]:
        """Return the table's bytes, as a quick edit may keep its size and time, and the history's status."""
        with disk_faults_explained(self.table):
            try:
                content = self.table.read_bytes()
            except FileNotFoundError:
                content = None
            return content, _status_of(self.history)

    def labels(self) -> dict[str, str]:
        """Return the label of each image that has one here."""
        return {name: cells[LABEL] for name, cells in self.rows.items() if LABEL in cells}


def _asking_in(cells: Cells) -> Cells:
    """Return how an image was asked. That is a fact, which no edit of the table changes."""
    return {ASKED: cells[ASKED]} if ASKED in cells else {}


def _status_of(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except FileNotFoundError:
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ino
