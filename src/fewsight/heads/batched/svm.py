"""Linear support vector machines for many labellings of the same rows at once.

The model is scikit-learn's ``LinearSVC``: one class against the rest, ½|w|² + ½b² + c·Σ hinge². It is
solved by the alternating direction method of multipliers. The columns of the span are orthogonal, so
its least-squares step is a product shared by all labellings. Shapes are those of ``row_span``.
"""

import numpy as np

from fewsight.heads.batched.logistic import ABSENT
from fewsight.heads.batched.row_span import RowSpan, times

_TOLERANCE = 1e-5
_RELAXATION = 1.8
_STEPS_BETWEEN_CHECKS = 10
_TUNING_CHECKS = 20
_CHECKS = 5000


def solve_svm(span: RowSpan, labels: np.ndarray, classes: int, c: float) -> np.ndarray:
    """Return [r, C, P] weights on the span's columns, from [m, P] training labels."""
    targets = labels[:, None, :] == np.arange(classes)[:, None]
    signs = np.where(targets[:, 1:] if classes == 2 else targets, 1.0, -1.0)
    weights = _admm(span, signs, c)
    if classes == 2:
        weights = np.concatenate([-weights, weights], axis=1)
    is_present = targets.any(0)
    weights *= is_present
    weights[-1] += np.where(is_present, 0.0, ABSENT)
    return weights


def _admm(span: RowSpan, signs: np.ndarray, c: float) -> np.ndarray:
    solved = np.zeros((span.train.shape[-1], *signs.shape[1:]))
    unsolved = np.arange(signs.shape[-1])
    # Separable rows want a coupling of one over the columns' typical energy. Rows that cannot be
    # separated want more, up to the geometric mean of that and the loss's curvature.
    energies = span.energies()
    typical = np.exp(np.average(np.log(energies + 0.5 / c), axis=0, weights=energies > 1e-6))
    coupling = np.ones(signs.shape[1:]) / typical
    ceiling = np.sqrt(2 * c * coupling)
    state = signs.copy()
    for check in range(_CHECKS):
        shrink = coupling / (1 + coupling * span.energies())
        pull = signs * (2 * c / (2 * c + coupling))
        for _ in range(_STEPS_BETWEEN_CHECKS):
            # The loss's proximal step: a row inside its margin is pushed towards it.
            push = np.maximum(1 - signs * state, 0)
            push *= pull
            state += push
            weights = shrink * times(span.train.mT, state + push)
            gap = times(span.train, weights) - state
            state += _RELAXATION * gap - push
        done = np.abs(gap).max((0, 1)) < _TOLERANCE
        solved[..., unsolved[done]] = weights[..., done]
        if done.all():
            return solved
        if check < _TUNING_CHECKS:
            # The method is quickest when the fitted values and their scaled multipliers are of one size.
            push = np.maximum(1 - signs * state, 0) * pull
            ratio = np.linalg.norm(push, axis=0) / (np.linalg.norm(state + push, axis=0) + 1e-12)
            factor = np.minimum(np.clip(ratio, 0.25, 4) ** 0.5, ceiling / coupling)
            coupling *= factor
            state += push - push / factor
        span = span.select(~done)
        unsolved, signs, state, coupling, ceiling = (
            np.compress(~done, array, axis=-1) for array in (unsolved, signs, state, coupling, ceiling)
        )
    raise ArithmeticError("The linear SVM did not converge.")
