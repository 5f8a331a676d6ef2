"""Draws a subset: evenly down a hierarchy, or as one of the baselines."""

import numpy as np

from fewsight.core.seeds import numpy_generator
from fewsight.curation.hierarchy import Hierarchy, members_by_cluster, ranks_within


def water_fill(total: int, room: np.ndarray, given: np.ndarray, priority: np.ndarray) -> np.ndarray:
    """Divide ``total`` into shares, within ``room``, so that ``given`` plus the share is as even as can be.

    What does not divide evenly goes to those with the lowest ``priority`` values.
    """

    def up_to(level: int) -> np.ndarray:
        return (level - given).clip(0, room)

    low, high = 0, int((given + room).max())
    while low < high:
        middle = (low + high + 1) // 2
        if up_to(middle).sum() <= total:
            low = middle
        else:
            high = middle - 1
    shares = up_to(low)
    rising = np.flatnonzero(up_to(low + 1) > shares)
    shares[rising[np.argsort(priority[rising], kind="stable")][: total - shares.sum()]] += 1
    return shares


def _quotas(
    hierarchy: Hierarchy, size: int, free: np.ndarray, taken: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return how many of the ``free`` points each first-level cluster gives. Remainders go at random."""
    counts = [np.stack([free, taken]).astype(np.int64)]
    for parents in hierarchy.parents:
        counts.append(np.stack([np.bincount(parents, weights=row) for row in counts[-1]]).astype(np.int64))
    quotas = np.array([size])
    above = [*hierarchy.parents[1:], np.zeros(hierarchy.levels[-1], np.int64)]
    for parents, (room, given) in zip(reversed(above), reversed(counts[1:]), strict=True):
        priority = rng.random(len(room))
        shares = np.zeros(len(room), np.int64)
        for quota, children in zip(quotas.tolist(), members_by_cluster(parents), strict=True):
            if quota:
                shares[children] = water_fill(quota, room[children], given[children], priority[children])
        quotas = shares
    return quotas


def _first_in_clusters(
    leaves: np.ndarray, quotas: np.ndarray, free: np.ndarray, keys: np.ndarray
) -> np.ndarray:
    """Mark each cluster's quota of ``free`` points, by rising key."""
    return ranks_within(leaves, np.where(free, keys, np.inf)) < quotas[leaves]


def balanced_sample(
    hierarchy: Hierarchy, size: int, is_redundant: np.ndarray, seed: int, nearest_first: bool = False
) -> np.ndarray:
    """Draw sorted points evenly from the top down. Redundant ones come only when all others are in."""
    rng = numpy_generator(seed, "balanced sample")
    leaves = hierarchy.parents[0]
    keys = hierarchy.distances if nearest_first else rng.random(len(leaves))
    chosen = np.zeros(len(leaves), bool)
    for free in (~is_redundant, is_redundant):
        if count := min(size - int(chosen.sum()), int(free.sum())):
            chosen |= _first_in_clusters(leaves, _quotas(hierarchy, count, free, chosen, rng), free, keys)
    return np.flatnonzero(chosen)


def random_sample(points: int, size: int, seed: int) -> np.ndarray:
    """Draw sorted points at random. For one seed, a smaller sample lies within a larger one."""
    return np.sort(numpy_generator(seed, "random sample").permutation(points)[:size])


def stratified_sample(labels: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Draw sorted points, one of each class in turn, so that a smaller sample lies within a larger one."""
    rng = numpy_generator(seed, "stratified sample")
    classes = np.unique(labels, return_inverse=True)[1]
    rounds = ranks_within(classes, rng.random(len(classes)))
    return np.sort(np.lexsort((rng.permutation(classes.max() + 1)[classes], rounds))[:size])
