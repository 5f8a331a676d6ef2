"""Barlow Twins, from "Barlow Twins: Self-Supervised Learning via Redundancy Reduction"."""

from typing import Any

import torch
from pydantic import Field, PositiveInt

from fewsight.core.config import Config
from fewsight.core.timeline import Clock
from fewsight.methods.base import Criterion
from fewsight.methods.joint import JointEmbedding
from fewsight.nn.flops import head_macs
from fewsight.nn.global_batch import gathered
from fewsight.nn.projectors import mlp


class BarlowConfig(Config):
    """The table ``barlow`` of a recipe."""

    hidden: tuple[PositiveInt, ...] = (8192, 8192)
    outputs: PositiveInt = 8192
    off_diagonal: float = Field(0.005, ge=0)


def barlow_loss(projections: torch.Tensor, off_diagonal: float) -> torch.Tensor:
    """Return Σ(C_ii − 1)² + weight · Σ_{i≠j} C_ij², for the cross-correlation C of projections [2, B, D]."""
    with torch.autocast(projections.device.type, enabled=False):
        centred = projections.float() - projections.float().mean(dim=1, keepdim=True)
        first, second = centred * (centred.square().mean(dim=1, keepdim=True) + 1e-5).rsqrt()
        correlation = first.T @ second / len(first)
        diagonal = correlation.diagonal()
        redundancy = correlation.square().sum() - diagonal.square().sum()
        return (diagonal - 1).square().sum() + off_diagonal * redundancy


class Decorrelation(Criterion):
    """Barlow Twins' projector and loss."""

    def __init__(self, config: BarlowConfig, width: int, outputs: int) -> None:
        super().__init__()
        self.off_diagonal = config.off_diagonal
        self.outputs = outputs
        self.head = mlp((width, *config.hidden, outputs), batch_norm=True)

    def forward(self, student: torch.Tensor, teacher: torch.Tensor | None, clock: Clock) -> torch.Tensor:
        projections = self.head(student.flatten(0, 1)).float().unflatten(0, (2, -1))
        return barlow_loss(gathered(projections, dim=1), self.off_diagonal)

    def macs(self, views: int) -> float:
        return 3 * (views * head_macs(self.head) + self.outputs**2)


class Barlow(JointEmbedding[BarlowConfig]):
    """Drives the cross-correlation of two views' projections to the identity."""

    name = "barlow"
    version = 1
    is_built_in = True
    config_type = BarlowConfig

    @classmethod
    def small_data_settings(cls, images: int, steps: int) -> dict[str, Any]:
        return {"barlow": {"hidden": (512,), "outputs": 512, "off_diagonal": 0.02}}

    def make_criterion(self, width: int, outputs: int | None = None) -> Decorrelation:
        return Decorrelation(self.config, width, outputs or self.config.outputs)

    def couples_batch(self) -> str:
        return "the cross-correlation"
