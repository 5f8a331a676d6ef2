"""The rows of each sheet of an xlsx workbook."""

import datetime
import io
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from fewsight.core.errors import FewsightError
from fewsight.data import limits
from fewsight.data.names import as_text
from fewsight.data.tables.columns import Row

UNCOMPUTED = "\ufffc"
"""Stands for a formula that was saved without its result."""


def workbook_sheets(content: bytes, name: str) -> dict[str, list[Row]]:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > limits.TABLE_BYTES:
                raise _too_large(name)
        sheets = _sheets(content, name, results=False)
        formulas = [
            (sheet.title, cell.coordinate)
            for sheet in sheets.values()
            for row in sheet.iter_rows()
            for cell in row
            if cell.data_type == "f"
        ]
        if formulas:
            sheets = _sheets(content, name, results=True)
            for title, place in formulas:
                if (cell := sheets[title][place]).value is None and cell.data_type == "n":
                    cell.value = UNCOMPUTED
        return {title: list(_rows(sheet)) for title, sheet in sheets.items()}
    except FewsightError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise.
        raise FewsightError(f"Cannot read {name} as xlsx ({error}). Save it again as xlsx or CSV.") from None


def _too_large(name: str) -> FewsightError:
    return FewsightError(f"{name} is too large a workbook. Save the label table as CSV.")


def _sheets(content: bytes, name: str, results: bool) -> dict[str, Any]:
    import openpyxl

    with warnings.catch_warnings(action="ignore"):
        book = openpyxl.load_workbook(io.BytesIO(content), data_only=results)
    sheets = {sheet.title: sheet for sheet in book.worksheets if sheet.sheet_state == "visible"}
    if any(sheet.max_row * sheet.max_column > limits.WORKBOOK_CELLS for sheet in sheets.values()):
        raise _too_large(name)
    return sheets


def _rows(sheet: Any) -> Iterator[Row]:
    grid = [[_text(value) for value in row] for row in sheet.iter_rows(values_only=True)]
    # A patient or class merged down several rows is stored in the first alone.
    for merged in sheet.merged_cells.ranges:
        for row in grid[merged.min_row : merged.max_row]:
            row[merged.min_col - 1] = grid[merged.min_row - 1][merged.min_col - 1]
    return (Row(*row) for row in enumerate(grid, 1))


def _text(value: object) -> str:
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    return as_text(value) or ""
