"""Means over repeats and over data sets, and the bootstrap of an accuracy."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from fewsight.core.seeds import numpy_generator
from fewsight.stats.intervals import Interval


def mean_interval(values: np.ndarray) -> Interval:
    """Student's 95% interval, for two or more independent repeats."""
    mean, error = float(values.mean()), float(values.std(ddof=1)) / len(values) ** 0.5
    half = float(special.stdtrit(len(values) - 1, 0.975)) * error
    return Interval(mean, mean - half, mean + half)


def prediction_interval(values: np.ndarray) -> Interval:
    """The mean of independent repeats, and the 95% interval in which one more would fall."""
    mean, count = values.mean(), len(values)
    half = special.stdtrit(count - 1, 0.975) * values.std(ddof=1) * np.sqrt(1 + 1 / count)
    return Interval(float(mean), float(mean - half), float(mean + half))


def mean_over_sets(intervals: Sequence[Interval]) -> Interval:
    """The unweighted mean of scores on independent test sets. Each side's widths add in quadrature."""
    values, lows, highs = np.array(intervals).T
    mean, count = float(values.mean()), len(intervals)
    below, above = (float(np.linalg.norm(ends - values)) / count for ends in (lows, highs))
    return Interval(mean, mean - below, mean + above)


def deviation_of_mean(deviations: Sequence[float]) -> float:
    """√Σσ² / n, as in "Beyond Data Size"."""
    return float(np.linalg.norm(deviations)) / len(deviations)


def bootstrap_deviation(correct: np.ndarray, groups: np.ndarray, draws: int, seed: int) -> float:
    """The standard deviation of the mean of ``correct`` [n], over resamplings of whole units."""
    ids = np.unique(groups, return_inverse=True)[1]
    # Units that are alike in size and score need not be told apart, which makes this quick for any n.
    pairs = np.stack([np.bincount(ids, weights=correct), np.bincount(ids)], axis=1)
    kinds, counts = np.unique(pairs, axis=0, return_counts=True)
    totals = numpy_generator(seed, "bootstrap").multinomial(len(pairs), counts / len(pairs), draws) @ kinds
    return float((totals[:, 0] / totals[:, 1]).std())
