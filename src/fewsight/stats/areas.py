"""The areas of a map's classes, corrected for its errors by a sample of reference points.

The estimates are those of Olofsson and others (2014), "Good practices for estimating area and assessing
accuracy of land change", whose strata are the map's classes. We depart from it in the intervals. Its normal
ones take a large stratum in which the sample shows no omission to have none, and so miss rare classes.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from fewsight.core.results import LEVEL
from fewsight.stats.intervals import Interval

FEWEST_POINTS = 2
"""In each stratum. One point says nothing of how much a stratum varies."""


class AreaEstimates(NamedTuple):
    """What a reference sample says of a map."""

    areas: list[Interval]
    """For each true class, in the unit of the mapped areas."""
    accuracy: Interval
    """The share of the area whose class is right."""


def undersampled_strata(mapped: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the indices of the map's classes that have area, and too few points for any estimate."""
    return np.flatnonzero((np.asarray(mapped) > 0) & (np.sum(counts, axis=1) < FEWEST_POINTS))


def estimate_areas(mapped: np.ndarray, counts: np.ndarray) -> AreaEstimates | None:
    """Return the corrected areas, or ``None`` where there are :func:`undersampled_strata` or no area.

    Args:
        mapped: [C], the area that the map gives each class.
        counts: [C, C], the reference points by the map's class and then the true one.
    """
    mapped, counts = np.asarray(mapped, float), np.asarray(counts)
    has_area = mapped > 0
    if not has_area.any() or len(undersampled_strata(mapped, counts)):
        return None
    total = mapped.sum()
    hits = np.vstack([counts.T, counts.diagonal()])[:, has_area]
    shares = stratified_share(mapped[has_area] / total, hits, counts.sum(axis=1)[has_area])
    *areas, accuracy = np.stack(shares, axis=1)
    return AreaEstimates([Interval(*(total * own).tolist()) for own in areas], Interval(*accuracy.tolist()))


def stratified_share(
    weights: np.ndarray, hits: np.ndarray, sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a share and its 95% limits, from the ``hits`` [..., H] among ``sizes`` points of H strata.

    For one stratum the limits are Clopper and Pearson's, which allow for one more hit or miss than was seen.
    With several, that point goes to the stratum where it moves the limit most, as in Fay and Feuer's
    interval for weighted counts.
    """
    share = np.clip((weights * hits / sizes).sum(axis=-1), 0, 1)
    low = 1 - _upper_limit(weights, sizes - hits, sizes)
    return share, np.minimum(low, share), np.maximum(_upper_limit(weights, hits, sizes), share)


def _upper_limit(weights: np.ndarray, hits: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    rates, raised = hits / sizes, (hits + 1) / (sizes + 1)
    variances = weights**2 * rates * (1 - rates) / (sizes - 1)
    # Along the last axis, each stratum in turn has the further hit, and so the rate Beta(hits + 1, misses).
    mean = (weights * rates).sum(axis=-1, keepdims=True) + weights * (raised - rates)
    variance = variances.sum(axis=-1, keepdims=True) - variances
    variance = variance + weights**2 * raised * (1 - raised) / (sizes + 2)
    # The sum is taken to follow the beta distribution with that mean and variance.
    is_certain = (variance <= 0) | (mean >= 1)
    mean = np.where(is_certain, 0.5, mean)
    size = np.maximum(mean * (1 - mean) / np.where(is_certain, 0.1, variance) - 1, 1e-3)
    limits = special.betaincinv(mean * size, (1 - mean) * size, 1 - LEVEL / 2)
    return np.where(is_certain, (weights * rates).sum(axis=-1, keepdims=True), limits).max(axis=-1).clip(0, 1)
