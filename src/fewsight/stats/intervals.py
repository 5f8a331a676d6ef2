"""95% intervals for an accuracy and for a paired difference of accuracies.

Images of one unit (a group, or duplicates) are not independent, so units are what is sampled.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

_Z = float(special.ndtri(0.975))
_SIGN_FLIPS = 9999


class Interval(NamedTuple):
    value: float
    low: float
    high: float


def _by_unit(values: np.ndarray, groups: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Each unit's total and size."""
    ids = np.arange(len(values)) if groups is None else np.unique(groups, return_inverse=True)[1]
    return np.bincount(ids, weights=values), np.bincount(ids).astype(float)


def _effective_size(totals: np.ndarray, sizes: np.ndarray) -> float:
    """The number of independent images that would give the same precision (Korn and Graubard)."""
    images, groups = sizes.sum(), len(sizes)
    if groups == images or groups == 1:
        return float(groups)
    # One all-right and one all-wrong unit are added: a few units that happen to agree would
    # otherwise pass for a great many independent images.
    typical = images / groups
    totals, sizes = np.append(totals, [typical, 0]), np.append(sizes, [typical, typical])
    rate = totals.sum() / sizes.sum()
    design_effect = ((totals - rate * sizes) ** 2).sum() / (sizes.sum() * rate * (1 - rate))
    return float(images / max(1.0, design_effect) * (_Z / special.stdtrit(groups + 1, 0.975)) ** 2)


def accuracy_interval(correct: np.ndarray, groups: np.ndarray | None = None) -> Interval:
    """The mean of ``correct`` [n], with Wilson's interval at the effective sample size."""
    rate = float(np.mean(correct))
    n = _effective_size(*_by_unit(np.asarray(correct, dtype=float), groups))
    centre = (rate + _Z**2 / (2 * n)) / (1 + _Z**2 / n)
    half = _Z / (1 + _Z**2 / n) * float(np.sqrt(rate * (1 - rate) / n + _Z**2 / (4 * n**2)))
    return Interval(rate, min(rate, max(0.0, centre - half)), max(rate, min(1.0, centre + half)))


def paired_difference(
    correct: np.ndarray, reference: np.ndarray, groups: np.ndarray | None = None, is_tested: bool = True
) -> tuple[Interval, float]:
    """Accuracy minus the reference's on the same images, and a two-sided p-value: 1 if not tested.

    The interval is Bonett and Price's, over units: one unit won and one lost are added, so it never
    has zero width. The test flips the signs of whole units, which for single images is McNemar's.
    """
    gains = np.asarray(correct, dtype=float) - np.asarray(reference, dtype=float)
    totals, sizes = _by_unit(gains, groups)
    typical = sizes.mean()
    padded, padded_sizes = np.append(totals, [typical, -typical]), np.append(sizes, [typical, typical])
    centre = padded.sum() / padded_sizes.sum()
    error = np.sqrt(((padded - centre * padded_sizes) ** 2).sum()) / padded_sizes.sum()
    half = error * (_Z if typical == 1 else special.stdtrit(len(sizes) + 1, 0.975))
    value = float(gains.mean())
    low, high = max(-1.0, float(centre - half)), min(1.0, float(centre + half))
    p = _sign_flip_p(totals[totals != 0]) if is_tested else 1.0
    return Interval(value, min(value, low), max(value, high)), p


def _sign_flip_p(totals: np.ndarray) -> float:
    if len(totals) == 0:
        return 1.0
    magnitudes, counts = np.unique(np.abs(totals), return_counts=True)
    if len(magnitudes) == 1:
        fewer = int(min((totals > 0).sum(), (totals < 0).sum()))
        return float(np.clip(2 * special.bdtr(fewer, len(totals), 0.5), np.finfo(float).tiny, 1))
    heads = np.random.default_rng(0).binomial(counts, 0.5, (_SIGN_FLIPS, len(counts)))
    null = (2 * heads - counts) @ magnitudes
    return float((1 + (np.abs(null) >= abs(totals.sum()) - 1e-9).sum()) / (1 + _SIGN_FLIPS))


def widen_for_draws(interval: Interval, draws: np.ndarray, floor: float) -> Interval:
    """Add, in quadrature, the uncertainty of the mean of ``draws``: one value for each label subset."""
    if len(draws) < 2:
        return interval
    extra = special.stdtrit(len(draws) - 1, 0.975) * draws.std(ddof=1) / np.sqrt(len(draws))
    value, low, high = interval
    below, above = float(np.hypot(value - low, extra)), float(np.hypot(high - value, extra))
    return Interval(value, max(floor, value - below), min(1.0, value + above))
