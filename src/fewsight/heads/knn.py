"""Weighted nearest neighbours, as in "Emerging Properties in Self-Supervised Vision Transformers"."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from fewsight.core.messages import notify
from fewsight.heads.base import (
    Arrays,
    Head,
    LabelledFeatures,
    UnlabelledFeatures,
    split_for_tuning,
    votes_as_logits,
)
from fewsight.stats.classification import Accuracy
from fewsight.targets.base import Target

_QUERIES_AT_ONCE = 256
_KEYS_AT_ONCE = 25_600


@dataclass(frozen=True, eq=False, kw_only=True)
class KnnHead(Head):
    """Each of the k nearest training images casts exp(cosine / temperature) votes for its class."""

    k: int = 20
    temperature: float = 0.07
    k_choices: tuple[int, ...] = ()
    """If given, k is chosen among these on validation rows."""
    is_k_chosen: bool = False
    features: np.ndarray = field(default_factory=lambda: np.empty(0), repr=False)
    y: np.ndarray = field(default_factory=lambda: np.empty(0), repr=False)
    classes: int = 0

    kind = "knn"

    def fit(
        self,
        train: LabelledFeatures,
        target: Target,
        seed: int,
        validation: LabelledFeatures | None = None,
        unlabelled: UnlabelledFeatures | None = None,
    ) -> Self:
        head = replace(self, features=train.features, y=train.y, classes=len(target.names), k_choices=())
        if self.k_choices:
            kept, held = split_for_tuning(train, target, seed, validation)
            if len(held):
                head = replace(head, k=self._best_k(kept, held, head.classes), is_k_chosen=True)
        elif len(train) < self.k:
            notify(
                f"kNN uses k = {len(train)} in place of {self.k}, as only {len(train)} labelled images can "
                "vote.",
                kind="kNN used fewer neighbours than asked for",
            )
        return head

    def _best_k(self, train: LabelledFeatures, validation: LabelledFeatures, classes: int) -> int:
        cosines, rows = nearest(train.features, validation.features, max(self.k_choices))

        def accuracy(k: int) -> float:
            votes = _votes(cosines[:, :k], train.y[rows[:, :k]], classes, self.temperature)
            return float(Accuracy().records(votes, validation.y).mean())

        return max(self.k_choices, key=accuracy)

    def scores(self, features: np.ndarray) -> np.ndarray:
        return votes_as_logits(
            knn_scores(self.features, self.y, features, self.classes, self.k, self.temperature)
        )

    def arrays(self) -> dict[str, np.ndarray]:
        settings = np.array([self.k, self.temperature, self.classes], dtype=np.float64)
        return {"features": self.features, "y": self.y, "settings": settings}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        k, temperature, classes = arrays["settings"].tolist()
        return cls(
            k=int(k),
            temperature=temperature,
            features=arrays["features"],
            y=arrays["y"],
            classes=int(classes),
        )

    def untuned(self) -> Self:
        return replace(self, k_choices=())

    @property
    def note(self) -> str:
        return f"k = {min(self.k, len(self.y))}"

    @property
    def chosen_settings(self) -> dict[str, Any]:
        return {"k": self.k} if self.is_k_chosen else {}


def knn_scores(
    train: np.ndarray,
    y: np.ndarray,
    queries: np.ndarray,
    classes: int,
    k: int = 20,
    temperature: float = 0.07,
) -> np.ndarray:
    """Return [q, classes]: each class's share of the weighted vote of a query's k nearest rows."""
    cosines, rows = nearest(train, queries, k)
    return _votes(cosines, y[rows], classes, temperature)


def _votes(cosines: np.ndarray, neighbours_y: np.ndarray, classes: int, temperature: float) -> np.ndarray:
    weights = np.exp((cosines - cosines[:, :1]).astype(np.float64) / temperature)
    votes = np.zeros((len(cosines), classes))
    np.add.at(votes, (np.arange(len(cosines))[:, None], neighbours_y), weights)
    return votes / votes.sum(axis=1, keepdims=True)


def nearest(keys: np.ndarray, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the cosines and the rows, both [q, k], of each query's nearest ``keys``, the nearest first."""
    import torch

    from fewsight.nn.ops.matmul import linear

    def unit_rows(features: np.ndarray) -> torch.Tensor:
        return torch.nn.functional.normalize(torch.tensor(features, dtype=torch.float32), dim=1)

    # A block's cosines stay in the processor's cache.
    blocks = unit_rows(keys).split(_KEYS_AT_ONCE)
    cosines = []
    rows = []
    for part in unit_rows(queries).split(_QUERIES_AT_ONCE):
        in_blocks = [linear(part, block).topk(min(k, len(block))) for block in blocks]
        block_rows = [found.indices + index * _KEYS_AT_ONCE for index, found in enumerate(in_blocks)]
        best = torch.cat([found.values for found in in_blocks], dim=1).topk(min(k, len(keys)))
        cosines.append(best.values)
        rows.append(torch.cat(block_rows, dim=1).gather(1, best.indices))
    return torch.cat(cosines).numpy(), torch.cat(rows).numpy()
