"""How far an edit moves images towards another class, under a probe that never saw their originals."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fewsight.core.results import Difference, ResultRow
from fewsight.evaluation.ranking import Comparison
from fewsight.heads.base import Head, LabelledFeatures
from fewsight.stats.intervals import accuracy_interval, jackknife_interval
from fewsight.stats.permutation import holm
from fewsight.workflows.sensitivity.copies import EditedCopies


@dataclass(frozen=True)
class Margins:
    """For each of k edited images, its own class's logit less the strongest other. Positive is right."""

    clean: np.ndarray
    edited: np.ndarray
    sham: np.ndarray


def held_out_margins(
    probe: Head, comparison: Comparison, originals: np.ndarray, copies: EditedCopies, versions: np.ndarray
) -> Margins:
    """Score each copy with the probe, fitted on the fold that holds the copy's original out.

    Args:
        originals: [n, D] the features of every original.
        versions: [3, k, D] those of the clean, the edited and the sham copies.
    """
    labelled = LabelledFeatures(originals, comparison.y, comparison.groups)
    margins = np.full(versions.shape[:2], np.nan)
    for train, test in copies.folds:
        is_held_out = np.isin(copies.rows, test)
        if not is_held_out.any():
            continue
        fitted = probe.fit(labelled.subset(train), comparison.target, comparison.seed)
        logits = np.stack([fitted.scores(features[is_held_out]) for features in versions])
        is_own_class = comparison.y[copies.rows[is_held_out], None] == np.arange(logits.shape[-1])
        own = (logits * is_own_class).sum(-1)
        strongest_other = np.where(is_own_class, -np.inf, logits).max(-1)
        margins[:, is_held_out] = own - strongest_other
    return Margins(*margins)


def margin_rows(
    margins: Margins, groups: np.ndarray, *, encoder: str, dataset: str, edit: str
) -> tuple[list[ResultRow], Difference]:
    """Return the edit's rows, each with the sham's value as its baseline, and the edit less the sham.

    Args:
        groups: [k, sources] the groups of the originals that went into each copy, its own first.
    """
    names: dict[str, Any] = {"encoder": encoder, "dataset": dataset, "protocol": edit}
    in_logits = names | {"shown_as": "number"}
    drops = margins.clean - margins.edited
    sham_drops = margins.clean - margins.sham

    def scaled_mean(values: np.ndarray, kept: np.ndarray) -> float:
        # Logits have no common scale across encoders; the spread of the clean margins gives one.
        spread = margins.clean[kept].std()
        return float(values[kept].mean() / spread) if spread > 1e-9 else np.nan

    mean_drop, _ = _jackknife(lambda kept: float(drops[kept].mean()), groups)
    if "note" not in mean_drop:
        mean_drop["note"] = f"standard deviation {drops.std(ddof=1):.3g}"
    scaled_drop, _ = _jackknife(partial(scaled_mean, drops), groups)
    scaled_sham_drop = _finite_or_none(scaled_mean(sham_drops, np.ones(len(groups), dtype=bool)))
    rows = [
        ResultRow(**in_logits, **mean_drop, metric="margin_drop", baseline=float(sham_drops.mean())),
        ResultRow(**in_logits, **scaled_drop, metric="scaled_margin_drop", baseline=scaled_sham_drop),
        ResultRow(**names, **_reclassification(margins, groups[:, 0]), metric="reclassification_rate"),
    ]
    beyond_sham, p = _jackknife(partial(scaled_mean, drops - sham_drops), groups)
    difference = Difference(
        **in_logits, **beyond_sham, metric="scaled_margin_drop", reference="sham", baseline=0.0, p=p
    )
    return rows, difference


def with_adjusted_p(differences: Sequence[Difference]) -> list[Difference]:
    """Apply Holm's correction over every encoder and edit that could be tested."""
    tested = [index for index, row in enumerate(differences) if row.p is not None]
    adjusted = holm(np.array([differences[index].p for index in tested]))
    rows = list(differences)
    for index, p in zip(tested, adjusted.tolist(), strict=True):
        rows[index] = rows[index].model_copy(update={"p_adjusted": p})
    return rows


def _jackknife(
    statistic: Callable[[np.ndarray], float], groups: np.ndarray
) -> tuple[dict[str, Any], float | None]:
    """Return a row's fields for ``statistic``, a function of the copies kept, and its p against zero."""
    found = jackknife_interval(statistic, groups)
    if found is not None:
        interval, p = found
        return interval._asdict() | {"n": len(groups)}, p
    value = _finite_or_none(statistic(np.ones(len(groups), dtype=bool)))
    fields = {"value": value, "low": None, "high": None, "n": len(groups)}
    return fields | {"note": "too few images for an interval"}, None


def _reclassification(margins: Margins, groups: np.ndarray) -> dict[str, Any]:
    """Return a row's fields for the share of rightly classified images that the edit makes wrong."""
    was_right = margins.clean > 0
    if not was_right.any():
        return {
            "value": None,
            "low": None,
            "high": None,
            "n": 0,
            "note": "no original was classified rightly",
        }
    interval = accuracy_interval(margins.edited[was_right] <= 0, groups[was_right])
    by_sham = float((margins.sham[was_right] <= 0).mean())
    return interval._asdict() | {"n": int(was_right.sum()), "baseline": by_sham}


def _finite_or_none(value: float) -> float | None:
    return value if np.isfinite(value) else None
