"""The rows of each sheet of a workbook."""

import datetime
import io
import zipfile
from typing import Any

from fewsight.core.errors import FewsightError
from fewsight.core.threads import ignoring_warnings
from fewsight.data import limits
from fewsight.data.names import as_text
from fewsight.data.tables.columns import Row

UNCOMPUTED = "\ufffc"
"""Stands for a formula that was saved without its result."""


def workbook_sheets(content: bytes, name: str) -> dict[str, list[Row]]:
    try:
        _check_unpacked_size(content, name)
        sheets = _sheets(content, results=False)
        formulas = [
            (sheet.title, cell.coordinate)
            for sheet in sheets.values()
            for cell in _filled_cells(sheet)
            if cell.data_type == "f"
        ]
        if formulas:
            sheets = _sheets(content, results=True)
            for title, place in formulas:
                if (cell := sheets[title][place]).value is None and cell.data_type == "n":
                    cell.value = UNCOMPUTED
        return {title: _rows(sheet, name) for title, sheet in sheets.items()}
    except FewsightError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise.
        raise FewsightError(f"Cannot read {name} as xlsx ({error}). Save it again as xlsx or CSV.") from None


def xls_or_ods_sheets(content: bytes, name: str) -> dict[str, list[Row]]:
    """Read a workbook of Excel 2003 or of LibreOffice, which openpyxl cannot."""
    import python_calamine as calamine

    try:
        if zipfile.is_zipfile(io.BytesIO(content)):
            _check_unpacked_size(content, name)
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
        titles = [
            sheet.name for sheet in book.sheets_metadata if sheet.visible == calamine.SheetVisibleEnum.Visible
        ]
        sheets = [book.get_sheet_by_name(title) for title in titles]
    except (calamine.CalamineError, zipfile.BadZipFile, OSError) as error:
        raise FewsightError(f"Cannot read {name} ({error}). Save it again as xlsx or CSV.") from None
    rows = {}
    for sheet in sheets:
        if (sheet.total_height + 1) * (sheet.total_width + 1) > limits.WORKBOOK_CELLS:
            raise _too_large(name)
        grid = [[_text(value) for value in row] for row in sheet.to_python(skip_empty_area=False)]
        for (top, left), (bottom, _) in sheet.merged_cell_ranges or []:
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


def _sheets(content: bytes, results: bool) -> dict[str, Any]:
    import openpyxl

    with ignoring_warnings():
        book = openpyxl.load_workbook(io.BytesIO(content), data_only=results)
    return {sheet.title: sheet for sheet in book.worksheets if sheet.sheet_state == "visible"}


def _filled_cells(sheet: Any) -> list[Any]:
    # iter_rows would make every cell up to the last one that has so much as a colour. openpyxl has no public
    # way to ask only for those in the file.
    return [cell for cell in sheet._cells.values() if cell.value is not None]


def _rows(sheet: Any, name: str) -> list[Row]:
    cells = _filled_cells(sheet)
    numbers = sorted({cell.row for cell in cells})
    width = max((cell.column for cell in cells), default=0)
    if len(numbers) * width > limits.WORKBOOK_CELLS:
        raise _too_large(name)
    grid = {number: [""] * width for number in numbers}
    for cell in cells:
        grid[cell.row][cell.column - 1] = _text(cell.value)
    # A patient or class merged down several rows is stored in the first alone.
    for merged in sheet.merged_cells.ranges:
        if merged.min_row in grid and merged.min_col <= width:
            value = grid[merged.min_row][merged.min_col - 1]
            for number in grid.keys() & range(merged.min_row, merged.max_row + 1):
                grid[number][merged.min_col - 1] = value
    return [Row(number, row) for number, row in grid.items()]


def _text(value: object) -> str:
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    return as_text(value) or ""
