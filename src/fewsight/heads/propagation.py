"""Spreading a few labels through many unlabelled images, along a graph of nearest neighbours.

The diffusion is that of "Learning with Local and Global Consistency".
"""

import numpy as np
from scipy import sparse

from fewsight.heads.knn import nearest

_NEIGHBOURS, _SHARPNESS, _ITERATIONS = 20, 3, 50
_REACH = 0.98


class LabelPropagation:
    def __init__(self, features: np.ndarray) -> None:
        centred, count = features - features.mean(axis=0), len(features)
        cosines, rows = nearest(centred, centred, _NEIGHBOURS + 1)
        weights = cosines.clip(min=0) ** _SHARPNESS * (rows != np.arange(count)[:, None])
        edges = np.arange(count).repeat(rows.shape[1]), rows.ravel()
        graph = sparse.csr_array((weights.ravel(), edges), shape=(count, count))
        graph = graph + graph.T
        scale = sparse.diags_array(1 / np.sqrt(graph.sum(axis=1) + 1e-12))
        self.mixing = scale @ graph @ scale

    def spread(self, rows: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
        """[n] a class for every image, or -1 where no path leads to any of the labelled ``rows``."""
        seeds = np.zeros((self.mixing.shape[0], classes), dtype=np.float32)
        seeds[rows, labels] = 1
        scores = seeds
        for _ in range(_ITERATIONS):
            scores = _REACH * (self.mixing @ scores) + seeds
        # A class in a dense region would otherwise swallow its neighbours. Each keeps its labels' share.
        scores = scores * (seeds.sum(axis=0) / np.maximum(scores.sum(axis=0), 1e-30))
        spread = np.where(scores.any(axis=1), scores.argmax(axis=1), -1)
        spread[rows] = labels
        return spread
