"""Wraps a user's own network as a backbone."""

from functools import lru_cache

import torch
from torch import nn

from fewsight.core.errors import FewsightError
from fewsight.core.generators import seeded
from fewsight.nn.backbone import NETWORKS, Backbone, BackboneConfig, Encoded, Footprint, Network
from fewsight.nn.ops.memory_format import channels_first


class PluginNet(Backbone):
    """A registered :class:`Network`, whose pooled feature is the mean of its map."""

    version = 1

    def __init__(self, config: BackboneConfig, bands: int) -> None:
        super().__init__()
        self.config = config
        self.bands = bands
        self.width = self._footprint(config.size, config.size).width
        self.net = NETWORKS[config.kind](config.tables[config.kind], bands)
        self.code = NETWORKS.versions([config.kind])

    @classmethod
    def describe(cls, config: BackboneConfig) -> str:
        return f"the backbone {config.kind}"

    def token_grid(self, height: int, width: int) -> tuple[int, int]:
        return self._footprint(height, width).grid

    def forward(self, images: torch.Tensor) -> Encoded:
        if images.is_mps:
            images = channels_first(images)
        tokens = self.net(images).flatten(2).mT
        return Encoded(tokens.mean(dim=1), tokens)

    def last_pooled(self, images: torch.Tensor, blocks: int) -> torch.Tensor:
        raise FewsightError(
            f"The backbone {self.config.kind} does not show its blocks. Use another protocol."
        )

    def layers(self) -> list[list[nn.Parameter]]:
        return self.net.layers()

    def macs(self, size: int, *, pooled_only: bool = False, kept: int | None = None) -> float:
        return self._footprint(size, size).macs

    def _footprint(self, height: int, width: int) -> Footprint:
        kind: type = NETWORKS[self.config.kind]
        settings = self.config.tables[self.config.kind].model_dump_json()
        return _measure(kind, settings, self.bands, height, width)


@lru_cache(maxsize=64)
def _measure(kind: type[Network], settings: str, bands: int, height: int, width: int) -> Footprint:
    """Check and measure a network by a real pass, because a user's layers may not work on the meta device."""
    images = 2
    with torch.device("cpu"), torch.no_grad(), seeded(0, "measuring"):
        net = kind(kind.config_type.model_validate_json(settings), bands).eval().requires_grad_(False)
        # Slow to import, and only plugins need it.
        from torch.utils.flop_counter import FlopCounterMode

        with FlopCounterMode(display=False) as counter:
            shape = list(getattr(net(torch.zeros(images, bands, height, width)), "shape", ()))
    if len(shape) != 4 or shape[0] != images or (height == width and shape[2] != shape[3]):
        raise FewsightError(
            f"The backbone {kind.name} must return a square map [B, D, H, W], and for 2 images it gave "
            f"{shape or 'no tensor'}. Return the map before pooling; a vector can be given as [B, D, 1, 1]."
        )
    if sorted(map(id, net.parameters())) != sorted(id(each) for layer in net.layers() for each in layer):
        raise FewsightError(f"The layers() of the backbone {kind.name} must hold each parameter once.")
    _, channels, rows, columns = shape
    return Footprint(channels, channels, (rows, columns), macs=counter.get_total_flops() / 2 / images)
