"""A table file to entries: a path, and perhaps a label, a group and a split."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

from fewsight.core.csv_text import unguard
from fewsight.core.errors import FewsightError
from fewsight.data import limits
from fewsight.data.decoding.files import has_image_suffix
from fewsight.data.layouts.walk import walk
from fewsight.data.names import split_named
from fewsight.data.tables.columns import TO_LABEL, Row, column_key, columns_by_role, find_header
from fewsight.data.tables.delimited import delimited_rows
from fewsight.data.tables.encodings import decode_text
from fewsight.data.tables.workbook import UNCOMPUTED, workbook_sheets
from fewsight.data.wording import examples

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xlsm")
_OTHER_SPREADSHEETS = (".xls", ".ods", ".numbers")
_ROWS_SEARCHED = 100
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u202a\u202c"))


class NoHeader(FewsightError):
    """A table, but not of images."""


class NoPathColumn(FewsightError):
    """A table that names images, under a title that is not known."""


class Entry(NamedTuple):
    row: int
    path: str
    label: str | None
    group: str | None
    split: str | None


@dataclass(frozen=True)
class LabelTable:
    name: str
    header: Row
    rows: list[Row]
    """Those under the header."""
    columns: dict[str, int]
    """By role."""
    notices: list[str]
    """To be given if the table is used."""

    @property
    def is_to_label(self) -> bool:
        return tuple(filter(None, self.header.cells)) == TO_LABEL

    def entries(self) -> Iterator[Entry]:
        for row in self.rows:
            where = f"Row {row.number} of {self.name}"
            if any(row.cells[len(self.header.cells) :]):
                raise FewsightError(
                    f"{where} has more cells than the header. Put quotation marks around any cell that "
                    "holds the separator."
                )
            path, label, group, split = (self.cell(row, role) for role in Entry._fields[1:])
            if UNCOMPUTED in (path, label, group, split):
                raise FewsightError(
                    f"{where} has a formula without a result. Open the workbook and save it again."
                )
            yield Entry(row.number, path or "", label, group, split and split_named(split, where))

    def cell(self, row: Row, role: str) -> str | None:
        column = self.columns.get(role, len(row.cells))
        return unguard(row.cells[column]) or None if column < len(row.cells) else None


def is_table_name(path: Path) -> bool:
    return path.suffix.lower() in (*TABLE_SUFFIXES, *_OTHER_SPREADSHEETS)


def read_table(path: Path) -> LabelTable:
    notices: list[str] = []
    sheets = read_sheets(path, notices)
    headers = {title: header for title, rows in sheets.items() if (header := find_header(rows))}
    if not headers:
        raise _no_header(path.name, list(sheets.values()))
    title = max(headers, key=lambda title: len(columns_by_role(headers[title].cells)))
    if others := [other for other in headers if other != title]:
        notices.append(f"Of {path.name}, only the sheet '{title}' is read; not {examples(others)}.")
    header = headers[title]
    rows = [row for row in sheets[title] if row.number > header.number and row.cells != header.cells]
    if not rows:
        raise FewsightError(f"{path.name} has a header but no rows. Add a row for each image.")
    return LabelTable(path.name, header, rows, _choose_columns(header, path.name, notices), notices)


def read_sheets(path: Path, notices: list[str], titles: Collection[str] = ()) -> dict[str, list[Row]]:
    """The rows that hold anything. ``titles`` are columns to expect, if it is not a table of images."""
    return {title: _filled(rows, path.name) for title, rows in _sheets(path, notices, titles).items()}


def _sheets(path: Path, notices: list[str], titles: Collection[str]) -> dict[str, Iterable[Row]]:
    if path.suffix.lower() in _OTHER_SPREADSHEETS:
        raise FewsightError(f"fewsight does not read {path.suffix} files. Save {path.name} as xlsx or CSV.")
    try:
        if path.stat().st_size > limits.TABLE_BYTES:
            raise FewsightError(
                f"{path.name} is larger than a table may be ({limits.TABLE_BYTES // 2**20} MiB). "
                "Keep only its path, label, group and split columns."
            )
        content = path.read_bytes()
    except OSError as error:
        raise FewsightError(f"Cannot open {path}: {error.strerror}. Check its permissions.") from None
    if content.startswith(b"PK\3\4") or path.suffix.lower().startswith(".xls"):
        return dict(workbook_sheets(content, path.name))
    text, guessed = decode_text(content, lambda: walk(path.parent)[0])
    if guessed:
        words = list(dict.fromkeys(re.findall(r"\w{0,20}[^\0-\x7f]\w{0,20}", text[:100_000])))
        notices.append(
            f"{path.name} is not UTF-8 and is read as {guessed}, giving words like {examples(words[:3])}. "
            "If they look wrong, save it as CSV UTF-8."
        )
    return {"": delimited_rows(text, path.name, titles)}


def _filled(rows: Iterable[Row], name: str) -> list[Row]:
    trimmed = (Row(number, [cell.translate(_INVISIBLE).strip() for cell in cells]) for number, cells in rows)
    filled = list(islice((row for row in trimmed if any(row.cells)), limits.TABLE_ROWS + 1))
    if len(filled) > limits.TABLE_ROWS:
        raise FewsightError(f"{name} has more than {limits.TABLE_ROWS:,} rows. Use a part of it.")
    return filled


def _no_header(name: str, sheets: list[list[Row]]) -> FewsightError:
    for above, row in (pair for rows in sheets for pair in pairwise(rows[:_ROWS_SEARCHED])):
        for title, cell in zip(above.cells, row.cells, strict=False):
            if title and has_image_suffix(cell) and not has_image_suffix(title):
                return NoPathColumn(
                    f"{name} has no column called path, file or image. If '{title[:80]}' in row "
                    f"{above.number} is the one, call it 'path'."
                )
    first_rows = [row for rows in sheets for row in rows[:1]]
    if not first_rows:
        return NoHeader(f"{name} is empty. Write a header such as path,label and a row for each image.")
    return NoHeader(
        f"{name} has no column called path, file or image; it starts with "
        f"'{', '.join(filter(None, first_rows[0].cells))[:80]}'. Give it a header such as path,label."
    )


def _choose_columns(header: Row, name: str, notices: list[str]) -> dict[str, int]:
    roles = columns_by_role(header.cells)
    for role, columns in roles.items():
        best, *others = (header.cells[column] for column in columns)
        if column_key(best) in map(column_key, others):
            raise FewsightError(f"{name} has two columns called '{best}'. Rename or remove one.")
        # A column called `path` leaves no doubt, but `group` beside `patient` may mean a treatment group.
        if others and column_key(best) != "path":
            notices.append(
                f"In {name}, the {role} is read from the column '{best}', not from {examples(others)}. "
                f"To choose another, call that one '{role}'."
            )
        elif role != "path" and column_key(best) not in (role, "class"):
            notices.append(f"In {name}, the {role} is read from the column '{best}'.")
    used = {columns[0] for columns in roles.values()}
    unused = [title for column, title in enumerate(header.cells) if title and column not in used]
    if unused and "label" not in roles:
        notices.append(
            f"{name} has no label column. If one of these is, call it 'label': {examples(unused, 8)}."
        )
    elif unused and "group" not in roles:
        notices.append(
            f"In {name}, these columns are not used: {examples(unused, 8)}. If one of them ties images "
            "together, as a patient does, call it 'group'."
        )
    return {role: columns[0] for role, columns in roles.items()}
