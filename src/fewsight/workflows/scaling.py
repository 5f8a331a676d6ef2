"""``scaling``: fit scaling laws to a table of runs, and check them."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import Field

from fewsight.core.config import Config, Overrides, build_config, parse_overrides
from fewsight.core.errors import FewsightError, check_known
from fewsight.core.messages import collect_notices, notify
from fewsight.core.numbers import parse_count
from fewsight.core.run_folder import MANIFEST, RunFolder, check_available, claim
from fewsight.reporting.scaling_record import RESULT_FILE, Fit, ScalingResult
from fewsight.reporting.stored import write_record
from fewsight.stats.law_fitting import Problem, rows_of
from fewsight.stats.scaling_laws import LAWS, WITH_SEPARATE_EXPONENTS, Law, Runs, repetitions
from fewsight.workflows.scaling_fits import Fitter
from fewsight.workflows.scaling_runs import (
    can_fit,
    extrapolation_split,
    open_table,
    read_runs,
    refuse_unidentifiable,
    title_of,
)

Planned = str | Mapping[str, float]


class ScalingSettings(Config):
    separate_exponents: bool = False
    max_repetitions: float = Field(20.0, gt=0)
    max_vendi: float = Field(80.0, gt=0)
    """Runs beyond either are held out to test extrapolation."""
    published_base: bool = True
    """For ``data-constrained``: keep the published single-epoch law, or fit it to the single-epoch runs."""
    starts: int = Field(20, ge=2)
    bootstrap: int = Field(200, ge=20)


def scaling(
    runs: str | Path,
    law: str | Sequence[str] | None = None,
    *,
    predict: Planned | Sequence[Planned] | None = None,
    where: Overrides = None,
    out: str | Path | None = None,
    seed: int = 0,
    settings: Overrides = None,
) -> ScalingResult:
    """Fit scaling laws to ``runs``: a table with a row for each run, or a study's folder or ``results.csv``.

    Args:
        law: Any of ``additive``, ``effective``, ``effective-original`` and ``compute``; or of ``chinchilla``
            and ``data-constrained``. By default, those that suit the columns.
        predict: Planned runs, like ``unique=1M,exposures=50M,vendi=60``.
        where: Use only rows with these values, like ``protocol=knn``.
        out: A folder for the report and figures.
    """
    config, path = build_config(ScalingSettings, settings), Path(runs).expanduser()
    names = list(dict.fromkeys([law] if isinstance(law, str) else law or ()))
    check_known("law", names, LAWS)
    if out is not None:
        check_available(out, "scaling")
    if ((home := path if path.is_dir() else path.parent) / MANIFEST).exists():
        # Only to refuse a newer format.
        RunFolder.open(home)
    with collect_notices() as notices:
        chosen = {title: str(value) for title, value in parse_overrides(where).items()}
        table = open_table(path / "results.csv" if path.is_dir() else path, chosen)
        if not names and (title_of(table, "loss") or table.has("tokens")) and not table.has("exposures"):
            names = ["chinchilla", "data-constrained"] if table.has("unique_tokens") else ["chinchilla"]
        if not names and table.has("exposures") and not (table.has("vendi") and any(table.texts("vendi"))):
            names = ["effective-original", "compute"] if table.has("unique") else ["compute"]
            notify(
                "No run has a vendi, so the laws that need it are left out. In a study, set probe.diversity."
            )
        known = LAWS | (WITH_SEPARATE_EXPONENTS if config.separate_exponents else {})
        laws = [known[name] for name in names or ("additive", "effective", "compute")]
        if len({each.target for each in laws}) > 1:
            raise FewsightError("Laws of a score and laws of a loss need different tables. Fit them apart.")
        columns, skipped = read_runs(table, laws)
        for each in laws:
            refuse_unidentifiable(each, columns)
        laws = [_with_base(each, columns, config, seed) for each in laws]
        if "unique" in columns and (unseen := int((repetitions(columns) < 1).sum())):
            notify(f"In {unseen} runs R is below 1, so only part of their unique images was ever seen.")
        held, split = extrapolation_split(laws, columns, config.max_repetitions, config.max_vendi)
        fitter = Fitter(columns, held, _planned(predict, laws), config.starts, config.bootstrap, seed)
        fits, baseline = [fitter.fit(each) for each in laws], None
        if "score" in columns and LAWS["compute"] not in laws:
            baseline = replace(fitter, planned=[]).fit(LAWS["compute"])
        for fit in fits:
            for warning in fit.warnings:
                notify(f"Warning: {warning}")
            if fit.rivals and not fit.unidentified:
                values = "; or ".join(
                    ", ".join(f"{name} {rival[name]:.3g}" for name in fit.intervals) for rival in fit.rivals
                )
                notify(f"The {fit.law} law fits as well with {values}. The least extreme optimum is shown.")
            for forecast in (each for each in fit.predictions if each.outside):
                notify(
                    f"A planned run lies outside the fitted range of {', '.join(forecast.outside)}: it "
                    f"is a guess."
                )
    result = ScalingResult(
        fits=fits,
        baseline=baseline,
        runs={name: column.tolist() for name, column in columns.items()},
        held_out=held.tolist(),
        split=split,
        summary=_summary(fits, baseline, split),
        skipped=skipped,
        notices=notices,
    )
    if out is None:
        return result
    from fewsight.reporting.scaling_report import draw

    # The same runs may be fitted again in other ways; other runs need another folder.
    with claim(out, "scaling", {"table": hashlib.sha256(bytes(path.resolve())).hexdigest()[:16]}) as folder:
        write_record(folder.path / RESULT_FILE, result)
        return result.model_copy(update={"report": draw(folder.path)})


def _with_base(law: Law, runs: Runs, config: ScalingSettings, seed: int) -> Law:
    if not law.held:
        return law
    if config.published_base:
        notify(
            "For data-constrained, E, A, B, alpha and beta keep their published values for language "
            "models on C4. For other models or data, fit them with --set published_base=false."
        )
        return law
    once = rows_of(runs, runs["tokens"] <= runs["unique_tokens"])
    if not can_fit(LAWS["chinchilla"], once):
        raise FewsightError(
            f"Too few runs see their tokens only once ({len(once['loss'])}) to fit the single-epoch "
            f"law. Give six or more that differ in params and tokens, or leave published_base unset."
        )
    problem = Problem(LAWS["chinchilla"], once)
    notify(
        f"For data-constrained, E, A, B, alpha and beta come from the {len(once['loss'])} single-epoch "
        f"runs, held out or not."
    )
    return replace(law, held=problem.parameters(problem.best(config.starts, seed)))


def _planned(predict: Planned | Sequence[Planned] | None, laws: Sequence[Law]) -> list[dict[str, float]]:
    needed, planned = list(dict.fromkeys(name for law in laws for name in law.inputs)), []
    for each in [predict] if isinstance(predict, str | Mapping) else predict or ():
        given = parse_overrides(each.split(",") if isinstance(each, str) else each)
        if lacking := [name for name in needed if name not in given]:
            example = ",".join(f"{name}=..." for name in needed)
            raise FewsightError(
                f"A planned run lacks {' and '.join(lacking)}. Write it like --predict {example}"
            )
        planned.append({name: parse_count(f"predict {name}", value) for name, value in given.items()})
    return planned


def _summary(fits: Sequence[Fit], baseline: Fit | None, split: str) -> str:
    tested = [(fit.test.mse, fit.law, fit) for fit in fits if fit.test]
    best = min(tested)[2] if tested else min(fits, key=lambda fit: fit.agreement.mse)
    found, on = best.test or best.agreement, "held-out" if tested else "fitted"
    sentence = (
        f"On the {found.runs} {on} runs, the {best.law} law "
        f"{'does best, with' if len(fits) > 1 else 'has'} an MSE of {found.mse:.2g} (95% interval "
        f"{found.mse_low:.2g} to {found.mse_high:.2g}), against {found.baseline_mse:.2g} for always "
        f"predicting the mean"
    )
    compute = baseline or next((fit for fit in fits if fit.law == "compute" and fit is not best), None)
    if rival := compute and (compute.test if tested else compute.agreement):
        sentence += f" and {rival.mse:.2g} for compute alone"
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
