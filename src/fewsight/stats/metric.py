"""What a metric is, and the one group bootstrap that gives any metric its intervals.

Shapes: n images, B weightings of them, R repeats (of the folds, or of the draw of the training labels).
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from fewsight.core.results import LEVEL, ShownAs
from fewsight.core.seeds import numpy_generator
from fewsight.stats.estimates import Estimate
from fewsight.stats.intervals import (
    Z95,
    Bounds,
    Interval,
    independent_count,
    t_quantile,
    t_test_p,
    wilson_limit,
)

_MANY_IMAGES = 500
_DRAWS_FOR_FEW_IMAGES = 2000
_DRAWS_FOR_MANY_IMAGES = 400
_WEIGHTS_AT_ONCE = 4_000_000


class Metric(ABC):
    """A way to score predictions.

    A subclass sets the attributes and writes :meth:`records`, :meth:`compute` and :meth:`baseline`.
    The other methods take ``repeats``, the records of the same images in each of R repeats, and describe the
    mean over them.
    """

    name: str
    """As stored in result rows."""
    bounds: Bounds = (-np.inf, np.inf)
    higher_is_better: bool = True
    shown_as: ShownAs = "number"
    baseline_is: str = "the best guess that ignores the images"
    """Completes the sentence "The baseline is ..."."""

    @abstractmethod
    def records(self, scores: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return [n, ...]: the little that the metric needs to know of each image."""

    @abstractmethod
    def compute(self, records: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return [B]: the metric with the images weighted by each row of the positive ``weights`` [B, n]."""

    @abstractmethod
    def baseline(self, y: np.ndarray) -> float:
        """Return what the best guess that ignores the images scores on ``y``."""

    def images_in(self, y: np.ndarray) -> int:
        """Return how many of these images it is about. With none, it gives no score."""
        return len(y)

    @property
    def difference_bounds(self) -> Bounds:
        """The range of one value of this metric minus another."""
        span = self.bounds[1] - self.bounds[0]
        return -span, span

    def gain(self, difference: float) -> float:
        """Return a ``difference`` with the sign that makes an improvement positive."""
        return difference if self.higher_is_better else -difference

    def value(self, records: np.ndarray) -> float:
        """Return the metric with every image counted once."""
        return float(self.compute(records, np.ones((1, len(records))))[0])

    def interval(self, repeats: Sequence[np.ndarray], groups: np.ndarray) -> Interval:
        """Return the metric on a test set, with its 95% interval.

        The bootstrap's percentiles are moved outwards as Student's quantile is from the normal one, because
        they are too close together for a few groups. With one group the interval is the metric's whole range.
        """
        values = self.bootstrap(repeats, groups)
        value = float(values[0])
        count = independent_count(groups)
        if count <= 1:
            return Interval(value, *self.bounds)
        lowest, highest = self.bounds
        span = highest - lowest
        if np.isfinite(span) and np.ptp(values) < 1e-9 * span:
            # A few groups that all score alike, perhaps perfectly, do not show that every group would.
            low, high = (lowest + span * wilson_limit((value - lowest) / span, count, z) for z in (-Z95, Z95))
        else:
            stretch = _bootstrap_shortfall(count) * t_quantile(_degrees_of_freedom(count)) / Z95
            low, high = value + stretch * (np.quantile(values[1:], [LEVEL / 2, 1 - LEVEL / 2]) - value)
        return Interval(value, low, high).within(self.bounds)

    def difference(
        self,
        repeats: Sequence[np.ndarray],
        reference: Sequence[np.ndarray],
        groups: np.ndarray,
        is_tested: bool = True,
    ) -> tuple[Interval, float]:
        """Return the metric minus the reference's on the same images, and a two-sided p: 1 if not tested."""
        values = self.bootstrap(repeats, groups) - self.bootstrap(reference, groups)
        value = float(values[0])
        count = independent_count(groups)
        if count <= 1:
            return Interval(value, *self.difference_bounds), 1.0
        error = float(values[1:].std()) * _bootstrap_shortfall(count)
        reach = error * t_quantile(_degrees_of_freedom(count))
        interval = Interval(value, value - reach, value + reach).within(self.difference_bounds)
        return interval, t_test_p(value, error, _degrees_of_freedom(count)) if is_tested else 1.0

    def deviation(self, repeats: Sequence[np.ndarray], groups: np.ndarray, draws: int, seed: int) -> float:
        """Return the metric's standard deviation over so many resamplings of the test set's groups."""
        count = independent_count(groups)
        # Random weights vary a little less than the counts of an ordinary resampling, which papers report.
        return float(self.bootstrap(repeats, groups, seed, draws)[1:].std() * np.sqrt((count + 1) / count))

    def estimate(self, repeats: Sequence[np.ndarray], groups: np.ndarray, seed: int) -> Estimate:
        """Return the metric of cross-validated predictions, whose interval allows for shared training."""
        values = self.bootstrap(repeats, groups, seed)
        return Estimate.of(values, self.most_size(repeats[0], groups), self.bounds, self.higher_is_better)

    def most_size(self, records: np.ndarray, groups: np.ndarray) -> float:
        """Return the largest number of independent images that this metric can be said to rest on."""
        return independent_count(groups)

    def bootstrap(
        self, repeats: Sequence[np.ndarray], groups: np.ndarray, seed: int = 0, draws: int | None = None
    ) -> np.ndarray:
        """Return [1 + draws]: the metric with equal weights, then under random weights for whole groups.

        This is the Bayesian bootstrap, which never loses a class. The weights depend only on the groups and
        the seed, so the values of two sets of predictions are paired.
        """
        if draws is None:
            draws = _DRAWS_FOR_FEW_IMAGES if len(groups) <= _MANY_IMAGES else _DRAWS_FOR_MANY_IMAGES
        names, ids = np.unique(groups, return_inverse=True)
        generator = numpy_generator(seed, "bootstrap")
        at_once = max(1, _WEIGHTS_AT_ONCE // len(groups))
        values = []
        for start in range(0, 1 + draws, at_once):
            group_weights = generator.standard_exponential((min(at_once, 1 + draws - start), len(names)))
            if start == 0:
                group_weights[0] = 1
            weights = group_weights[:, ids]
            values.append(np.mean([self.compute(records, weights) for records in repeats], axis=0))
        return np.concatenate(values)


class WilsonMetric(Metric):
    """One that takes its intervals from its ``estimate`` on a test set too, and so has width when perfect."""

    def interval(self, repeats: Sequence[np.ndarray], groups: np.ndarray) -> Interval:
        return self.estimate(repeats, groups, seed=0).on_a_test_set()

    def difference(
        self,
        repeats: Sequence[np.ndarray],
        reference: Sequence[np.ndarray],
        groups: np.ndarray,
        is_tested: bool = True,
    ) -> tuple[Interval, float]:
        ours, theirs = (self.estimate(each, groups, seed=0).without_folds() for each in (repeats, reference))
        return ours.minus(theirs), ours.p_against(theirs) if is_tested else 1.0


def _degrees_of_freedom(count: float) -> float:
    return max(1.0, count - 1)


def _bootstrap_shortfall(count: float) -> float:
    """Return the standard error of a mean of ``count`` values, over the Bayesian bootstrap's spread of it."""
    return float(np.sqrt((count + 1) / _degrees_of_freedom(count)))
