"""Whether an image is unlike anything seen in training."""

from dataclasses import dataclass

import numpy as np

from fewsight.core.seeds import numpy_generator

_MOST_KEPT = 4000
_CHUNK = 1024
_TAIL = 0.005


@dataclass(frozen=True)
class OutOfDistribution:
    """An image is flagged when its nearest training image is farther, by distance or by angle, than
    nearly every training image's nearest neighbour from another unit.

    Nothing is fitted to the features first, so a new image and a training image are measured alike.
    About 1% of ordinary images are flagged, or up to 2 in n + 1 when there are under 200 to learn from.
    """

    bank: np.ndarray
    """[n, D] training features."""
    limits: np.ndarray
    """[2] the largest ordinary distance and angle."""

    @classmethod
    def fit(cls, features: np.ndarray, groups: np.ndarray, seed: int) -> "OutOfDistribution":
        kept = numpy_generator(seed, "novelty bank").permutation(len(features))[:_MOST_KEPT]
        bank, groups = np.asarray(features[kept], dtype=np.float32), groups[kept]
        # With a single group there is no other unit to measure against, only other images.
        gaps = _nearest(bank, bank, groups if len(set(groups)) > 1 else np.arange(len(bank)))
        rank = min(len(bank), int(np.ceil((len(bank) + 1) * (1 - _TAIL))))
        return cls(bank, np.sort(gaps, axis=0)[rank - 1])

    def flags(self, features: np.ndarray) -> np.ndarray:
        """[n] bool."""
        return (_nearest(features, self.bank) > self.limits * (1 + 1e-6) + 1e-6).any(axis=1)


def _nearest(queries: np.ndarray, bank: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
    """[n, 2] smallest distance and smallest 1 - cosine. With ``groups``, the queries are the bank."""
    bank = bank.astype(np.float64)
    bank_norms = np.linalg.norm(bank, axis=1)
    nearest = np.empty((len(queries), 2))
    for start in range(0, len(queries), _CHUNK):
        rows = slice(start, start + _CHUNK)
        chunk = queries[rows].astype(np.float64)
        norms, products = np.linalg.norm(chunk, axis=1, keepdims=True), chunk @ bank.T
        squares = norms**2 + bank_norms**2 - 2 * products
        angles = 1 - products / np.maximum(norms * bank_norms, 1e-30)
        if groups is not None:
            own = groups[rows, None] == groups
            squares[own] = angles[own] = np.inf
        nearest[rows] = np.column_stack([np.sqrt(np.maximum(squares.min(1), 0)), angles.min(1)])
    return nearest
