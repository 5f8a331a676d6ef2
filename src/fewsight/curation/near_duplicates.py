"""Near-duplicates, as in "SemDeDup: Data-efficient learning at web-scale through semantic deduplication".

Only points of one cluster are compared, so a pair that lies across a border is missed.
"""

import numpy as np
from torch.nn import functional

from fewsight.curation.hierarchy import members_by_cluster
from fewsight.curation.points import Points
from fewsight.nn.ops.matmul import linear

_BLOCK = 2048


def find_originals(points: Points, clusters: np.ndarray, order: np.ndarray, epsilon: float) -> np.ndarray:
    """Return, for each point, the one that it nearly duplicates, or -1.

    That is the nearest point that is earlier by ``order``, if their cosine is above 1 − ε.
    """
    originals = np.full(len(points), -1)
    if not epsilon:
        return originals
    for members in members_by_cluster(clusters, order):
        for start in range(0, len(members), _BLOCK):
            later = members[start : start + _BLOCK]
            own = functional.normalize(points.take(later), dim=1)
            best = np.full(len(later), 1 - epsilon)
            for before in range(0, start + 1, _BLOCK):
                earlier = members[before : before + _BLOCK]
                if before == start:
                    cosines = linear(own, own).tril_(-1).cpu().numpy()
                else:
                    cosines = linear(own, functional.normalize(points.take(earlier), dim=1)).cpu().numpy()
                nearest = cosines.argmax(axis=1)
                closest = cosines[np.arange(len(later)), nearest]
                originals[later] = np.where(closest > best, earlier[nearest], originals[later])
                best = np.maximum(best, closest)
    return originals
