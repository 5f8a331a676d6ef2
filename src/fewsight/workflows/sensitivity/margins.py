"""How far an edit moves an image towards another class, under a probe that never saw the original.

From margins to the result rows of ``sensitivity``.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fewsight.core.results import Difference, ResultRow
from fewsight.data.folds import Fold
from fewsight.evaluation.cross_validation import Representation
from fewsight.evaluation.task import Task
from fewsight.heads.batched.logistic import logistic_logits
from fewsight.stats.intervals import accuracy_interval, jackknife_interval
from fewsight.stats.permutation import holm


@dataclass(frozen=True)
class Margins:
    """[k] for each edited image: its own class's logit less the strongest other. Positive is right."""

    clean: np.ndarray
    edited: np.ndarray
    sham: np.ndarray


def held_out_margins(
    originals: Representation,
    rows: np.ndarray,
    versions: Sequence[np.ndarray],
    task: Task,
    folds: Sequence[Fold],
    c: float,
) -> Margins:
    """``versions`` holds the clean, edited and sham features [k, D] of the originals at ``rows`` [k]."""
    joined = Representation(np.concatenate([originals.features, *versions]), originals.needs_references)
    margins = np.full((len(versions), len(rows)), np.nan)
    places = len(task.labels) + np.arange(margins.size).reshape(margins.shape)
    for train, test in folds:
        if (here := np.isin(rows, test)).any():
            span = joined.span(Fold(train, places[:, here].ravel()), task.labels[train], task.classes)
            logits = logistic_logits(span, task.labels[train, None], task.classes, c)
            logits = logits.reshape(len(versions), here.sum(), task.classes)
            own = task.labels[rows[here], None] == np.arange(task.classes)
            margins[:, here] = (logits * own).sum(-1) - np.where(own, -np.inf, logits).max(-1)
    return Margins(*margins)


_UNDEFINED = {"value": None, "low": None, "high": None}


def margin_rows(margins: Margins, groups: np.ndarray, **names: Any) -> tuple[list[ResultRow], Difference]:
    """The edit's rows, each with the sham's value as its baseline, and the edit less the sham.

    ``groups`` [k, sources] are those that went into each copy, its own first.
    """
    drop, sham_drop = margins.clean - margins.edited, margins.clean - margins.sham
    everything = np.ones(len(groups), dtype=bool)

    def scaled(drops: np.ndarray) -> Callable[[np.ndarray], float]:
        # Logits have no common scale across encoders; the spread of the clean margins gives one.
        return lambda kept: (
            float(drops[kept].mean() / spread) if (spread := margins.clean[kept].std()) > 1e-9 else np.nan
        )

    def estimated(statistic: Callable[[np.ndarray], float]) -> tuple[dict[str, Any], float | None]:
        if found := jackknife_interval(statistic, groups):
            return found[0]._asdict() | {"n": len(groups)}, found[1]
        value = _defined(statistic(everything))
        return _UNDEFINED | {"value": value, "n": len(groups), "note": "too few images for an interval"}, None

    right = margins.clean > 0
    flips: dict[str, Any] = _UNDEFINED | {"note": "no original was classified rightly"}
    if right.any():
        flips = accuracy_interval(margins.edited[right] <= 0, groups[right, 0])._asdict()
        flips["baseline"] = float((margins.sham[right] <= 0).mean())
    plain = estimated(lambda kept: float(drop[kept].mean()))[0]
    plain["note"] = plain.get("note") or f"standard deviation {drop.std(ddof=1):.3g}"
    rows = [
        ResultRow(**names, **plain, metric="margin_drop", baseline=float(sham_drop.mean())),
        ResultRow(
            **names,
            **estimated(scaled(drop))[0],
            metric="scaled_margin_drop",
            baseline=_defined(scaled(sham_drop)(everything)),
        ),
        ResultRow(**names, **flips, metric="reclassification_rate", n=int(right.sum())),
    ]
    beyond, p = estimated(scaled(drop - sham_drop))
    return rows, Difference(
        **names, **beyond, metric="scaled_margin_drop", reference="sham", baseline=0.0, p=p
    )


def _defined(value: float) -> float | None:
    return value if np.isfinite(value) else None


def with_adjusted_p(differences: Sequence[Difference]) -> list[Difference]:
    """Holm's correction over every encoder and edit."""
    adjusted = iter(holm(np.array([row.p for row in differences if row.p is not None])).tolist())
    return [
        row if row.p is None else row.model_copy(update={"p_adjusted": next(adjusted)}) for row in differences
    ]
