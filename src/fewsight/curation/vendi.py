"""Diversity as an effective number of items, from "The Vendi Score" and "Cousins of the Vendi Score"."""

import math

import numpy as np

from fewsight.core.seeds import numpy_generator
from fewsight.curation.points import pieces_of
from fewsight.data.io.large_arrays import copied_rows


def vendi_of_spectrum(eigenvalues: np.ndarray, order: float = 1.0) -> float:
    """Return the exponential of the Rényi entropy of eigenvalues that sum to 1."""
    # Below order 1, eigenvalues that are only rounding would each count as a sizeable part of an item.
    shares = eigenvalues[eigenvalues > 10 * len(eigenvalues) * np.finfo(float).eps * eigenvalues.max()]
    shares = shares / shares.sum()
    if order == 1:
        return float(np.exp(-(shares * np.log(shares)).sum()))
    largest = shares.max()
    if math.isinf(order):
        return float(1 / largest)
    return float(
        np.exp((order * np.log(largest) + np.log(((shares / largest) ** order).sum())) / (1 - order))
    )


def kernel_vendi(similarities: np.ndarray, order: float = 1.0, weights: np.ndarray | None = None) -> float:
    """Return the score of ``similarities`` [n, n] with a unit diagonal; ``weights`` are probabilities."""
    roots = np.sqrt(np.full(len(similarities), 1 / len(similarities)) if weights is None else weights)
    return vendi_of_spectrum(np.linalg.eigvalsh(similarities * roots * roots[:, None]), order)


def _unit(rows: np.ndarray) -> np.ndarray:
    rows = rows.astype(np.float64)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def vendi(features: np.ndarray, rows: np.ndarray, order: float = 1.0) -> float:
    """Return the exact score for the cosines of these non-zero rows.

    With more rows than columns it streams through XᵀX / n, which has the non-zero eigenvalues of XXᵀ / n.
    """
    if len(rows) <= features.shape[1]:
        unit = _unit(copied_rows(features, rows))
        return kernel_vendi(unit @ unit.T, order)
    pieces = (_unit(copied_rows(features, piece)) for piece in pieces_of(rows, features.shape[1]))
    return vendi_of_spectrum(np.linalg.eigvalsh(sum(unit.T @ unit for unit in pieces) / len(rows)), order)


def sampled_vendi(
    features: np.ndarray, rows: np.ndarray, size: int, repeats: int, seed: int, order: float = 1.0
) -> np.ndarray:
    """Return the scores of ``repeats`` random samples of ``size`` rows."""
    draws = (
        numpy_generator(seed, "vendi", repeat).choice(rows, size, replace=False) for repeat in range(repeats)
    )
    return np.array([vendi(features, np.sort(drawn), order) for drawn in draws])
