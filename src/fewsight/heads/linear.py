"""The quick linear probe: multinomial logistic regression on standardised features."""

from dataclasses import dataclass

import numpy as np
from scipy import optimize, special

from fewsight.data import splits_0_1
from fewsight.data.splits import hold_out

PENALTIES = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5)
_FEWEST_TO_TUNE = 100
_MOST_TO_TUNE = 10_000
_TYPICAL_CURVATURE = 0.25


@dataclass(frozen=True)
class LinearModel:
    weight: np.ndarray
    """[C, D], on features as they come: the standardisation is folded in."""
    bias: np.ndarray
    penalty: float

    def logits(self, features: np.ndarray) -> np.ndarray:
        return features @ self.weight.T + self.bias


class _Problem:
    """Mean cross-entropy + penalty/2 · ‖W‖², in the eigenbasis of the features.

    There a diagonal preconditioner removes the features' own ill-conditioning, and L-BFGS needs tens
    of iterations where it would need hundreds.
    """

    def __init__(self, features: np.ndarray, labels: np.ndarray, classes: int) -> None:
        self.mean = features.mean(axis=0, dtype=np.float64)
        spread = features.std(axis=0, dtype=np.float64)
        scale = np.where(spread > 1e-6 * np.abs(self.mean), spread, np.inf)
        standard = (features - self.mean.astype(features.dtype)) / scale.astype(features.dtype)
        standard = standard.astype(np.float32, copy=False)
        if len(standard) < standard.shape[1]:
            basis = np.linalg.svd(standard, full_matrices=False)[2].T
        else:
            basis = np.linalg.eigh(standard.T @ standard)[1]
        self.to_basis = basis / scale[:, None]
        self.inputs = np.hstack([standard @ basis, np.ones((len(standard), 1), dtype=np.float32)])
        self.labels = labels
        self.solution = np.zeros((classes, self.inputs.shape[1]))

    def solve(self, penalty: float, tolerance: float) -> LinearModel:
        """Starts from the last solution."""
        n, (classes, width) = len(self.inputs), self.solution.shape
        penalties = np.append(np.full(width - 1, penalty), 0.0)
        variances = np.einsum("nd,nd->d", self.inputs, self.inputs) / n
        stretch = 1 / np.sqrt(_TYPICAL_CURVATURE / classes * variances + penalties)
        rows = np.arange(n)

        def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
            weight = flat.reshape(classes, width) * stretch
            logits = weight.astype(np.float32) @ self.inputs.T
            logits -= logits.max(axis=0)
            # The floor keeps denormal numbers, which are very slow, out of the product below.
            errors = np.exp(np.maximum(logits, -40))
            totals = errors.sum(axis=0)
            loss = (np.log(totals) - logits[self.labels, rows]).mean(dtype=np.float64)
            errors /= totals
            errors[self.labels, rows] -= 1
            gradient = errors @ self.inputs / n + penalties * weight
            return loss + 0.5 * (penalties * weight**2).sum(), (gradient * stretch).ravel()

        start = (self.solution / stretch).ravel()
        options = {"maxiter": 200, "ftol": tolerance, "gtol": 0, "maxcor": 6}
        found = optimize.minimize(objective, start, jac=True, method="L-BFGS-B", options=options)
        self.solution = found.x.reshape(classes, width) * stretch
        weight = self.solution[:, :-1] @ self.to_basis.T
        return LinearModel(weight, self.solution[:, -1] - weight @ self.mean, penalty)


def choose_penalty(
    features: np.ndarray,
    labels: np.ndarray,
    classes: int,
    validation: np.ndarray,
    validation_labels: np.ndarray,
) -> float:
    """The penalty with the lowest validation loss, going from strong to weak until the loss rises."""
    problem = _Problem(features, labels, classes)
    best, best_loss = PENALTIES[0], np.inf
    for penalty in PENALTIES:
        logits = problem.solve(penalty, tolerance=1e-3).logits(validation)
        loss = -special.log_softmax(logits, axis=1)[np.arange(len(logits)), validation_labels].mean()
        if loss >= best_loss:
            break
        best, best_loss = penalty, loss
    return best


def fit_linear(
    features: np.ndarray,
    labels: np.ndarray,
    classes: int,
    groups: np.ndarray,
    seed: int,
    penalty: float | None = None,
) -> LinearModel:
    """Fit ``features`` [n, D] to ``labels`` [n].

    Unless given, the penalty is chosen on a held-out fifth of these rows. With too few rows for that
    to be more than noise it is 1/n, which is scikit-learn's C = 1.
    """
    if penalty is None:
        held = hold_out(labels, groups, 0.2, seed)
        if len(labels) < _FEWEST_TO_TUNE or not held.any():
            penalty = 1 / len(labels)
        else:
            kept = np.flatnonzero(~held)
            if len(kept) > _MOST_TO_TUNE and not splits_0_1.in_force():
                kept = kept[np.argsort(groups[kept], kind="stable")]
            kept = kept[:: -(-len(kept) // _MOST_TO_TUNE)]
            penalty = choose_penalty(features[kept], labels[kept], classes, features[held], labels[held])
    return _Problem(features, labels, classes).solve(penalty, tolerance=1e-6)
