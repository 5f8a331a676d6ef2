"""SimCLR, from "A Simple Framework for Contrastive Learning of Visual Representations"."""

from typing import Any

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import nn
from torch.nn import functional

from fewsight.core.config import Config
from fewsight.core.timeline import Clock
from fewsight.methods.base import Criterion
from fewsight.methods.joint import JointEmbedding
from fewsight.nn.flops import head_macs
from fewsight.nn.global_batch import gathered
from fewsight.nn.projectors import mlp


class SimclrConfig(Config):
    """The table ``simclr`` of a recipe."""

    hidden: tuple[PositiveInt, ...] = (2048,)
    outputs: PositiveInt = 128
    temperature: PositiveFloat = 0.1


def contrastive_loss(projections: torch.Tensor, temperature: float) -> torch.Tensor:
    """Return NT-Xent of ``projections`` [2, B, D]: each view must pick its partner from the other 2B − 1."""
    with torch.autocast(projections.device.type, enabled=False):
        unit = functional.normalize(projections.flatten(0, 1).float(), dim=1)
        logits = (unit @ unit.T / temperature).fill_diagonal_(-torch.inf)
        partners = torch.arange(len(unit), device=unit.device).roll(len(unit) // 2)
        return functional.cross_entropy(logits, partners)


class Contrast(Criterion):
    """SimCLR's projector and loss."""

    def __init__(self, config: SimclrConfig, width: int, outputs: int, batch_size: int) -> None:
        super().__init__()
        self.temperature = config.temperature
        self.similarity_macs = 2 * batch_size * outputs
        self.head = mlp((width, *config.hidden, outputs), batch_norm=True).append(nn.BatchNorm1d(outputs))

    def forward(self, student: torch.Tensor, teacher: torch.Tensor | None, clock: Clock) -> torch.Tensor:
        projections = self.head(student.flatten(0, 1)).float().unflatten(0, (2, -1))
        return contrastive_loss(gathered(projections, dim=1), self.temperature)

    def macs(self, views: int) -> float:
        return 3 * views * (head_macs(self.head) + self.similarity_macs)


class Simclr(JointEmbedding[SimclrConfig]):
    """Tells the other view of an image from the views of every other image in the batch."""

    name = "simclr"
    version = 1
    is_built_in = True
    config_type = SimclrConfig

    @classmethod
    def small_data_settings(cls, images: int, steps: int) -> dict[str, Any]:
        return {"simclr": {"hidden": (512,), "temperature": 0.2}}

    def make_criterion(self, width: int, outputs: int | None = None) -> Contrast:
        return Contrast(self.config, width, outputs or self.config.outputs, self.batch_size)

    def couples_batch(self) -> str:
        return "the contrastive loss"
