"""The table of runs that ``scaling`` fits, and which of them are held out."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify
from fewsight.core.results import Skipped
from fewsight.core.wording import counted, examples
from fewsight.data.tables.number_table import NumberTable
from fewsight.workflows.scaling.fitting import rows_of, settings_of
from fewsight.workflows.scaling.laws import LAWS, Law, Runs, repetitions

_TITLES = {"score": ("score", "value"), "loss": ("loss", "val_loss")}
_COUNTS = ("unique", "exposures", "params", "tokens", "unique_tokens")
NUMBER_TITLES = (*_COUNTS, "vendi", *_TITLES["score"], *_TITLES["loss"])
_FEWEST_HELD_OUT, _SPARE_SETTINGS = 3, 1


def open_table(path: Path, where: Mapping[str, str]) -> NumberTable:
    if not path.is_file():
        raise FewsightError(
            f"{path} is not a file. Name a table with a row for each run, such as a study's results.csv."
        )
    table = NumberTable.read(path, NUMBER_TITLES)
    if table.has("headline"):
        table = _finished_runs(table, where)
    for title, value in where.items():
        if not table.has(title):
            raise FewsightError(f"{table.name} has no column '{title}' to choose rows by.")
        values, table = sorted(set(table.texts(title))), table.where(title, value)
        if not table.rows:
            raise FewsightError(
                f"No row of {table.name} has {title} = '{value}'. It has {examples(values, 8)}."
            )
    return table


def _finished_runs(table: NumberTable, where: Mapping[str, str]) -> NumberTable:
    """A study's table has many scores for each run. Its headline stands for it, unless another is named."""
    asked = {title.casefold() for title in where}
    if not asked & {"dataset", "protocol", "part", "label_fraction", "point", "headline"}:
        return table.where("headline", "true")
    table = table if "encoder" in asked else table.where("encoder", "trained")
    scores = zip(
        *map(table.texts, ("cell", "point", "dataset", "protocol", "metric", "label_fraction")), strict=True
    )
    # A checkpoint has not had its decay, and a cell that two experiments share is one run.
    rows = {
        (*score, experiment if "experiment" in asked else ""): row
        for score, experiment, row in zip(scores, table.texts("experiment"), table.rows, strict=True)
        if "point" in asked or score[1] == "end" or score[1].startswith("branch-")
    }
    return replace(table, rows=list(rows.values()))


def title_of(table: NumberTable, column: str) -> str | None:
    return next(filter(table.has, _TITLES.get(column, [column])), None)


def read_runs(table: NumberTable, laws: Sequence[Law]) -> tuple[Runs, NumberTable, list[Skipped]]:
    """The columns that these laws need, the rows that have them all, and the rows that do not.

    Any other columns that the figures can use come too, if they are whole.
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
    for column in ("unique", "vendi") if "score" in runs else ("unique_tokens",):
        if (
            column not in runs
            and table.has(column)
            and (extra := table.numbers(column, column in _COUNTS))[is_whole].min(initial=1) > 0
        ):
            runs[column] = extra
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


def settings_needed(law: Law) -> int:
    return len(law.free) + _SPARE_SETTINGS


def can_fit(law: Law, runs: Runs) -> bool:
    return len(runs[law.target]) > 0 and settings_of(law, runs).max() + 1 >= settings_needed(law)


def refuse_unidentifiable(law: Law, runs: Runs) -> None:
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
    """[n] bool, and how it was chosen: the paper's rule where it can be used, or else the costliest runs."""

    # A grid has few budgets, and the baseline's want of them should not keep the others from being tested.
    rivals = [law for law in laws if law.name != "compute"] or laws

    def is_usable(held: np.ndarray) -> bool:
        kept = rows_of(runs, ~held)
        is_enough = (can_fit(law, kept) and (~held).sum() > settings_needed(law) for law in rivals)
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
    if is_usable(held := cost >= np.quantile(cost, 0.8, method="higher")):
        return held, f"{opening}The {held.sum()} runs with the most compute are held out."
    return np.zeros_like(held), f"{opening}There are too few runs to test extrapolation."
