"""The images as points in a few directions, in which a model refits and chooses between two keystrokes."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import numpy as np

from fewsight.core.feature_blocks import FeatureBlock
from fewsight.curation.labelling.pool import LabellingPool, Roles
from fewsight.encoders.preprocessing import batch_rows
from fewsight.heads.base import UnlabelledFeatures
from fewsight.heads.neighbour_graph import graphs_of, unit

_MOST_IN_GRAPH = 4000
_FEWEST_IN_GRAPH = 64
"""While more are on their way."""
_GROWTH_TO_REBUILD = 1.5
_MOST_EMBEDDED_EARLY = 500
_ROWS_AT_ONCE = (16, 1024)
_SECONDS_A_STEP = 2.0


class LabelSpace:
    """Each image, drawn towards its neighbours in a random sample of the pool. No label goes into it."""

    views: list[np.ndarray]
    """[n, d] unit vectors for each weighting of the encoder's layers, with the usual one in the middle."""
    unsmoothed: np.ndarray
    """[n, d] the usual view without the neighbours' pull, which can draw an odd image into another class."""
    is_placed: np.ndarray
    """[n] bool: which rows have their points yet."""

    def __init__(
        self, count: int, rows: np.ndarray, features: np.ndarray, blocks: Sequence[FeatureBlock]
    ) -> None:
        """Make a space for ``count`` rows from a sample, which is ``rows`` with their ``features``."""
        self._graphs = graphs_of(UnlabelledFeatures(features, rows), blocks, 1)
        self.views = [np.zeros((count, graph.points.shape[1]), np.float32) for graph in self._graphs]
        self.unsmoothed = np.zeros_like(self.points)
        self.unsmoothed[rows] = unit(self._graphs[len(self._graphs) // 2].points)
        self.is_placed = np.zeros(count, bool)
        for view, graph in zip(self.views, self._graphs, strict=True):
            view[rows] = unit(graph.smoothed)
        self.is_placed[rows] = True

    @classmethod
    def of(
        cls, features: np.ndarray, blocks: Sequence[FeatureBlock], pool: LabellingPool, roles: Roles
    ) -> Self:
        """Return the space of a pool whose set has all its ``features`` [n, D]."""
        sample = _graph_rows(pool, roles)
        space = cls(len(features), sample, features[sample], blocks)
        for part in batch_rows(len(pool.rows), _ROWS_AT_ONCE[1]):
            space.place(pool.rows[part], features[pool.rows[part]])
        return space

    def place(self, rows: np.ndarray, features: np.ndarray) -> None:
        """Give these rows their points, if they have none. Other threads may go on reading."""
        is_new = ~self.is_placed[rows]
        if not is_new.any():
            return
        for view, graph in zip(self.views, self._graphs, strict=True):
            points = graph.projection(features[is_new])
            view[rows[is_new]] = unit(graph.smoothed_outside(points))
            if view is self.points:
                self.unsmoothed[rows[is_new]] = unit(points)
        self.is_placed[rows] = True

    @property
    def points(self) -> np.ndarray:
        """The view under the usual weighting."""
        return self.views[len(self.views) // 2]

    def nearest(self, row: int, among: np.ndarray, count: int) -> np.ndarray:
        """Return the ``count`` placed rows that are most like one, the nearest first."""
        among = among[self.is_placed[among] & (among != row)]
        return among[np.argsort(-(self.points @ self.points[row])[among], kind="stable")[:count]]


def _graph_rows(pool: LabellingPool, roles: Roles) -> np.ndarray:
    # The checks stay outside, so that they meet the model as a new image will.
    rows = pool.distinct_rows()
    return rows[~roles.is_reserved[rows]][:_MOST_IN_GRAPH]


def growing_spaces(
    features_of: Callable[[np.ndarray], np.ndarray],
    blocks: Sequence[FeatureBlock],
    pool: LabellingPool,
    roles: Roles,
) -> Iterator[tuple[LabelSpace | None, int]]:
    """Embed a pool bit by bit. After each, yield the best space so far, and how many images are embedded.

    The last space is that of :meth:`LabelSpace.of`.
    """
    early = np.concatenate([roles.training[:_MOST_EMBEDDED_EARLY], roles.checks[:_MOST_EMBEDDED_EARLY]])
    order = np.concatenate([early, pool.rows[~np.isin(pool.rows, early)]])
    positions = np.zeros(len(pool.groups), np.int64)
    positions[order] = np.arange(len(order))
    sample = _graph_rows(pool, roles)
    space = None
    in_graph = 0
    built_at = time.monotonic()
    # Features are kept only for as long as the graph may be built again.
    kept: list[np.ndarray] = []
    for done, features in _timed_steps(features_of, order):
        if in_graph < len(sample):
            kept.append(features)
            ready = sample[positions[sample] < done]
            has_grown = len(ready) >= max(_FEWEST_IN_GRAPH, _GROWTH_TO_REBUILD * in_graph)
            if len(ready) == len(sample) or (has_grown and time.monotonic() > built_at + _SECONDS_A_STEP):
                features = np.concatenate(kept)
                space = LabelSpace(len(positions), ready, features[positions[ready]], blocks)
                in_graph = len(ready)
                built_at = time.monotonic()
                kept = [features] if in_graph < len(sample) else []
        if space is not None:
            space.place(order[done - len(features) : done], features)
        yield space, done


def _timed_steps(
    features_of: Callable[[np.ndarray], np.ndarray], order: np.ndarray
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield how many rows are done, and the latest features. A step takes a few seconds at most."""
    size, most = _ROWS_AT_ONCE
    done = 0
    while done < len(order):
        started = time.monotonic()
        features = features_of(order[done : done + size])
        done += len(features)
        is_quick = time.monotonic() - started < _SECONDS_A_STEP
        size = min(2 * size, most) if is_quick else max(size // 2, _ROWS_AT_ONCE[0])
        yield done, features
