"""The shape of a pool of unlabelled images: its main directions, and each image's nearest neighbours.

No label and no labelled image goes into it. So one graph serves every fold of a cross-validation, and a
labelled image meets it as any new image will.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from fewsight.core.feature_blocks import FeatureBlock
from fewsight.heads.base import UnlabelledFeatures
from fewsight.heads.blocks import column_factors, mean_and_spread, principal_axes, weightings
from fewsight.heads.knn import nearest
from fewsight.heads.ridge import Affine

_DIRECTIONS = 96
_DIRECTIONS_A_CLASS = 3
_SHARE_FOR_NEIGHBOURS = 2 / 3
"""Of the directions. The weakest would only add noise to the distances."""
_MOST_FOR_DIRECTIONS = 2000
# Each direction is divided by its deviation to these powers. At 1 all would count alike.
_WHITENING = 0.25
_WHITENING_FOR_NEIGHBOURS = 0.5
_NEIGHBOURS = 8
_COSINE_POWER = 3
_SMOOTHING = 0.6
"""The share of a smoothed image that comes from its neighbours."""
_SMOOTHING_STEPS = 10


def graphs_of(
    pool: UnlabelledFeatures, blocks: Sequence[FeatureBlock], classes: int
) -> list["NeighbourGraph"]:
    """Return the pool's graph under each weighting of the blocks. They are made once for a pool."""
    key = (NeighbourGraph, tuple(blocks), classes)
    if key not in pool.derived:
        directions = max(_DIRECTIONS, _DIRECTIONS_A_CLASS * classes)
        mean, spread = mean_and_spread(pool.features)
        pool.derived[key] = [
            NeighbourGraph(pool.features, mean, column_factors(spread, each), directions)
            for each in weightings(blocks, len(mean))
        ]
    return pool.derived[key]


class NeighbourGraph:
    """The images of a pool as points in a few directions, each joined to its nearest others."""

    projection: Affine
    """From features to points."""
    points: np.ndarray
    """[m, d], with a mean squared length of 1."""
    walk: sparse.csr_array
    """[m, m] the chances of a step from each image to each other."""
    smoothed: np.ndarray
    """[m, d] each point's direction, drawn towards those of its neighbours."""

    def __init__(self, features: np.ndarray, mean: np.ndarray, factors: np.ndarray, directions: int) -> None:
        """Take ``features`` [m, D] in an order that is as good as random, and how to scale them."""
        sample = ((features[:_MOST_FOR_DIRECTIONS] - mean) * factors).astype(np.float32)
        axes, deviations = principal_axes(sample, directions)
        scales = deviations**-_WHITENING
        weight = factors[:, None] * axes * (scales / np.linalg.norm(deviations * scales))
        self.projection = Affine(weight.astype(np.float32), (-mean @ weight).astype(np.float32))
        self.points = self.projection(features)
        kept = int(np.ceil(_SHARE_FOR_NEIGHBOURS * directions))
        self._to_search = (deviations[:kept] ** (_WHITENING - _WHITENING_FOR_NEIGHBOURS)).astype(np.float32)
        self._searched = self._for_search(self.points)

        count = len(features)
        cosines, rows = nearest(self._searched, self._searched, _NEIGHBOURS + 1)
        edges = _edges(cosines * (rows != np.arange(count)[:, None]), rows, count)
        self.walk = _as_chances(edges + edges.T)
        self.smoothed = self.diffused(unit(self.points), _SMOOTHING, _SMOOTHING_STEPS)

    def diffused(self, values: np.ndarray, share: float, steps: int) -> np.ndarray:
        """Return [m, k] ``values``, with a ``share`` of each row taken from its neighbours' results."""
        result = values
        for _ in range(steps):
            result = share * (self.walk @ result) + (1 - share) * values
        return result

    def links(self, points: np.ndarray) -> sparse.csr_array:
        """Return [n, m]: the chances of a step from each of some outside ``points`` into the pool."""
        cosines = self._for_search(points) @ self._searched.T
        count = min(_NEIGHBOURS, cosines.shape[1])
        rows = np.argpartition(-cosines, count - 1, axis=1)[:, :count]
        return _as_chances(_edges(np.take_along_axis(cosines, rows, axis=1), rows, cosines.shape[1]))

    def smoothed_outside(self, points: np.ndarray) -> np.ndarray:
        """Return what ``smoothed`` would hold for some outside ``points`` [n, d]."""
        return _SMOOTHING * (self.links(points) @ self.smoothed) + (1 - _SMOOTHING) * unit(points)

    def _for_search(self, points: np.ndarray) -> np.ndarray:
        return unit(points[:, : len(self._to_search)] * self._to_search)


def unit(rows: np.ndarray) -> np.ndarray:
    """Return the rows at length 1. A row of zeros stays one."""
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)


def _edges(cosines: np.ndarray, rows: np.ndarray, count: int) -> sparse.csr_array:
    weights = cosines.clip(min=0) ** _COSINE_POWER
    starts = np.arange(len(rows)).repeat(rows.shape[1])
    return sparse.csr_array((weights.ravel(), (starts, rows.ravel())), shape=(len(rows), count))


def _as_chances(edges: sparse.csr_array) -> sparse.csr_array:
    totals = np.maximum(edges.sum(axis=1), 1e-30)
    return sparse.csr_array(edges.multiply(1 / totals[:, None]))
