"""A pretrained network that sees each channel by itself, as a grey picture, with the features joined."""

import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.records import read_record
from fewsight.core.results import Record
from fewsight.core.run_folder import ENCODER_FILE
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.data.transforms.resizing import Fit
from fewsight.encoders.base import Encoder, Precision
from fewsight.encoders.preprocessing import Preprocessing

if TYPE_CHECKING:
    import torch

    from fewsight.encoders.network import NetworkEncoder

NETWORK_FOLDER = "network"
_PLANES_AT_ONCE = 64


class _Stored(Record):
    kind: str
    scaling: PixelScaling
    fit: Fit


class EachChannel(Encoder):
    """Gives every channel's pooled features in turn. In ``multilayer``, each one's earlier layers follow."""

    kind = "channels"
    preprocessing: Preprocessing

    def __init__(self, name: str, network: "NetworkEncoder", scaling: PixelScaling, fit: Fit) -> None:
        """Wrap a ``network`` that takes colour pictures in 0..1, for images that have this ``scaling``."""
        self.name = name
        self.network = network
        self.channels = scaling.bands
        self.preprocessing = Preprocessing(network.preprocessing.size, scaling, fit)
        self.width = self.channels * network.width
        self.inner_widths = self.channels * network.inner_widths
        self.layers = ("pooled", "multilayer") if self.inner_widths else ("pooled",)
        self.flops = self.channels * network.flops
        self.parameter_count = network.parameter_count
        self.pooling = network.pooling
        self.pretrained_sources = network.pretrained_sources
        self.can_be_quantised = network.can_be_quantised

    def fingerprint(self) -> str:
        return self._around(self.network.fingerprint())

    def _equivalent_fingerprints(self) -> list[str]:
        return [self._around(self.network.with_precision("fp32").fingerprint())]

    def _around(self, of_network: str) -> str:
        scaling = self.preprocessing.scaling
        return f"{of_network} on each of {scaling.low} {scaling.high} {scaling.mean} {self.preprocessing.fit}"

    def with_precision(self, precision: Precision) -> Self:
        network = self.network.with_precision(precision)
        if network is self.network:
            return self
        other = copy.copy(self)
        other.network = network
        other.precision = network.precision
        return other

    def column_order(self, layer: str) -> np.ndarray:
        """Return where a layer's columns lie, once the network's rows for an image are laid end to end."""
        pooled = self.network.width
        width = pooled + (layer == "multilayer") * sum(self.network.inner_widths)
        columns = np.arange(self.channels * width).reshape(self.channels, width)
        return np.concatenate([columns[:, :pooled].ravel(), columns[:, pooled:].ravel()])

    def batches(
        self, images: ImageDataset, layers: Sequence[str] = ("pooled",)
    ) -> Iterator[dict[str, np.ndarray]]:
        preprocessing = self.preprocessing
        for pixels in preprocessing.pixels(
            preprocessing.adapt(images), max(1, _PLANES_AT_ONCE // self.channels)
        ):
            planes = np.moveaxis(preprocessing.scaling.to_unit(pixels), 3, 1).reshape(
                -1, *preprocessing.size, 1
            )
            found = self.network.of_pixels(planes.repeat(3, axis=3), layers)
            yield {
                layer: found[layer].reshape(len(pixels), -1)[:, self.column_order(layer)] for layer in layers
            }

    def evidence(self, pixels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        layer = "multilayer" if len(weights) > self.width else "pooled"
        by_channel = np.empty_like(weights)
        by_channel[self.column_order(layer)] = weights
        planes = np.moveaxis(self.preprocessing.scaling.to_unit(pixels), 3, 0)[..., None].repeat(3, axis=4)
        return np.sum(list(map(self.network.evidence, planes, by_channel.reshape(self.channels, -1))), axis=0)

    def module(self, layer: str = "pooled") -> "torch.nn.Module":
        from fewsight.nn.each_channel import OnEachChannel

        return OnEachChannel(self.network.module(layer), *self.plane_statistics(), self.column_order(layer))

    def plane_statistics(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the factors and offsets [C, 3] from each standardised channel to the network's colours."""
        ours, theirs = self.preprocessing, self.network.preprocessing
        return np.divide.outer(ours.std, theirs.std), np.subtract.outer(ours.mean, theirs.mean) / theirs.std

    def settings(self) -> dict[str, Any]:
        return {"scaling": self.preprocessing.scaling.model_dump(mode="json"), "fit": self.preprocessing.fit}

    def save(self, folder: Path) -> None:
        self.network.save(folder / NETWORK_FOLDER)
        self.image_table.save(folder)
        super().save(folder)

    @classmethod
    def around(cls, network: Encoder, folder: Path) -> Self:
        """Return what :meth:`save` wrote to ``folder``, given the encoder in its ``NETWORK_FOLDER``."""
        from fewsight.encoders.network import NetworkEncoder

        stored = read_record(folder / ENCODER_FILE, _Stored)
        if not isinstance(network, NetworkEncoder):
            raise FewsightError(f"{folder / NETWORK_FOLDER} holds no network. Restore it or run again.")
        return cls(str(folder), network, stored.scaling, stored.fit)
