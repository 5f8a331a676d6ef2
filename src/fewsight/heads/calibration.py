"""Temperature scaling: probabilities that mean what they say, without changing any label."""

import numpy as np
from scipy import optimize, special


def fit_inverse_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """The factor on held-out ``logits`` [n, C] that gives the lowest cross-entropy.

    As in Platt's method the targets stop short of 0 and 1, so that a few right answers in a row
    cannot pass for certainty. With no held-out rows at all the result is near 0: no confidence.
    """
    rows, classes = logits.shape
    spread = float(np.median(np.ptp(logits, axis=1))) if rows else 0.0
    if spread < 1e-9:
        return 1e-6
    doubt = 1 / (rows + 2)
    targets = np.full((rows, classes), doubt / (classes - 1))
    targets[np.arange(rows), labels] = 1 - doubt

    def loss(log_factor: float) -> float:
        return -float((targets * special.log_softmax(logits * np.exp(log_factor) / spread, axis=1)).sum())

    return float(np.exp(optimize.minimize_scalar(loss, bounds=(-7, 7), method="bounded").x) / spread)
