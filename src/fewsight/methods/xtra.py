"""XTRA, from "Sample- and Parameter-Efficient Auto-Regressive Image Models".

Patches are grouped into square blocks. Under a block-causal mask, which stays on when the encoder is
used, each block predicts all the pixels of the next.
"""

from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import nn
from torch.nn import functional

from fewsight.core.timeline import Clock
from fewsight.data.transforms.views import ViewsConfig
from fewsight.methods.base import Batch, Losses, Method, Setup
from fewsight.methods.generative import (
    SMALL_DATA_SETTINGS,
    Decoder,
    DecoderConfig,
    next_part_pictures,
    pixel_targets,
    predicted_pixels,
)
from fewsight.nn.backbone import BackboneConfig
from fewsight.nn.flops import head_macs
from fewsight.nn.patches import block_ids, causal_mask, patchify
from fewsight.nn.transformer import Mlp, initialise_linears


class XtraConfig(DecoderConfig):
    """The table ``xtra`` of a recipe."""

    block: PositiveInt = 4
    """Patches along the side of a block."""
    ahead: PositiveInt = 1
    """How many following blocks each block predicts, with one head for each."""
    loss: Literal["l2", "l1"] = "l2"
    bridge_hidden: PositiveInt = 4096
    head_hidden: PositiveInt = 6144


class Xtra(Method[XtraConfig]):
    """Predicts the pixels of each block of patches from the blocks before it."""

    name = "xtra"
    version = 1
    is_built_in = True
    config_type = XtraConfig
    judged_by = "attentive"
    needs_vit = "it needs an attention mask to hide later blocks"
    block_of_token: torch.Tensor

    def __init__(self, config: XtraConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        backbone = self.student.config
        width = config.decoder_width
        self.block_pixels = config.block * backbone.patch
        self.blocks = (backbone.grid // config.block) ** 2
        block_of_token = block_ids(backbone.grid, backbone.grid, config.block)
        self.register_buffer("block_of_token", block_of_token, persistent=False)
        self.bridge = Mlp(backbone.width, config.bridge_hidden, width)
        self.positions = nn.Parameter(0.02 * torch.randn(1, backbone.grid**2, width))
        self.decoder = Decoder(width, config.decoder_depth, config.decoder_heads)
        values = self.student.bands * self.block_pixels**2
        self.heads = nn.ModuleList(
            Mlp(config.block**2 * width, config.head_hidden, values) for _ in range(config.ahead)
        )
        initialise_linears(nn.ModuleList([self.bridge, self.decoder, self.heads]))

    @classmethod
    def small_data_settings(cls, images: int, steps: int) -> dict[str, Any]:
        decoder = {"decoder_width": 64, "decoder_depth": 1, "decoder_heads": 2}
        return SMALL_DATA_SETTINGS | {
            "xtra": decoder | {"block": 2, "bridge_hidden": 128, "head_hidden": 256}
        }

    @classmethod
    def backbone_settings(cls, config: XtraConfig) -> dict[str, Any]:
        return {"cls_token": False, "registers": 0, "pool": "mean", "causal_block": config.block}

    @classmethod
    def refusal(cls, config: XtraConfig, backbone: BackboneConfig, views: ViewsConfig) -> str | None:
        blocks = (backbone.grid // config.block) ** 2
        if blocks <= config.ahead:
            return f"with {blocks} blocks an image, none is left to predict; lower xtra.block or xtra.ahead"
        return super().refusal(config, backbone, views)

    def predict(self, images: torch.Tensor) -> list[torch.Tensor]:
        """Return for each distance d from 1 [B, blocks − d, values], where entry b predicts block b + d."""
        tokens = self.bridge(self.student(images).tokens) + self.positions
        decoded = self.decoder(tokens, causal_mask(self.block_of_token))
        by_block = decoded.index_select(1, self.block_of_token.argsort(stable=True))
        by_block = by_block.reshape(len(images), self.blocks, -1)
        return [head(by_block[:, :-distance]).float() for distance, head in enumerate(self.heads, start=1)]

    def forward(self, batch: Batch, clock: Clock) -> Losses:
        targets = pixel_targets(patchify(batch.views[0], self.block_pixels), self.config.standardise_targets)
        error = functional.mse_loss if self.config.loss == "l2" else functional.l1_loss
        predictions = enumerate(self.predict(batch.views[0]), start=1)
        errors = [error(prediction, targets[:, distance:]) for distance, prediction in predictions]
        return {"pixels": torch.stack(errors).mean()}

    def illustrate(self, batch: Batch) -> dict[str, torch.Tensor]:
        blocks = patchify(batch.views[0], self.block_pixels)
        guesses = predicted_pixels(
            self.predict(batch.views[0])[0], blocks[:, 1:], self.config.standardise_targets
        )
        return next_part_pictures(blocks, guesses, self.block_pixels, "block")

    def macs(self) -> float:
        tokens = len(self.block_of_token)
        heads = sum((self.blocks - distance) * head_macs(head) for distance, head in enumerate(self.heads, 1))
        decoder = tokens * head_macs(self.bridge) + self.decoder.macs(tokens) + heads
        return self.student.training_macs(self.student.config.size) + 3 * decoder
