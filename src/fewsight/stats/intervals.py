"""95% intervals for scores on a test set, for their paired differences, and for their means.

The images of one group are not independent, so groups are what is sampled.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from fewsight.core.results import LEVEL

Z95 = float(special.ndtri(1 - LEVEL / 2))
SMALLEST_P = 1e-6
"""A p-value that rests on a normal or Student's approximation is never given as smaller."""

_SIGN_FLIPS = 9999
_MOST_JACKKNIFE_BLOCKS = 200

Bounds = tuple[float, float]


class Interval(NamedTuple):
    """An estimate with its 95% limits."""

    value: float
    low: float
    high: float

    def within(self, bounds: Bounds) -> "Interval":
        """Return this interval without what lies beyond ``bounds``. It always holds its value."""
        low = min(self.value, max(self.low, bounds[0]))
        high = max(self.value, min(self.high, bounds[1]))
        return Interval(self.value, float(low), float(high))


def t_quantile(degrees_of_freedom: float) -> float:
    """Return how many standard errors Student's 95% interval reaches to each side."""
    return float(special.stdtrit(degrees_of_freedom, 1 - LEVEL / 2))


def t_test_p(value: float, error: float, degrees_of_freedom: float) -> float:
    """Return Student's two-sided p-value for a ``value`` with this standard ``error``, against 0."""
    p = 2 * special.stdtr(degrees_of_freedom, -abs(value) / max(error, 1e-12))
    return max(float(p), SMALLEST_P)


def wilson_limit(rate: float, size: float, z: float) -> float:
    """Return a limit of Wilson's interval for a ``rate`` in ``size`` trials: the lower for negative ``z``."""
    pull = z**2 / size
    reach = z * float(np.sqrt((rate * (1 - rate) + pull / 4) / size))
    return (rate + pull / 2 + reach) / (1 + pull)


def independent_count(groups: np.ndarray) -> float:
    """Return Kish's count: how many groups of equal size these images are worth."""
    sizes = np.unique(groups, return_counts=True)[1]
    return float(sizes.sum() ** 2 / (sizes**2).sum())


def accuracy_interval(correct: np.ndarray, groups: np.ndarray | None = None) -> Interval:
    """Return the mean of ``correct`` [n], with Wilson's interval at the effective sample size."""
    rate = float(np.mean(correct))
    size = _effective_size(*_totals_and_sizes(np.asarray(correct, dtype=float), groups))
    return Interval(rate, wilson_limit(rate, size, -Z95), wilson_limit(rate, size, Z95)).within((0, 1))


def exact_accuracy_interval(correct: np.ndarray, groups: np.ndarray) -> Interval:
    """Do as :func:`accuracy_interval` with Clopper and Pearson's limits, which cover at every true rate."""
    rate = float(np.mean(correct))
    size = _effective_size(*_totals_and_sizes(np.asarray(correct, dtype=float), groups))
    right, wrong = rate * size, (1 - rate) * size
    low = special.betaincinv(right, wrong + 1, LEVEL / 2) if right else 0
    high = special.betaincinv(right + 1, wrong, 1 - LEVEL / 2) if wrong else 1
    return Interval(rate, float(low), float(high))


def _totals_and_sizes(values: np.ndarray, groups: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Return each group's sum of ``values`` and its number of images."""
    ids = np.arange(len(values)) if groups is None else np.unique(groups, return_inverse=True)[1]
    return np.bincount(ids, weights=values), np.bincount(ids).astype(float)


def _effective_size(totals: np.ndarray, sizes: np.ndarray) -> float:
    """Return the number of independent images that would give the same precision (Korn and Graubard)."""
    images = sizes.sum()
    groups = len(sizes)
    if groups in (images, 1):
        return float(groups)
    # One all-right and one all-wrong group are added: a few groups that happen to agree would
    # otherwise pass for a great many independent images.
    typical = images / groups
    totals = np.append(totals, [typical, 0])
    sizes = np.append(sizes, [typical, typical])
    rate = totals.sum() / sizes.sum()
    design_effect = ((totals - rate * sizes) ** 2).sum() / (sizes.sum() * rate * (1 - rate))
    return float(images / max(1.0, design_effect) * (Z95 / t_quantile(groups + 1)) ** 2)


def paired_difference(
    correct: np.ndarray, reference: np.ndarray, groups: np.ndarray | None = None, is_tested: bool = True
) -> tuple[Interval, float]:
    """Return an accuracy minus the reference's on the same images, and a two-sided p: 1 if not tested.

    The interval is Bonett and Price's, over groups: one group won and one lost are added, so it never
    has zero width.
    """
    gains = np.asarray(correct, dtype=float) - np.asarray(reference, dtype=float)
    totals, sizes = _totals_and_sizes(gains, groups)
    typical = sizes.mean()
    padded_totals = np.append(totals, [typical, -typical])
    padded_sizes = np.append(sizes, [typical, typical])
    centre = padded_totals.sum() / padded_sizes.sum()
    error = np.sqrt(((padded_totals - centre * padded_sizes) ** 2).sum()) / padded_sizes.sum()
    reach = error * (Z95 if typical == 1 else t_quantile(len(sizes) + 1))
    interval = Interval(float(gains.mean()), centre - reach, centre + reach).within((-1, 1))
    return interval, sign_flip_p(gains, groups) if is_tested else 1.0


def sign_flip_p(gains: np.ndarray, groups: np.ndarray | None = None) -> float:
    """Return the two-sided p-value that paired ``gains`` [n], on any scale, centre on 0.

    The test flips the signs of whole groups. For right or wrong on single images it is McNemar's.
    """
    totals = _totals_and_sizes(gains, groups)[0]
    totals = totals[totals != 0]
    if len(totals) == 0:
        return 1.0
    magnitudes, counts = np.unique(np.abs(totals), return_counts=True)
    if len(magnitudes) == 1:
        fewer = int(min((totals > 0).sum(), (totals < 0).sum()))
        return float(np.clip(2 * special.bdtr(fewer, len(totals), 0.5), np.finfo(float).tiny, 1))
    positives = np.random.default_rng(0).binomial(counts, 0.5, (_SIGN_FLIPS, len(counts)))
    null = (2 * positives - counts) @ magnitudes
    rounding = 1e-9 * magnitudes[-1]
    return float((1 + (np.abs(null) >= abs(totals.sum()) - rounding).sum()) / (1 + _SIGN_FLIPS))


def widen_for_draws(interval: Interval, draws: np.ndarray, bounds: Bounds) -> Interval:
    """Add, in quadrature, the uncertainty of the mean of ``draws``: one for each label subset or seed."""
    if len(draws) < 2:
        return interval
    extra = t_quantile(len(draws) - 1) * draws.std(ddof=1) / np.sqrt(len(draws))
    value, low, high = interval
    below = np.hypot(value - low, extra)
    above = np.hypot(high - value, extra)
    return Interval(value, value - below, value + above).within(bounds)


def jackknife_interval(
    statistic: Callable[[np.ndarray], float], groups: np.ndarray
) -> tuple[Interval, float] | None:
    """Return Student's 95% interval and two-sided p against 0, from leaving out one group at a time.

    ``statistic`` takes a mask [n] of the images to use. ``groups`` is [n], or [n, sources] where an image is
    made from several, and it is left out with any of them. The result is ``None`` for too few groups.
    """
    blocks = np.unique(groups, return_inverse=True)[1].reshape(len(groups), -1) % _MOST_JACKKNIFE_BLOCKS
    count = int(blocks.max()) + 1
    kept = [(blocks != block).all(1) for block in range(count)]
    if not all(mask.any() for mask in kept):
        return None
    value = statistic(np.ones(len(groups), dtype=bool))
    left_out = np.array([statistic(mask) for mask in kept])
    if not np.isfinite([value, *left_out]).all():
        return None
    error = float(np.sqrt((count - 1) * left_out.var()))
    reach = error * t_quantile(count - 1)
    return Interval(value, value - reach, value + reach), t_test_p(value, error, count - 1)


def mean_interval(values: np.ndarray) -> Interval:
    """Return the mean of two or more independent repeats, with Student's interval."""
    mean = float(values.mean())
    error = float(values.std(ddof=1)) / len(values) ** 0.5
    reach = t_quantile(len(values) - 1) * error
    return Interval(mean, mean - reach, mean + reach)


def prediction_interval(values: np.ndarray) -> Interval:
    """Return the mean of independent repeats, and the interval in which one more would fall."""
    mean = float(values.mean())
    reach = t_quantile(len(values) - 1) * float(values.std(ddof=1) * np.sqrt(1 + 1 / len(values)))
    return Interval(mean, mean - reach, mean + reach)


def mean_over_sets(intervals: Sequence[Interval]) -> Interval:
    """Return the unweighted mean of scores on independent test sets. Their widths add in quadrature."""
    values, lows, highs = np.array(intervals).T
    mean = float(values.mean())
    below = float(np.linalg.norm(lows - values)) / len(intervals)
    above = float(np.linalg.norm(highs - values)) / len(intervals)
    return Interval(mean, mean - below, mean + above)


def independent_difference(first: Interval, second: Interval) -> Interval:
    """Return ``first`` minus ``second``. It is too wide, not too narrow, if their errors go together."""
    value = first.value - second.value
    below = np.hypot(first.value - first.low, second.high - second.value)
    above = np.hypot(first.high - first.value, second.value - second.low)
    return Interval(value, float(value - below), float(value + above))


def deviation_of_mean(deviations: Sequence[float]) -> float:
    """Return the standard deviation of a mean of independent scores: √Σσ² / n, as in "Beyond Data Size"."""
    return float(np.linalg.norm(deviations)) / len(deviations)
