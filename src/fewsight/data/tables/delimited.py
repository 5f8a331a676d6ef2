"""The rows of a text table, with its separator worked out."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress

from fewsight.core.errors import FewsightError
from fewsight.data.tables.columns import Row, find_header, header_rank

_SEPARATORS = ",\t;|"


def delimited_rows(text: str, name: str) -> Iterator[Row]:
    text = re.sub(r"(?m)^```\w*[ \t]*$", "", re.sub(r"\r\n?", "\n", text.replace("\0", "")))
    separator = _separator(text)
    if separator != " ":
        # The parser must be strict to notice an open quote, and would then refuse a space after a closed one.
        text = re.sub(rf'(?m)(?<=[^"\n{re.escape(separator)} ])" +(?={re.escape(separator)}|$)', '"', text)
    number = 0
    try:
        for number, cells in enumerate(_reader(text, separator, strict=True), 1):
            yield Row(number, cells)
    except csv.Error as error:
        raise FewsightError(
            f"Row {number + 1} of {name} cannot be read ({error}). Look there for a stray quotation mark."
        ) from None


def _reader(text: str, separator: str, strict: bool) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)


def _separator(text: str) -> str:
    """The one that gives the best header. Spaces are a last resort: a title has them too."""
    ranks: dict[str, tuple[int, int]] = {}
    for separator in (*_SEPARATORS, " "):
        rows = (Row(*row) for row in enumerate(_reader(text[:100_000], separator, strict=False), 1))
        with suppress(csv.Error):
            if (separator != " " or not ranks) and (header := find_header(rows)):
                ranks[separator] = header_rank(header)
    return max(ranks, key=ranks.__getitem__, default=",")
