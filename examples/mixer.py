"""A backbone that mixes places and channels in turn.

fewsight pretrain photos --set plugins=mixer.py --set backbone.kind=mixer --out mixer
"""

import torch
from pydantic import PositiveInt
from torch import nn

from fewsight.extend import Config, Network, register


class MixerConfig(Config):
    """The table ``backbone.mixer`` of a recipe."""

    width: PositiveInt = 64
    depth: PositiveInt = 3
    patch: PositiveInt = 4


def activated(layer: nn.Conv2d) -> nn.Module:
    return nn.Sequential(layer, nn.GELU(), nn.BatchNorm2d(layer.out_channels))


@register
class Mixer(Network):
    name = "mixer"
    config_type = MixerConfig

    def __init__(self, config: MixerConfig, bands: int) -> None:
        super().__init__()
        width, blocks = config.width, range(config.depth)
        self.stem = activated(nn.Conv2d(bands, width, config.patch, config.patch))
        self.places = nn.ModuleList(activated(nn.Conv2d(width, width, 5, 1, 2, groups=width)) for _ in blocks)
        self.channels = nn.ModuleList(activated(nn.Conv2d(width, width, 1)) for _ in blocks)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = self.stem(images)
        for places, channels in zip(self.places, self.channels, strict=True):
            x = channels(x + places(x))
        return x
