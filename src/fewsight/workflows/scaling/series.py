"""Dividing a table of runs into series, such as data sets, each of which follows a law of its own."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from fewsight.core.errors import FewsightError
from fewsight.data.tables.columns import column_key
from fewsight.data.tables.number_table import SHEET, NumberTable
from fewsight.workflows.scaling.fitting import Problem, rows_of
from fewsight.workflows.scaling.laws import Law, Runs, with_repetitions
from fewsight.workflows.scaling.runs import NUMBER_TITLES, can_fit

_ALWAYS = ("series", "dataset", "corpus", "task", "benchmark", "protocol", "metric", "label_fraction", SHEET)
"""What was measured. Scores of different things share no law, however alike they look."""
_NEVER = ("seed", "random seed", "repeat", "replicate", "rep", "trial", "fold", "low", "high")
_MOST_SERIES, _FEWEST_RUNS_A_SERIES = 12, 3
_LEVEL = 0.001
_LEAST_GAIN = 0.25
"""The share of the squared error that separate laws must remove. Among many runs, any gain is significant."""
_STARTS = 6


@dataclass(frozen=True)
class Series:
    rows: np.ndarray
    values: Mapping[str, str]
    """What its runs have in each column that tells series apart."""

    @property
    def name(self) -> str:
        return ", ".join(f"{title} = {value or '(empty)'}" for title, value in self.values.items())


def find_series(
    table: NumberTable, runs: Runs, law: Law, titles: Sequence[str] | None, seed: int
) -> list[Series]:
    """``table`` has a row for each of ``runs``. ``titles`` are the user's choice of columns, if any."""
    for title in titles or ():
        if not table.has(title):
            raise FewsightError(f"{table.name} has no column '{title}' to tell series apart by.")
    found = [Series(np.arange(len(table.rows)), {})]
    for title in filter(table.has, _ALWAYS) if titles is None else titles:
        cells = _filled_down(table.texts(title))
        found = [part for series in found for part in _divided(series, title, cells)]
    if titles is not None:
        return found
    known = {column_key(title) for title in (*NUMBER_TITLES, *_ALWAYS, *_NEVER)}
    others = {
        title: table.texts(title)
        for title in table.titles
        if title and title not in known and table.titles.count(title) == 1
    }
    return [part for series in found for part in _divided_by_evidence(series, others, runs, law, seed)]


def _filled_down(cells: list[str]) -> list[str]:
    """A name that was typed once, above a block of empty cells, stands for the whole block."""
    typed = [cell for cell in cells if cell]
    if not (cells and cells[0]) or len(set(typed)) < len(typed):
        return cells
    filled = cells[:1]
    for cell in cells[1:]:
        filled.append(cell or filled[-1])
    return filled


def _spelling_key(cell: str) -> str:
    """CIFAR-10 and cifar10 are one name, but 0.1 and 01 are not."""
    return re.sub(r"\s|(?<=[^\W\d])[_-]|\.$", "", unicodedata.normalize("NFKC", cell).casefold())


def _divided(series: Series, title: str, cells: Sequence[str]) -> list[Series]:
    rows: dict[str, list[int]] = {}
    for row in series.rows.tolist():
        rows.setdefault(_spelling_key(cells[row]), []).append(row)
    if len(rows) < 2:
        return [series]
    return [Series(np.array(own), {**series.values, title: cells[own[0]]}) for own in rows.values()]


def _divided_by_evidence(
    series: Series, columns: Mapping[str, list[str]], runs: Runs, law: Law, seed: int
) -> list[Series]:
    """Divide by the column whose values most clearly follow different laws, and then each part again."""
    divisions = [_divided(series, title, _filled_down(cells)) for title, cells in columns.items()]
    divisions = [parts for parts in divisions if _could_be_series(parts, runs, law)]
    if not divisions:
        return [series]
    misses = np.zeros(len(runs[law.target]))
    misses[series.rows] = _misses(law, rows_of(runs, series.rows), seed)
    p_values = [_p_of_one_law(parts, misses, runs, law, seed) for parts in divisions]
    if min(p_values) > _LEVEL:
        return [series]
    parts = divisions[int(np.argmin(p_values))]
    return [each for part in parts for each in _divided_by_evidence(part, columns, runs, law, seed)]


def _could_be_series(parts: Sequence[Series], runs: Runs, law: Law) -> bool:
    """Names of single runs are not series, and nor are names for an input's values, like `small`."""
    count = sum(len(part.rows) for part in parts)
    if not 2 <= len(parts) <= min(_MOST_SERIES, count // _FEWEST_RUNS_A_SERIES):
        return False
    rows = np.concatenate([part.rows for part in parts])
    for column in with_repetitions({name: runs[name] for name in law.inputs}).values():
        if _varies(column[rows]) and not any(_varies(column[part.rows]) for part in parts):
            return False
    return can_fit(law, rows_of(runs, rows))


def _varies(values: np.ndarray) -> bool:
    return bool(values.max() > 1.01 * values.min())


def _misses(law: Law, runs: Runs, seed: int) -> np.ndarray:
    problem = Problem(law, runs)
    return problem.residuals(problem.best(_STARTS, seed))


def _p_of_one_law(parts: Sequence[Series], misses: np.ndarray, runs: Runs, law: Law, seed: int) -> float:
    """Chow's F test of one law, which leaves ``misses``, against a law for each part.

    A part with too few runs for a law of its own gets the common law, shifted to its mean.
    """
    apart, own_laws, shifts = 0.0, 0, 0
    for part in parts:
        own, shifted = rows_of(runs, part.rows), misses[part.rows] - misses[part.rows].mean()
        if can_fit(law, own):
            apart += min((_misses(law, own, seed) ** 2).sum(), (shifted**2).sum())
            own_laws += 1
        else:
            apart += (shifted**2).sum()
            shifts += 1
    rows = np.concatenate([part.rows for part in parts])
    parameters = max(1, own_laws) * len(law.free) + shifts - (0 if own_laws else 1)
    added, spare = parameters - len(law.free), len(rows) - parameters
    # Without a floor, runs that have no noise would be divided by the optimiser's rounding.
    apart = max(apart, len(rows) * (1e-3 * Problem(law, rows_of(runs, rows)).spread()) ** 2)
    together = (misses[rows] ** 2).sum()
    if spare < 1 or apart >= (1 - _LEAST_GAIN) * together:
        return 1.0
    return float(stats.f.sf((together - apart) / added / (apart / spare), added, spare))
