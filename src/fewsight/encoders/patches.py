"""An encoder that gives maps: several layers of up to two networks, each at its own resolution."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
import torch
from pydantic import PositiveInt
from torch import nn
from torch.nn import functional

from fewsight.core.errors import FewsightError
from fewsight.core.memory import keep_freed_memory
from fewsight.core.records import read_record, write_record
from fewsight.core.results import Record
from fewsight.core.run_folder import FUSION_FOLDER, PATCHES_FILE
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.image_table import ImageTable
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.data.transforms.resizing import Fit
from fewsight.encoders.base import Encoder, Precision
from fewsight.encoders.baselines import PixelEncoder
from fewsight.encoders.network import NetworkEncoder
from fewsight.encoders.preprocessing import Preprocessing
from fewsight.nn.ops.lanes import in_lanes

T = TypeVar("T")
R = TypeVar("R")

FINE_MAPS = 3
"""How many of a second network's first maps are read. In a ResNet they reach a stride of 8."""
PIXEL_PATCH = 8
_PIXEL_STRIDES = (8, 32)
_WINDOWS_AT_ONCE = {"cpu": 1, "cuda": 16, "mps": 4}


class _StoredView(Record):
    names: tuple[str, ...]
    size: tuple[PositiveInt, PositiveInt]
    fit: Fit
    scaling: PixelScaling
    image_size: tuple[PositiveInt, PositiveInt]


class MapNetwork(nn.Module):
    """From standardised windows [n, C, H, W] to float32 maps [n, D, h, w], in this order.

    First come the colours at half the resolution, then the second network's maps, and last the first one's.
    Without a network, raw patches and the local means and deviations take their place.
    """

    def __init__(self, networks: Sequence[NetworkEncoder], preprocessing: Preprocessing) -> None:
        super().__init__()
        self.backbones = nn.ModuleList(network.backbone for network in networks)
        # Each network has its own mean and deviation.
        theirs = [network.preprocessing for network in networks]
        factors = [np.divide(preprocessing.std, each.std) for each in theirs]
        offsets = [np.subtract(preprocessing.mean, each.mean) / each.std for each in theirs]
        self.restandardising = nn.Buffer(torch.tensor(np.array([factors, offsets]), dtype=torch.float32))

    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        maps = [] if len(self.backbones) else self._of_pixels(images)
        for index, backbone in enumerate(self.backbones):
            factor, offset = self.restandardising[:, index, :, None, None]
            own = (images * factor + offset).to(next(backbone.parameters()).dtype)
            maps = backbone.feature_maps(own, FINE_MAPS if index else None) + maps  # type: ignore[operator]
        return [functional.avg_pool2d(images, 2), *(each.float() for each in maps)]

    def _of_pixels(self, images: torch.Tensor) -> list[torch.Tensor]:
        maps = []
        for stride in reversed(_PIXEL_STRIDES):
            mean = functional.avg_pool2d(images, stride, ceil_mode=True)
            variance = functional.avg_pool2d(images * images, stride, ceil_mode=True) - mean * mean
            maps.append(torch.cat([mean, (variance.relu() + 1e-4).sqrt()], dim=1))
        return [*maps, functional.pixel_unshuffle(images, PIXEL_PATCH)]


class PatchEncoder(Encoder):
    """Gives the heads of masks and anomalies their maps. Its pooled features are the mean of the last map."""

    kind = "patches"
    is_cached = False
    preprocessing: Preprocessing

    def __init__(
        self,
        networks: Sequence[NetworkEncoder],
        preprocessing: Preprocessing,
        image_size: tuple[int, int],
        device: torch.device,
    ) -> None:
        """Join the ``networks``, of which a second is there for its fine maps. With none, it is a baseline.

        Args:
            image_size: The usual height and width of the training images.
        """
        self.networks = tuple(networks)
        self.preprocessing = preprocessing
        self.image_size = image_size
        self.device = device
        self.name = " + ".join(network.name for network in networks) or PixelEncoder.name
        self.is_baseline = all(network.is_baseline for network in networks)
        self.width = (
            networks[0].backbone.token_width if networks else len(preprocessing.mean) * PIXEL_PATCH**2
        )
        self.parameter_count = sum(network.parameter_count for network in networks)
        self.image_table = ImageTable.joined(ImageTable.empty(), *(each.image_table for each in networks))
        self.pretrained_sources = tuple(name for each in networks for name in each.pretrained_sources)
        self.has_changed = any(network.has_changed for network in networks)
        self.precision = next((each.precision for each in networks if each.precision != "fp32"), "fp32")
        self._network = MapNetwork(networks, preprocessing).to(device).eval()

    @property
    def single(self) -> Encoder:
        return self.networks[0] if self.networks else PixelEncoder(self.preprocessing.scaling)

    def fingerprint(self) -> str:
        view = f"{self.preprocessing.fit} {self.preprocessing.size}"
        return " + ".join([view, *(each.fingerprint() for each in self.networks or [self.single])])

    def with_precision(self, precision: Precision) -> Self:
        # The graphs in int8 give no maps.
        networks = [
            each.with_precision("fp32" if precision == "int8" else precision) for each in self.networks
        ]
        if all(new is old for new, old in zip(networks, self.networks, strict=True)):
            return self
        return type(self)(networks, self.preprocessing, self.image_size, self.device)

    def module(self, layer: str = "pooled") -> nn.Module:
        """Return the network from windows to their maps."""
        return self._network

    def windows(self, images: ImageDataset) -> Iterator[np.ndarray]:
        """Yield what the network sees of each image, as [n, height, width, bands]."""
        adapted = self.preprocessing.adapt(images)
        return (self.preprocessing.windows(adapted.read(row)) for row in range(len(adapted)))

    def maps(self, windows: np.ndarray) -> Iterator[list[torch.Tensor]]:
        """Yield the maps of a few of these windows at a time."""
        at_once = _WINDOWS_AT_ONCE[self.device.type]
        for start in range(0, len(windows), at_once):
            with torch.no_grad():
                inputs = self.preprocessing.inputs(
                    windows[start : start + at_once], self.device, torch.float32
                )
                maps = self._network(inputs)
            yield maps

    def for_each(self, work: Callable[[T], R], items: Iterator[T]) -> Iterator[R]:
        """Return ``map(work, items)``, with two at a time where this encoder gains from that."""
        keep_freed_memory()
        # Other networks may change themselves as they run.
        is_steady = all(each.is_trainable and not each.backbone.code for each in self.networks)
        is_quicker = self.device.type == "cpu" and self.precision == "bf16"
        return in_lanes(work, items) if is_steady and is_quicker else map(work, items)

    def batches(
        self, images: ImageDataset, layers: Sequence[str] = ("pooled",)
    ) -> Iterator[dict[str, np.ndarray]]:
        def pooled(windows: np.ndarray) -> dict[str, np.ndarray]:
            return {"pooled": np.concatenate(list(map(pooled_of, self.maps(windows)))).mean(axis=0)[None]}

        return self.for_each(pooled, self.windows(images))

    def _by_image(self, batches: Iterator[np.ndarray], images: ImageDataset) -> Iterator[np.ndarray]:
        return batches

    def save(self, folder: Path) -> None:
        """Write the first network as the folder's own encoder, and any second into a folder below it."""
        for index, network in enumerate(self.networks or [self.single]):
            network.save(_place_of(index, folder))
        preprocessing = self.preprocessing
        stored = _StoredView(
            names=tuple(network.name for network in self.networks),
            size=preprocessing.size,
            fit=preprocessing.fit,
            scaling=preprocessing.scaling,
            image_size=self.image_size,
        )
        write_record(folder / PATCHES_FILE, stored)

    @classmethod
    def stored_in(cls, folder: Path, load_part: Callable[[Path], Encoder], device: torch.device) -> Self:
        """Return what :meth:`save` wrote, with each network loaded from its own folder."""
        stored = read_record(folder / PATCHES_FILE, _StoredView)
        networks = [
            with_maps(load_part(_place_of(index, folder)).renamed(name))
            for index, name in enumerate(stored.names)
        ]
        return cls(
            networks,
            Preprocessing(stored.size, stored.scaling, stored.fit, needs_full_size=True),
            stored.image_size,
            device,
        )


def _place_of(index: int, folder: Path) -> Path:
    return folder / FUSION_FOLDER / f"part-{index + 1}" if index else folder


def pooled_of(maps: Sequence[torch.Tensor]) -> np.ndarray:
    """Return [n, D]: the pooled features of each window, from its maps."""
    return maps[-1].mean(dim=(2, 3)).cpu().numpy()


def with_maps(encoder: Encoder) -> NetworkEncoder:
    """Return the encoder if it is a network that gives maps of an image, or refuse it."""
    if not isinstance(encoder, NetworkEncoder) or encoder.preprocessing.processor is not None:
        raise FewsightError(
            f"{encoder.name} gives no features for the patches of an image. Name a network, such as "
            "facebook/dinov2-small."
        )
    return encoder.unwhitened()
