"""Intervals for cross-validated scores and their paired differences.

Each is Wilson's interval at an effective sample size. The size comes from a bootstrap over units, is
capped by the number of units so that a perfect score keeps an honest width, and is then reduced
because folds share their training images.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from fewsight.core.seeds import numpy_generator

Z95 = float(special.ndtri(0.975))
FOLD_DEPENDENCE = 1.5
"""A cross-validated score varies more than one on a fresh test set of the same size, since each image
also trains the models that judge the others: up to twice the variance at chance, less as it rises."""


def bootstrap_weights(groups: np.ndarray, seed: int) -> np.ndarray:
    """[1 + B, n]: equal weights, then the Bayesian bootstrap over units, which never loses a class."""
    names, ids = np.unique(groups, return_inverse=True)
    draws = 2000 if len(groups) <= 500 else 400
    weights = numpy_generator(seed, "bootstrap").standard_exponential((1 + draws, len(names)))
    weights[0] = 1
    return weights[:, ids]


def independent_count(groups: np.ndarray) -> float:
    """Kish's count: how many units of equal size these images are worth."""
    sizes = np.unique(groups, return_counts=True)[1]
    return float(sizes.sum() ** 2 / (sizes**2).sum())


@dataclass(frozen=True)
class Estimate:
    value: float
    noise: np.ndarray
    """[B] bootstrap values, less their mean. Estimates from the same weights are paired."""
    size: float
    """The effective sample size."""
    minimum: float = 0.0
    """The metric's lowest value; its highest is 1."""
    lowest_high: float = -1.0
    """The interval reaches at least this high."""
    runs_low: bool = False
    """A few odd images can drag this metric far under the truth, while luck lifts it only a little.
    Its upper limit is then worked out for half the sample size."""

    @classmethod
    def of(cls, values: np.ndarray, most_size: float, minimum: float = 0.0) -> "Estimate":
        """From a metric under each row of :func:`bootstrap_weights`."""
        value, noise = float(np.clip(values[0], minimum, 1)), values[1:] - values[1:].mean()
        room, variance = (value - minimum) * (1 - value), float(noise.var())
        size = min(most_size, room / variance) if min(room, variance) > 1e-12 else most_size
        return cls(value, noise, size / FOLD_DEPENDENCE, minimum)

    def limits(self, z: float = Z95) -> tuple[float, float]:
        low, high = (
            self._wilson(-z, self.size),
            self._wilson(z, self.size / 2 if self.runs_low else self.size),
        )
        return min(max(low, self.minimum), self.value), min(max(high, self.value, self.lowest_high), 1.0)

    def _wilson(self, z: float, size: float) -> float:
        span, pull = 1 - self.minimum, z**2 / size
        rate = (self.value - self.minimum) / span
        reach = z * float(np.sqrt((rate * (1 - rate) + pull / 4) / size))
        return self.minimum + span * (rate + pull / 2 + reach) / (1 + pull)


@dataclass(frozen=True)
class PairedDifference:
    """One estimate minus another, by Newcombe's method: the two intervals combined, allowing for the
    correlation of the scores."""

    first: Estimate
    second: Estimate

    @property
    def value(self) -> float:
        return self.first.value - self.second.value

    def limits(self, z: float = Z95) -> tuple[float, float]:
        first, second = self.first, self.second
        (low, high), (other_low, other_high) = first.limits(z), second.limits(z)
        # As if two more images had split the encoders: agreement on a few proves no agreement on all.
        size = min(first.size, second.size)
        spreads = first.noise.std() * second.noise.std()
        correlation = (
            (first.noise * second.noise).mean() / spreads * size / (size + 2) if spreads > 1e-12 else 0
        )

        def reach(a: float, b: float) -> float:
            return float(np.sqrt(a**2 + b**2 - 2 * correlation * a * b))

        return (
            self.value - reach(first.value - low, other_high - second.value),
            self.value + reach(high - first.value, second.value - other_low),
        )

    def p(self) -> float:
        """Two-sided: the level at which the interval just touches zero. Never shown below 1e-6."""
        inside, outside = 0.0, float(-special.ndtri(5e-7))
        for _ in range(24):
            middle = (inside + outside) / 2
            low, high = self.limits(middle)
            inside, outside = (middle, outside) if low > 0 or high < 0 else (inside, middle)
        return float(2 * special.ndtr(-inside))
