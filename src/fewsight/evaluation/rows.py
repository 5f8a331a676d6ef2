"""From held-out predictions to result rows and paired differences."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fewsight.core.results import Difference, ResultRow
from fewsight.evaluation.held_out import HeldOut
from fewsight.stats.intervals import Interval
from fewsight.stats.metric import Metric


@dataclass(frozen=True, eq=False)
class Scored:
    """Held-out predictions, with the names that their rows get."""

    encoder: str
    protocol: str
    dataset: str
    held_out: HeldOut
    note: str = ""
    label_fraction: float = 1.0
    baseline_y: np.ndarray | None = field(default=None, kw_only=True)
    """What the baseline is worked out on, where the held-out y merges classes that training never saw."""

    def row(self, metric: Metric, interval: Interval, **fields: Any) -> ResultRow:
        """Return the row that states ``interval`` for these predictions. ``fields`` replace the defaults."""
        y = self.held_out.y if self.baseline_y is None else self.baseline_y
        defaults = {
            "encoder": self.encoder,
            "dataset": self.dataset,
            "protocol": self.protocol,
            "metric": metric.name,
            "baseline": _defined(metric.baseline(y)),
            "n": metric.images_in(y),
            "label_fraction": self.label_fraction,
            "note": self.note,
            "higher_is_better": metric.higher_is_better,
            "shown_as": metric.shown_as,
        }
        return ResultRow(**defaults | _limits(interval) | fields)


def result_rows(
    scored: Scored, metrics: Sequence[Metric] | None = None, resamplings: int = 0, seed: int = 0
) -> list[ResultRow]:
    """Return a row for each metric, by default the target's, with its interval and baseline.

    With ``resamplings``, each row also has its standard deviation over so many bootstrap samples.
    """
    held_out = scored.held_out
    rows = []
    for metric in metrics or held_out.target.metrics_for(held_out.scores):
        if not metric.images_in(held_out.y):
            continue
        interval = held_out.own_interval(metric)
        deviation = None
        if resamplings:
            deviation = metric.deviation(held_out.records(metric), held_out.groups, resamplings, seed)
        rows.append(scored.row(metric, interval, deviation=deviation))
    return rows


def paired_differences(
    scored: Scored, reference: Scored, metrics: Sequence[Metric] | None = None
) -> list[Difference]:
    """Return ``scored`` minus ``reference`` on the same images, for each metric: by default the target's."""
    differences = []
    for metric in metrics or scored.held_out.target.metrics:
        if not metric.images_in(scored.held_out.y):
            continue
        p: float | None
        baseline = None
        if scored.held_out.is_cross_validated:
            ours = scored.held_out.estimate(metric)
            theirs = reference.held_out.estimate(metric)
            interval = ours.minus(theirs)
            p = ours.p_against(theirs)
            baseline = 0.0
        else:
            interval, p = scored.held_out.minus(reference.held_out, metric)
        row = scored.row(metric, interval, p=p, baseline=baseline, note="")
        differences.append(Difference(**row.model_dump(), reference=reference.encoder))
    return differences


def like_for_like_differences(scored: Sequence[Scored], references: Sequence[Scored]) -> list[Difference]:
    """Return each of ``scored`` minus each reference that has the same protocol and label fraction."""
    differences = []
    for each in scored:
        for reference in references:
            if (each.protocol, each.label_fraction) == (reference.protocol, reference.label_fraction):
                differences += paired_differences(each, reference)
    return differences


def _defined(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _limits(interval: Interval) -> dict[str, float | None]:
    """Return the interval as the fields of a row. Without both limits it has neither."""
    if math.isfinite(interval.low) and math.isfinite(interval.high):
        return {"value": _defined(interval.value), "low": float(interval.low), "high": float(interval.high)}
    return {"value": _defined(interval.value), "low": None, "high": None}


def strongest(results: Sequence[Scored]) -> Scored:
    """Return the one that does best in the headline metric, or the first of several that tie."""
    return max(results, key=lambda each: each.held_out.metric.gain(each.held_out.value()))
