"""A user's own network as a backbone."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from fewsight.core.errors import FewsightError
from fewsight.core.generators import seeded
from fewsight.nn.backbone import NETWORKS, Backbone, BackboneConfig, Encoded, Network
from fewsight.nn.ops.memory_format import channels_first


class PluginNet(Backbone):
    version = 1

    def __init__(self, config: BackboneConfig, bands: int) -> None:
        super().__init__()
        self.config, self.bands, self.width = config, bands, measure(config, config.size, bands).width
        self.net = NETWORKS[config.kind](config.tables[config.kind], bands)
        self.code = NETWORKS.versions([config.kind])

    def forward(self, images: torch.Tensor) -> Encoded:
        if images.is_mps:
            images = channels_first(images)
        tokens = self.net(images).flatten(2).mT
        return Encoded(tokens.mean(dim=1), tokens)

    def saliency(self, images: torch.Tensor) -> torch.Tensor:
        return self(images).tokens.norm(dim=-1)

    def last_pooled(self, images: torch.Tensor, blocks: int) -> torch.Tensor:
        raise FewsightError(
            f"The backbone {self.config.kind} does not show its blocks. Use another protocol."
        )

    def layers(self) -> list[list[nn.Parameter]]:
        return self.net.layers()


class Shape(NamedTuple):
    width: int
    grid: int
    macs: float


def measure(config: BackboneConfig, size: int, bands: int = 3) -> Shape:
    """From one real pass, because a user's layers may not work on the meta device."""
    kind: type = NETWORKS[config.kind]
    return _measured(kind, config.tables[config.kind].model_dump_json(), size, bands)


@lru_cache(maxsize=64)
def _measured(kind: type[Network], settings: str, size: int, bands: int) -> Shape:
    with torch.device("cpu"), torch.no_grad(), seeded(0, "measuring"):
        net = kind(kind.config_type.model_validate_json(settings), bands).eval().requires_grad_(False)
        with FlopCounterMode(display=False) as counter:
            shape = list(getattr(net(torch.zeros(2, bands, size, size)), "shape", ()))
    if len(shape) != 4 or shape[0] != 2 or shape[2] != shape[3]:
        raise FewsightError(
            f"The backbone {kind.name} must return a square map [B, D, H, W], and for 2 images it gave "
            f"{shape or 'no tensor'}. Return the map before pooling; a vector can be given as [B, D, 1, 1]."
        )
    if sorted(map(id, net.parameters())) != sorted(id(each) for layer in net.layers() for each in layer):
        raise FewsightError(f"The layers() of the backbone {kind.name} must hold each parameter once.")
    return Shape(shape[1], shape[2], counter.get_total_flops() / 4)
