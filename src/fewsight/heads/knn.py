"""Weighted nearest neighbours, as in "Emerging Properties in Self-Supervised Vision Transformers"."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from fewsight.nn.ops.matmul import linear

_QUERIES_AT_ONCE, _KEYS_AT_ONCE, _GROUP = 256, 25_600, 32


def _unit_rows(features: np.ndarray) -> torch.Tensor:
    return functional.normalize(torch.tensor(features, dtype=torch.float32), dim=1)


def nearest(
    bank: np.ndarray, queries: np.ndarray, k: int, chunk: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The cosines and bank rows, both [q, k], of each query's nearest, nearest first."""
    keys, k = _unit_rows(bank), min(k, len(bank))
    found = [_nearest_keys(part, keys, k) for part in _unit_rows(queries).split(chunk or _QUERIES_AT_ONCE)]
    cosines, rows = zip(*found, strict=True)
    return torch.cat(cosines).numpy(), torch.cat(rows).numpy()


def _nearest_keys(queries: torch.Tensor, keys: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A block of the bank at a time, so that its cosines stay in the cache.

    A full ``topk`` costs more than the product. The k best lie in the k groups with the best maxima, so only
    those groups are searched.
    """
    best, rows = queries[:, :0], torch.zeros(len(queries), 0, dtype=torch.int64)
    for start in range(0, len(keys), _KEYS_AT_ONCE):
        cosines = linear(queries, keys[start : start + _KEYS_AT_ONCE])
        groups = cosines.shape[1] // _GROUP
        places = torch.arange(cosines.shape[1]).expand_as(cosines)
        if groups > 2 * k:
            maxima = cosines[:, : groups * _GROUP].unflatten(1, (_GROUP, groups)).amax(dim=1)
            members = maxima.topk(k, sorted=False).indices[..., None] + groups * torch.arange(_GROUP)
            places = torch.cat([members.flatten(1), places[:, groups * _GROUP :]], dim=1)
            cosines = cosines.gather(1, places)
        best, rows = torch.cat([best, cosines], dim=1), torch.cat([rows, places + start], dim=1)
        best, kept = best.topk(min(k, best.shape[1]))
        rows = rows.gather(1, kept)
    return best, rows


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
