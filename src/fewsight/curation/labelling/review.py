"""Finds the labels that are most likely wrong: those that a model which has not seen them believes least.

The model is fitted twice, the second time without the labels that the first clearly disputes.
"""

import numpy as np
from scipy import special

from fewsight.curation.labelling.model import Examples, LabelModel, mapped
from fewsight.heads.ridge import Affine

_PENALTY = 1.0
"""Five times the usual one, as some labels are noise."""
_CLEAR_LEAD = 0.2
_INVERSE_TEMPERATURE = 6


def disputed_labels(model: LabelModel, examples: Examples) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows whose labels a model disputes, the least believed first, and its [k, C] answers."""
    # The model has learned from the latest examples, and any before them are new to it.
    learned = np.arange(len(examples.rows) - len(model.examples.rows), len(examples.rows))
    first = _left_out_scores(model, model.examples, np.arange(len(learned)))
    is_trusted = _lead(first, model.examples) > -_CLEAR_LEAD
    scores = _left_out_scores(model, examples, learned[is_trusted] if is_trusted.sum() > 1 else learned)
    answers = model.decided(scores)
    disputed = np.flatnonzero((answers != examples.targets).any(axis=1))
    order = disputed[np.argsort(_belief(scores[disputed], examples.take(disputed)), kind="stable")]
    return examples.rows[order], answers[order]


def _left_out_scores(model: LabelModel, examples: Examples, learned: np.ndarray) -> np.ndarray:
    """Return [k, C] scores from the ``learned`` other examples, half of them by the unsmoothed view."""
    smoothed = [_left_out_ridge(view, examples, learned) for view in model.space.views]
    return (np.mean(smoothed, axis=0) + _left_out_ridge(model.space.unsmoothed, examples, learned)) / 2


def _left_out_ridge(view: np.ndarray, examples: Examples, learned: np.ndarray) -> np.ndarray:
    targets = examples.targets[learned].astype(np.float32)
    points = view[examples.rows[learned]]
    mean = points.mean(axis=0)
    centred = points - mean
    inverse = np.linalg.inv(centred.T @ centred + _PENALTY * np.eye(len(mean))).astype(np.float32)
    weight = inverse @ (centred.T @ targets)
    scores = mapped(Affine(weight, targets.mean(axis=0) - mean @ weight), view, examples.rows)
    leverage = (((centred @ inverse) * centred).sum(axis=1) + 1 / len(learned))[:, None]
    scores[learned] = (scores[learned] - leverage * targets) / (1 - leverage)
    return scores


def _lead(scores: np.ndarray, examples: Examples) -> np.ndarray:
    """Return how far the scores side with each label. It is negative where they dispute it."""
    if examples.are_sets:
        return np.where(examples.targets, 2 * scores - 1, 1 - 2 * scores).min(axis=1)
    return scores[examples.targets] - np.where(examples.targets, -np.inf, scores).max(axis=1)


def _belief(scores: np.ndarray, examples: Examples) -> np.ndarray:
    if examples.are_sets:
        return _lead(scores, examples)
    return special.softmax(_INVERSE_TEMPERATURE * scores, axis=1)[examples.targets]
