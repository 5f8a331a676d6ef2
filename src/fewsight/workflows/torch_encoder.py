"""Any encoder that is a network, as a ``torch.nn.Module``."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from fewsight.core.config import Overrides
from fewsight.core.errors import FewsightError
from fewsight.data.bands import parse_bands, to_rgb8
from fewsight.data.conversion import Reading
from fewsight.data.decoding.picture import Depth
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.loading import Data, load_images
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.data.transforms.tensors import standardise, unit_images
from fewsight.encoders.base import BASELINES
from fewsight.encoders.hub.parts import pool
from fewsight.encoders.hub.pretrained import PretrainedEncoder
from fewsight.encoders.loading import load_encoder
from fewsight.encoders.network import NetworkEncoder
from fewsight.encoders.pooling_suffix import Pooling
from fewsight.training.recipe import UserSettings
from fewsight.workflows.fitted_encoder import every_image, fitted_encoder

_EIGHT_BIT = PixelScaling(low=(0,) * 3, high=(1,) * 3, mean=(0,) * 3, std=(1,) * 3, reading=Reading())


@dataclass(frozen=True)
class Preprocess:
    """Images to a network's input. It holds no weights, so it is cheap to hand to a loader's workers."""

    size: int
    scaling: PixelScaling
    bands: Sequence[int] | None = None
    released: Callable[[Sequence[Image.Image]], Mapping[str, torch.Tensor]] | None = None
    """A released model's own resizing, cropping and normalisation."""

    def __call__(self, images: Any) -> torch.Tensor:
        """One path, PIL image or array as [C, S, S]; a list or stack of them as [B, C, S, S]."""
        is_one = isinstance(images, str | Path | Image.Image) or getattr(images, "ndim", 0) in (2, 3)
        batch = self._batch(every_image([images] if is_one else images))
        return batch[0] if is_one else batch

    def _batch(self, images: ImageDataset) -> torch.Tensor:
        is_eight_bit = (images.depths == Depth.EIGHT).all() and images.bands in (1, 3)
        if self.scaling == _EIGHT_BIT and not is_eight_bit:
            raise FewsightError(
                "These images are not 8-bit grey or colour, so their range has to be fitted. Give the "
                "training images too: TorchEncoder(encoder, data)."
            )
        images = self.scaling.adapt(images)
        if self.released is not None:
            pixels = (to_rgb8(images.read(row), self.scaling, self.bands) for row in range(len(images)))
            return self.released([*map(Image.fromarray, pixels)])["pixel_values"]
        stored = images.with_bands(self.scaling.bands).store(self.size).take(np.arange(len(images)))
        return standardise(unit_images(stored, self.scaling, torch.device("cpu")), self.scaling).contiguous()


class TorchEncoder(nn.Module):
    """``module(module.preprocess(images))`` gives the features of :func:`embed`, with their gradient.

    It starts on the CPU in evaluation mode, and its weights can be trained. ``forward`` takes [B, C, S, S]
    with S = ``size``, holding (pixels in 0..1 − ``mean``) / ``std``.

    Args:
        encoder: An output folder, a released model, or ``random``.
        data: Training images. ``random`` is sized to them, and a released model needs them for the range
            of images that are not 8-bit. An output folder has its own.
    """

    def __init__(
        self,
        encoder: str | Path,
        data: Data | None = None,
        *,
        bands: str | Sequence[int] | None = None,
        seed: int = 0,
        settings: Overrides = None,
    ) -> None:
        super().__init__()
        if str(encoder) in BASELINES and encoder != "random":
            raise FewsightError(
                f"'{encoder}' is not a network. Use SklearnEncoder or embed for its features."
            )
        if encoder == "random" and data is None:
            raise FewsightError("'random' is sized to the images. Give them: TorchEncoder('random', data).")
        request, chosen = UserSettings.read(overrides=settings), parse_bands(bands)
        if data is None:
            loaded = load_encoder(encoder, scaling=_EIGHT_BIT, device="cpu", bands=chosen)
        else:
            loaded = fitted_encoder(encoder, load_images(data), request, chosen, seed, "cpu")[0]
        self.name = loaded.name
        self.pooling: Pooling | None = None
        if isinstance(loaded, PretrainedEncoder):
            self._wrap_released(loaded)
        else:
            assert isinstance(loaded, NetworkEncoder)
            self._wrap_own(loaded)
        self.requires_grad_(True).eval()
        self.size = self.preprocess.size
        with torch.no_grad():
            self.width: int = self(torch.zeros(1, len(self.mean), self.size, self.size)).shape[1]

    def _wrap_own(self, loaded: NetworkEncoder) -> None:
        self.backbone: Any = loaded.backbone
        self.whitening: nn.Module = loaded.whitening or nn.Identity()
        self.mean, self.std = loaded.scaling.mean, loaded.scaling.std
        self.preprocess = Preprocess(loaded.backbone.config.size, loaded.scaling)

    def _wrap_released(self, loaded: PretrainedEncoder) -> None:
        preparation = loaded.preprocessing
        shape = (inputs := preparation.apply([Image.new("RGB", (64, 64))]))["pixel_values"].shape
        if len(inputs) > 1 or len(shape) != 4:
            raise FewsightError(
                f"{loaded.name} takes more than a stack of images. Use SklearnEncoder or embed."
            )
        self.backbone, self.whitening, self.pooling = loaded.backbone, nn.Identity(), loaded.pooling
        self.mean, self.std = preparation.mean, preparation.std
        self.preprocess = Preprocess(shape[-1], loaded.scaling, loaded.bands, preparation.apply)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """[B, C, S, S] from :attr:`preprocess` to [B, ``width``]."""
        if images.ndim != 4 or images.shape[1] != len(self.mean) or not images.is_floating_point():
            raise FewsightError(
                f"{self.name} takes floats of shape [images, {len(self.mean)}, {self.size}, {self.size}], "
                f"not {images.dtype} of shape {list(images.shape)}. Make them with its preprocess([...])."
            )
        if self.pooling is None:
            return self.whitening(self.backbone.pooled(images))
        return pool(self.backbone(pixel_values=images), self.pooling)

    def extra_repr(self) -> str:
        mean, std = (", ".join(f"{value:.4g}" for value in each) for each in (self.mean, self.std))
        return f"{self.name!r}, size={self.size}, mean=({mean}), std=({std}), width={self.width}"
