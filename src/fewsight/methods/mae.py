"""MAE, from "Masked Autoencoders Are Scalable Vision Learners".

The encoder sees a random part of the patches, and a light decoder paints the rest.

Departure: linear layers start from N(0, 0.02²), as in our other methods, not from Xavier's uniform.
"""

from typing import Any

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import nn
from torch.nn import functional

from fewsight.core.timeline import Clock
from fewsight.data.transforms.views import Probability
from fewsight.methods.base import Batch, Losses, Method, Setup
from fewsight.methods.generative import (
    SMALL_DATA_SETTINGS,
    Decoder,
    DecoderConfig,
    masked_pictures,
    pixel_targets,
    predicted_pixels,
)
from fewsight.methods.masks import hidden_count
from fewsight.nn.flops import head_macs
from fewsight.nn.patches import patchify, sincos_positions
from fewsight.nn.transformer import initialise_linears


class MaeConfig(DecoderConfig):
    """The table ``mae`` of a recipe."""

    mask_ratio: Probability = 0.75
    decoder_width: PositiveInt = Field(512, multiple_of=4)
    decoder_heads: PositiveInt = 16


class Mae(Method[MaeConfig]):
    """Predicts the pixels of the patches that the encoder is not given."""

    name = "mae"
    version = 1
    is_built_in = True
    config_type = MaeConfig
    judged_by = "attentive"
    needs_vit = "it drops patch tokens, which a convolution cannot do"
    positions: torch.Tensor

    def __init__(self, config: MaeConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        backbone = self.student.config
        width = config.decoder_width
        self.patches = backbone.grid**2
        self.visible = self.patches - hidden_count(self.patches, config.mask_ratio)
        self.bridge = nn.Linear(backbone.width, width)
        self.mask_token = nn.Parameter(0.02 * torch.randn(width))
        self.register_buffer("positions", sincos_positions(backbone.grid, width), persistent=False)
        self.decoder = Decoder(width, config.decoder_depth, config.decoder_heads)
        self.head = nn.Linear(width, self.student.bands * backbone.patch**2)
        initialise_linears(nn.ModuleList([self.bridge, self.decoder, self.head]))

    @classmethod
    def small_data_settings(cls, images: int, steps: int) -> dict[str, Any]:
        decoder = {"decoder_width": 64, "decoder_depth": 1, "decoder_heads": 2}
        return SMALL_DATA_SETTINGS | {"mae": decoder, "backbone.positions": "sincos"}

    def draw(self, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        order = rng.random((count, self.patches)).argsort(axis=1)
        return {"visible": order[:, : self.visible], "hidden": order[:, self.visible :]}

    def predict(self, batch: Batch) -> torch.Tensor:
        """Return [B, hidden, values]. Attention ignores order, so tokens stay as drawn, with positions."""
        visible, hidden = batch.drawn["visible"], batch.drawn["hidden"]
        pooled, tokens = self.student(batch.views[0], keep=visible)
        known = self.bridge(torch.cat([pooled[:, None], tokens], dim=1))
        known = known + functional.pad(self.positions[visible], (0, 0, 1, 0))
        decoded = self.decoder(torch.cat([known, self.mask_token + self.positions[hidden]], dim=1))
        return self.head(decoded[:, 1 + self.visible :]).float()

    def _patches(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Return all patches, and the hidden ones."""
        patches = patchify(batch.views[0], self.student.config.patch)
        return patches, patches.take_along_dim(batch.drawn["hidden"][..., None], dim=1)

    def forward(self, batch: Batch, clock: Clock) -> Losses:
        targets = pixel_targets(self._patches(batch)[1], self.config.standardise_targets)
        return {"pixels": functional.mse_loss(self.predict(batch), targets)}

    def illustrate(self, batch: Batch) -> dict[str, torch.Tensor]:
        patches, truth = self._patches(batch)
        places = batch.drawn["hidden"]
        guesses = predicted_pixels(self.predict(batch), truth, self.config.standardise_targets)
        hidden = torch.zeros_like(patches[..., 0], dtype=torch.bool).scatter_(1, places, True)
        painted = patches.scatter(1, places[..., None].expand_as(guesses), guesses)
        return masked_pictures(patches, painted, hidden, self.student.config.patch)

    def macs(self) -> float:
        bridge = (1 + self.visible) * head_macs(self.bridge)
        head = (self.patches - self.visible) * head_macs(self.head)
        encoder = self.student.training_macs(self.student.config.size, kept=self.visible)
        return encoder + 3 * (bridge + head + self.decoder.macs(1 + self.patches))
