"""AIM, from "Scalable Pre-training of Large Autoregressive Image Models".

Each patch predicts the next in raster order. A random prefix attends both ways and is not a target,
so the trained encoder also works without a mask.

Departures: the trunk is the plain ViT of every method here. The released one has no biases, and has a
LayerNorm and Xavier weights in its patch embedding.
"""

from typing import Any

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import nn

from fewsight.core.config import Config
from fewsight.core.timeline import Clock
from fewsight.methods.base import Batch, Losses, Method, Setup
from fewsight.methods.generative import (
    SMALL_DATA_SETTINGS,
    next_part_pictures,
    pixel_targets,
    predicted_pixels,
)
from fewsight.nn.flops import head_macs
from fewsight.nn.patches import causal_mask, patchify, sincos_positions
from fewsight.nn.transformer import NORM_EPS, Mlp, initialise_linears


class AimConfig(Config):
    """The table ``aim`` of a recipe."""

    head_width: PositiveInt = 2048
    head_depth: int = Field(12, ge=0)
    standardise_targets: bool = True


class PatchHead(nn.Module):
    """Residual MLP blocks on each token by itself."""

    def __init__(self, config: AimConfig, width: int, values: int) -> None:
        super().__init__()
        inner = config.head_width
        self.bridge = nn.Linear(width, inner)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(inner, eps=NORM_EPS), Mlp(inner, 4 * inner))
            for _ in range(config.head_depth)
        )
        self.out = nn.Sequential(nn.LayerNorm(inner, eps=NORM_EPS), nn.Linear(inner, values))
        initialise_linears(self)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.bridge(x)
        for block in self.blocks:
            x = x + block(x)
        return self.out(x)


class Aim(Method[AimConfig]):
    """Predicts the pixels of each patch from the patches before it."""

    name = "aim"
    version = 1
    is_built_in = True
    config_type = AimConfig
    judged_by = "attentive"
    needs_vit = "it needs an attention mask to hide later patches"
    positions: torch.Tensor

    def __init__(self, config: AimConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        backbone = self.student.config
        self.patches = backbone.grid**2
        self.register_buffer("positions", sincos_positions(backbone.grid, backbone.width), persistent=False)
        self.head = PatchHead(config, backbone.width, self.student.bands * backbone.patch**2)

    @classmethod
    def small_data_settings(cls, images: int, steps: int) -> dict[str, Any]:
        return SMALL_DATA_SETTINGS | {"aim": {"head_width": 96, "head_depth": 1}}

    @classmethod
    def backbone_settings(cls, config: AimConfig) -> dict[str, Any]:
        return {"cls_token": False, "registers": 0, "pool": "mean", "causal_block": 0, "positions": "sincos"}

    def draw(self, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return {"prefix": rng.integers(1, self.patches, size=count)}

    def predict(self, images: torch.Tensor, prefix: torch.Tensor) -> torch.Tensor:
        """Return [B, N − 1, values], where entry i is the prediction of patch i + 1."""
        order = torch.arange(self.patches, device=images.device)
        mask = causal_mask(order) | (order < prefix[:, None, None, None])
        tokens = self.student(images, attention=mask).tokens
        return self.head((tokens + self.positions)[:, :-1]).float()

    def forward(self, batch: Batch, clock: Clock) -> Losses:
        images = batch.views[0]
        prefix = batch.drawn["prefix"]
        patches = patchify(images, self.student.config.patch)
        targets = pixel_targets(patches[:, 1:], self.config.standardise_targets)
        errors = (self.predict(images, prefix) - targets).square().mean(dim=-1)
        is_target = torch.arange(1, self.patches, device=images.device) >= prefix[:, None]
        return {"pixels": ((errors * is_target).sum(dim=1) / is_target.sum(dim=1)).mean()}

    def illustrate(self, batch: Batch) -> dict[str, torch.Tensor]:
        images = batch.views[0]
        patch = self.student.config.patch
        patches = patchify(images, patch)
        guesses = self.predict(images, torch.ones_like(batch.drawn["prefix"]))
        guesses = predicted_pixels(guesses, patches[:, 1:], self.config.standardise_targets)
        return next_part_pictures(patches, guesses, patch, "patch")

    def macs(self) -> float:
        head = 3 * (self.patches - 1) * head_macs(self.head)
        return self.student.training_macs(self.student.config.size) + head
