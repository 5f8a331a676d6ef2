"""How far a prediction interval has to reach, or a threshold has to lie, by the values of held-out images.

The images of one group err alike, so they are worth fewer independent errors than they number. The rank that
split conformal prediction takes is worked out for that smaller number.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from fewsight.core.results import LEVEL
from fewsight.stats.estimates import FOLD_DEPENDENCE
from fewsight.stats.intervals import independent_count, t_quantile

FEWEST_FOR_A_GUARANTEE = round(1 / LEVEL) - 1
"""The largest of n independent errors is exceeded by one new error in n + 1."""
_LEAST_SCORE = 1e-3
_USUAL_LOG_SPREAD = 0.15
"""Of the anomaly scores of good images."""


class Reach(NamedTuple):
    """The half-width of the intervals, or a threshold."""

    size: float
    independent_errors: float
    """Under ``FEWEST_FOR_A_GUARANTEE``, the size also rests on the errors' being about normal."""


def conformal_reach(errors: np.ndarray, groups: np.ndarray) -> Reach:
    """Return the size that a new error, from a new group, stays within 95% of the time."""
    sizes = np.abs(errors)
    count = min(_effective_count(errors, groups), _effective_count(sizes, groups))
    level = (1 - LEVEL) * (count + 1) / count
    if level <= 1 + 1e-9:
        return Reach(float(np.quantile(sizes, min(1.0, level - 1e-9), method="inverted_cdf")), count)
    # A few errors in cross-validation share their training images, and are worth fewer still.
    student = t_quantile(max(2.0, count / FOLD_DEPENDENCE - 2)) * np.sqrt(
        np.mean(errors**2) * (1 + 1 / count)
    )
    return Reach(float(max(student, np.quantile(sizes, 1 - LEVEL, method="higher"))), count)


def upper_limit(scores: np.ndarray, groups: np.ndarray, rate: float) -> Reach:
    """Return the positive score that a new image, from a new group, exceeds at no more than this ``rate``.

    With too few images for that, the limit lies above them all: as far as Student's prediction limit for
    their logarithms, whose spread is taken to be no less than is usual.
    """
    logarithms = np.log(np.maximum(scores, _LEAST_SCORE))
    count = _effective_count(logarithms, groups)
    level = (1 - rate) * (count + 1) / count
    if level <= 1 + 1e-9:
        limit = np.quantile(scores, min(1.0, level - 1e-9), method="inverted_cdf")
        return Reach(max(float(limit), _LEAST_SCORE), count)
    variance = (count * logarithms.var() + _USUAL_LOG_SPREAD**2) / count
    reach = special.stdtrit(max(2.0, count), 1 - rate) * np.sqrt(variance * (1 + 1 / count))
    return Reach(float(np.exp(max(logarithms.max(), logarithms.mean() + reach))), count)


def _effective_count(values: np.ndarray, groups: np.ndarray) -> float:
    """Return how many independent values would give their mean as precisely.

    One further group is counted whose values are all the same, as a few groups may be alike by luck.
    """
    _, ids, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    images = len(values)
    fewest = independent_count(groups)
    deviations = values - values.mean()
    total = float(deviations @ deviations)
    if len(sizes) in (1, images) or total <= 0:
        return fewest
    design_effect = (np.bincount(ids, deviations) ** 2).sum() / total * len(sizes) / (len(sizes) - 1)
    design_effect = (len(sizes) * design_effect + images / fewest) / (len(sizes) + 1)
    return float(np.clip(images / design_effect, fewest, images))
