"""Reading a table of images: its header, its rows and its column of paths."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from fewsight.core.csv_text import unguard
from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify
from fewsight.data.decoding.files import has_image_suffix
from fewsight.data.io.file_names import as_unicode
from fewsight.data.tables.columns import TO_LABEL, Row, columns_by_role, find_header
from fewsight.data.tables.meaning import Column, ColumnRoles, choose_column, read_columns
from fewsight.data.tables.sheets import UNCOMPUTED, read_sheets

_ROWS_SEARCHED = 100


class NoHeader(FewsightError):
    """The file is a table, but not one of images."""


class NoPathColumn(FewsightError):
    """The table names images, but under a title that is not known."""


@dataclass(frozen=True)
class LabelTable:
    """A text table, or one sheet of a workbook."""

    name: str
    """What to call it in messages."""
    stem: str
    """Its file's name, without the suffix."""
    sheet: str
    """Empty, unless the workbook has several sheets of images."""
    header: Row
    rows: list[Row]
    """The rows under the header."""
    path_column: int
    encoding_notices: list[str]
    """How its text was read. They are given only if the table is used."""

    @property
    def is_to_label(self) -> bool:
        """Whether this is a labelling round, as ``curate --to-label`` writes them."""
        return tuple(filter(None, self.header.cells)) == TO_LABEL

    @property
    def titles(self) -> list[str]:
        return [title for title in self.header.cells if title]

    def column(self, number: int) -> list[str | None]:
        """Return the cells of one column, with ``None`` for an empty one."""
        return [unguard(row.cells[number]) or None if number < len(row.cells) else None for row in self.rows]

    def paths(self) -> list[str]:
        """Return the path in each row, as it is written."""
        return [cell or "" for cell in self.column(self.path_column)]

    def column_roles(self, group_columns: Sequence[str]) -> ColumnRoles:
        """Read the labels, splits and subjects, and say what is assumed."""
        for notice in self.encoding_notices:
            notify(notice, kind="a table's encoding guessed")
        for row in self.rows:
            if any(row.cells[len(self.header.cells) :]):
                raise FewsightError(
                    f"Row {row.number} of {self.name} has more cells than the header. Put quotation marks "
                    "around any cell that holds the separator."
                )
        titles = self.header.cells
        path_columns = columns_by_role(titles)["path"]
        chosen = choose_column(self.name, "path", [titles[number] for number in path_columns])
        columns = [
            Column(title, self.column(number))
            for number, title in enumerate(titles)
            if title and title != chosen
        ]
        numbers = [row.number for row in self.rows]
        # Our own tables are in no order, so an empty cell there never continues the row above.
        roles = read_columns(self.name, columns, numbers, group_columns, is_typed=not self.is_to_label)
        used = [column.cells for column in columns if column.title in roles.used]
        for cells in (self.paths(), *used):
            if UNCOMPUTED in cells:
                raise FewsightError(
                    f"Row {numbers[cells.index(UNCOMPUTED)]} of {self.name} has a formula without a result. "
                    "Open the workbook and save it again."
                )
        return roles


def read_tables(path: Path, encoding: str | None) -> list[LabelTable]:
    """Read a text table, or each sheet of a workbook that has a column of images."""
    notices: list[str] = []
    sheets = read_sheets(path, encoding, notices)
    headers = {title: header for title, rows in sheets.items() if (header := find_header(rows))}
    if not headers:
        raise _no_header(path.name, list(sheets.values()))
    tables = []
    for title, header in headers.items():
        rows = [row for row in sheets[title] if row.number > header.number and row.cells != header.cells]
        sheet = title if len(headers) > 1 else ""
        name = f"{as_unicode(path.name)}, sheet '{sheet}'" if sheet else as_unicode(path.name)
        if rows:
            path_column = columns_by_role(header.cells)["path"][0]
            tables.append(LabelTable(name, path.stem, sheet, header, rows, path_column, notices))
    if not tables:
        raise NoHeader(f"{path.name} has a header but no rows. Add a row for each image.")
    return tables


def _no_header(name: str, sheets: list[list[Row]]) -> FewsightError:
    """Make the error for a table without a column of paths, naming the likeliest one."""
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
