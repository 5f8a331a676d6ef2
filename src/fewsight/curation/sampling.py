"""Drawing a subset: evenly down a hierarchy, or as one of the baselines."""

import numpy as np

from fewsight.core.seeds import numpy_generator
from fewsight.curation.hierarchy import Hierarchy, members_by_cluster, ranks_within


def water_fill(total: int, room: np.ndarray, given: np.ndarray, priority: np.ndarray) -> np.ndarray:
    """Shares of ``total``, within ``room``, that bring ``given`` plus the share to as even a level as can be.

    What does not divide evenly goes to the children of the lowest ``priority`` values.
    """

    def up_to(level: int) -> np.ndarray:
        return (level - given).clip(0, room)

    low, high = 0, int((given + room).max())
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if up_to(middle).sum() <= total else (low, middle - 1)
    shares = up_to(low)
    rising = np.flatnonzero(up_to(low + 1) > shares)
    shares[rising[np.argsort(priority[rising], kind="stable")][: total - shares.sum()]] += 1
    return shares


def _quotas(
    hierarchy: Hierarchy, size: int, free: np.ndarray, taken: np.ndarray, rng: np.random.Generator | None
) -> np.ndarray:
    """How many of the ``free`` points each first-level cluster gives. Without ``rng``, the large lead."""
    counts = [np.stack([free, taken]).astype(np.int64)]
    for parents in hierarchy.parents:
        counts.append(np.stack([np.bincount(parents, weights=row) for row in counts[-1]]).astype(np.int64))
    quotas = np.array([size])
    above = [*hierarchy.parents[1:], np.zeros(hierarchy.levels[-1], np.int64)]
    for parents, (room, given) in zip(reversed(above), reversed(counts[1:]), strict=True):
        priority = -room if rng is None else rng.random(len(room))
        shares = np.zeros(len(room), np.int64)
        for quota, children in zip(quotas.tolist(), members_by_cluster(parents), strict=True):
            if quota:
                shares[children] = water_fill(quota, room[children], given[children], priority[children])
        quotas = shares
    return quotas


def _first_in_clusters(
    leaves: np.ndarray, quotas: np.ndarray, free: np.ndarray, keys: np.ndarray
) -> np.ndarray:
    return ranks_within(leaves, np.where(free, keys, np.inf)) < quotas[leaves]


def balanced_sample(
    hierarchy: Hierarchy, size: int, is_spare: np.ndarray, seed: int, nearest_first: bool = False
) -> np.ndarray:
    """Sorted points, spread evenly from the top down. Spare ones are drawn only when all others are in."""
    rng, leaves = numpy_generator(seed, "balanced sample"), hierarchy.parents[0]
    keys = hierarchy.distances if nearest_first else rng.random(len(leaves))
    chosen = np.zeros(len(leaves), bool)
    for free in (~is_spare, is_spare):
        if count := min(size - int(chosen.sum()), int(free.sum())):
            chosen |= _first_in_clusters(leaves, _quotas(hierarchy, count, free, chosen, rng), free, keys)
    return np.flatnonzero(chosen)


def worth_labelling(
    hierarchy: Hierarchy, size: int, is_spare: np.ndarray, is_labelled: np.ndarray
) -> np.ndarray:
    """Sorted: the most typical unlabelled points of large clusters, in the branches with fewest labels."""
    leaves, chosen = hierarchy.parents[0], np.zeros(len(is_spare), bool)
    for free in (~is_spare & ~is_labelled, is_spare & ~is_labelled):
        if count := min(size - int(chosen.sum()), int(free.sum())):
            quotas = _quotas(hierarchy, count, free, is_labelled | chosen, None)
            chosen |= _first_in_clusters(leaves, quotas, free, hierarchy.distances)
    return np.flatnonzero(chosen)


def random_sample(points: int, size: int, seed: int) -> np.ndarray:
    """Sorted. For one seed, a smaller sample lies within a larger one."""
    return np.sort(numpy_generator(seed, "random sample").permutation(points)[:size])


def stratified_sample(labels: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Sorted: one of each class in turn, so sizes nest, and classes differ by one at most until they end."""
    rng = numpy_generator(seed, "stratified sample")
    codes = np.unique(labels, return_inverse=True)[1]
    rounds = ranks_within(codes, rng.random(len(codes)))
    return np.sort(np.lexsort((rng.permutation(codes.max() + 1)[codes], rounds))[:size])
