"""Means over repeats and over data sets, with their 95% intervals."""

from collections.abc import Sequence

import numpy as np

from fewsight.stats.intervals import Interval, t_quantile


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


def deviation_of_mean(deviations: Sequence[float]) -> float:
    """Return the standard deviation of a mean of independent scores: √Σσ² / n, as in "Beyond Data Size"."""
    return float(np.linalg.norm(deviations)) / len(deviations)
