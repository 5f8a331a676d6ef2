"""Multinomial logistic regression for many labellings of the same rows at once.

The model is scikit-learn's ``LogisticRegression``: ½|W|² + c·Σ cross-entropy, with a free intercept.
It is solved by Newton's method with conjugate gradients, so that all labellings share each matrix
product. Shapes are those of ``row_span``.
"""

import numpy as np

from fewsight.heads.batched.row_span import RowSpan, times

ABSENT = -1e4
"""The score of a class that has no training row."""

_LOGIT_TOLERANCE = 1e-2
"""On the last Newton step, which is then taken: probabilities end within about 1e-4."""
_NEWTON_STEPS = 200
_HALVINGS = 30


def solve_logistic(span: RowSpan, labels: np.ndarray, classes: int, c: float) -> np.ndarray:
    """Return [r, C, P] weights on the span's columns, from [m, P] training labels."""
    targets = labels[:, None, :] == np.arange(classes)[:, None]
    present = targets.any(0)
    # With two classes scikit-learn penalises one weight vector, not two opposite halves of it.
    strength = np.where(present.sum(0) == 2, 2 / c, 1 / c)
    penalty = np.ones((span.train.shape[-1], 1, 1)) * strength
    penalty[-1] = 0
    offsets = np.where(present, 0.0, ABSENT)
    weights = _newton(span, targets.astype(np.float64), offsets, penalty)
    weights[-1] += offsets
    return weights


def _newton(span: RowSpan, targets: np.ndarray, offsets: np.ndarray, penalty: np.ndarray) -> np.ndarray:
    solved = np.zeros((len(penalty), *targets.shape[1:]))
    unsolved = np.arange(targets.shape[-1])
    weights = solved.copy()
    logits = np.zeros_like(targets) + offsets
    loss, probabilities = _objective(weights, logits, targets, penalty)
    for newton_step in range(_NEWTON_STEPS):
        gradient = times(span.train.mT, probabilities - targets) + penalty * weights
        direction = _newton_direction(span, probabilities, penalty, gradient)
        change = times(span.train, direction)
        moved = np.maximum(np.abs(change).max((0, 1)), np.abs(times(span.test, direction)).max((0, 1)))
        done = moved < _LOGIT_TOLERANCE
        if done.any():
            solved[..., unsolved[done]] = (weights + direction)[..., done]
            if done.all():
                return solved
            span = span.select(~done)
            unsolved, weights, logits, targets, penalty, loss, direction, change = (
                np.compress(~done, array, axis=-1)
                for array in (unsolved, weights, logits, targets, penalty, loss, direction, change)
            )
        # Where the rows are separable, Newton's early steps fall well short of the answer.
        step = np.full(len(unsolved), 2.0 if newton_step < 2 else 1.0)
        for _ in range(_HALVINGS):
            new_weights = weights + step * direction
            new_logits = logits + step * change
            new_loss, probabilities = _objective(new_weights, new_logits, targets, penalty)
            worse = new_loss > loss + 1e-12 * (1 + loss)
            if not worse.any():
                break
            step[worse] /= 2
        weights = new_weights
        logits = new_logits
        loss = new_loss
    raise ArithmeticError("The logistic probe did not converge.")


def _objective(
    weights: np.ndarray, logits: np.ndarray, targets: np.ndarray, penalty: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the penalised loss [P] and the probabilities [m, C, P]."""
    shifted = logits - logits.max(1, keepdims=True)
    probabilities = np.exp(shifted)
    totals = probabilities.sum(1, keepdims=True)
    probabilities /= totals
    loss = np.log(totals).sum((0, 1)) - _dot(shifted, targets) + _dot(penalty * weights, weights) / 2
    return loss, probabilities


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("icp,icp->p", a, b)


def _newton_direction(
    span: RowSpan, probabilities: np.ndarray, penalty: np.ndarray, gradient: np.ndarray
) -> np.ndarray:
    """Return Newton's step, by preconditioned conjugate gradients.

    Single precision will do, as the next step corrects any error.
    """
    rows, classes, _ = probabilities.shape
    curvature = (rows - _dot(probabilities, probabilities)) / (rows * (classes - 1)) + 1e-12
    scaling = (1 / (penalty + curvature * span.energies())).astype(np.float32)
    design, probabilities, penalty, residual = (
        array.astype(np.float32) for array in (span.train, probabilities, penalty, -gradient)
    )
    direction = np.zeros_like(residual)
    search = scaling * residual
    size = _dot(residual, search)
    enough = 3e-3 * size + 1e-20
    for _ in range(len(penalty) * classes):
        going = size > enough
        if not going.any():
            break
        response = times(design, search)
        response -= np.einsum("icp,icp->ip", probabilities, response)[:, None]
        response *= probabilities
        bent = times(design.mT, response)
        bent += penalty * search
        stride = going * size / np.maximum(_dot(search, bent), 1e-30)
        direction += stride * search
        residual -= stride * bent
        scaled = scaling * residual
        previous = size
        size = _dot(residual, scaled)
        search *= going * size / np.maximum(previous, 1e-30)
        search += scaled
    return direction.astype(np.float64)
