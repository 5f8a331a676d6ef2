"""A table's entries matched to files, with one entry for each file."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from difflib import get_close_matches

from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify
from fewsight.core.results import Skipped
from fewsight.data.names import unify_groups, unify_labels
from fewsight.data.tables.label_table import Entry, LabelTable
from fewsight.data.wording import counted, examples

_WORD_FOR_NOTHING = re.compile(r"n/?a|nan|null|[-?]|#(n/a|div/0!|ref!|value!|name\?|num!)", re.IGNORECASE)
_RARE, _MOST_CLASSES_COMPARED, _LIKENESS = 2, 200, 0.8


def match_entries(
    table: LabelTable, find: Callable[[Entry], Sequence[str]]
) -> tuple[dict[str, Entry], list[Skipped]]:
    """The entry of each file that the table names, and the rows that name none."""
    for notice in table.notices:
        notify(notice)
    entries = list(table.entries())
    labels = unify_labels([entry.label for entry in entries])
    groups = unify_groups([entry.group for entry in entries])
    matched: dict[str, Entry] = {}
    skipped: list[Skipped] = []
    conflicts: list[str] = []
    for written, label, group in zip(entries, labels, groups, strict=True):
        entry = written._replace(label=label, group=group)
        where = f"row {entry.row} of {table.name}"
        if not entry.path:
            skipped.append(Skipped(path=where, reason="it names no file"))
        elif not (files := find(entry)):
            skipped.append(Skipped(path=entry.path, reason=f"no such file ({where})"))
        elif len(files) > 1:
            raise FewsightError(
                f"'{entry.path}' in {where} could be any of {examples(files)}. Write its whole path."
            )
        elif files[0] in matched:
            matched[files[0]] = _merged(files[0], matched[files[0]], entry, conflicts)
        else:
            matched[files[0]] = entry
    if conflicts:
        raise FewsightError(
            f"Rows of {table.name} disagree: {examples(conflicts, 10, '; ')}. Keep one row for each image."
        )
    if repeats := len(entries) - len(skipped) - len(matched):
        notify(f"{table.name} repeats a file in {counted(repeats, 'row')}; each file is used once.")
    _notify_of_gaps(table, list(matched.values()))
    _notify_of_misspellings(table, list(matched.values()))
    return matched, skipped


def _merged(file: str, first: Entry, second: Entry, conflicts: list[str]) -> Entry:
    for role in ("label", "group", "split"):
        old, new = getattr(first, role), getattr(second, role)
        if old is None:
            first = first._replace(**{role: new})
        elif new not in (None, old):
            conflicts.append(
                f"{file} has the {role} '{old}' in row {first.row} and '{new}' in row {second.row}"
            )
    return first


def _notify_of_gaps(table: LabelTable, entries: Sequence[Entry]) -> None:
    meanings = {"label": "is unlabelled", "group": "stands alone", "split": "may be trained on"}
    for role in (role for role in meanings if role in table.columns):
        values = [getattr(entry, role) for entry in entries]
        # The tables that we write for labelling start with empty columns.
        if 0 < (empty := values.count(None)) < len(values):
            notify(
                f"{table.name} gives no {role} in {counted(empty, 'row')}; such an image {meanings[role]}."
            )
        for word in sorted(value for value in set(values) if value and _WORD_FOR_NOTHING.fullmatch(value)):
            notify(
                f"In {table.name}, '{word}' is taken as the name of a {role}. For none, leave the cell empty."
            )


def _notify_of_misspellings(table: LabelTable, entries: Sequence[Entry]) -> None:
    """A rare label that is nearly a commoner one. Labels that differ in a number, as grades do, are meant."""
    counts = Counter(entry.label for entry in entries if entry.label)
    if len(counts) > _MOST_CLASSES_COMPARED:
        return
    doubts = []
    for entry in entries:
        if entry.label and counts[entry.label] <= _RARE:
            commoner = {
                label.casefold(): label
                for label, count in counts.items()
                if count > counts[entry.label] and re.findall(r"\d", label) == re.findall(r"\d", entry.label)
            }
            if close := get_close_matches(entry.label.casefold(), commoner, 1, _LIKENESS):
                doubts.append(f"'{entry.label}' in row {entry.row} for '{commoner[close[0]]}'")
    if doubts:
        notify(f"Perhaps misspelt in {table.name}, and taken as written: {examples(doubts, 5, '; ')}.")
