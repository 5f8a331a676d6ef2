"""Columns of numbers from a table, however a spreadsheet or a person wrote them."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fewsight.core.csv_text import unguard
from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify, repeat_notice
from fewsight.core.numbers import MULTIPLIERS_BY_LOWER_CASE
from fewsight.core.text import check_encoding
from fewsight.data.tables.columns import Row, column_key, find_header
from fewsight.data.tables.sheets import read_sheets

SHEET = "sheet"
_NOTHING = re.compile(r"|n/?a|nan|null|none|[-?–—]", re.IGNORECASE)
_TOTAL = re.compile(r"(grand|sub)?(total[es]?|sums?|summe|gesamt|totaal|合計|合计|итого)(of|all|runs|\d)*")
_STATISTIC = re.compile(r"(overall|grand)?(mean|average|avg|median|std|stdev|sd|min|max|mittelwert|moyenne)")
_FEWEST_SUMMED = 3
_FACTORS = {**MULTIPLIERS_BY_LOWER_CASE, "%": 0.01}
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+({decimal}\d*)?")
    for mark, decimal in ((",", "."), (".", ","))
}
"""For each mark that can part thousands, the numbers that are written with it."""


@dataclass(frozen=True)
class NumberTable:
    """A table of runs, whose cells are read as numbers on request."""

    name: str
    titles: list[str]
    """The column titles, as :func:`column_key` gives them."""
    rows: list[Row]

    @classmethod
    def read(cls, path: Path, titles: Collection[str], encoding: str | None = None) -> "NumberTable":
        """Read a table, whose header is the row that holds most of ``titles``.

        Sheets with the same header are joined, and a column ``sheet`` then tells their rows apart.
        """
        check_encoding(encoding)
        notices: list[str] = []
        wanted = [column_key(title) for title in titles]
        sheets = {name: rows for name, rows in read_sheets(path, encoding, notices, wanted).items() if rows}
        if not sheets:
            raise FewsightError(f"{path.name} is empty. Write a header, and a row for each run.")
        for notice in notices:
            repeat_notice(notice)
        headers = {name: header for name, rows in sheets.items() if (header := find_header(rows, wanted))}
        if not headers:
            rows = next(iter(sheets.values()))
            return cls._below(rows[0], rows, path.name)
        first = _titles(next(iter(headers.values())))
        tables = {
            name: cls._below(header, sheets[name], path.name)._without_summaries(wanted)
            for name, header in headers.items()
            if _titles(header) == first
        }
        others = [name for name in headers if name not in tables]
        if others:
            notify(
                f"Of {path.name}, sheets whose columns differ from the first's are not read",
                kind="sheets not read",
                examples=others,
            )
        if len(tables) == 1:
            return next(iter(tables.values()))
        joined = [Row(row.number, [name, *row.cells]) for name, own in tables.items() for row in own.rows]
        return cls(path.name, [SHEET, *first], joined)

    @classmethod
    def _below(cls, header: Row, rows: Sequence[Row], name: str) -> "NumberTable":
        below = [row for row in rows if row.number > header.number and row.cells != header.cells]
        for row in below:
            if any(row.cells[len(header.cells) :]):
                raise FewsightError(
                    f"Row {row.number} of {name} has more cells than the header. Put quotation marks "
                    "around any cell that holds the separator."
                )
        return cls(name, _titles(header), below)

    def _without_summaries(self, numeric: Collection[str]) -> "NumberTable":
        """Drop rows of totals or means, a row of units under the header, and notes under the table."""
        columns = [place for place, title in enumerate(self.titles) if title in numeric]
        first_cells = Counter(_first_cell(row) for row in self.rows)
        rows = []
        for row in self.rows:
            place, word = _first_cell(row)
            # A column of settings may hold `mean` or `max` too, but then in several rows.
            is_statistic = _STATISTIC.fullmatch(word) and (place in columns or first_cells[place, word] == 1)
            is_subtotal = re.search(r"\stotal:?$", row.cells[place], re.IGNORECASE)
            if not (_TOTAL.fullmatch(word) or is_statistic or is_subtotal):
                rows.append(row)
        if len(rows) > 1 and _is_units(rows[0], columns):
            rows.pop(0)
        while len(rows) > 1 and (_is_note(rows[-1], columns) or self._ends_with_sums(rows, columns)):
            rows.pop()
        kept = {row.number for row in rows}
        left_out = [row for row in self.rows if row.number not in kept]
        if left_out:
            notify(
                f"In {self.name}, totals, means, units and notes are not read as runs",
                kind="summary rows left out",
                count=len(left_out),
                examples=[f"row {row.number} ({row.cells[_first_cell(row)[0]][:30]})" for row in left_out],
            )
        return NumberTable(self.name, self.titles, rows)

    def _ends_with_sums(self, rows: list[Row], columns: Sequence[int]) -> bool:
        """Tell whether the last row, whatever its name, holds sums and perhaps means of those above it."""
        if len(rows) <= _FEWEST_SUMMED:
            return False
        sums = 0
        for column in columns:
            cells = _normalised([row.cells[column] if column < len(row.cells) else "" for row in rows])
            grouping = _grouping_mark(cells, is_count=True)
            *above, last = (_number(cell, grouping) if cell else math.nan for cell in cells)
            known = [value for value in above if math.isfinite(value)]
            if known and math.isfinite(last):
                if math.isclose(last, sum(known), rel_tol=1e-3):
                    sums += 1
                elif not math.isclose(last, sum(known) / len(known), rel_tol=0.01):
                    return False
        return sums > 0

    def has(self, title: str) -> bool:
        """Tell whether there is a column with this title."""
        return column_key(title) in self.titles

    def texts(self, title: str) -> list[str]:
        """Return a column's cells as they are written."""
        if self.titles.count(column_key(title)) > 1:
            raise FewsightError(f"{self.name} has two columns called '{title}'. Rename or remove one.")
        column = self.titles.index(column_key(title))
        return [unguard(row.cells[column]) if column < len(row.cells) else "" for row in self.rows]

    def where(self, title: str, value: str) -> "NumberTable":
        """Keep the rows that have this value, in either case, in a column."""
        rows = [
            row
            for row, text in zip(self.rows, self.texts(title), strict=True)
            if text.lower() == value.lower()
        ]
        return NumberTable(self.name, self.titles, rows)

    def numbers(self, title: str, is_count: bool) -> np.ndarray:
        """Read a column as numbers; an empty cell is NaN. 1,000 is a thousand in a count, and else 1."""
        cells = _normalised(self.texts(title))
        grouping = _grouping_mark(cells, is_count)
        values = np.full(len(cells), np.nan)
        for place, cell in enumerate(cells):
            if cell[-1:] in MULTIPLIERS_BY_LOWER_CASE and re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell[:-1]):
                raise FewsightError(
                    f"In row {self.rows[place].number} of {self.name}, the comma of "
                    f"'{self.texts(title)[place]}' could part thousands or decimals. "
                    "Leave it out, or write a point."
                )
            if not _NOTHING.fullmatch(cell):
                values[place] = _number(cell, grouping)
                if not math.isfinite(values[place]):
                    raise FewsightError(
                        f"In row {self.rows[place].number} of {self.name}, {title} is "
                        f"'{self.texts(title)[place]}', which is not a number. Correct it, or leave it empty."
                    )
        return values


def _titles(header: Row) -> list[str]:
    return [column_key(cell) for cell in header.cells]


def _first_cell(row: Row) -> tuple[int, str]:
    """Return the column of a row's first cell that is not empty, and that cell's letters and digits."""
    place = next(place for place, cell in enumerate(row.cells) if cell)
    return place, column_key(row.cells[place])


def _is_units(row: Row, columns: Sequence[int]) -> bool:
    """Tell whether a row has words, and no digit, in the places where numbers belong."""
    cells = [row.cells[column] for column in columns if column < len(row.cells)]
    return any(cells) and not any(re.search(r"\d", cell) for cell in cells)


def _is_note(row: Row, columns: Sequence[int]) -> bool:
    """Tell whether a row is one cell of words, in a place where a number belongs."""
    place, _ = _first_cell(row)
    is_alone = not any(row.cells[place + 1 :])
    return is_alone and place in columns and bool(re.search(r"[^\W\d_]{4}", row.cells[place]))


def _normalised(texts: Sequence[str]) -> list[str]:
    """Remove spaces, apostrophes and underscores, and write digits and signs in ASCII."""
    # Only wide forms are folded, as the whole of NFKC would turn 10² into 102.
    narrow = (
        re.sub("[\uff01-\uff5e]", lambda wide: unicodedata.normalize("NFKC", wide[0]), t) for t in texts
    )
    return [re.sub(r"[\s'’_]", "", text).replace("−", "-").lower() for text in narrow]


def _grouping_mark(cells: Sequence[str], is_count: bool) -> str:
    """Return the mark that parts thousands in this column, or an empty string."""
    for mark, pattern in _GROUPED.items():
        marked = [cell.rstrip("".join(_FACTORS)) for cell in cells if mark in cell]
        is_sure = any(len(re.findall("[.,]", cell)) > 1 for cell in marked)
        if marked and all(map(pattern.fullmatch, marked)) and (is_sure or is_count):
            return mark
    return ""


def _number(cell: str, grouping: str) -> float:
    factor = _FACTORS.get(cell[-1], 1.0)
    digits = cell[:-1] if cell[-1] in _FACTORS else cell.replace(grouping, "")
    try:
        return float(digits.replace(",", ".")) * factor
    except ValueError:
        return math.nan
