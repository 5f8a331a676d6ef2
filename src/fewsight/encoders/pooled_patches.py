"""A network whose patches are pooled by how unusual they are, so that a small spot is not lost in a mean.

A patch can be unusual in two ways, and each gives a weighted mean: few patches of its own image are like it,
as with a spot on a leaf; or it is far from all that is common in the set, as a chip is on an edge. Neither
reads a label.
"""

import copy
import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional

from fewsight.core.errors import FewsightError
from fewsight.core.outputs import write_bytes
from fewsight.data.image_dataset import ImageDataset
from fewsight.encoders.base import Encoder, Precision
from fewsight.encoders.channels import NETWORK_FOLDER
from fewsight.encoders.network import NetworkEncoder
from fewsight.encoders.patches import with_maps
from fewsight.encoders.preprocessing import Preprocessing
from fewsight.nn.backbone import Backbone

IMAGES_TO_FIT_ON = 24
_FILE = "centres.safetensors"
_LAYERS = 3
_CENTRES = 24
"""With many more, the defects get centres of their own."""
_ITERATIONS = 5
_SHARE_ALIKE = 1 / 24
"""A patch is compared with the one that has this rank among its image's, so a spot is not its own match."""
_SHARPNESSES = (1.0, 2.0)
"""Of the softmax over each kind of rarity, which is in standard deviations."""
_LEAST_SPREAD = 1e-4


def _layers_of(backbone: Backbone, images: torch.Tensor) -> tuple[list[torch.Tensor], tuple[int, ...]]:
    """Return the last maps as patches [n, N, D], and the grid that they are all on."""
    maps = [each.float() for each in backbone.feature_maps(images)[-_LAYERS:]]
    grid = tuple(maps[-1].shape[2:])
    maps = [
        each if each.shape[2:] == grid else functional.interpolate(each, grid, mode="area") for each in maps
    ]
    return [each.flatten(2).mT for each in maps], grid


def _common_patches(patches: torch.Tensor) -> torch.Tensor:
    """Return the centres of a spherical k-means, scaled so that closeness to them has unit deviation."""
    patches = functional.normalize(patches, dim=1)
    centres = patches[torch.randperm(len(patches), generator=torch.Generator().manual_seed(0))[:_CENTRES]]
    for _ in range(_ITERATIONS):
        nearest = (patches @ centres.T).argmax(dim=1)
        centres = functional.normalize(centres.index_add(0, nearest, patches), dim=1)
    return centres / ((patches @ centres.T).amax(dim=1).std(correction=0) + _LEAST_SPREAD)


class RarityPooling(nn.Module):
    """From images to the two weighted means of their patches, side by side."""

    def __init__(self, backbone: Backbone, centres: torch.Tensor) -> None:
        """``centres`` [K, D] has the layers side by side."""
        super().__init__()
        self.backbone = backbone
        self.centres = nn.Buffer(centres)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        layers, _ = _layers_of(self.backbone, images)
        return (self.weights(layers) @ torch.cat(layers, dim=2)).flatten(1)

    def weights(self, layers: Sequence[torch.Tensor]) -> torch.Tensor:
        """Return [n, 2, N]: each patch's share in each mean."""
        rarities = []
        for patches, centres in zip(
            layers, self.centres.split([each.shape[2] for each in layers], 1), strict=True
        ):
            unit = functional.normalize(patches, dim=2)
            rank = max(1, round(_SHARE_ALIKE * unit.shape[1]))
            to_own = (unit @ unit.mT).topk(rank, dim=2).values[..., -1]
            to_own = to_own - to_own.mean(dim=1, keepdim=True)
            to_own = to_own / (to_own.square().mean(dim=1, keepdim=True).sqrt() + _LEAST_SPREAD)
            to_common = (unit @ centres.T).amax(dim=2)
            rarities.append(-torch.stack([_SHARPNESSES[0] * to_own, _SHARPNESSES[1] * to_common], dim=1))
        return torch.stack(rarities).mean(dim=0).softmax(dim=2)


class PooledPatches(Encoder):
    """What ``NAME@patches`` loads."""

    kind = "pooled patches"
    keeps_spots = True
    preprocessing: Preprocessing

    def __init__(self, name: str, network: Encoder, centres: torch.Tensor) -> None:
        self.name = name
        self.network: NetworkEncoder = with_maps(network)
        self.centres = centres.to(self.network.device)
        self.preprocessing = self.network.preprocessing
        self.width = len(_SHARPNESSES) * centres.shape[1]
        self.flops = network.flops
        self.parameter_count = network.parameter_count
        self.pretrained_sources = network.pretrained_sources
        self._of_centres = hashlib.blake2b(centres.cpu().numpy().tobytes(), digest_size=8).hexdigest()

    @classmethod
    @torch.no_grad()
    def fitted(cls, name: str, encoder: Encoder, images: ImageDataset | None) -> Self:
        """Return the encoder that knows what is common in a sample of the training ``images``."""
        if images is None:
            raise FewsightError(f"{name} has to be fitted on training images. Use it in run or evaluate.")
        network = with_maps(encoder)
        sample = network.as_read(images.sample(IMAGES_TO_FIT_ON))
        found = []
        for row in range(len(sample)):
            windows = network.preprocessing.windows(sample.read(row))
            found.append(_layers_of(network.backbone, network.inputs_of(windows[[row % len(windows)]]))[0])
        layers = [torch.cat(each).flatten(0, 1).cpu() for each in zip(*found, strict=True)]
        return cls(name, network, torch.cat([_common_patches(each) for each in layers], dim=1))

    def fingerprint(self) -> str:
        return f"patches of {self.network.fingerprint()} beside {self._of_centres}"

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
        pooling = RarityPooling(self.network.backbone, self.centres)
        return self.network.run(images, lambda inputs: {"pooled": pooling(inputs)})

    @torch.no_grad()
    def evidence(self, pixels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return what each patch adds to the means, beyond what the image's average patch would."""
        layers, grid = _layers_of(self.network.backbone, self.network.inputs_of(pixels))
        shares = RarityPooling(self.network.backbone, self.centres).weights(layers)
        patches = torch.cat(layers, dim=2)
        says = patches.new_tensor(weights).reshape(len(_SHARPNESSES), -1) @ patches.mT
        added = (shares * (says - says.mean(dim=2, keepdim=True))).sum(dim=1)
        return (added.shape[1] * added).unflatten(1, grid).cpu().numpy()

    def module(self, layer: str = "pooled") -> nn.Module:
        return RarityPooling(self.network.with_precision("fp32").backbone, self.centres)

    def save(self, folder: Path) -> None:
        self.network.save(folder / NETWORK_FOLDER)
        write_bytes(folder / _FILE, safetensors.torch.save({"centres": self.centres.cpu().contiguous()}))
        self.image_table.save(folder)
        super().save(folder)

    @classmethod
    def around(cls, network: Encoder, folder: Path) -> Self:
        """Return what :meth:`save` wrote into ``folder``, given its network."""
        try:
            centres = safetensors.torch.load((folder / _FILE).read_bytes())["centres"]
        except (OSError, KeyError, safetensors.SafetensorError):
            raise FewsightError(f"{folder / _FILE} is missing or damaged. Restore it or run again.") from None
        return cls(str(folder), network, centres)
