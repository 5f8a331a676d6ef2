"""A kernel two-sample test within strata: do the points of a batch lie elsewhere than those of a reference?

The kernel is the smoother of a kernel ridge regression, so the statistic asks how well each point's side is
predicted from the other points' sides ("Testing for Homogeneity with Kernel Fisher Discriminant Analysis").
The kernel is made of both sides alike, which makes the permutation test exact.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from fewsight.core.seeds import numpy_generator
from fewsight.stats.intervals import Z95, Interval, wilson_limit
from fewsight.stats.permutation import p_value

PERMUTATIONS = 999
# Over six domains, the power is flat around these two.
_SHARPNESS = 2.0
"""The kernel is exp(-this · squared distance / median squared distance)."""
_PENALTY_A_POINT = 0.02
_LARGEST_TAIL = 0.1
_POINTS_IN_THE_TAIL = 20
"""Of a large reference. A thinner tail leaves less to chance."""
_PERMUTATIONS_FOR_CHANCE = 99


class SampleDifference(NamedTuple):
    """How a batch of m points stands to a reference."""

    p: float
    stands_out: np.ndarray
    """[m] bool: whether a point looks more like the batch than all but the reference's tail do."""
    excess: Interval
    """The share that stands out, beyond chance. It estimates the share that plainly lies elsewhere."""


def gaussian_kernel(points: np.ndarray) -> np.ndarray:
    """Return [n, n] for ``points`` [n, D], with a width that follows their median distance."""
    products = points @ points.T
    lengths = np.diag(products)
    squared = np.maximum(lengths[:, None] + lengths - 2 * products, 0)
    # Where most points coincide, the median is only rounding error.
    scale = max(float(np.median(squared)), 1e-3 * float(squared.mean()), 1e-30)
    return np.exp(-_SHARPNESS * squared / scale)


def smoother(kernel: np.ndarray) -> np.ndarray:
    """Return [n, n]: the hat matrix of a ridge regression with this kernel."""
    penalty = _PENALTY_A_POINT * len(kernel)
    identity = np.eye(len(kernel), dtype=kernel.dtype)
    return identity - penalty * np.linalg.inv(kernel + penalty * identity)


def contrast(kernel: np.ndarray, in_batch: np.ndarray, strata: np.ndarray) -> SampleDifference:
    """Test whether the points that ``in_batch`` [n] marks differ from the others of their ``strata`` [n].

    That a stratum is commoner on one side is no difference. The reference must have some of each.
    """
    kernel = _within_strata(_within_strata(kernel, strata).T, strata)
    np.fill_diagonal(kernel, 0)
    sides = _with_permutations(in_batch, strata)
    residuals = _within_strata(sides.astype(kernel.dtype), strata)
    predicted = residuals @ kernel
    statistics = (predicted * residuals).sum(axis=1)

    standing_out = partial(_standing_out, weights=_reference_weights(in_batch, strata))
    observed, *by_chance = map(standing_out, predicted[: 1 + _PERMUTATIONS_FOR_CHANCE], sides)
    excess = _excess(observed, np.mean(by_chance, axis=1))
    return SampleDifference(p_value(statistics[0], statistics[1:]), observed, excess)


def mean_shift(kernel: np.ndarray, in_batch: np.ndarray, strata: np.ndarray) -> float:
    """Return how far the batch's mean has moved within the strata, over the spread of a stratum's points.

    Both are in the kernel's space, where a change of any moment moves the mean: it is the maximum mean
    discrepancy. What shuffled sides give is taken off.
    """
    centred = _within_strata(_within_strata(kernel, strata).T, strata)
    sides = _with_permutations(in_batch, strata)[: 1 + _PERMUTATIONS_FOR_CHANCE]
    residuals = _within_strata(sides.astype(kernel.dtype), strata)
    unit = (residuals[0] ** 2).sum() ** 2 * np.diag(centred).mean()
    observed, *by_chance = ((residuals @ centred) * residuals).sum(axis=1) / max(unit, 1e-30)
    return float(np.sqrt(max(observed - np.mean(by_chance), 0)))


def share_shift(in_batch: np.ndarray, strata: np.ndarray) -> tuple[float, float]:
    """Return the total variation distance between the two sides' shares of the strata, and its p-value."""
    indicators = (strata[:, None] == np.unique(strata)).astype(np.float32)
    counts = (_with_permutations(in_batch, np.zeros_like(strata)) @ indicators).astype(np.float64)
    gaps = counts / in_batch.sum() - (indicators.sum(axis=0) - counts) / (~in_batch).sum()
    distances = np.abs(gaps).sum(axis=1) / 2
    return float(distances[0]), p_value(distances[0], distances[1:])


def _within_strata(rows: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Take each stratum's mean off ``rows`` [..., n]."""
    indicators = (strata[:, None] == np.unique(strata)).astype(rows.dtype)
    return rows - (rows @ indicators / indicators.sum(axis=0)) @ indicators.T


def _with_permutations(in_batch: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Return [1 + PERMUTATIONS, n]: the sides as they are, and then shuffled within each stratum."""
    sides = np.tile(in_batch, (1 + PERMUTATIONS, 1))
    # Each point has draws of its own, so the strata's numbers make no difference.
    draws = numpy_generator(0, "two-sample test").random((PERMUTATIONS, len(strata)))
    sides[1:, np.argsort(strata, kind="stable")] = in_batch[np.argsort(strata + draws, axis=1)]
    return sides


def _reference_weights(in_batch: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Return [n] weights under which the reference has the strata in the batch's shares."""
    ids = np.unique(strata, return_inverse=True)[1]
    return (np.bincount(ids, in_batch) / np.maximum(np.bincount(ids, ~in_batch), 1))[ids]


def _standing_out(predicted: np.ndarray, in_batch: np.ndarray, weights: np.ndarray) -> np.ndarray:
    weights = weights[~in_batch]
    tail = min(_LARGEST_TAIL, _POINTS_IN_THE_TAIL * (weights**2).sum() / weights.sum() ** 2)
    limit = np.quantile(predicted[~in_batch], 1 - tail, weights=weights, method="inverted_cdf")
    return predicted[in_batch] > limit


def _excess(stands_out: np.ndarray, by_chance: np.ndarray) -> Interval:
    share = float(stands_out.mean())
    chance = float(by_chance.mean())
    # The limit and the regression are fitted, which adds to the binomial spread.
    of_limit = Z95 * float(by_chance.std())
    low = share - np.hypot(share - wilson_limit(share, len(stands_out), -Z95), of_limit)
    # To fall short of chance is luck, and no evidence that the excess is smaller still.
    usual = max(share, chance)
    high = usual + np.hypot(wilson_limit(usual, len(stands_out), Z95) - usual, of_limit)
    limits = (share, low, high)
    return Interval(*(float(np.clip((each - chance) / max(1 - chance, 1e-9), 0, 1)) for each in limits))
