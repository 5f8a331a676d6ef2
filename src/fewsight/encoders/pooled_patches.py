"""A network whose patches are pooled by their extremes and spread too, so that a small spot is not lost."""

import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import nn

from fewsight.data.image_dataset import ImageDataset
from fewsight.encoders.base import Encoder, Precision
from fewsight.encoders.channels import NETWORK_FOLDER
from fewsight.encoders.network import NetworkEncoder, on_one_grid
from fewsight.encoders.patches import with_maps
from fewsight.encoders.preprocessing import Preprocessing
from fewsight.nn.backbone import Backbone

_LAYERS = 3
_STATISTICS = 4


class PatchPooling(nn.Module):
    """Gives the mean, the deviation, the highest and minus the lowest of each channel of the last maps."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.pool(self.maps(images))

    def maps(self, images: torch.Tensor) -> list[torch.Tensor]:
        return [each.float() for each in self.backbone.feature_maps(images)[-_LAYERS:]]

    @staticmethod
    def pool(maps: Sequence[torch.Tensor]) -> torch.Tensor:
        patches = [each.flatten(2) for each in maps]
        means = [each.mean(dim=2) for each in patches]
        variances = [
            (each - mean[..., None]).square().mean(dim=2) for each, mean in zip(patches, means, strict=True)
        ]
        deviations = [(variance + 1e-8).sqrt() for variance in variances]
        highest = [each.amax(dim=2) for each in patches]
        return torch.cat([*means, *deviations, *highest, *(-each.amin(dim=2) for each in patches)], dim=1)


class PooledPatches(Encoder):
    """What ``NAME@patches`` loads."""

    kind = "pooled patches"
    preprocessing: Preprocessing

    def __init__(self, name: str, network: Encoder) -> None:
        self.name = name
        self.network: NetworkEncoder = with_maps(network)
        self.preprocessing = self.network.preprocessing
        with torch.no_grad():
            blank = torch.zeros(1, len(self.preprocessing.mean), *self.preprocessing.size)
            self.width = self.module()(blank.to(self.network.device)).shape[1]
        self.peak_columns = self.width * 2 // _STATISTICS
        self.flops = network.flops
        self.parameter_count = network.parameter_count
        self.pretrained_sources = network.pretrained_sources

    def fingerprint(self) -> str:
        return f"patches of {self.network.fingerprint()}"

    def _equivalent_fingerprints(self) -> list[str]:
        return [self.with_precision("fp32").fingerprint()]

    def with_precision(self, precision: Precision) -> Self:
        # The graphs in int8 give no maps. Beside a network in int8, the next quickest will do.
        network = self.network.with_precision("bf16" if precision == "int8" else precision)
        if network is self.network:
            return self
        other = copy.copy(self)
        other.network = network
        other.precision = network.precision
        return other

    def batches(
        self, images: ImageDataset, layers: Sequence[str] = ("pooled",)
    ) -> Iterator[dict[str, np.ndarray]]:
        pooling = PatchPooling(self.network.backbone)
        return self.network.run(images, lambda inputs: {"pooled": pooling(inputs)})

    def evidence(self, pixels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Follow the weights back to the patches. A mean gives to all alike, and an extreme to its own."""
        network = self.network
        with torch.no_grad():
            maps = PatchPooling(network.backbone).maps(network.inputs_of(pixels))
        with torch.enable_grad():
            maps = [each.requires_grad_() for each in maps]
            slopes = torch.autograd.grad((PatchPooling.pool(maps) @ maps[0].new_tensor(weights)).sum(), maps)
        shares = [
            slope * (each - each.mean(dim=(2, 3), keepdim=True)).detach()
            for slope, each in zip(slopes, maps, strict=True)
        ]
        return on_one_grid([share.sum(dim=1) for share in shares])

    def module(self, layer: str = "pooled") -> nn.Module:
        return PatchPooling(self.network.with_precision("fp32").backbone)

    def save(self, folder: Path) -> None:
        self.network.save(folder / NETWORK_FOLDER)
        self.image_table.save(folder)
        super().save(folder)
