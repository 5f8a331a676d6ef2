"""Learns from a few labels and a pool of unlabelled images, whatever the shares of the pool's classes.

1. Every image is drawn towards its nearest neighbours in the pool, which removes what is peculiar to it.
2. A ridge regression on the labelled images, so smoothed, gives each image of the pool a soft label.
3. A regression on the plain features of all the images learns those labels, and renews them a few times.
4. That is mixed with a regression on the labels alone. The latter counts for more as the labels grow, and
   where they can barely be told apart.

The result is one linear layer, so a new image needs no neighbours. The classes' shares of the pool are
estimated in the second step and never assumed, and the parts of it that fit no class are left out.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import special

from fewsight.core.feature_blocks import FeatureBlock
from fewsight.data.folds import groups_per_class
from fewsight.heads.base import LabelledFeatures, UnlabelledFeatures
from fewsight.heads.blocks import column_factors, mean_and_spread, usual_weighting
from fewsight.heads.neighbour_graph import NeighbourGraph, graphs_of, unit
from fewsight.heads.ridge import (
    PENALTY,
    Affine,
    RidgeHead,
    left_out_scores,
    mixture,
    ridge,
    rows_to_leave_out,
    trust_in,
    weighted_ridge,
)
from fewsight.targets.base import Target

FEWEST_UNLABELLED = 50
_ROUNDS = 6
_SINKHORN_STEPS = 3
_SHARPNESS = 3.0
"""The inverse temperature of soft labels, for scores whose deviation over the classes is 1."""
_LEAST_SHARE_OF_LABELS = 0.2
"""Of the loss in the regression on all images."""
_POOL_PENALTY = 1e-3
_UNLABELLED_WORTH_A_LABEL = 4
_SKILL_FOR_FULL_TRUST = 0.6
_GROUPS_TO_JUDGE_SKILL = (2, 4)
"""Of a class. With two, leaving one out says nothing, as it halves the class."""
_STRAY_QUANTILE = 0.05
_STRAY_SMOOTHING = 0.8
_STRAY_STEPS = 15


@dataclass(frozen=True, eq=False, kw_only=True)
class PropagationHead(RidgeHead):
    """A linear layer that learns from the labels, and from the unlabelled images that fit a class."""

    kind = "propagation"

    def fit(
        self,
        train: LabelledFeatures,
        target: Target,
        seed: int,
        validation: LabelledFeatures | None = None,
        unlabelled: UnlabelledFeatures | None = None,
    ) -> Self:
        classes = len(target.names)
        fitted = weighted_ridge(train, classes, self.blocks)
        if unlabelled is not None and len(unlabelled) >= FEWEST_UNLABELLED:
            is_stray = strays(train, unlabelled, self.blocks, classes)
            rows = np.flatnonzero(unlabelled.is_usable & ~is_stray)
            if len(rows) >= FEWEST_UNLABELLED:
                with_pool = _from_pool(graphs_of(unlabelled, self.blocks, classes), train, rows, classes)
                share = len(rows) / (len(rows) + _UNLABELLED_WORTH_A_LABEL * len(train))
                share *= _trust_in_self_training(train, self.blocks, classes)
                fitted = mixture([with_pool, fitted], [share, 1 - share])
        return replace(self, weight=fitted.weight.T, bias=fitted.bias)


def strays(
    train: LabelledFeatures, pool: UnlabelledFeatures, blocks: Sequence[FeatureBlock], classes: int
) -> np.ndarray:
    """Return [m] bool: whether each image lies in a part of the pool that fits no class.

    An image's fit is its highest score under a regression without a bias, which is 0 far from every label.
    A stray and its neighbours fit worse than nearly all labelled images do when they are left out.
    """
    rows, has_mates = rows_to_leave_out(train)
    if not has_mates.any():
        return np.zeros(len(pool), dtype=bool)
    graphs = graphs_of(pool, blocks, classes)
    graph = graphs[len(graphs) // 2]
    smoothed = unit(graph.smoothed_outside(graph.projection(train.features)))
    targets = np.eye(classes)[train.y]
    weight = np.linalg.solve(
        smoothed.T @ smoothed + PENALTY * np.eye(smoothed.shape[1]), smoothed.T @ targets
    )
    fits = graph.diffused((unit(graph.smoothed) @ weight).max(axis=1), _STRAY_SMOOTHING, _STRAY_STEPS)
    left_out = left_out_scores(smoothed[rows], targets[rows], train.groups[rows], has_bias=False)
    return fits < np.quantile(left_out[has_mates].max(axis=1), _STRAY_QUANTILE)


def _trust_in_self_training(train: LabelledFeatures, blocks: Sequence[FeatureBlock], classes: int) -> float:
    """Return 0 to 1. Where a left-out label is hardly found more often than by chance, the pool misleads.

    Its clusters then follow something other than the classes, such as the lighting or the part's shape.
    """
    rows, has_mates = rows_to_leave_out(train)
    if not has_mates.any():
        return 1.0
    mean, spread = mean_and_spread(train.features)
    scaled = (train.features[rows] - mean) * column_factors(spread, usual_weighting(blocks, len(mean)))
    y = train.y[rows]
    is_right = left_out_scores(scaled, np.eye(classes)[y], train.groups[rows]).argmax(axis=1) == y
    skill = (is_right[has_mates].mean() - 1 / classes) / (1 - 1 / classes)
    doubt = 1 - np.clip(skill / _SKILL_FOR_FULL_TRUST, 0, 1)
    groups = np.median(groups_per_class(y, train.groups[rows])[y])
    return float(1 - doubt * np.interp(groups, _GROUPS_TO_JUDGE_SKILL, (0, 1)))


def _from_pool(
    graphs: Sequence[NeighbourGraph], train: LabelledFeatures, rows: np.ndarray, classes: int
) -> Affine:
    """Return the mixture of what is learned on each graph, from the labels and these ``rows`` of the pool."""
    targets = np.eye(classes)[train.y]
    maps = []
    smoothed_sets = []
    for graph in graphs:
        points = graph.projection(train.features)
        smoothed = unit(graph.smoothed_outside(points))
        scores = ridge(smoothed, targets, PENALTY)(unit(graph.smoothed[rows]))
        weight, bias = _self_trained(points, targets, graph.points[rows], scores)
        maps.append(Affine(graph.projection.weight @ weight, graph.projection.bias @ weight + bias))
        smoothed_sets.append(smoothed)
    return mixture(maps, trust_in(smoothed_sets, train, classes))


def _self_trained(labelled: np.ndarray, targets: np.ndarray, pool: np.ndarray, scores: np.ndarray) -> Affine:
    """Return the weighted ridge regression on the labels and on soft labels, which start from ``scores``."""
    points = np.concatenate([labelled, pool])
    weights = np.full(len(points), (1 - _LEAST_SHARE_OF_LABELS) / len(points), np.float32)
    weights[: len(labelled)] += _LEAST_SHARE_OF_LABELS / len(labelled)
    mean = weights @ points
    centred = points - mean
    weighted = centred.T * weights
    inverse = np.linalg.inv(weighted @ centred + _POOL_PENALTY * np.eye(len(mean)))
    # Left to itself, self-training lets a class swallow its neighbour. So the shares stay as first found.
    shares = soft_labels(scores).mean(axis=0)
    for _ in range(_ROUNDS):
        soft = soft_labels(scores)
        for _ in range(_SINKHORN_STEPS):
            soft *= shares / np.maximum(soft.mean(axis=0), 1e-30)
            soft /= soft.sum(axis=1, keepdims=True)
        wanted = np.concatenate([targets, soft], dtype=np.float32)
        weight = (inverse @ (weighted @ wanted)).astype(np.float32)
        fitted = Affine(weight, weights @ wanted - mean @ weight)
        scores = fitted(pool)
    return fitted


def soft_labels(scores: np.ndarray) -> np.ndarray:
    """Return [n, C] shares of each class, which are equally sharp whatever the scale of ``scores``."""
    return special.softmax(_SHARPNESS * scores / max(scores.std(axis=1).mean(), 1e-30), axis=1)
