"""Reads the table of runs, chooses the runs to hold out, and divides it into series.

A series, such as the runs on one data set, follows a law of its own.
"""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np
from scipy import stats

from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, examples, notify
from fewsight.core.results import Skipped
from fewsight.data.tables.columns import column_key
from fewsight.data.tables.number_table import SHEET, NumberTable
from fewsight.workflows.scaling.fitting import LawProblem, can_fit, settings_needed
from fewsight.workflows.scaling.laws import LAWS, Law, Runs, repetitions, rows_of, with_repetitions

_TITLES = {"score": ("score", "value"), "loss": ("loss", "val_loss")}
_COUNTS = ("unique", "exposures", "params", "tokens", "unique_tokens")
_NUMBER_TITLES = (*_COUNTS, "vendi", *_TITLES["score"], *_TITLES["loss"])
_FEWEST_HELD_OUT = 3

_ALWAYS_SERIES = (
    "series",
    "dataset",
    "corpus",
    "task",
    "benchmark",
    "protocol",
    "metric",
    "label_fraction",
    SHEET,
)
"""These columns say what was measured. Scores of different things share no law, however alike they look."""
_NEVER_SERIES = ("seed", "random seed", "repeat", "replicate", "rep", "trial", "fold", "low", "high")
_MOST_SERIES = 12
_FEWEST_RUNS_A_SERIES = 3
_LEVEL = 0.001
"""The significance level at which any other column divides the runs into series."""
_LEAST_GAIN = 0.25
"""The share of the squared error that separate laws must remove. Among many runs, any gain is significant."""
_STARTS = 6


def open_table(path: Path, where: Mapping[str, str], encoding: str | None = None) -> NumberTable:
    """Read a table of runs, and keep the rows that have the values ``where``."""
    if not path.is_file():
        raise FewsightError(
            f"{path} is not a file. Name a table with a row for each run, such as a study's results.csv."
        )
    table = NumberTable.read(path, _NUMBER_TITLES, encoding)
    if table.has("headline"):
        table = _finished_runs(table, where)
    for title, value in where.items():
        if not table.has(title):
            raise FewsightError(f"{table.name} has no column '{title}' to choose rows by.")
        values = sorted(set(table.texts(title)))
        table = table.where(title, value)
        if not table.rows:
            raise FewsightError(
                f"No row of {table.name} has {title} = '{value}'. It has {examples(values, 8)}."
            )
    if table.has("higher_is_better") and "false" in map(str.lower, table.texts("higher_is_better")):
        raise FewsightError(
            f"The scores in {table.name} are errors, and the laws of a score need one that rises to 1. "
            "Copy them to a table of your own, with the columns of a law of a loss."
        )
    return table


def _finished_runs(table: NumberTable, where: Mapping[str, str]) -> NumberTable:
    """Keep one score for each run of a study: its headline, unless ``where`` names another."""
    asked = {title.casefold() for title in where}
    if not asked & {"dataset", "protocol", "part", "label_fraction", "point", "headline"}:
        return table.where("headline", "true")
    if "encoder" not in asked:
        table = table.where("encoder", "trained")
    # A cell that two experiments share is one run.
    titles = ["cell", "point", "dataset", "protocol", "metric", "label_fraction"]
    if "experiment" in asked:
        titles.append("experiment")
    keys = zip(*map(table.texts, titles), strict=True)
    rows = {}
    for key, point, row in zip(keys, table.texts("point"), table.rows, strict=True):
        # At a checkpoint the learning rate has not decayed, so it is no finished run.
        if "point" in asked or point == "end" or point.startswith("branch-"):
            rows[key] = row
    return replace(table, rows=list(rows.values()))


def title_of(table: NumberTable, column: str) -> str | None:
    """Return the title under which the table holds ``column``, if it does."""
    return next(filter(table.has, _TITLES.get(column, [column])), None)


def read_runs(table: NumberTable, laws: Sequence[Law]) -> tuple[Runs, NumberTable, list[Skipped]]:
    """Return the columns that these laws need, the rows that have them all, and the rows that do not.

    Any other columns that the figures can use come too, if they have no gaps.
    """
    runs = {}
    for law in laws:
        for column in (*law.inputs, law.target):
            if (title := title_of(table, column)) is None:
                raise _missing(table, law, column)
            runs[column] = table.numbers(title, column in _COUNTS)
    is_whole = ~np.isnan(np.column_stack(list(runs.values()))).any(axis=1)
    skipped = []
    for place in np.flatnonzero(~is_whole):
        lacking = " or ".join(name for name, column in runs.items() if np.isnan(column[place]))
        skipped.append(Skipped(path=f"row {table.rows[place].number}", reason=f"it has no {lacking}"))
    if skipped:
        notify(
            f"{counted(len(skipped), 'row')} left out",
            kind="incomplete runs left out",
            count=len(skipped),
            examples=[f"{skip.path} ({skip.reason})" for skip in skipped],
        )
    optional = ("unique", "vendi") if "score" in runs else ("unique_tokens",)
    for column in optional:
        if column not in runs and table.has(column):
            values = table.numbers(column, column in _COUNTS)
            if values[is_whole].min(initial=1) > 0:
                runs[column] = values
    whole = replace(table, rows=list(compress(table.rows, is_whole)))
    numbers = np.array([row.number for row in whole.rows])
    return _checked(dict(rows_of(runs, is_whole)), numbers, table.name), whole, skipped


def _missing(table: NumberTable, law: Law, column: str) -> FewsightError:
    usable = [
        each.name for each in LAWS.values() if all(title_of(table, c) for c in (*each.inputs, each.target))
    ]
    return FewsightError(
        f"{table.name} has no column '{column}'. The {law.name} law needs {', '.join(law.inputs)} and "
        f"{law.target}. Add it{f', or choose --law {usable[0]}' if usable else ''}."
    )


def _checked(runs: dict[str, np.ndarray], numbers: np.ndarray, name: str) -> Runs:
    """Turn percentages into shares, and refuse values that are out of range."""
    if "score" in runs and len(numbers) and runs["score"].min() > 1 and runs["score"].max() <= 100:
        notify("Every score is above 1, so they are read as percentages.", kind="scores read as percentages")
        runs["score"] = runs["score"] / 100
    for column, values in runs.items():
        is_bad = (values < 0) | (values > 1) if column == "score" else values <= 0
        if is_bad.any():
            allowed = "from 0 to 1, or all be percentages" if column == "score" else "above 0"
            raise FewsightError(
                f"In row {numbers[is_bad][0]} of {name}, {column} is {values[is_bad][0]:g}. It must be "
                f"{allowed}."
            )
    return runs


def refuse_unidentifiable(law: Law, runs: Runs) -> None:
    """Raise an error if the runs are too few for ``law``, or all have one value."""
    values = runs[law.target]
    if len(values) < max(4, settings_needed(law)):
        raise FewsightError(
            f"Too few runs: {counted(len(values), 'run')} cannot identify the {len(law.free)} "
            f"parameters of the {law.name} law. Give at least {max(4, settings_needed(law))}, and "
            f"better three times as many, that differ in {', '.join(law.inputs)}."
        )
    if np.ptp(values) <= 1e-6 * np.abs(values).max():
        raise FewsightError(
            f"Every run has the {law.target} {values[0]:g}, so the {law.name} law is unidentifiable. "
            f"Add runs with other budgets or data."
        )


def extrapolation_split(
    laws: Sequence[Law], runs: Runs, most_repetitions: float, most_vendi: float
) -> tuple[np.ndarray, str]:
    """Return which runs to hold out, and a sentence that says how they were chosen.

    It is the paper's rule where that leaves enough runs on both sides, and otherwise the costliest runs.
    """
    # The compute-only baseline needs more budgets than a grid may have. The others are tested even so.
    tested = [law for law in laws if law.name != "compute"] or laws

    def is_usable(held: np.ndarray) -> bool:
        kept = rows_of(runs, ~held)
        is_enough = (can_fit(law, kept) and (~held).sum() > settings_needed(law) for law in tested)
        return held.sum() >= _FEWEST_HELD_OUT and all(is_enough)

    opening = ""
    if "unique" in runs:
        held = (repetitions(runs) > most_repetitions) | (runs.get("vendi", np.zeros(1)) > most_vendi)
        rule = f"R > {most_repetitions:g}"
        if "vendi" in runs:
            rule += f" or V > {most_vendi:g}"
        if is_usable(held):
            return held, f"The {held.sum()} runs with {rule} are held out."
        opening = f"Holding out {rule} would leave too few runs on one side. "
    cost = runs["exposures"] if "score" in runs else runs["params"] * runs["tokens"]
    held = cost >= np.quantile(cost, 0.8, method="higher")
    if is_usable(held):
        return held, f"{opening}The {held.sum()} runs with the most compute are held out."
    return np.zeros_like(held), f"{opening}There are too few runs to test extrapolation."


@dataclass(frozen=True)
class Series:
    """The runs that follow one law."""

    rows: np.ndarray
    values: Mapping[str, str]
    """What its runs have in each column that tells series apart."""

    @property
    def name(self) -> str:
        return ", ".join(f"{title} = {value or '(empty)'}" for title, value in self.values.items())


def find_series(
    table: NumberTable, runs: Runs, law: Law, titles: Sequence[str] | None, seed: int
) -> list[Series]:
    """Divide the runs into series: by the columns ``titles``, or if that is ``None``, by those found.

    ``table`` has a row for each of ``runs``.
    """
    for title in titles or ():
        if not table.has(title):
            raise FewsightError(f"{table.name} has no column '{title}' to tell series apart by.")
    found = [Series(np.arange(len(table.rows)), {})]
    dividing = filter(table.has, _ALWAYS_SERIES) if titles is None else titles
    for title in dividing:
        cells = _filled_down(table.texts(title))
        found = [part for series in found for part in _divided(series, title, cells)]
    if titles is not None:
        return found
    known = {column_key(title) for title in (*_NUMBER_TITLES, *_ALWAYS_SERIES, *_NEVER_SERIES)}
    others = {
        title: table.texts(title)
        for title in table.titles
        if title and title not in known and table.titles.count(title) == 1
    }
    return [part for series in found for part in _divided_by_evidence(series, others, runs, law, seed)]


def _filled_down(cells: list[str]) -> list[str]:
    """Repeat a name that was typed once, above a block of empty cells, for the whole block."""
    typed = [cell for cell in cells if cell]
    if not (cells and cells[0]) or len(set(typed)) < len(typed):
        return cells
    filled = cells[:1]
    for cell in cells[1:]:
        filled.append(cell or filled[-1])
    return filled


def _spelling_key(cell: str) -> str:
    """Return a key under which CIFAR-10 and cifar10 are one name, but 0.1 and 01 are not."""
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
    residuals = np.zeros(len(runs[law.target]))
    residuals[series.rows] = _residuals(law, rows_of(runs, series.rows), seed)
    p_values = [_p_of_one_law(parts, residuals, runs, law, seed) for parts in divisions]
    if min(p_values) > _LEVEL:
        return [series]
    parts = divisions[int(np.argmin(p_values))]
    return [each for part in parts for each in _divided_by_evidence(part, columns, runs, law, seed)]


def _could_be_series(parts: Sequence[Series], runs: Runs, law: Law) -> bool:
    """Return false for a column that names single runs, or an input's values, like `small`."""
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


def _residuals(law: Law, runs: Runs, seed: int) -> np.ndarray:
    problem = LawProblem(law, runs)
    return problem.residuals(problem.best(_STARTS, seed))


def _p_of_one_law(parts: Sequence[Series], residuals: np.ndarray, runs: Runs, law: Law, seed: int) -> float:
    """Return the p of Chow's F test of one law, which leaves ``residuals``, against a law for each part.

    A part with too few runs for a law of its own gets the common law, shifted to its mean.
    """
    apart = 0.0
    own_laws = 0
    shifts = 0
    for part in parts:
        own = rows_of(runs, part.rows)
        shifted = residuals[part.rows] - residuals[part.rows].mean()
        if can_fit(law, own):
            apart += min((_residuals(law, own, seed) ** 2).sum(), (shifted**2).sum())
            own_laws += 1
        else:
            apart += (shifted**2).sum()
            shifts += 1
    rows = np.concatenate([part.rows for part in parts])
    parameters = max(1, own_laws) * len(law.free) + shifts - (0 if own_laws else 1)
    added = parameters - len(law.free)
    spare = len(rows) - parameters
    # Without a floor, runs that have no noise would be divided by the optimiser's rounding.
    apart = max(apart, len(rows) * (1e-3 * LawProblem(law, rows_of(runs, rows)).spread()) ** 2)
    together = (residuals[rows] ** 2).sum()
    if spare < 1 or apart >= (1 - _LEAST_GAIN) * together:
        return 1.0
    return float(stats.f.sf((together - apart) / added / (apart / spare), added, spare))
