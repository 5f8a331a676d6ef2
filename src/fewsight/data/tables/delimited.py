"""The rows of a text table, with its separator worked out."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import count

from fewsight.core.errors import FewsightError
from fewsight.data.tables.columns import Row, find_header, header_rank

_SEPARATORS = ",\t;|"


def delimited_rows(text: str, name: str, titles: Collection[str] = ()) -> Iterator[Row]:
    text = re.sub(
        r"(?m)^```\w*[ \t]*$", "", re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff").replace("\0", ""))
    )
    separator, header_number = _separator_and_header(text, titles)
    if separator != " ":
        # The parser must be strict to notice an open quote, and would then refuse a space after a closed one.
        text = re.sub(rf'(?m)(?<=[^"\n{re.escape(separator)} ])" +(?={re.escape(separator)}|$)', '"', text)
    reader = _reader(text, separator, strict=True)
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


def _reader(text: str, separator: str, strict: bool) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)


def _separator_and_header(text: str, titles: Collection[str]) -> tuple[str, int]:
    """The separator that gives the best header, and that header's row."""
    ranks: dict[str, tuple[int, int]] = {}
    for separator in (*_SEPARATORS, " "):
        rows = (Row(*row) for row in enumerate(_reader(text[:100_000], separator, strict=False), 1))
        with suppress(csv.Error):
            # Spaces are a last resort, because a title has them too.
            if (separator != " " or not ranks) and (header := find_header(rows, titles)):
                ranks[separator] = header_rank(header, titles)
    best = max(ranks, key=ranks.__getitem__, default=",")
    return best, ranks[best][1] if ranks else 0
