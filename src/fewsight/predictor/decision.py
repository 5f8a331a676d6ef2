"""What turns a head's scores into answers: a calibration, and a test for unfamiliar images."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self, TypeAlias

import numpy as np

from fewsight.core.seeds import numpy_generator
from fewsight.evaluation.held_out import HeldOut
from fewsight.targets.base import Calibration

_MOST_KEPT = 4000
_ROWS_AT_ONCE = 1024
# The share of training images that lie beyond each of the two limits.
_TAIL = 0.005
_FOLDS = 10
_SAME_IMAGE = 0.002
"""Of the limit on the distance. Another batch size or processor moves an image by less."""

Refit: TypeAlias = Callable[[np.ndarray], np.ndarray]
"""Gives the features [n, D] of all the training images, had these rows been left out of their whitening."""


@dataclass(frozen=True, eq=False)
class OutOfDistribution:
    """A nearest-neighbour test of whether an image is unlike the training images.

    An image is flagged when its nearest training image is farther, by distance or by angle, than nearly
    every training image's nearest neighbour from another group. A grid of patches counts as its mean.

    About 1% of ordinary images are flagged, or up to 2 in n + 1 when there are under 200 to learn from.
    """

    familiar: np.ndarray
    """[n, D] the features of a sample of the training images."""
    limits: np.ndarray
    """[2] the largest ordinary distance, and the largest ordinary 1 - cosine."""

    @classmethod
    def fit(
        cls,
        features: np.ndarray,
        groups: np.ndarray,
        seed: int,
        is_new: np.ndarray | None = None,
        refit: Refit | None = None,
    ) -> Self:
        """Return the test for training images with these ``features`` [n, ..., D] and ``groups`` [n].

        Images that an encoder or its whitening has learned from lie closer together than new ones will. So
        the limits also hold for those that ``is_new`` [n] marks, and for each fold under a ``refit``.
        """
        kept = numpy_generator(seed, "novelty bank").permutation(len(features))[:_MOST_KEPT]
        familiar = np.asarray(mean_of_patches(features)[kept], dtype=np.float32)
        groups = groups[kept]
        if len(np.unique(groups)) == 1:
            # There is no other group to measure against, only other images.
            groups = np.arange(len(familiar))
        distances = _Bank(familiar).nearest(familiar, groups, groups)
        limits = _limits(distances)
        if is_new is not None and is_new[kept].any():
            limits = np.maximum(limits, _limits(distances[is_new[kept]]))
        if refit is not None:
            folds = np.unique(groups, return_inverse=True)[1] % _FOLDS
            for fold in np.unique(folds):
                rows = folds == fold
                refitted = refit(kept[rows])[kept]
                distances[rows] = _Bank(refitted).nearest(refitted[rows], groups[rows], groups)
            limits = np.maximum(limits, _limits(distances))
        return cls(familiar, limits)

    def flags(self, features: np.ndarray) -> np.ndarray:
        """Return [n] bool: whether each image with these ``features`` [n, ..., D] is unfamiliar."""
        return self.relative_distances(features) > 1

    def relative_distances(self, features: np.ndarray) -> np.ndarray:
        """Return [n]: how far each image is from the nearest training image, where 1 is the limit."""
        return (self._bank.nearest(mean_of_patches(features)) / self.limits_with_rounding).max(axis=1)

    @staticmethod
    def are_training_images(relative_distances: np.ndarray) -> np.ndarray:
        """Return [n] bool: whether each image is one of those whose features are kept."""
        return relative_distances < _SAME_IMAGE

    @property
    def is_a_sample(self) -> bool:
        """Whether there may have been more training images than are kept."""
        return len(self.familiar) >= _MOST_KEPT

    @property
    def limits_with_rounding(self) -> np.ndarray:
        """[2] the limits, raised so that rounding alone flags no image."""
        return self.limits * (1 + 1e-6) + 1e-6

    @cached_property
    def _bank(self) -> "_Bank":
        return _Bank(self.familiar)


@dataclass(frozen=True, eq=False)
class DecisionRule:
    """All that a predictor fits besides its head."""

    calibration: Calibration
    """What the target fitted on held-out scores, such as an inverse temperature."""
    out_of_distribution: OutOfDistribution | None
    """``None`` for a model that kept no features of its training images."""

    @classmethod
    def fit(
        cls,
        held_out: HeldOut,
        familiar: np.ndarray,
        groups: np.ndarray,
        seed: int,
        is_new: np.ndarray | None = None,
        refit: Refit | None = None,
    ) -> Self:
        """Return the rule for a head that gave these scores to images that it did not learn from.

        Args:
            familiar: The features of the images that count as familiar, in the layer that the head reads.
            groups: [n] the groups of those images.
            is_new: [n] whether the encoder did not learn from each of them.
        """
        return cls(held_out.calibration, OutOfDistribution.fit(familiar, groups, seed, is_new, refit))

    def flags(self, features: np.ndarray) -> np.ndarray:
        """Return [n] bool: whether each image is known to be unlike the training images."""
        if self.out_of_distribution is None:
            return np.zeros(len(features), bool)
        return self.out_of_distribution.flags(features)


def mean_of_patches(features: np.ndarray) -> np.ndarray:
    """Return [n, D] from pooled features, or from grids of patches [n, h, w, D]."""
    if features.ndim == 2:
        return features
    return features.mean(axis=tuple(range(1, features.ndim - 1)))


def _limits(distances: np.ndarray) -> np.ndarray:
    """Return [2]: for each column of ``distances`` [n, 2], what a new row exceeds with the chance _TAIL."""
    rank = min(len(distances), int(np.ceil((len(distances) + 1) * (1 - _TAIL))))
    return np.sort(distances, axis=0)[rank - 1]


class _Bank:
    """Features [m, D], ready to be searched."""

    def __init__(self, features: np.ndarray) -> None:
        self.features = features.astype(np.float64)
        self.norms = np.linalg.norm(self.features, axis=1)

    def nearest(
        self, queries: np.ndarray, their_groups: np.ndarray | None = None, groups: np.ndarray | None = None
    ) -> np.ndarray:
        """Return [n, 2]: each query's smallest distance to a row, and its smallest 1 - cosine.

        With ``their_groups`` [n] and the bank's ``groups`` [m], each query ignores its own group.
        """
        nearest = np.empty((len(queries), 2))
        for start in range(0, len(queries), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            chunk = queries[rows].astype(np.float64)
            norms = np.linalg.norm(chunk, axis=1, keepdims=True)
            products = chunk @ self.features.T
            squared_distances = norms**2 + self.norms**2 - 2 * products
            cosine_distances = 1 - products / np.maximum(norms * self.norms, 1e-30)
            if their_groups is not None:
                is_own_group = their_groups[rows, None] == groups
                squared_distances[is_own_group] = np.inf
                cosine_distances[is_own_group] = np.inf
            nearest[rows, 0] = np.sqrt(np.maximum(squared_distances.min(axis=1), 0))
            nearest[rows, 1] = cosine_distances.min(axis=1)
        return nearest
