"""What turns a head's scores into answers: a calibration, and a test for unfamiliar images."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fewsight.core.seeds import numpy_generator
from fewsight.evaluation.held_out import HeldOut
from fewsight.targets.base import Calibration

_MOST_KEPT = 4000
_ROWS_AT_ONCE = 1024
# The share of training images that lie beyond each of the two limits.
_TAIL = 0.005


@dataclass(frozen=True, eq=False)
class OutOfDistribution:
    """A nearest-neighbour test of whether an image is unlike the training images.

    An image is flagged when its nearest training image is farther, by distance or by angle, than nearly
    every training image's nearest neighbour from another group. A grid of patches counts as its mean.

    Nothing is fitted to the features first, so a new image and a training image are measured alike.
    About 1% of ordinary images are flagged, or up to 2 in n + 1 when there are under 200 to learn from.
    """

    familiar: np.ndarray
    """[n, D] the features of a sample of the training images."""
    limits: np.ndarray
    """[2] the largest ordinary distance, and the largest ordinary 1 - cosine."""

    @classmethod
    def fit(cls, features: np.ndarray, groups: np.ndarray, seed: int) -> Self:
        """Return the test for training images with these ``features`` [n, ..., D] and ``groups`` [n]."""
        kept = numpy_generator(seed, "novelty bank").permutation(len(features))[:_MOST_KEPT]
        familiar = np.asarray(_pooled(features)[kept], dtype=np.float32)
        groups = groups[kept]
        if len(np.unique(groups)) == 1:
            # There is no other group to measure against, only other images.
            groups = np.arange(len(familiar))
        distances = _nearest(familiar, familiar, groups)
        rank = min(len(familiar), int(np.ceil((len(familiar) + 1) * (1 - _TAIL))))
        return cls(familiar, np.sort(distances, axis=0)[rank - 1])

    def flags(self, features: np.ndarray) -> np.ndarray:
        """Return [n] bool: whether each image with these ``features`` [n, ..., D] is unfamiliar."""
        return (_nearest(_pooled(features), self.familiar) > self.limits_with_rounding).any(axis=1)

    @property
    def limits_with_rounding(self) -> np.ndarray:
        """[2] the limits, with room for the rounding of features."""
        return self.limits * (1 + 1e-6) + 1e-6


@dataclass(frozen=True, eq=False)
class DecisionRule:
    """All that a predictor fits besides its head."""

    calibration: Calibration
    """What the target fitted on held-out scores, such as an inverse temperature."""
    out_of_distribution: OutOfDistribution | None
    """``None`` for a model that kept no features of its training images."""

    @classmethod
    def fit(cls, held_out: HeldOut, familiar: np.ndarray, groups: np.ndarray, seed: int) -> Self:
        """Return the rule for a head that gave these scores to images that it did not learn from.

        Args:
            familiar: The features of the images that count as familiar, in the layer that the head reads.
            groups: [n] the groups of those images.
        """
        return cls(held_out.calibration, OutOfDistribution.fit(familiar, groups, seed))

    def unfamiliar(self, features: np.ndarray) -> list[bool | None]:
        """Return whether each image is unlike the training images, or ``None`` where that is not known."""
        if self.out_of_distribution is None:
            return [None] * len(features)
        return self.out_of_distribution.flags(features).tolist()


def _pooled(features: np.ndarray) -> np.ndarray:
    """Return [n, D] from pooled features, or from grids of patches [n, h, w, D]."""
    if features.ndim == 2:
        return features
    return features.mean(axis=tuple(range(1, features.ndim - 1)))


def _nearest(queries: np.ndarray, familiar: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
    """Return [n, 2]: each query's smallest distance to a familiar row, and its smallest 1 - cosine.

    With ``groups``, the queries are the familiar rows themselves, and each ignores its own group.
    """
    familiar = familiar.astype(np.float64)
    familiar_norms = np.linalg.norm(familiar, axis=1)
    nearest = np.empty((len(queries), 2))
    for start in range(0, len(queries), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        chunk = queries[rows].astype(np.float64)
        norms = np.linalg.norm(chunk, axis=1, keepdims=True)
        products = chunk @ familiar.T
        squared_distances = norms**2 + familiar_norms**2 - 2 * products
        cosine_distances = 1 - products / np.maximum(norms * familiar_norms, 1e-30)
        if groups is not None:
            is_own_group = groups[rows, None] == groups
            squared_distances[is_own_group] = np.inf
            cosine_distances[is_own_group] = np.inf
        nearest[rows, 0] = np.sqrt(np.maximum(squared_distances.min(axis=1), 0))
        nearest[rows, 1] = cosine_distances.min(axis=1)
    return nearest
