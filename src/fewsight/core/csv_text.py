"""CSV whose cells stay text when a spreadsheet opens it."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from fewsight.core.messages import printable
from fewsight.core.outputs import write_bytes, write_text
from fewsight.core.parquet import is_parquet, write_parquet

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def _needs_guard(text: str) -> bool:
    bare = text.lstrip("'")
    is_signed_number = bare[1:].replace(".", "", 1).isdecimal() and bare[0] in "+-"
    return bare.startswith(_FORMULA_STARTS) and not is_signed_number


def guard(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if _needs_guard(text) else text


def unguard(text: str) -> str:
    """Remove the apostrophe that :func:`guard` adds."""
    return text[1:] if text.startswith("'") and _needs_guard(text) else text


def csv_text(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Write rows as CSV text, with each text cell guarded."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    for row in chain([header], rows):
        writer.writerow(guard(cell) if isinstance(cell, str) else cell for cell in row)
    return buffer.getvalue()


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write a table as CSV, or as a workbook if its name ends in .xlsx."""
    if path.suffix.lower() == ".xlsx":
        write_bytes(path, _workbook([header, *rows]))
    else:
        write_text(path, csv_text(header, rows))


def write_columns(path: Path, columns: Mapping[str, Sequence[Any]]) -> None:
    """Do as :func:`write_csv` for a table that is given by its columns, which may also become Parquet."""
    if is_parquet(path):
        write_parquet(path, columns)
    else:
        write_csv(path, list(columns), zip(*columns.values(), strict=True))


def _workbook(rows: Iterable[Sequence[Any]]) -> bytes:
    from openpyxl import Workbook

    book = Workbook()
    for number, row in enumerate(rows, start=1):
        for column, value in enumerate(row, start=1):
            if value is None or isinstance(value, int | float):
                book.active.cell(number, column, value)
            else:
                # Left to itself, openpyxl takes =1+1 as a formula.
                book.active.cell(number, column, printable(str(value))).data_type = "s"
    buffer = io.BytesIO()
    book.save(buffer)
    return buffer.getvalue()
