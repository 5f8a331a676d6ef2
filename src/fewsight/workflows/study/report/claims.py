"""The effects that a study names in advance, each with its interval and beside the published one."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fewsight.core.messages import counted, examples
from fewsight.reporting.tables import TextTable, metric_name
from fewsight.stats.intervals import Interval, independent_difference, mean_over_sets, t_quantile
from fewsight.workflows.study.grid import axis_value
from fewsight.workflows.study.report.means import over_seeds, remarks, shared_interval
from fewsight.workflows.study.report.wording import as_text, column_name, improvement, is_percent
from fewsight.workflows.study.result import SCORED, Claim, ClaimSpec, Row

CAPTION = (
    "The effects were named in the study's file. Their 95% intervals cover the test images and, where there "
    "are several, the seeds. They are not corrected for their number. A published effect is for the paper's "
    "own data and sizes."
)

_ByRun = dict[tuple[str, str, str], Row]
"""One score for each data seed, model seed and data set."""


class _Unmeasured(Exception):
    """The table has no one score for a side of a claim."""


def measured(spec: ClaimSpec, axes: Sequence[str], rows: Sequence[Row]) -> Claim:
    """Take the effect within each seed, average it over the data sets, and then over the seeds."""
    ours = [row for row in rows if row["experiment"] == spec.experiment and row["source"] == "ours"]
    conditions = [spec.where, spec.where | spec.minus] if spec.minus else [spec.where]
    try:
        sides = [_scores(ours, axes, where | side) for where in conditions for side in (spec.of, spec.over)]
        runs = _complete_runs(sides)
    except _Unmeasured as error:
        return Claim(text=spec.text, published=spec.published, reading=f"Not measured: {error}.")

    seeds = list(dict.fromkeys(run[:2] for run in runs))
    datasets = list(dict.fromkeys(run[2] for run in runs))
    by_dataset = []
    for dataset in datasets:
        scores = [[side[*seed, dataset] for side in sides] for seed in seeds]
        effects = [_effect(each, axes, len(seeds)) for each in scores]
        share = np.mean([row["drawn_share"] or 1 for each in scores for row in each])
        by_dataset.append(_narrowed_by_draws(effects, float(share)))
    by_seed = [mean_over_sets(effects) for effects in zip(*by_dataset, strict=True)]

    used = [side[run] for side in sides for run in runs]
    first = used[0]
    scale = 100 if is_percent(first) else 1
    value, *ends = (scale * improvement(first, number) for number in over_seeds(by_seed))
    effect = Interval(value, min(ends), max(ends))
    cautions = dict.fromkeys(remark for row in used for remark in remarks(row))
    return Claim(
        text=spec.text,
        published=spec.published,
        **effect._asdict(),
        unit=f"points of {metric_name(first['metric'])}"
        if is_percent(first)
        else metric_name(first["metric"]),
        dataset=examples(datasets, 6),
        seeds=len(seeds),
        reading=_reading(effect, spec.published, len(seeds), list(cautions)),
    )


def _scores(rows: Sequence[Row], axes: Sequence[str], rule: Mapping[str, Any]) -> _ByRun:
    """Return the scores that fit a rule. Unless it says otherwise, they are those at the end of training."""
    wanted = {"point": "end", "part": "task"} | {name: axis_value(value) for name, value in rule.items()}
    found = [
        row
        for row in rows
        if row["value"] is not None and all(as_text(row[name]) == text for name, text in wanted.items())
    ]
    found = [row for row in found if row["encoder"] == "trained"] or found
    if not found:
        for name, text in wanted.items():
            present = sorted({as_text(row[name]) for row in rows if row["value"] is not None} - {""})
            if present and text not in present:
                raise _Unmeasured(f"no score has {name} = {text}, only {examples(present, 6)}")
        raise _Unmeasured(f"no score has {', '.join(f'{name} = {wanted[name]}' for name in rule)}")
    by_run: _ByRun = {}
    for row in found:
        other = by_run.setdefault((row["data_seed"], row["model_seed"], row["dataset"]), row)
        if differing := [name for name in (*axes, *SCORED) if row[name] != other[name]]:
            raise _Unmeasured(f"several scores fit. Name the {column_name(differing[0])} in where")
    return by_run


def _complete_runs(sides: Sequence[_ByRun]) -> list[tuple[str, str, str]]:
    """Return the runs of those seeds that have every score, so that each mean is over the same data sets."""
    shared = [run for run in sides[0] if all(run in side for side in sides)]
    datasets = {run[2] for side in sides for run in side}
    runs = [run for run in shared if all((*run[:2], dataset) in shared for dataset in datasets)]
    if not runs:
        raise _Unmeasured("no seed has all of its scores")
    if len({side[run]["metric"] for side in sides for run in runs}) > 1:
        raise _Unmeasured("its scores are in different metrics")
    return runs


def _effect(scores: Sequence[Row], axes: Sequence[str], seeds: int) -> Interval:
    """Return the difference of two scores, less that of the next two if there are four."""
    first = _difference(scores[0], scores[1], axes, seeds)
    return (
        independent_difference(first, _difference(scores[2], scores[3], axes, seeds)) if scores[2:] else first
    )


def _narrowed_by_draws(effects: list[Interval], share: float) -> list[Interval]:
    """Bound the luck of a pool by how the effect varies over draws, which each take ``share`` of it.

    That is paired, as all sides of an effect have the same draw. By the finite population correction, the
    pool's variance is the draws' times share / (1 - share).
    """
    values = [effect.value for effect in effects]
    if share >= 1 or not np.ptp(values):
        return effects
    reach = t_quantile(len(values) - 1) * np.std(values, ddof=1) * np.sqrt(share / (1 - share))
    return [effect.within((effect.value - reach, effect.value + reach)) for effect in effects]


def _difference(ours: Row, theirs: Row, axes: Sequence[str], seeds: int) -> Interval:
    """Return one score minus another: paired on the test images if either is the other's ``versus``."""
    if _is_reference(theirs, ours, axes):
        return Interval(ours["gain"], ours["gain_low"], ours["gain_high"])
    if _is_reference(ours, theirs, axes):
        return Interval(-theirs["gain"], -theirs["gain_high"], -theirs["gain_low"])
    return independent_difference(shared_interval(ours, seeds), shared_interval(theirs, seeds))


def _is_reference(reference: Row, row: Row, axes: Sequence[str]) -> bool:
    differences = " ".join(f"{axis}={reference[axis]}" for axis in axes if reference[axis] != row[axis])
    is_scored_alike = all(reference[name] == row[name] for name in SCORED if name not in axes)
    return row["gain"] is not None and is_scored_alike and row["versus"] == differences


def _reading(effect: Interval, published: float | None, seeds: int, cautions: Sequence[str]) -> str:
    verdict = "Shown" if effect.low > 0 else "The reverse is shown" if effect.high < 0 else "Not shown"
    sentences = [f"{verdict}." if seeds > 1 else f"{verdict} for this one seed, whose luck is not covered."]
    if published is not None and effect.low <= published <= effect.high:
        sentences.append("The published effect is in the interval.")
    elif published is not None:
        sentences.append(f"The published effect is {'smaller' if published < effect.low else 'larger'}.")
    if cautions:
        sentences.append(f"Some of its scores are marked: {', '.join(cautions)}.")
    return " ".join(sentences)


def claims_table(claims: Sequence[Claim]) -> TextTable:
    """Tabulate each effect beside the published one."""
    header = ["claim", "published", "here", "what that shows", "measured"]
    rows = []
    for claim in claims:
        form = "+.1f" if claim.unit.startswith("points") else "+.3g"
        published = "" if claim.published is None else f"{claim.published:{form}}"
        if claim.value is None:
            rows.append([claim.text, published, "", claim.reading, ""])
            continue
        here = f"{claim.value:{form}} ({claim.low:{form}} to {claim.high:{form}})"
        how = f"in {claim.unit} on {claim.dataset}, {counted(claim.seeds, 'seed')}"
        rows.append([claim.text, published, here, claim.reading, how])
    if any(row[1] for row in rows):
        return TextTable(header, rows)
    return TextTable([header[0], *header[2:]], [[row[0], *row[2:]] for row in rows])
