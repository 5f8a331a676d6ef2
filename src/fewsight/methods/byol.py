"""BYOL, from "Bootstrap Your Own Latent: A New Approach to Self-Supervised Learning"."""

from typing import Any

import torch
from pydantic import PositiveInt
from torch.nn import functional

from fewsight.core.config import Config
from fewsight.core.timeline import Clock
from fewsight.data.transforms.views import Probability
from fewsight.methods.base import Criterion, Scalars
from fewsight.methods.joint import JointEmbedding
from fewsight.nn.backbone import Backbone
from fewsight.nn.ema import ema_update, make_teacher, momentum_for
from fewsight.nn.flops import head_macs
from fewsight.nn.projectors import mlp


class ByolConfig(Config):
    """The table ``byol`` of a recipe."""

    hidden: PositiveInt = 4096
    outputs: PositiveInt = 256
    momentum: Probability = 0.99
    momentum_end: Probability = 1.0


def byol_loss(predictions: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return −2 · (cos(prediction 1, target 2) + cos(prediction 2, target 1)). Both are [2, B, D]."""
    cosines = functional.cosine_similarity(predictions.float(), targets.detach().float().flip(0), dim=-1)
    return -2 * cosines.mean(dim=1).sum()


class LatentPrediction(Criterion):
    """BYOL's projector, predictor and loss."""

    def __init__(self, config: ByolConfig, width: int, outputs: int) -> None:
        super().__init__()
        self.head = mlp((width, config.hidden, outputs), batch_norm=True)
        self.predictor = mlp((outputs, config.hidden, outputs), batch_norm=True)
        self.teacher_head = make_teacher(self.head)

    def forward(self, student: torch.Tensor, teacher: torch.Tensor | None, clock: Clock) -> torch.Tensor:
        assert teacher is not None
        predictions = self.predictor(self.head(student.flatten(0, 1)))
        targets = self.teacher_head(teacher.flatten(0, 1))
        return byol_loss(predictions.unflatten(0, (2, -1)), targets.unflatten(0, (2, -1)))

    def after_step(self, momentum: float) -> Scalars:
        ema_update(self.teacher_head, self.head, momentum)
        return {}

    def macs(self, views: int) -> float:
        return views * (4 * head_macs(self.head) + 3 * head_macs(self.predictor))


class Byol(JointEmbedding[ByolConfig]):
    """Predicts an EMA teacher's projection of the other view."""

    name = "byol"
    version = 1
    is_built_in = True
    config_type = ByolConfig

    @classmethod
    def small_data_settings(cls, images: int, steps: int) -> dict[str, Any]:
        return {"byol": {"hidden": 512, "outputs": 128, "momentum": momentum_for(steps)}}

    def make_criterion(self, width: int, outputs: int | None = None) -> LatentPrediction:
        return LatentPrediction(self.config, width, outputs or self.config.outputs)

    def momentum_range(self) -> tuple[float, float]:
        return self.config.momentum, self.config.momentum_end

    def encoder(self) -> Backbone:
        """Return the online network, which the paper keeps."""
        return self.student
