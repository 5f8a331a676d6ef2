"""A small plain convolutional net, which learns more than a ViT in minutes."""

from typing import Any

import torch
from timm.models.efficientnet import EfficientNet, decode_arch_def
from torch import nn

from fewsight.nn.backbone import Backbone, BackboneConfig, Encoded

_COARSEST_SHOWN = 6


class ConvNet(Backbone):
    """3×3 convolutions with batch norm and ReLU.

    timm's EfficientNet builder assembles it, because that is the timm class that takes a plain stack
    of layers as data, so an export needs no code of ours.
    """

    def __init__(self, config: BackboneConfig, bands: int) -> None:
        super().__init__()
        self.config, self.bands, self.width = config, bands, config.stages[-1][0]
        self.net = EfficientNet(**self._arguments())
        self.net.to(memory_format=torch.channels_last)

    def _arguments(self) -> dict[str, Any]:
        (stem_width, stem_layers), *stages = self.config.stages
        layout = [[f"cn_r{stem_layers - 1}_k3_s1_c{stem_width}"]] if stem_layers > 1 else []
        layout += [[f"cn_r{layers}_k3_s2_c{width}"] for width, layers in stages]
        return {
            "block_args": decode_arch_def(layout),
            "stem_size": stem_width,
            "in_chans": self.bands,
            "num_features": 0,
            "num_classes": 0,
        }

    def forward(self, images: torch.Tensor) -> Encoded:
        maps = self.net.forward_features(images.contiguous(memory_format=torch.channels_last))
        tokens = maps.flatten(2).mT
        return Encoded(tokens.mean(dim=1), tokens)

    def last_pooled(self, images: torch.Tensor, blocks: int) -> torch.Tensor:
        return torch.cat([stage.mean(dim=(2, 3)) for stage in self._stage_maps(images)[-blocks:]], dim=1)

    def saliency(self, images: torch.Tensor) -> torch.Tensor:
        """How strongly the last stage that is still fine enough to look at responds."""
        maps = self._stage_maps(images)
        fine = [stage for stage in maps if stage.shape[-1] >= _COARSEST_SHOWN] or maps[:1]
        return fine[-1].norm(dim=1).flatten(1)

    def _stage_maps(self, images: torch.Tensor) -> list[torch.Tensor]:
        maps = [self.net.bn1(self.net.conv_stem(images))]
        for stage in self.net.blocks:
            maps.append(stage(maps[-1]))
        return maps

    def layers(self) -> list[list[nn.Parameter]]:
        stem = [*self.net.conv_stem.parameters(), *self.net.bn1.parameters()]
        return [stem, *(list(block.parameters()) for stage in self.net.blocks for block in stage)]

    def timm_model(self) -> tuple[str, dict[str, Any], dict[str, torch.Tensor]]:
        return "EfficientNet", self._arguments(), self.net.state_dict()
