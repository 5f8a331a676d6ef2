"""Weighted nearest neighbours, as in "Emerging Properties in Self-Supervised Vision Transformers"."""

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
    cosines, rows = nearest(bank, queries, k, chunk)
    votes = np.exp((cosines - cosines[:, :1]).astype(np.float64) / temperature)
    scores = np.zeros((len(queries), classes))
    np.add.at(scores, (np.arange(len(queries))[:, None], labels[rows]), votes)
    return scores / scores.sum(axis=1, keepdims=True)
