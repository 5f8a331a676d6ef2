"""The rows of a table file, whatever its format.

A new format of workbook is a function from its bytes to rows, entered in ``_WORKBOOK_READERS``.
"""

import csv
import datetime
import io
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import count, islice
from pathlib import Path
from typing import Any

from fewsight.core.errors import FewsightError
from fewsight.core.parquet import is_parquet
from fewsight.core.text import decode_text
from fewsight.core.threads import ignoring_warnings
from fewsight.data import limits
from fewsight.data.io.file_names import with_retries
from fewsight.data.names import as_text
from fewsight.data.tables.columns import Row, find_header, header_rank
from fewsight.data.tables.json_lines import METADATA, json_rows

_TEXT_SUFFIXES = (".csv", ".tsv")
_ZIP_SIGNATURE = b"PK\3\4"
_UNREAD_SUFFIXES = (".numbers",)
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u202a\u202c"))

SEPARATORS = ",\t;|"

UNCOMPUTED = "\ufffc"
"""Stands for a formula that was saved without its result."""


def is_table_name(path: Path) -> bool:
    """Tell whether a file's suffix is that of a table. JSON lines under other names are mostly logs."""
    suffixes = (*_TEXT_SUFFIXES, *_WORKBOOK_READERS, *_UNREAD_SUFFIXES)
    return path.suffix.lower() in suffixes or path.name.lower() == METADATA


def read_sheets(
    path: Path, encoding: str | None, notices: list[str], titles: Collection[str] = ()
) -> dict[str, list[Row]]:
    """Read the rows that hold anything, for each visible sheet. A text table is one sheet, without a name.

    Args:
        path: The file.
        encoding: That of a text table, or ``None`` to detect it.
        notices: Gets a sentence if the text is not UTF-8, for the caller to give if it uses the table.
        titles: The columns to expect, if it is not a table of images. They help to find the separator.
    """
    return {
        title: _filled(rows, path.name) for title, rows in _sheets(path, encoding, notices, titles).items()
    }


def _sheets(
    path: Path, encoding: str | None, notices: list[str], titles: Collection[str]
) -> dict[str, Iterable[Row]]:
    if path.suffix.lower() in _UNREAD_SUFFIXES:
        raise FewsightError(f"fewsight does not read {path.suffix} files. Save {path.name} as xlsx or CSV.")
    if is_parquet(path):
        return {"": _parquet_rows(path)}
    try:
        if with_retries(path.stat, path, must_exist=False).st_size > limits.TABLE_BYTES:
            raise FewsightError(
                f"{path.name} is larger than a table may be ({limits.TABLE_BYTES // 2**20} MiB). "
                "Keep only its path, label, group and split columns, or name it as DATA."
            )
        content = with_retries(path.read_bytes, path, must_exist=True)
    except OSError as error:
        raise FewsightError(f"Cannot open {path}: {error.strerror}. Check its permissions.") from None
    if path.suffix.lower() in _WORKBOOK_READERS:
        return dict(_WORKBOOK_READERS[path.suffix.lower()](content, path.name))
    if content.startswith(_ZIP_SIGNATURE):
        return dict(_xlsx_sheets(content, path.name))  # A workbook that was renamed to .csv.
    try:
        decoded = decode_text(content, encoding)
    except ValueError as error:
        raise FewsightError(
            f"Cannot read {path.name}: {error}. Save it as CSV UTF-8, or name its encoding with --encoding."
        ) from None
    if reading := decoded.reading():
        notices.append(
            f"{path.name} is {reading}. If they look wrong, save it as CSV UTF-8, or name its encoding "
            "with --encoding."
        )
    if path.suffix.lower() == ".jsonl":
        return {"": json_rows(decoded.text, path.name)}
    return {"": _delimited_rows(decoded.text, path.name, titles)}


def has_semicolons(path: Path, encoding: str | None, titles: Collection[str] = ()) -> bool:
    """Tell whether semicolons part the cells of a table that :func:`read_sheets` has read."""
    is_delimited = path.suffix.lower() not in (*_WORKBOOK_READERS, ".jsonl", ".parquet")
    if not is_delimited or (content := path.read_bytes()).startswith(_ZIP_SIGNATURE):
        return False
    return _separator_and_header(decode_text(content, encoding).text, titles)[0] == ";"


def trimmed(cell: str) -> str:
    """Return a cell as it is read: without invisible marks, or spaces at its ends."""
    return cell.translate(_INVISIBLE).strip()


def _filled(rows: Iterable[Row], name: str) -> list[Row]:
    """Trim the cells, and drop the rows that are then empty."""
    tidy = (Row(number, [*map(trimmed, cells)]) for number, cells in rows)
    filled = list(islice((row for row in tidy if any(row.cells)), limits.TABLE_ROWS + 1))
    if len(filled) > limits.TABLE_ROWS:
        raise _too_many_rows(name)
    return filled


def _too_many_rows(name: str) -> FewsightError:
    return FewsightError(
        f"{name} has more than {limits.TABLE_ROWS:,} rows. Name it as DATA, as CSV or Parquet, or use a part."
    )


def _parquet_rows(path: Path) -> Iterator[Row]:
    """Yield the titles as row 0, and then the rows. A file of images or of features is no such table."""
    from fewsight.data.tables.parquet import ParquetTable  # It imports Arrow.

    table = ParquetTable(path)
    if table.image_titles or table.features_title:
        return
    if table.rows > limits.TABLE_ROWS:
        raise _too_many_rows(path.name)
    yield Row(0, table.titles)
    rows = (cells for piece in table.pieces(table.titles) for cells in zip(*piece.values(), strict=True))
    yield from (Row(number, cells) for number, cells in enumerate(rows, 1))


def _delimited_rows(text: str, name: str, titles: Collection[str] = ()) -> Iterator[Row]:
    """Parse a text table. ``csv.Sniffer`` would be misled by a caption above the header."""
    text = text.removeprefix("\ufeff").replace("\0", "")
    text = re.sub(r"\r\n?", "\n", text)
    # A table that was copied from a chat or a README may still have its code fence.
    text = re.sub(r"(?m)^```\w*[ \t]*$", "", text)
    separator, header_number = _separator_and_header(text, titles)
    if separator != " ":
        # The parser must be strict to notice an open quote, and would then refuse a space after a closed one.
        text = re.sub(rf'(?m)(?<=[^"\n{re.escape(separator)} ])" +(?={re.escape(separator)}|$)', '"', text)
    reader = _csv_reader(text, separator, strict=True)
    for number in count(1):
        try:
            yield Row(number, next(reader))
        except StopIteration:
            return
        except csv.Error as error:
            if number >= header_number:
                raise FewsightError(
                    f"Row {number} of {name} cannot be read ({error}). Look there for a stray quotation mark."
                ) from None


def _csv_reader(text: str, separator: str, strict: bool) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)


def _separator_and_header(text: str, titles: Collection[str]) -> tuple[str, int]:
    """Return the separator that gives the best header, and the number of that header's row."""
    ranks: dict[str, tuple[int, int]] = {}
    for separator in (*SEPARATORS, " "):
        if separator == " " and ranks:
            break  # Spaces are a last resort, because a caption has them too.
        rows = (Row(*row) for row in enumerate(_csv_reader(text[:100_000], separator, strict=False), 1))
        with suppress(csv.Error):
            if header := find_header(rows, titles):
                ranks[separator] = header_rank(header, titles)
    if not ranks:
        return ",", 0
    best = max(ranks, key=ranks.__getitem__)
    return best, ranks[best][1]


def _xlsx_sheets(content: bytes, name: str) -> dict[str, list[Row]]:
    """Read an Excel workbook. openpyxl alone tells a formula without a result from an empty cell."""
    try:
        _check_unpacked_size(content, name)
        sheets = _visible_sheets(content, results=False)
        formulas = [
            (sheet.title, cell.coordinate)
            for sheet in sheets.values()
            for cell in _filled_cells(sheet)
            if cell.data_type == "f"
        ]
        if formulas:
            sheets = _visible_sheets(content, results=True)
            for title, place in formulas:
                cell = sheets[title][place]
                if cell.value is None and cell.data_type == "n":
                    cell.value = UNCOMPUTED
        return {title: _xlsx_rows(sheet, name) for title, sheet in sheets.items()}
    except FewsightError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise.
        raise FewsightError(f"Cannot read {name} as xlsx ({error}). Save it again as xlsx or CSV.") from None


def _xls_or_ods_sheets(content: bytes, name: str) -> dict[str, list[Row]]:
    """Read a workbook of Excel 2003 or of LibreOffice, which openpyxl cannot."""
    import python_calamine as calamine

    has_merges = not name.lower().endswith(".ods")  # calamine cannot list those of LibreOffice.
    try:
        if zipfile.is_zipfile(io.BytesIO(content)):
            _check_unpacked_size(content, name)
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
        titles = [
            sheet.name for sheet in book.sheets_metadata if sheet.visible == calamine.SheetVisibleEnum.Visible
        ]
        sheets = [book.get_sheet_by_name(title, load_merged_cells=has_merges) for title in titles]
    except (calamine.CalamineError, zipfile.BadZipFile, OSError) as error:
        raise FewsightError(f"Cannot read {name} ({error}). Save it again as xlsx or CSV.") from None
    rows = {}
    for sheet in sheets:
        if (sheet.total_height + 1) * (sheet.total_width + 1) > limits.WORKBOOK_CELLS:
            raise _too_large(name)
        grid = [[_cell_text(value) for value in row] for row in sheet.to_python(skip_empty_area=False)]
        for (top, left), (bottom, _) in sheet.merged_cell_ranges if has_merges else []:
            for row in grid[top + 1 : bottom + 1]:
                row[left : left + 1] = grid[top][left : left + 1]
        rows[sheet.name] = [Row(number, cells) for number, cells in enumerate(grid, start=1)]
    return rows


def _check_unpacked_size(content: bytes, name: str) -> None:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > limits.TABLE_BYTES:
            raise _too_large(name)


def _too_large(name: str) -> FewsightError:
    return FewsightError(f"{name} is too large a workbook. Save the label table as CSV.")


def _visible_sheets(content: bytes, results: bool) -> dict[str, Any]:
    import openpyxl

    with ignoring_warnings():
        book = openpyxl.load_workbook(io.BytesIO(content), data_only=results)
    return {sheet.title: sheet for sheet in book.worksheets if sheet.sheet_state == "visible"}


def _filled_cells(sheet: Any) -> list[Any]:
    # iter_rows would make every cell up to the last one that has so much as a colour. openpyxl has no public
    # way to ask only for those in the file.
    return [cell for cell in sheet._cells.values() if cell.value is not None]


def _xlsx_rows(sheet: Any, name: str) -> list[Row]:
    cells = _filled_cells(sheet)
    numbers = sorted({cell.row for cell in cells})
    width = max((cell.column for cell in cells), default=0)
    if len(numbers) * width > limits.WORKBOOK_CELLS:
        raise _too_large(name)
    grid = {number: [""] * width for number in numbers}
    for cell in cells:
        grid[cell.row][cell.column - 1] = _cell_text(cell.value)
    # A patient or class merged down several rows is stored in the first alone.
    for merged in sheet.merged_cells.ranges:
        if merged.min_row in grid and merged.min_col <= width:
            value = grid[merged.min_row][merged.min_col - 1]
            for number in grid.keys() & range(merged.min_row, merged.max_row + 1):
                grid[number][merged.min_col - 1] = value
    return [Row(number, row) for number, row in grid.items()]


def _cell_text(value: object) -> str:
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    return as_text(value) or ""


_WORKBOOK_READERS = {
    ".xlsx": _xlsx_sheets,
    ".xlsm": _xlsx_sheets,
    ".xls": _xls_or_ods_sheets,
    ".ods": _xls_or_ods_sheets,
}
"""By suffix. Each takes a file's bytes and its name, and returns the rows of each visible sheet."""
