"""Label propagation: from a few labels to many unlabelled images, along a graph of nearest neighbours.

The diffusion is that of "Learning with Local and Global Consistency".
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import sparse

from fewsight.data.folds import Fold
from fewsight.heads.base import AffineHead, LabelledFeatures, out_of_fold_scores
from fewsight.heads.knn import nearest
from fewsight.heads.linear import LinearHead
from fewsight.stats.classification import predicted_shares
from fewsight.targets.base import Target

_NEIGHBOURS = 20
_COSINE_POWER = 3
_ITERATIONS = 50
_ALPHA = 0.98
"""The share of a score that is passed on at each step."""
_PENALTY = 0.01


@dataclass(frozen=True, eq=False, kw_only=True)
class PropagationHead(AffineHead):
    """Logistic regression on the labelled images and on the unlabelled ones that their labels reach."""

    kind = "propagation"

    def fit(
        self,
        train: LabelledFeatures,
        target: Target,
        seed: int,
        validation: LabelledFeatures | None = None,
        unlabelled: np.ndarray | None = None,
    ) -> Self:
        graph = LabelPropagation(_joined(train.features, unlabelled))
        y = graph.spread(np.arange(len(train)), train.y, len(target.names))
        fitted = _fit_on_reached(graph.features, y, target, seed)
        return replace(self, weight=fitted.weight, bias=fitted.bias)

    def cross_validate(
        self,
        data: LabelledFeatures,
        target: Target,
        folds: Sequence[Fold],
        seed: int,
        unlabelled: np.ndarray | None = None,
    ) -> np.ndarray:
        """Return [n, C] held-out scores.

        One graph serves all folds. Held-out images stay in it without their labels, and are not fitted on.
        """
        graph = LabelPropagation(_joined(data.features, unlabelled))

        def predict(train: np.ndarray, test: np.ndarray) -> np.ndarray:
            y = graph.spread(train, data.y[train], len(target.names))
            y[np.setdiff1d(test, train)] = -1
            return _fit_on_reached(graph.features, y, target, seed).scores(data.features[test])

        return out_of_fold_scores(predict, folds, len(data))


def _joined(labelled: np.ndarray, unlabelled: np.ndarray | None) -> np.ndarray:
    return labelled if unlabelled is None else np.concatenate([labelled, unlabelled])


def _fit_on_reached(features: np.ndarray, y: np.ndarray, target: Target, seed: int) -> LinearHead:
    rows = np.flatnonzero(y >= 0)
    return LinearHead(penalty=_PENALTY).fit(LabelledFeatures(features[rows], y[rows], rows), target, seed)


class LabelPropagation:
    """The symmetrically normalised graph of the nearest neighbours among ``features`` [n, D]."""

    def __init__(self, features: np.ndarray) -> None:
        self.features = features
        count = len(features)
        centred = features - features.mean(axis=0)
        cosines, rows = nearest(centred, centred, _NEIGHBOURS + 1)
        is_other = rows != np.arange(count)[:, None]
        weights = cosines.clip(min=0) ** _COSINE_POWER * is_other
        edges = (np.arange(count).repeat(rows.shape[1]), rows.ravel())
        graph = sparse.csr_array((weights.ravel(), edges), shape=(count, count))
        graph = graph + graph.T
        scale = sparse.diags_array(1 / np.sqrt(graph.sum(axis=1) + 1e-12))
        self.mixing = scale @ graph @ scale

    def spread(self, rows: np.ndarray, y: np.ndarray, classes: int) -> np.ndarray:
        """Return [n]: a class for every image, or -1 where classes tie or none of the ``rows`` reaches it."""
        seeds = np.zeros((len(self.features), classes), dtype=np.float32)
        seeds[rows, y] = 1
        scores = seeds
        for _ in range(_ITERATIONS):
            scores = _ALPHA * (self.mixing @ scores) + seeds
        # A class in a dense region would otherwise swallow its neighbours. Each keeps its labels' share.
        scores = scores * (seeds.sum(axis=0) / np.maximum(scores.sum(axis=0), 1e-30))
        is_clear = predicted_shares(np.log(scores.astype(np.float64) + 1e-300)).max(axis=1) == 1
        propagated = np.where(is_clear, scores.argmax(axis=1), -1)
        propagated[rows] = y
        return propagated
