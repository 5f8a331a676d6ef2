"""From margins to the result rows of ``sensitivity``."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fewsight.core.results import Difference, ResultRow
from fewsight.probes.margins import Margins
from fewsight.stats.intervals import accuracy_interval
from fewsight.stats.jackknife import jackknife_interval
from fewsight.stats.permutation import holm

_UNDEFINED = {"value": None, "low": None, "high": None}


def margin_rows(margins: Margins, units: np.ndarray, **names: Any) -> tuple[list[ResultRow], Difference]:
    """The edit's rows, each with the sham's value as its baseline, and the edit less the sham.

    ``units`` [k, sources] are those that went into each copy, its own first.
    """
    drop, sham_drop = margins.clean - margins.edited, margins.clean - margins.sham
    everything = np.ones(len(units), dtype=bool)

    def scaled(drops: np.ndarray) -> Callable[[np.ndarray], float]:
        # Logits have no common scale across encoders; the spread of the clean margins gives one.
        return lambda kept: (
            float(drops[kept].mean() / spread) if (spread := margins.clean[kept].std()) > 1e-9 else np.nan
        )

    def estimated(statistic: Callable[[np.ndarray], float]) -> tuple[dict[str, Any], float | None]:
        if found := jackknife_interval(statistic, units):
            return found[0]._asdict() | {"n": len(units)}, found[1]
        value = _defined(statistic(everything))
        return _UNDEFINED | {"value": value, "n": len(units), "note": "too few images for an interval"}, None

    right = margins.clean > 0
    flips: dict[str, Any] = _UNDEFINED | {"note": "no original was classified rightly"}
    if right.any():
        flips = accuracy_interval(margins.edited[right] <= 0, units[right, 0])._asdict()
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
