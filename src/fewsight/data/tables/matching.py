"""Matching the rows of tables to files, and merging several tables: where they disagree, it stops."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import NamedTuple

from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, examples, notify
from fewsight.core.results import Skipped
from fewsight.data.findings import Findings
from fewsight.data.names import group_key, held_out_rank, is_missing_id, split_in, unify_labels
from fewsight.data.samples.naming import Plane
from fewsight.data.saved_labels.table import ASKED, REVISION
from fewsight.data.tables.columns import column_key
from fewsight.data.tables.file_index import are_one_thing
from fewsight.data.tables.label_table import LabelTable
from fewsight.data.tables.listed_labels import set_of_cell
from fewsight.data.tables.meaning import ColumnRoles
from fewsight.data.tables.numeric_cells import as_number
from fewsight.targets.classes import Classes
from fewsight.targets.label_sets import SEPARATOR
from fewsight.targets.multilabel import Multilabel

_MOST_IMAGES_OF_A_TYPO = 2
_MOST_CLASSES_COMPARED = 200
_TYPO_SIMILARITY = 0.8


class TableEntry(NamedTuple):
    """What one row of a table says about an image."""

    row: int
    path: str
    label: str | None
    split: str | None
    subjects: tuple[str | None, ...]
    """One for each of the table's subject columns."""


@dataclass(frozen=True)
class MatchedTable:
    """A table whose rows have been matched to files."""

    table: LabelTable
    roles: ColumnRoles
    entries: dict[str, TableEntry]
    """The row of each file, by the file's path."""
    skipped: list[Skipped]
    """The rows that name no file."""


def match_entries(
    table: LabelTable, find: Callable[[TableEntry], Sequence[str]], findings: Findings
) -> MatchedTable:
    """Match each row to the file that ``find`` gives, and add the table's subjects to ``findings``."""
    is_asked = findings.structure.task not in (None, Classes.kind)
    roles = table.column_roles(findings.structure, may_infer=is_asked or not findings.has_folder_classes)
    blank = [None] * len(table.rows)
    labels = unify_labels(roles.labels or blank)
    numbers = [row.number for row in table.rows]
    _notify_of_missing_numbers(table, roles.labels or blank, labels)
    findings.add_labels(table.name, roles, labels, numbers)
    if roles.target_columns:
        titles = [f"'{column.title}'" for column in roles.target_columns]
        findings.label_source = f"the column{'s' * (len(titles) > 1)} {examples(titles, 8)}"
    findings.tables.append(table.name)
    # A row for each of an image's labels is how a database exports them.
    rows_add_up = findings.structure.task == Multilabel.kind and not findings.has_named_labels
    splits = roles.splits or blank
    matched: dict[str, TableEntry] = {}
    skipped: list[Skipped] = []
    conflicts: list[str] = []
    rows_and_files: list[tuple[int, str]] = []
    keys = table.column(table.path_column)
    for index, (row, paths) in enumerate(zip(table.rows, table.files_of_rows(), strict=True)):
        subjects = tuple(cells[index] for cells in roles.subjects.values())
        where = f"row {row.number} of {table.name}"
        if table.is_keyed and keys[index] and not paths:
            reason = f"no folder or file has this in its name ({where}); correct the row or the name"
            skipped.append(Skipped(path=str(keys[index]), reason=reason))
        elif not any(paths):
            skipped.append(Skipped(path=where, reason="it names no file"))
        for place, path in enumerate(paths):
            entry = TableEntry(row.number, path, labels[index], splits[index], subjects)
            files = [path] if table.is_keyed else find(entry) if path else []
            if path and not files:
                skipped.append(Skipped(path=path, reason=f"no such file ({where})"))
            elif not are_one_thing(path, files):
                raise FewsightError(
                    f"'{path}' in {where} could be any of {examples(files)}. Write its whole path."
                )
            for file in files:
                if rows_add_up and file in matched and (earlier := matched[file].label) and entry.label:
                    both = set_of_cell(earlier + SEPARATOR + entry.label, SEPARATOR)
                    matched[file] = matched[file]._replace(label=both)
                    entry = entry._replace(label=both)
                matched[file] = (
                    _merged_rows(file, matched[file], entry, conflicts) if file in matched else entry
                )
                rows_and_files.append((index, file))
                if table.channels is not None:
                    sample, channels = table.channels[index]
                    findings.listed_planes.of[file] = Plane(f"{table.name} {sample}", channels[place])
    for column, cells in roles.subjects.items():
        if mentions := [(file, name) for index, file in rows_and_files if (name := cells[index])]:
            findings.subjects[column] += mentions
    findings.add_columns(roles.unused, rows_and_files)
    findings.add_masks(roles, rows_and_files)
    findings.how_asked |= _how_asked(table, rows_and_files)
    findings.add_ticked(roles, matched)
    findings.has_table_labels |= any(labels)
    if table.channels is not None:
        findings.listed_planes.name_samples(table.name, [name for _, own in table.channels for name in own])
    if conflicts:
        raise FewsightError(
            f"Rows of {table.name} disagree: {examples(conflicts, 10, '; ')}. Keep one row for each image."
        )
    repeats = len(rows_and_files) - len(matched)
    if repeats:
        notify(
            f"{table.name} repeats a file in {counted(repeats, 'row')}; each file is used once.",
            kind="repeated rows used once",
            count=repeats,
        )
    findings.titles += table.titles
    findings.add_possible_labels(table.name, roles.possible_labels)
    if table.is_keyed:
        notify(
            f"Each row of {table.name} applies to all the images that have its "
            f"'{table.header.cells[table.path_column]}' in their folder or name. For example",
            kind="rows matched by a key",
            count=len(matched),
            examples=[f"{keys[index]} in {file}" for index, file in rows_and_files[:1]],
        )
    _notify_of_gaps(table, roles, list(matched.values()))
    if roles.target is not None and not roles.target.are_sets:
        _notify_of_misspellings(table, list(matched.values()))
    return MatchedTable(table, roles, matched, skipped)


def _how_asked(table: LabelTable, rows_and_files: Sequence[tuple[int, str]]) -> dict[str, str]:
    keys = [*map(column_key, table.titles)]
    if not {ASKED, REVISION} <= set(keys):
        return {}
    cells = table.column(keys.index(ASKED))
    return {file: cell.casefold() for index, file in rows_and_files if (cell := cells[index])}


def _merged_rows(file: str, first: TableEntry, second: TableEntry, conflicts: list[str]) -> TableEntry:
    """Merge two rows that name one file, and add their disagreements to ``conflicts``."""
    pairs = [("label", first.label, second.label), ("split", first.split, second.split)]
    # An image of two lesions has two rows. Only rows that share no subject contradict each other.
    named = [
        pair for pair in zip(first.subjects, second.subjects, strict=True) if all(map(_is_subject, pair))
    ]
    if named and all(group_key(old or "") != group_key(new or "") for old, new in named):
        pairs.append(("group", *named[0]))
    for role, old, new in pairs:
        if old and new and old != new:
            conflicts.append(
                f"{file} has the {role} '{old}' in row {first.row} and '{new}' in row {second.row}"
            )
    return first._replace(label=first.label or second.label, split=first.split or second.split)


def _is_subject(name: str | None) -> bool:
    return name is not None and not is_missing_id(name)


def _notify_of_missing_numbers(
    table: LabelTable, written: Sequence[str | None], labels: Sequence[str | None]
) -> None:
    """Name the rows of a column of numbers that say ``n/a`` or the like."""
    kept = set(filter(None, labels))
    rows = zip(table.rows, written, labels, strict=True)
    missing = [f"'{cell}' in row {row.number}" for row, cell, label in rows if cell and not label]
    if missing and len(kept) > 2 and all(as_number(label) is not None for label in kept):
        notify(
            f"In {table.name}, these are taken as no label. If a value is known, write it there",
            kind="rows without a number",
            examples=missing,
        )


def _notify_of_gaps(table: LabelTable, roles: ColumnRoles, entries: Sequence[TableEntry]) -> None:
    gaps = {
        "label": (sum(not entry.label for entry in entries), "is unlabelled"),
        "group": (sum(not any(entry.subjects) for entry in entries), "stands alone"),
        "split": (sum(not entry.split for entry in entries), "may be trained on"),
    }
    if roles.target is not None and roles.target.are_sets and not roles.target.are_named:
        gaps["label"] = (gaps["label"][0], "is unlabelled. For one that has none of the labels, write none")
    # Images without a mask are named once the masks are read, and a table of masks need have no labels.
    for role in [each for each in roles.given if each in gaps and not (each == "label" and roles.masks)]:
        empty, consequence = gaps[role]
        # The tables that we write for labelling start with empty columns.
        if 0 < empty < len(entries):
            notify(
                f"{table.name} gives no {role} in {counted(empty, 'row')}; such an image {consequence}.",
                kind="empty cells in a table",
                count=empty,
            )


def _notify_of_misspellings(table: LabelTable, entries: Sequence[TableEntry]) -> None:
    """Point out rare labels that are nearly a commoner one, unless they differ in a number, as grades do."""
    counts = Counter(entry.label for entry in entries if entry.label)
    if len(counts) > _MOST_CLASSES_COMPARED:
        return
    doubts = []
    for entry in entries:
        if entry.label and counts[entry.label] <= _MOST_IMAGES_OF_A_TYPO and as_number(entry.label) is None:
            commoner = {
                label.casefold(): label
                for label, count in counts.items()
                if count > counts[entry.label] and re.findall(r"\d", label) == re.findall(r"\d", entry.label)
            }
            close = get_close_matches(entry.label.casefold(), commoner, 1, _TYPO_SIMILARITY)
            if close:
                doubts.append(f"'{entry.label}' in row {entry.row} for '{commoner[close[0]]}'")
    if doubts:
        notify(
            f"Perhaps misspelt in {table.name}, and taken as written",
            kind="labels perhaps misspelt",
            count=len(doubts),
            examples=doubts,
        )


class Statement(NamedTuple):
    """A value that some source gives a file, with words that say where."""

    file: str
    value: str
    where: str


class MergedTables(NamedTuple):
    """The label and the split of each file, by its path."""

    labels: dict[str, str]
    splits: dict[str, str]


def merge_tables(tables: Sequence[MatchedTable]) -> MergedTables:
    """Join what several tables say. Stop if two give a file different labels, splits or subjects."""
    _check_subjects(tables)
    labels = agreed_labels([statement for table in tables for statement in statements_of(table, "label")])
    splits = _agreed("split", (statement for table in tables for statement in statements_of(table, "split")))
    return MergedTables(labels, _splits_by_name(tables) | splits)


def statements_of(matched: MatchedTable, role: str) -> list[Statement]:
    """Give what a table says of each file's ``label`` or ``split``."""
    return [
        Statement(file, getattr(entry, role), f"in row {entry.row} of {matched.table.name}")
        for file, entry in matched.entries.items()
        if getattr(entry, role)
    ]


def agreed_labels(statements: Sequence[Statement]) -> dict[str, str]:
    """Give each file the label on which the statements agree, in one spelling. Stop if they disagree."""
    spellings = unify_labels([statement.value for statement in statements])
    pairs = zip(statements, spellings, strict=True)
    return _agreed("label", (statement._replace(value=label) for statement, label in pairs if label))


def _agreed(role: str, statements: Iterable[Statement]) -> dict[str, str]:
    first: dict[str, Statement] = {}
    for statement in statements:
        known = first.setdefault(statement.file, statement)
        if known.value != statement.value:
            raise _disagreement(role, known, statement)
    return {file: statement.value for file, statement in first.items()}


def _disagreement(role: str, first: Statement, second: Statement) -> FewsightError:
    return FewsightError(
        f"{first.file} has the {role} '{first.value}' {first.where} and '{second.value}' {second.where}. "
        "Keep one of them: correct the row, or remove the table that is out of date."
    )


def _check_subjects(tables: Sequence[MatchedTable]) -> None:
    """Stop if columns of one title disagree. Others add to each other, as a lesion does to a patient."""
    if len(tables) < 2:
        return
    first: dict[tuple[str, str], Statement] = {}
    for matched in tables:
        for index, column in enumerate(matched.roles.subjects):
            key = column_key(column.title)
            for file, entry in matched.entries.items():
                name = entry.subjects[index]
                if name and not is_missing_id(name):
                    statement = Statement(file, name, f"in row {entry.row} of {matched.table.name}")
                    known = first.setdefault((file, key), statement)
                    if group_key(known.value) != group_key(name):
                        raise _disagreement(column.title, known, statement)


def _splits_by_name(tables: Sequence[MatchedTable]) -> dict[str, str]:
    """Read splits from names: beside other tables, ``test.csv`` or a sheet ``test`` is the test set."""
    listings = Counter(file for matched in tables for file in matched.entries)
    mentions = [split_in(matched.table.sheet) or split_in(matched.table.stem) for matched in tables]
    has_several = len({mention[0] for mention in mentions if mention}) > 1
    named: list[tuple[str, MatchedTable]] = []
    for matched, mention in zip(tables, mentions, strict=True):
        # A table of all the images divides nothing, whatever it is called.
        if not mention or len(matched.entries) == len(listings):
            continue
        split, rest_of_name = mention
        stands_apart = all(listings[file] == 1 for file in matched.entries)
        if has_several or stands_apart or not rest_of_name:
            named.append((split, matched))
    if named:
        read_as = [f"{matched.table.name} as {split}" for split, matched in named]
        notify("Tables are read as splits", kind="tables read as splits", examples=read_as)

    splits: dict[str, str] = {}
    twice = []
    for split, matched in sorted(named, key=lambda pair: held_out_rank(pair[0])):
        twice += [file for file in matched.entries if splits.get(file, split) != split]
        splits |= dict.fromkeys(matched.entries, split)
    if twice:
        notify(
            "Images in the tables of two splits are held out, and not trained on",
            kind="images in two splits held out",
            examples=twice,
        )
    return splits
