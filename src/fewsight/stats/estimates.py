"""Intervals for cross-validated scores, for their paired differences, and for the best of several.

A score with bounds gets Wilson's interval at an effective sample size. The size comes from a bootstrap over
groups, is capped by the number of groups so that a perfect score keeps an honest width, and is then reduced
because folds share their training images. A score without bounds gets a normal interval, widened alike.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from fewsight.core.results import LEVEL
from fewsight.stats.intervals import SMALLEST_P, Z95, Bounds, Interval, t_quantile, wilson_limit

FOLD_DEPENDENCE = 1.5
"""A cross-validated score varies more than one on a fresh test set of the same size, since each image
also trains the models that judge the others: up to twice the variance at chance, less as it rises."""

_NEGLIGIBLE = 1e-12
_BISECTIONS = 24
_ERRORS_ADDED = 2


@dataclass(frozen=True)
class Estimate:
    """A cross-validated score, with what it takes to give its interval at any level."""

    value: float
    noise: np.ndarray
    """[B] bootstrap values, less their mean. Estimates from the same groups and seed are paired."""
    size: float
    """The effective sample size."""
    bounds: Bounds
    reaches: float | None = None
    """A value that the interval includes on its better side, whatever its width."""
    higher_is_better: bool = True
    runs_low: bool = False
    """Whether a few odd images can drag this metric far under the truth, while luck lifts it only a little.
    Its upper limit is then worked out for half the sample size."""
    perfect: float | None = None
    """For a metric that is a mean of errors, or a ratio of two: its value without any error."""

    @classmethod
    def of(
        cls, values: np.ndarray, most_size: float, bounds: Bounds, higher_is_better: bool = True
    ) -> "Estimate":
        """Return the estimate from ``values`` [1 + B]: a metric with equal weights, then bootstrapped."""
        lowest, highest = bounds
        value = float(np.clip(values[0], lowest, highest))
        noise = values[1:] - values[1:].mean()
        size = most_size
        if np.isfinite(bounds).all():
            largest_variance = (value - lowest) * (highest - value)
            variance = float(noise.var())
            if min(largest_variance, variance) > _NEGLIGIBLE:
                size = min(most_size, largest_variance / variance)
        return cls(value, noise, size / FOLD_DEPENDENCE, bounds, higher_is_better=higher_is_better)

    def interval(self, z: float = Z95) -> Interval:
        """Return the interval that reaches ``z`` standard errors to each side."""
        low = self._limit(-z, self.size)
        high = self._limit(z, self.size / 2 if self.runs_low else self.size)
        if self.reaches is not None and self.higher_is_better:
            high = max(high, self.reaches)
        elif self.reaches is not None:
            low = min(low, self.reaches)
        return Interval(self.value, low, high).within(self.bounds)

    def on_a_test_set(self) -> Interval:
        """Return the 95% interval for predictions that no folds tie together."""
        return self.without_folds().interval()

    def without_folds(self) -> "Estimate":
        """Return the estimate for such predictions."""
        return replace(self, noise=self.noise / np.sqrt(FOLD_DEPENDENCE), size=self.size * FOLD_DEPENDENCE)

    def _limit(self, z: float, size: float) -> float:
        lowest, highest = self.bounds
        span = highest - lowest
        if self.perfect is not None and abs(self.value - self.perfect) > _NEGLIGIBLE:
            return self._limit_with_a_tail(z, self.perfect)
        if np.isinf(span):
            return self.value + z * self._standard_error()
        return lowest + span * wilson_limit((self.value - lowest) / span, size, z)

    def _standard_error(self) -> float:
        return float(np.sqrt(FOLD_DEPENDENCE * self.noise.var()))

    def _limit_with_a_tail(self, z: float, perfect: float) -> float:
        """Return a limit for errors, of which a few are far larger than the rest.

        A sample that lacks those has both a low mean and a low spread. So the limits are a gamma
        distribution's, with further errors on the side of the tail, as in "Confidence intervals for directly
        standardized rates". Student's quantile widens them where the spread rests on few groups.
        """
        distance = self.value - perfect
        freedom = max(1.0, self.size - 1)
        spread = self._standard_error() * t_quantile(freedom) / Z95 * np.sqrt(1 + 2 / freedom)
        shape = (distance / max(spread, _NEGLIGIBLE * abs(distance))) ** 2
        side = z if distance > 0 else -z
        return perfect + distance * float(
            special.gammaincinv(shape + _ERRORS_ADDED * (side > 0), special.ndtr(side)) / shape
        )

    def minus(self, other: "Estimate", z: float = Z95) -> Interval:
        """Return this estimate minus a paired one.

        The method is Newcombe's: the two intervals are combined, allowing for the correlation of the scores.
        """
        ours = self.interval(z)
        theirs = other.interval(z)
        correlation = 0.0
        spreads = self.noise.std() * other.noise.std()
        if spreads > _NEGLIGIBLE:
            # As if two more images had split the encoders: agreement on a few proves no agreement on all.
            size = min(self.size, other.size)
            correlation = (self.noise * other.noise).mean() / spreads * size / (size + 2)

        def reach(first: float, second: float) -> float:
            return float(np.sqrt(first**2 + second**2 - 2 * correlation * first * second))

        value = self.value - other.value
        below = reach(ours.value - ours.low, theirs.high - theirs.value)
        above = reach(ours.high - ours.value, theirs.value - theirs.low)
        return Interval(value, value - below, value + above)

    def beats(self, other: "Estimate") -> bool:
        """Return whether this estimate beats a paired one, by a one-sided test on their bootstraps."""
        error = np.sqrt(FOLD_DEPENDENCE * (self.noise - other.noise).var())
        lead = self.value - other.value if self.higher_is_better else other.value - self.value
        return bool(lead > special.ndtri(1 - LEVEL) * error + _NEGLIGIBLE)

    def p_against(self, other: "Estimate") -> float:
        """Return the two-sided level at which the interval of the difference just touches zero."""
        excludes_zero = 0.0
        includes_zero = float(-special.ndtri(SMALLEST_P / 2))
        for _ in range(_BISECTIONS):
            z = (excludes_zero + includes_zero) / 2
            _, low, high = self.minus(other, z)
            if low > 0 or high < 0:
                excludes_zero = z
            else:
                includes_zero = z
        return float(2 * special.ndtr(-excludes_zero))


def corrected_for_selection(
    criteria: Sequence[Estimate], scores: Sequence[Estimate], winner: int
) -> Estimate:
    """Return the score to expect from the candidate with the best criterion.

    Each bootstrap draw splits the evidence in two: the estimates plus the draw's noise, and the
    estimates minus it, which are uncorrelated. The pick is made on the first and scored on the second.
    This is bootstrap bias-corrected cross-validation (Tsamardinos and others, "Bootstrapping the
    out-of-sample predictions"), with the noise widened for the dependence between folds. A clear
    winner loses nothing; the luckiest of equals falls back to their mean.
    """
    stretch = np.sqrt(FOLD_DEPENDENCE)
    to_pick_on = np.stack([estimate.value + stretch * estimate.noise for estimate in criteria])
    to_score_on = np.stack([estimate.value - stretch * estimate.noise for estimate in scores])
    picks = to_pick_on.argmax(0) if criteria[0].higher_is_better else to_pick_on.argmin(0)
    expected = to_score_on[picks, np.arange(len(picks))].mean()

    # The winner may have deserved its score, so only the limit on the worse side moves.
    own = scores[winner]
    lowest, highest = own.bounds
    if own.higher_is_better:
        return replace(own, value=float(np.clip(expected, lowest, own.value)), reaches=own.interval().high)
    return replace(own, value=float(np.clip(expected, own.value, highest)), reaches=own.interval().low)
