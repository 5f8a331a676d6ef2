"""Near-duplicates, as in "SemDeDup: Data-efficient learning at web-scale through semantic deduplication".

Only points of one cluster are compared, so a pair that lies across a border is missed.
"""

import numpy as np
from torch.nn import functional

from fewsight.core.messages import progress
from fewsight.curation.hierarchy import members_by_cluster
from fewsight.curation.points import Points
from fewsight.data.io.large_arrays import in_passes
from fewsight.nn.ops.matmul import linear

_BLOCK = 2048
_VALUES_AT_ONCE = 2**27


def find_originals(points: Points, clusters: np.ndarray, order: np.ndarray, epsilon: float) -> np.ndarray:
    """Return, for each point, the one that it nearly duplicates, or -1.

    That is the nearest point that is earlier by ``order``, if their cosine is above 1 − ε.
    """
    originals = np.full(len(points), -1)
    if not epsilon:
        return originals
    with progress("Seeking near-duplicates", len(points)) as advance:
        for batch in in_passes(members_by_cluster(clusters, order), _VALUES_AT_ONCE // points.width):
            # A cluster's members lie all over the matrix, so those of many are read in one pass.
            held = points.subset(np.concatenate(batch)).resident()
            start = 0
            for members in batch:
                found = _earlier_twins(held.subset(slice(start, start + len(members))), epsilon)
                originals[members] = np.where(found >= 0, members[found], -1)
                start += len(members)
            advance(start)
    return originals


def _earlier_twins(points: Points, epsilon: float) -> np.ndarray:
    """Return for each point the nearest one before it, or -1 unless their cosine is above 1 − ε."""
    twins = np.full(len(points), -1)
    for start in range(0, len(points), _BLOCK):
        later = slice(start, start + _BLOCK)
        own = functional.normalize(points.take(later), dim=1)
        best = np.full(len(own), 1 - epsilon)
        for before in range(0, start + 1, _BLOCK):
            if before == start:
                cosines = linear(own, own).tril_(-1).cpu().numpy()
            else:
                earlier = functional.normalize(points.take(slice(before, before + _BLOCK)), dim=1)
                cosines = linear(own, earlier).cpu().numpy()
            nearest = cosines.argmax(axis=1)
            closest = cosines[np.arange(len(own)), nearest]
            twins[later] = np.where(closest > best, before + nearest, twins[later])
            best = np.maximum(best, closest)
    return twins
