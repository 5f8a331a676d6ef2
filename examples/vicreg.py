"""VICReg, from "VICReg: Variance-Invariance-Covariance Regularization for Self-Supervised Learning".

fewsight pretrain photos --method vicreg --set plugins=vicreg.py --out vicreg
"""

from typing import Any

import torch
from pydantic import Field, PositiveInt
from torch.nn import functional

from fewsight.extend import Clock, Config, Criterion, JointEmbedding, gathered, mlp, register


class VicregConfig(Config):
    """The table ``vicreg`` of a recipe, so each of these works with ``--set`` and as a study's axis."""

    hidden: tuple[PositiveInt, ...] = (8192, 8192)
    outputs: PositiveInt = 8192
    invariance: float = Field(25.0, ge=0)
    variance: float = Field(25.0, ge=0)
    covariance: float = Field(1.0, ge=0)


def vicreg_loss(z: torch.Tensor, config: VicregConfig) -> torch.Tensor:
    """``z`` is [2, B, D]: two views of B images. The variance term is a mean over the two views."""
    count, width = z.shape[1:]
    invariance = functional.mse_loss(z[0], z[1])
    variance = functional.relu(1 - (z.var(dim=1) + 1e-4).sqrt()).mean()
    centred = z - z.mean(dim=1, keepdim=True)
    squares = (centred.mT @ centred / (count - 1)).square()
    covariance = (squares.sum() - squares.diagonal(dim1=1, dim2=2).sum()) / width
    return config.invariance * invariance + config.variance * variance + config.covariance * covariance


class VicregCriterion(Criterion):
    """The head and the loss. fewsight makes the views, runs the backbone and takes the step."""

    def __init__(self, config: VicregConfig, width: int, outputs: int) -> None:
        super().__init__()
        self.config = config
        self.head = mlp((width, *config.hidden, outputs), batch_norm=True)

    def forward(self, student: torch.Tensor, teacher: torch.Tensor | None, clock: Clock) -> torch.Tensor:
        z = self.head(student.flatten(0, 1)).float().unflatten(0, (2, -1))
        # The statistics need float32, and the whole batch even when several processes share it.
        with torch.autocast(z.device.type, enabled=False):
            return vicreg_loss(gathered(z, dim=1), self.config)


@register
class Vicreg(JointEmbedding[VicregConfig]):
    name = "vicreg"
    config_type = VicregConfig

    @classmethod
    def small_data_settings(cls, images: int, steps: int) -> dict[str, Any]:
        """Defaults for short runs. With ``auto = false``, those of the config stand."""
        return {"vicreg": {"hidden": (512,), "outputs": 512}}

    def make_criterion(self, width: int, outputs: int | None = None) -> Criterion:
        return VicregCriterion(self.config, width, outputs or self.config.outputs)
