"""Near-duplicates, as in "SemDeDup: Data-efficient learning at web-scale through semantic deduplication".

Only points of one cluster are compared, so a pair that lies across a border is missed.
"""

import numpy as np
import torch
from torch.nn import functional

from fewsight.core.seeds import numpy_generator
from fewsight.curation.hierarchy import members_by_cluster
from fewsight.curation.kmeans import assign, kmeans
from fewsight.curation.points import Points
from fewsight.nn.matmul import linear

_BLOCK = 2048
_POINTS_IN_A_CLUSTER = 2000
_LOOKALIKE = 0.005


def earlier_twins(points: Points, clusters: np.ndarray, order: np.ndarray, epsilon: float) -> np.ndarray:
    """[n] the nearest point that is earlier by ``order`` and has a cosine above 1 − ε; or else -1."""
    twins = np.full(len(points), -1)
    for members in members_by_cluster(clusters, order) if epsilon else ():
        for start in range(0, len(members), _BLOCK):
            later = members[start : start + _BLOCK]
            own, best = functional.normalize(points.take(later), dim=1), np.full(len(later), 1 - epsilon)
            for before in range(0, start + 1, _BLOCK):
                earlier = members[before : before + _BLOCK]
                if before == start:
                    cosines = linear(own, own).tril_(-1).cpu().numpy()
                else:
                    cosines = linear(own, functional.normalize(points.take(earlier), dim=1)).cpu().numpy()
                nearest = cosines.argmax(axis=1)
                closest = cosines[np.arange(len(later)), nearest]
                twins[later] = np.where(closest > best, earlier[nearest], twins[later])
                best = np.maximum(best, closest)
    return twins


def lookalikes(thumbnails: np.ndarray, seed: int = 0) -> np.ndarray:
    """[n] the earlier of ``thumbnails`` [n, H, W, bands] that each is a resized or re-saved copy of, or -1.

    Each band's own mean is taken out, so that two plain pictures of one colour are not copies.
    """
    detail = (thumbnails - thumbnails.mean(axis=(1, 2), keepdims=True)).reshape(len(thumbnails), -1)
    detail /= np.linalg.norm(detail, axis=1, keepdims=True) + 1e-6
    points, rng = Points.plain(detail, torch.device("cpu")), numpy_generator(seed, "lookalikes")
    k = len(points) // _POINTS_IN_A_CLUSTER + 1
    centres = kmeans(points.subset(rng.permutation(len(points))[: 64 * k]), k, rng, iterations=5).centres
    return earlier_twins(points, assign(points, centres)[0], np.arange(len(points)), _LOOKALIKE)
