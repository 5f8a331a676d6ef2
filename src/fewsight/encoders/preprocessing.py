"""From images to an encoder's input. Embedding, ``TorchEncoder`` and the exports all follow this record."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np
from PIL import Image
from pydantic import PositiveInt

from fewsight.core.config import Config
from fewsight.core.errors import unknown_name
from fewsight.data.bands import to_rgb8
from fewsight.data.conversion import Reading
from fewsight.data.decoding.files import LARGEST_SIZE_FROM_REDUCED
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.io.cache import cache_is_off
from fewsight.data.io.parallel import map_rows
from fewsight.data.io.store import image_bytes
from fewsight.data.io.workers import in_workers
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.data.transforms.resizing import Fit, resize, scaled_size
from fewsight.data.transforms.windows import way_back, windows_of

if TYPE_CHECKING:
    import torch

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
HALVES = {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)}
CLIP = {"mean": (0.48145466, 0.4578275, 0.40821073), "std": (0.26862954, 0.26130258, 0.27577711)}
EIGHT_BIT_COLOUR = PixelScaling(low=(0,) * 3, high=(1,) * 3, mean=(0,) * 3, std=(1,) * 3, reading=Reading())
"""The scaling with which a pretrained model is loaded when there are no images to fit one on."""

# Resized pixels are kept for the next encoder of that size, unless they would fill the cache.
_MOST_BYTES_STORED = 2**30
# A network for larger inputs takes far longer than resizing does, unless files have to be decoded again.
_LARGEST_AREA_ALWAYS_STORED = 128 * 128
_IMAGES_RESIZED_AT_ONCE = 96
_FEWEST_IMAGES_FOR_WORKERS = 2000
_VIEWS = {
    "stretch": "each image whole, stretched to {}",
    "crop": "the centre of each image, cropped to {}",
    "pad": "each image whole and in proportion, padded to {}",
    "windows": "each image at its own scale, cut to windows of {}",
}


def checked_fit(fit: str | None) -> Fit:
    """Return the value of ``--fit``, which is ``stretch`` if it is not given."""
    if fit is None:
        return "stretch"
    for known in get_args(Fit):
        if fit == known:
            return known
    raise unknown_name("fit", fit, get_args(Fit))


def describe_view(fit: str, size: tuple[int, int]) -> str:
    """Say in words what an encoder sees of an image."""
    return _VIEWS[fit].format(f"{size[0]}×{size[1]} px")


class Crop(Config):
    """A pretrained model's own resizing and centre crop, in a form that can be stored and exported."""

    resized: PositiveInt | tuple[PositiveInt, PositiveInt]
    """Before the crop: the length of the shorter side, or the height and width."""
    interpolation: Literal["bilinear", "bicubic"]
    library: Literal["timm", "transformers"]
    """Whose arithmetic is followed. The two round pixel values, and the crop's corner, differently."""

    def scaled(self, factor: float) -> "Crop":
        """Return the crop that keeps the same part of an image for an input ``factor`` times as large."""
        if isinstance(self.resized, int):
            return self.model_copy(update={"resized": round(self.resized * factor)})
        return self.model_copy(update={"resized": tuple(round(side * factor) for side in self.resized)})

    def apply(self, pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        """Return the centre of uint8 ``pixels`` [H, W, bands] at ``size``."""
        resized = self._resize(pixels, self.resized_shape(*pixels.shape[:2]))
        whole_number = round if self.library == "timm" else int
        top = whole_number((resized.shape[0] - size[0]) / 2)
        left = whole_number((resized.shape[1] - size[1]) / 2)
        return resized[top : top + size[0], left : left + size[1]]

    def resized_shape(self, height: int, width: int) -> tuple[int, int]:
        """Return what an image is resized to, before the crop."""
        if not isinstance(self.resized, int):
            return self.resized
        shorter = min(height, width)
        return self.resized * height // shorter, self.resized * width // shorter

    def _resize(self, pixels: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
        if self.library == "timm":
            how = Image.Resampling[self.interpolation.upper()]
            planes = [pixels] if pixels.shape[2] == 3 else np.moveaxis(pixels, 2, 0)
            return np.dstack(
                [np.asarray(Image.fromarray(plane).resize(shape[::-1], how)) for plane in planes]
            )

        import torch
        from torchvision.transforms.v2 import InterpolationMode, functional

        planar = torch.from_numpy(pixels).permute(2, 0, 1)
        resized = functional.resize(
            planar, list(shape), InterpolationMode(self.interpolation), antialias=True
        )
        return resized.permute(1, 2, 0).numpy()


@dataclass(frozen=True)
class LibraryProcessor:
    """A pretrained model's own preprocessing, as its library's code."""

    apply: Callable[[Sequence[Image.Image]], Mapping[str, "torch.Tensor"]]
    """Turns RGB pictures into the model's keyword arguments, among them ``pixel_values``."""
    size: tuple[int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    """With ``mean``, all that it does to values in 0..1."""
    settings: tuple[object, ...]
    """What the library says of it, for fingerprints."""
    crop: Crop | None
    """Its resizing and cropping, where a :class:`Crop` can express them."""
    gives_images: bool = True
    """False if it gives sequences of patches and their masks, as SigLIP 2's NaFlex does."""


@dataclass(frozen=True)
class Preprocessing:
    """How images meet an encoder. It is stored with the encoder, and holds no weights."""

    size: tuple[int, int]
    """The height and width of the input."""
    scaling: PixelScaling
    fit: Fit = "stretch"
    bands: tuple[int, ...] | None = None
    """Red, green and blue, for an encoder that takes only colour pictures."""
    crop: Crop | None = None
    """With ``fit="crop"``, that of a pretrained model. Without one, the largest central part is taken."""
    processor: LibraryProcessor | None = None
    """With ``fit="crop"``, takes the place of ``crop`` and of the mean and deviation of ``scaling``."""
    needs_full_size: bool = False
    """Whether answers are given for each pixel."""

    @property
    def mean(self) -> tuple[float, ...]:
        """Return what is subtracted from each of the input's channels, once they lie in 0..1."""
        return (self.processor or self.scaling).mean

    @property
    def std(self) -> tuple[float, ...]:
        """Return what each of the input's channels is then divided by."""
        return (self.processor or self.scaling).std

    @property
    def gives_images(self) -> bool:
        """Tell whether the input is one tensor [B, C, H, W]."""
        return self.processor is None or self.processor.gives_images

    @property
    def reduces_jpegs(self) -> bool:
        """Tell whether large JPEGs are decoded at a reduced size. Models of release 0.1.0 get them whole."""
        resizes_itself = self.crop is None and self.processor is None
        is_small = max(self.size) <= LARGEST_SIZE_FROM_REDUCED
        needs_full_size = self.needs_full_size or self.fit == "windows"
        return resizes_itself and is_small and not needs_full_size and self.scaling.reading is not None

    def adapt(self, images: ImageDataset) -> ImageDataset:
        """Return ``images`` read as the training images were, and with as many bands."""
        return self.scaling.adapt(images).with_bands(self.scaling.bands)

    def pixels(self, images: ImageDataset, batch_size: int) -> Iterator[Any]:
        """Yield batches of adapted ``images`` for :meth:`inputs`. A batch can be sliced into smaller ones.

        With ``windows`` it holds those, of one image after another.
        """
        is_thread_safe = all(part.is_thread_safe for part in images.parts)
        if self.processor is not None:
            for rows in batch_rows(len(images), batch_size):
                pictures = map_rows(None, lambda row: self._picture(images.read(row)), rows, is_thread_safe)
                yield [*map(Image.fromarray, pictures)]
        elif self.fit == "windows":
            for row in range(len(images)):
                windows = self.windows(images.read(row))
                yield from (windows[rows] for rows in batch_rows(len(windows), batch_size))
        elif self.crop is None and self._is_worth_storing(images):
            store = images.store(self.size, self.fit)
            yield from map(store.take, batch_rows(len(images), batch_size))
        else:
            for pixels in self._streamed(images, batch_size, is_thread_safe):
                yield from (pixels[part] for part in batch_rows(len(pixels), batch_size))

    def _streamed(self, images: ImageDataset, batch_size: int, is_thread_safe: bool) -> Iterator[np.ndarray]:
        """Yield the images at the input's size, several batches at a time, without storing any."""

        def make(rows: np.ndarray) -> np.ndarray:
            if self.crop is None:
                return images.resized(rows, self.size, self.fit)
            return np.stack([self.fitted(images.read(row)) for row in rows])

        at_once = batch_size * max(1, _IMAGES_RESIZED_AT_ONCE // batch_size)
        batches = batch_rows(len(images), at_once)
        if len(images) < _FEWEST_IMAGES_FOR_WORKERS or not is_thread_safe:
            return map(make, batches)
        return (pixels for _, pixels in in_workers(make, batches, at_once * self._bytes_of_one(images)))

    def _bytes_of_one(self, images: ImageDataset) -> int:
        return image_bytes(self.size, images.bands, images.dtype)

    def fitted(self, image: np.ndarray) -> np.ndarray:
        """Return one image [H, W, bands] at the input's size. A ``processor`` does this in :meth:`inputs`."""
        if self.crop is None:
            return resize(image, self.size, self.fit)
        return self.crop.apply(self._bytes(image), self.size)

    def windows(self, image: np.ndarray) -> np.ndarray:
        """Return all that the network sees of one image, as [n, height, width, bands]."""
        return windows_of(image, self.size) if self.fit == "windows" else self.fitted(image)[None]

    def ways_back(self, shape: tuple[int, int], cells: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        """Return the matrices with which ``rows @ mosaic @ columns.T`` has an image's own ``shape``.

        A pixel that a crop left out gets zero.

        Args:
            cells: The rows and columns of one window's map.
        """
        if self.crop is not None:
            scaled = self.crop.resized_shape(*shape)
        else:
            scaled = shape if self.fit == "windows" else scaled_size(shape, self.size, self.fit)
        rows, columns = (
            way_back(*each, self.fit) for each in zip(shape, scaled, self.size, cells, strict=True)
        )
        return rows, columns

    def inputs(self, pixels: Any, device: "torch.device", dtype: "torch.dtype") -> Any:
        """Return the network's input for a batch from :meth:`pixels`: as a rule, one tensor [B, C, H, W]."""
        from fewsight.data.transforms.tensors import unit_images

        if self.processor is not None:
            arguments = {
                name: value.to(device, dtype if value.is_floating_point() else None)
                for name, value in self.processor.apply(pixels).items()
            }
            return arguments["pixel_values"] if self.processor.gives_images else arguments
        scaling = self.scaling if self.crop is None else self.scaling.with_unit_range()
        return self.standardise(unit_images(pixels, scaling, device)).to(dtype)

    def input_array(self, pixels: Any) -> np.ndarray:
        """Return :meth:`inputs` as float32 for ONNX Runtime, by the very arithmetic of an exported graph."""
        if self.processor is not None:
            return self.processor.apply(pixels)["pixel_values"].numpy()
        scaling = self.scaling if self.crop is None else self.scaling.with_unit_range()
        images = np.ascontiguousarray(scaling.to_unit(pixels).transpose(0, 3, 1, 2))
        images -= np.array(self.mean, np.float32)[:, None, None]
        images /= np.array(self.std, np.float32)[:, None, None]
        return images

    def standardise(self, images: "torch.Tensor") -> "torch.Tensor":
        """Return the network's input for ``images`` [B, bands, H, W] in 0..1."""
        from fewsight.data.transforms.tensors import standardise

        if self.processor is None:
            return standardise(images, self.scaling)
        if self.bands is not None:
            images = images[:, list(self.bands)]
        elif images.shape[1] != 3:
            images = images.mean(dim=1, keepdim=True)
        return standardise(images, self.scaling.model_copy(update={"mean": self.mean, "std": self.std}))

    def _is_worth_storing(self, images: ImageDataset) -> bool:
        area = self.size[0] * self.size[1]
        if cache_is_off() or len(images) * self._bytes_of_one(images) > _MOST_BYTES_STORED:
            return False
        return area <= _LARGEST_AREA_ALWAYS_STORED or not all(part.decoded.keeps_all for part in images.parts)

    def _bytes(self, pixels: np.ndarray) -> np.ndarray:
        """Return ``pixels`` in eight bits, which is what a pretrained model's own preprocessing takes."""
        if pixels.dtype == np.uint8 and self.scaling.is_identity:
            return pixels
        return (self.scaling.to_unit(pixels) * 255).round().astype(np.uint8)

    def _picture(self, pixels: np.ndarray) -> np.ndarray:
        if self.bands is not None or pixels.shape[2] in (1, 3):
            return to_rgb8(pixels, self.scaling, self.bands)
        grey = self._bytes(pixels).mean(axis=2).round().astype(np.uint8)
        return np.dstack([grey] * 3)


def batch_rows(count: int, batch_size: int) -> Iterator[np.ndarray]:
    """Yield the rows from 0 to ``count``, a batch at a time."""
    for start in range(0, count, batch_size):
        yield np.arange(start, min(start + batch_size, count))
