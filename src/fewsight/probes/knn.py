"""Weighted nearest neighbours, as in "Emerging Properties in Self-Supervised Vision Transformers"."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

_SIMILARITIES_AT_ONCE = 2**23


def _unit_rows(features: np.ndarray) -> torch.Tensor:
    return functional.normalize(torch.tensor(features, dtype=torch.float32), dim=1)


def nearest(
    bank: np.ndarray, queries: np.ndarray, k: int, chunk: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The cosines and bank rows, both [q, k], of each query's nearest, nearest first."""
    keys = _unit_rows(bank).T
    chunks = _unit_rows(queries).split(chunk or max(128, _SIMILARITIES_AT_ONCE // len(bank)))
    found = [(part @ keys).topk(min(k, len(bank))) for part in chunks]
    return torch.cat([top.values for top in found]).numpy(), torch.cat([top.indices for top in found]).numpy()


def knn_scores(
    bank: np.ndarray,
    labels: np.ndarray,
    queries: np.ndarray,
    classes: int,
    k: int = 20,
    temperature: float = 0.07,
    chunk: int | None = None,
) -> np.ndarray:
    """[q, classes] shares of the vote, where each of the k nearest casts exp(cosine / temperature)."""
    return _votes(*nearest(bank, queries, k, chunk), labels, classes, temperature)


def knn_labels(
    bank: np.ndarray,
    labels: np.ndarray,
    queries: np.ndarray,
    classes: int,
    ks: Sequence[int],
    temperature: float,
) -> np.ndarray:
    """[ks, q] the predicted class for each k, from one search."""
    cosines, rows = nearest(bank, queries, max(ks))
    return np.stack(
        [_votes(cosines[:, :k], rows[:, :k], labels, classes, temperature).argmax(axis=1) for k in ks]
    )


def _votes(
    cosines: np.ndarray, rows: np.ndarray, labels: np.ndarray, classes: int, temperature: float
) -> np.ndarray:
    votes = np.exp((cosines - cosines[:, :1]).astype(np.float64) / temperature)
    scores = np.zeros((len(rows), classes))
    np.add.at(scores, (np.arange(len(rows))[:, None], labels[rows]), votes)
    return scores / scores.sum(axis=1, keepdims=True)
