"""``scaling``: fit scaling laws to a table of runs, and check them."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import Field

from fewsight.core.config import Config, Overrides, build_config, parse_overrides
from fewsight.core.errors import FewsightError, check_known
from fewsight.core.messages import collect_notices, notify
from fewsight.core.numbers import parse_count
from fewsight.core.records import write_record
from fewsight.core.results import Skipped
from fewsight.core.run_folder import MANIFEST, RunFolder, check_available, claim
from fewsight.data.tables.number_table import NumberTable
from fewsight.workflows.scaling.fitting import Fitter, LawProblem, can_fit, settings_needed
from fewsight.workflows.scaling.laws import (
    C4_CONSTANTS,
    LAWS,
    WITH_SEPARATE_EXPONENTS,
    Law,
    Parameters,
    Runs,
    repetitions,
    rows_of,
)
from fewsight.workflows.scaling.result import RESULT_FILE, Fit, ScalingResult, SeriesResult
from fewsight.workflows.scaling.runs import (
    Series,
    extrapolation_split,
    find_series,
    open_table,
    read_runs,
    refuse_unidentifiable,
    title_of,
)

# The published constants miss the published runs by 7.6%, with 2.4 times the objective of a free fit.
_LARGEST_USUAL_MISS = 0.1
_LARGEST_OBJECTIVE_RATIO = 3.0

Planned = str | Mapping[str, float]


class ScalingSettings(Config):
    """The keys that ``scaling`` takes through ``--set``."""

    separate_exponents: bool = False
    max_repetitions: float = Field(20.0, gt=0)
    max_vendi: float = Field(80.0, gt=0)
    """Runs beyond either are held out to test extrapolation."""
    published_base: bool | None = None
    """Whether ``data-constrained`` keeps the published constants. Unset: only if the runs follow them."""
    series: tuple[str, ...] | None = None
    """The columns that tell series apart. Unset, they are found."""
    starts: int = Field(20, ge=2)
    bootstrap: int = Field(200, ge=20)


def scaling(
    runs: str | Path,
    law: str | Sequence[str] | None = None,
    *,
    predict: Planned | Sequence[Planned] | None = None,
    where: Overrides = None,
    encoding: str | None = None,
    out: str | Path | None = None,
    seed: int = 0,
    settings: Overrides = None,
) -> ScalingResult:
    """Fit scaling laws to ``runs``: a table with a row for each run, or a study's folder or ``results.csv``.

    Series of runs, such as those of two data sets, are fitted apart.

    Args:
        law: Any of ``additive``, ``effective``, ``effective-original`` and ``compute``; or of ``chinchilla``
            and ``data-constrained``. By default, those that suit the columns.
        predict: Planned runs, like ``unique=1M,exposures=50M,vendi=60``.
        where: Use only rows with these values, like ``protocol=knn``.
        encoding: The table's text encoding, where the guess is wrong.
        out: A folder for the report and figures.
    """
    config = build_config(ScalingSettings, settings)
    path = Path(runs).expanduser()
    names = list(dict.fromkeys([law] if isinstance(law, str) else law or ()))
    check_known("law", names, LAWS)
    if out is not None:
        check_available(out, "scaling")
    home = path if path.is_dir() else path.parent
    if (home / MANIFEST).exists():
        # Opening the folder refuses a newer format.
        RunFolder.open(home)
    with collect_notices() as notices:
        chosen = {title: str(value) for title, value in parse_overrides(where).items()}
        table = open_table(path / "results.csv" if path.is_dir() else path, chosen, encoding)
        laws = _laws(names, table, config)
        columns, table, skipped = read_runs(table, laws)
        planned = _planned(predict, laws)
        # Under a law with fewer inputs, the effect of one that it lacks could pass for a series.
        fullest = max(laws, key=lambda each: len(each.inputs))
        every_series = find_series(table, columns, fullest, config.series, seed)
        if len(every_series) == 1:
            result = _fitted(columns, "", laws, planned, config, seed)
        else:
            result = _fitted_apart(every_series, columns, table, laws, planned, config, seed)
    result = result.model_copy(update={"skipped": [*skipped, *result.skipped], "notices": notices})
    if out is None:
        return result
    from fewsight.workflows.scaling.report import draw

    # The same runs may be fitted again in other ways; other runs need another folder.
    with claim(out, "scaling", {"table": hashlib.sha256(bytes(path.resolve())).hexdigest()[:16]}) as folder:
        write_record(folder.path / RESULT_FILE, result)
        return result.model_copy(update={"report": draw(folder.path)})


def _laws(names: Sequence[str], table: NumberTable, config: ScalingSettings) -> list[Law]:
    """Return the laws that were named, or else those that suit the table's columns."""
    if not names and (title_of(table, "loss") or table.has("tokens")) and not table.has("exposures"):
        names = ["chinchilla", "data-constrained"] if table.has("unique_tokens") else ["chinchilla"]
    if not names and table.has("exposures") and not (table.has("vendi") and any(table.texts("vendi"))):
        names = ["effective-original", "compute"] if table.has("unique") else ["compute"]
        notify(
            "No run has a vendi, so the laws that need it are left out. In a study, set probe.diversity.",
            kind="laws of diversity left out",
        )
    known = LAWS | (WITH_SEPARATE_EXPONENTS if config.separate_exponents else {})
    laws = [known[name] for name in names or ("additive", "effective", "compute")]
    if len({each.target for each in laws}) > 1:
        raise FewsightError("Laws of a score and laws of a loss need different tables. Fit them apart.")
    return laws


def _fitted_apart(
    every_series: Sequence[Series],
    runs: Runs,
    table: NumberTable,
    laws: Sequence[Law],
    planned: Sequence[Parameters],
    config: ScalingSettings,
    seed: int,
) -> ScalingResult:
    """Fit each series. One that has too few runs is left out, and does not stop the others."""
    notify(
        f"The table holds {len(every_series)} series of runs, and each is fitted apart",
        kind="series fitted apart",
        count=len(every_series),
        examples=[series.name for series in every_series],
    )
    fits = []
    described = []
    held_out = []
    rows: list[int] = []
    skipped = []
    refusals = []
    for series in every_series:
        try:
            part = _fitted(rows_of(runs, series.rows), series.name, laws, planned, config, seed)
        except FewsightError as error:
            refusals.append(f"The runs with {series.name} cannot be fitted. {error}")
            notify(refusals[-1], kind="series left out")
            reason = f"the runs with {series.name} cannot be fitted"
            skipped += [Skipped(path=f"row {table.rows[row].number}", reason=reason) for row in series.rows]
            continue
        places = list(range(len(rows), len(rows) + len(series.rows)))
        described.append(
            SeriesResult(
                name=series.name, rows=places, baseline=part.baseline, split=part.split, summary=part.summary
            )
        )
        fits += part.fits
        held_out += part.held_out
        rows += series.rows.tolist()
    if not described:
        raise FewsightError(f"{refusals[0]} If all runs do follow one law, say so with --set series=[].")
    return ScalingResult(
        fits=fits,
        baseline=None,
        series=tuple(described),
        runs={name: column[rows].tolist() for name, column in runs.items()},
        held_out=held_out,
        split=" ".join(f"For {series.name}: {series.split}" for series in described),
        summary=" ".join(f"For {series.name}: {series.summary}" for series in described),
        skipped=skipped,
    )


def _fitted(
    runs: Runs,
    series: str,
    laws: Sequence[Law],
    planned: Sequence[Parameters],
    config: ScalingSettings,
    seed: int,
) -> ScalingResult:
    """Fit the laws to one series, whose name is empty if it is the whole table."""
    opening = f"For {series}: " if series else ""
    laws = [_with_base(law, runs, config, seed, opening) for law in laws]
    for law in laws:
        refuse_unidentifiable(law, runs)
    if "unique" in runs and (unseen := int((repetitions(runs) < 1).sum())):
        notify(
            f"{opening}In {unseen} runs R is below 1, so only part of their unique images was ever seen.",
            kind="runs of less than one pass",
            count=unseen,
        )
    held, split = extrapolation_split(laws, runs, config.max_repetitions, config.max_vendi)
    fitter = Fitter(runs, held, planned, config.starts, config.bootstrap, seed, series)
    fits = [fitter.fit(law) for law in laws]
    baseline = None
    if "score" in runs and LAWS["compute"] not in laws:
        baseline = replace(fitter, planned=[]).fit(LAWS["compute"])
    for fit in fits:
        _notify_of_doubts(fit, opening)
    return ScalingResult(
        fits=fits,
        baseline=baseline,
        runs={name: column.tolist() for name, column in runs.items()},
        held_out=held.tolist(),
        split=split,
        summary=_summary(fits, baseline, split),
        skipped=[],
    )


def _notify_of_doubts(fit: Fit, opening: str) -> None:
    for warning in fit.warnings:
        notify(f"{opening}Warning: {warning}", kind="doubtful scaling law")
    if fit.rivals and not fit.unidentified:
        values = "; or ".join(
            ", ".join(f"{name} {rival[name]:.3g}" for name in fit.intervals) for rival in fit.rivals
        )
        notify(
            f"{opening}The {fit.law} law fits as well with {values}. The least extreme optimum is shown.",
            kind="several optima",
        )
    for forecast in fit.predictions:
        if forecast.outside:
            notify(
                f"{opening}A planned run lies outside the fitted range of {', '.join(forecast.outside)}: "
                "it is a guess.",
                kind="forecast outside the fitted range",
            )


def _with_base(law: Law, runs: Runs, config: ScalingSettings, seed: int, opening: str) -> Law:
    """Fix the data-constrained law's published constants, if that is asked or the runs follow them."""
    if law.name != "data-constrained" or config.published_base is False:
        return law
    published = replace(law, held=C4_CONSTANTS)
    if config.published_base is None and not _follows(published, law, runs, config.starts, seed):
        return law
    notify(
        f"{opening}For data-constrained, E, A, B, alpha and beta keep their published values for language "
        f"models on C4{'' if config.published_base else ', which these runs follow'}. "
        "--set published_base=false fits them too.",
        kind="published constants kept",
    )
    return published


def _follows(published: Law, free: Law, runs: Runs, starts: int, seed: int) -> bool:
    """Return whether the published constants suit these runs about as well as the published runs."""
    if not can_fit(free, runs):
        raise FewsightError(
            f"Too few runs to fit the {len(free.free)} parameters of the data-constrained law. Give at least "
            f"{settings_needed(free)} that differ in {', '.join(free.inputs)}. If these are language models "
            "trained on C4, --set published_base=true keeps the published constants and fits only two."
        )
    held = LawProblem(published, runs)
    own = LawProblem(free, runs)
    point = held.best(starts, seed)
    if np.median(np.abs(held.residuals(point))) > _LARGEST_USUAL_MISS:
        return False
    return held.objective(point) <= _LARGEST_OBJECTIVE_RATIO * own.objective(own.best(starts, seed))


def _planned(predict: Planned | Sequence[Planned] | None, laws: Sequence[Law]) -> list[dict[str, float]]:
    """Parse the planned runs, and check that each has every input of the laws."""
    needed = list(dict.fromkeys(name for law in laws for name in law.inputs))
    if isinstance(predict, str | Mapping):
        predict = [predict]
    planned = []
    for each in predict or ():
        given = parse_overrides(each.split(",") if isinstance(each, str) else each)
        if lacking := [name for name in needed if name not in given]:
            example = ",".join(f"{name}=..." for name in needed)
            raise FewsightError(
                f"A planned run lacks {' and '.join(lacking)}. Write it like --predict {example}"
            )
        planned.append({name: parse_count(f"predict {name}", value) for name, value in given.items()})
    return planned


def _summary(fits: Sequence[Fit], baseline: Fit | None, split: str) -> str:
    """Say which law predicts best, and by how much it beats the baselines."""
    tested = [(fit.test.mse, fit.law, fit) for fit in fits if fit.test]
    best = min(tested)[2] if tested else min(fits, key=lambda fit: fit.agreement.mse)
    found = best.test or best.agreement
    on = "held-out" if tested else "fitted"
    sentence = (
        f"On the {found.runs} {on} runs, the {best.law} law "
        f"{'does best, with' if len(fits) > 1 else 'has'} an MSE of {found.mse:.2g} (95% interval "
        f"{found.mse_low:.2g} to {found.mse_high:.2g}), against {found.baseline_mse:.2g} for always "
        f"predicting the mean"
    )
    compute = baseline or next((fit for fit in fits if fit.law == "compute" and fit is not best), None)
    by_compute = compute and (compute.test if tested else compute.agreement)
    if by_compute:
        sentence += f" and {by_compute.mse:.2g} for compute alone"
    cautions = [] if tested else [split]
    if compute and tested and not compute.test:
        cautions.append(
            f"Over all runs its MSE is {best.agreement.mse:.2g}, against {compute.agreement.mse:.2g} for "
            "compute alone."
        )
    if best.unidentified:
        cautions.append(f"The runs do not identify its {', '.join(best.unidentified)}.")
    if found.mse_high >= found.baseline_mse:
        cautions.append("It is not shown to beat the mean.")
    return " ".join([f"{sentence}.", *cautions])
