"""What can be said of features without labels."""

import numpy as np

_MOST_ROWS = 25_600


def effective_rank(features: np.ndarray) -> float:
    """RankMe: the exponential of the entropy of the singular values of ``features`` [n, D], uncentred."""
    rows = features[:: -(-len(features) // _MOST_ROWS)].astype(np.float64)
    gram = rows.T @ rows if len(rows) > rows.shape[1] else rows @ rows.T
    singular = np.sqrt(np.linalg.eigvalsh(gram).clip(min=0))
    if not singular.any():
        return 0.0
    shares = singular / singular.sum() + 1e-7
    return float(np.exp(-(shares * np.log(shares)).sum()))
