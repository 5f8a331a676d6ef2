"""Contrastive learning in which an image's partner is one of its nearest neighbours under a frozen teacher.

The idea is that of "With a Little Help from My Friends: Nearest-Neighbor Contrastive Learning of Visual
Representations", but the neighbours are found once, by the teacher. The network learns what neighbours
have in common under its views, and no label is used.
"""

from typing import Any, Literal

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt
from torch.nn import functional

from fewsight.core.timeline import Clock
from fewsight.methods.base import Batch, Losses, Method, Setup, TeacherConfig
from fewsight.methods.simclr import contrastive_loss
from fewsight.nn.flops import head_macs
from fewsight.nn.global_batch import gathered
from fewsight.nn.projectors import mlp

_ROWS_AT_ONCE = 1024


class NeighboursConfig(TeacherConfig):
    """The table ``neighbours`` of a recipe."""

    targets: Literal["cached"] = "cached"
    count: PositiveInt = 6
    """How many images a partner is drawn from: the image itself, and its nearest others."""
    directions: PositiveInt = 64
    """How many principal directions of the teacher's features the neighbours are found in."""
    hidden: tuple[PositiveInt, ...] = (512,)
    outputs: PositiveInt = 128
    temperature: PositiveFloat = 0.2


def nearest_rows(features: torch.Tensor, count: int, directions: int) -> np.ndarray:
    """Return [n, count]: each row's nearest by cosine, itself included, in the strongest ``directions``."""
    centred = features.cpu().float() - features.cpu().float().mean(dim=0)
    axes = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -directions:]
    points = functional.normalize(centred @ axes, dim=1)
    parts = points.split(_ROWS_AT_ONCE)
    return torch.cat([(part @ points.T).topk(min(count, len(points))).indices for part in parts]).numpy()


class Neighbours(Method[NeighboursConfig]):
    """Tells a view of an image's neighbour from the views of every other image in the batch."""

    name = "neighbours"
    version = 1
    is_built_in = True
    config_type = NeighboursConfig
    needs_teacher = True

    def __init__(self, config: NeighboursConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        self.head = mlp((self.student.width, *config.hidden, config.outputs), batch_norm=True)
        features = setup.teacher.features
        self._nearest = None if features is None else nearest_rows(features, config.count, config.directions)

    @classmethod
    def small_data_settings(cls, images: int, steps: int) -> dict[str, Any]:
        # A batch holds half as many pairs as images.
        return {"optim.batch_size": 128}

    def couples_batch(self) -> str:
        return "the contrastive loss"

    def batch_rows(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Put a neighbour of each image of the first half in the second. An odd one out stays last."""
        assert self._nearest is not None
        pairs = len(rows) // 2
        partners = self._nearest[rows[:pairs], rng.integers(self._nearest.shape[1], size=pairs)]
        return np.concatenate([rows[:pairs], partners, rows[2 * pairs :]])

    def forward(self, batch: Batch, clock: Clock) -> Losses:
        projections = gathered(self.head(self.student.pooled(batch.views[0])).float())
        pairs = len(projections) // 2
        paired = projections[: 2 * pairs].unflatten(0, (2, pairs))
        return {"contrast": contrastive_loss(paired, self.config.temperature)}

    def macs(self) -> float:
        similarities = self.batch_size * self.config.outputs
        size = self.views[0].output_size
        return self.student.training_macs(size, pooled_only=True) + 3 * (head_macs(self.head) + similarities)
