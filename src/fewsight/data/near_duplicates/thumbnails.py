"""The distinct images of some sets as small square arrays, and the filters that are applied to those.

Points are (x, y), with -1 and 1 at an image's edges, so that they hold at any resolution.
"""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
from scipy import ndimage

from fewsight.data.conversion import ConvertedImages
from fewsight.data.decoding.facts import FACTS
from fewsight.data.io.keyed_store import MappedArrays
from fewsight.data.io.listing import Files
from fewsight.data.io.store import Streamed, resized
from fewsight.data.transforms.resizing import LUMA

SIDES = (32, 64, 128)
_SHORTEST_SIDE = 16
"""Smaller images have too few pixels to tell a copy from a coincidence."""


class Thumbnails:
    """One image for each content hash, in the hashes' order, so that no result depends on that of rows."""

    def __init__(self, parts: Sequence[ConvertedImages]) -> None:
        self._parts = parts
        rows = [_searchable_rows(part) for part in parts]
        hashes = [part.decoded.facts["content_hash"][own] for part, own in zip(parts, rows, strict=True)]
        keys = np.concatenate([part.pixel_keys[own] for part, own in zip(parts, rows, strict=True)])
        self.content_hashes, first = np.unique(np.concatenate(hashes), return_index=True)
        self.pixel_keys = keys[first]
        self._part_of = np.repeat(np.arange(len(parts)), [len(own) for own in rows])[first]
        self._row_of = np.concatenate(rows)[first]
        self._stores: dict[tuple[int, int], MappedArrays | Streamed] = {}

        self.sizes = np.stack([self._fact("height"), self._fact("width")], axis=1)
        native = np.sqrt(self.sizes.prod(axis=1, dtype=float))
        self.finest_sides = np.select([native >= 128, native >= 56], [128, 64], 32)
        """[n] the largest of ``SIDES`` at which each image still has detail."""
        counts = {part.bands for part in parts}
        self.bands = counts.pop() if len(counts) == 1 else 1

    def __len__(self) -> int:
        return len(self.content_hashes)

    def _fact(self, name: str) -> np.ndarray:
        values = np.empty(len(self), FACTS[name])
        for number, part in enumerate(self._parts):
            here = self._part_of == number
            values[here] = part.decoded.facts[name][self._row_of[here]]
        return values

    def signatures(self) -> np.ndarray:
        """Return [n, 32] perceptual hashes."""
        return self._fact("signature")

    def names(self) -> Iterator[str]:
        """Yield each image's file name, or "" for one that is no file."""
        sources = [part.decoded.source for part in self._parts]
        for number, row in zip(self._part_of, self._row_of, strict=True):
            source = sources[number]
            yield source.names[row] if isinstance(source, Files) else ""

    def prepare(self, side: int, images: np.ndarray) -> None:
        """Resize ``images`` in one pass, so that :meth:`take` can give them."""
        for number in np.unique(self._part_of[images]).tolist():
            rows = self._row_of[images[self._part_of[images] == number]]
            self._stores[side, number] = resized(self._parts[number], rows, (side, side), "stretch")

    def take(self, side: int, images: np.ndarray) -> np.ndarray:
        """Return [n, bands, side, side] float32, with a band's mean where it has no data."""
        batch = np.empty((len(images), self.bands, side, side), np.float32)
        for number in np.unique(self._part_of[images]).tolist():
            here = self._part_of[images] == number
            store = self._stores[side, number]
            pixels = store.take(self._row_of[images[here]]).transpose(0, 3, 1, 2)
            if isinstance(store, MappedArrays):
                # The search reads every thumbnail, and they would all stay resident.
                store.release_pages()
            if pixels.dtype != np.uint8:
                pixels = _without_gaps(pixels)
            batch[here] = pixels if pixels.shape[1] == self.bands else _mixed_bands(pixels)[:, None]
        return batch


def to_grey(images: np.ndarray) -> np.ndarray:
    """Return [n, bands, S, S] as [n, S, S], on a scale set by each image's middle.

    Values far outside that scale are clipped. Otherwise a black corner would drown a faint texture.
    """
    grey = _mixed_bands(images)
    margin = grey.shape[-1] * 3 // 16
    middle = grey[:, margin:-margin, margin:-margin]
    low = middle.min(axis=(1, 2), keepdims=True)
    spread = middle.max(axis=(1, 2), keepdims=True) - low
    return ((grey - low) / np.where(spread > 0, spread, np.inf)).clip(-0.2, 1.2)


def _mixed_bands(images: np.ndarray) -> np.ndarray:
    count, bands, side, _ = images.shape
    values = images.reshape(count, bands, -1)
    if bands == 1:
        return images[:, 0]
    if bands == 3:
        return (LUMA @ values).reshape(count, side, side)
    # Bands can differ in range by orders of magnitude, and a dim one counts too.
    spreads = values.std(axis=2)
    weights = 1 / (spreads + 0.1 * spreads.mean(axis=1, keepdims=True) + 1e-20)
    return (weights[:, None] @ (values - values.mean(axis=2, keepdims=True))).reshape(count, side, side)


def _without_gaps(images: np.ndarray) -> np.ndarray:
    """Return the images centred and within -1 to 1, whatever their units, with 0 for no data."""
    is_known = np.isfinite(images)
    total = np.where(is_known, images, 0).sum(axis=(2, 3), keepdims=True)
    mean = total / is_known.sum(axis=(2, 3), keepdims=True, dtype=np.float32).clip(1)
    centred = np.where(is_known, images - mean, 0)
    return centred / (np.abs(centred).max(axis=(1, 2, 3), keepdims=True) + 1e-30)


def _searchable_rows(part: ConvertedImages) -> np.ndarray:
    facts = part.decoded.facts
    return np.flatnonzero(part.is_usable & (np.minimum(facts["height"], facts["width"]) >= _SHORTEST_SIDE))


@cache
def _gaussian_matrix(side: int, sigma: float) -> np.ndarray:
    return ndimage.gaussian_filter1d(np.eye(side, dtype=np.float32), sigma, axis=0, mode="reflect")


def blur(images: np.ndarray, sigma: float) -> np.ndarray:
    """Blur [..., S, S] with a Gaussian. At these sizes two matrix products are faster than a convolution."""
    side = images.shape[-1]
    matrix = _gaussian_matrix(side, sigma)
    return matrix @ (images.reshape(-1, side) @ matrix.T).reshape(images.shape)


@cache
def _zoom_matrix(side: int, zoom: float) -> np.ndarray:
    offset = (side - 1) / 2 * (1 - 1 / zoom)
    identity = np.eye(side, dtype=np.float32)
    return ndimage.affine_transform(identity, np.diag([1 / zoom, 1]), (offset, 0), mode="reflect")


def zoomed(images: np.ndarray, zoom: float) -> np.ndarray:
    """Enlarge the middle of [n, S, S] images by ``zoom``."""
    matrix = _zoom_matrix(images.shape[-1], zoom)
    return images if zoom == 1 else matrix @ images @ matrix.T


def local_contrast(images: np.ndarray) -> np.ndarray:
    """Band-pass [n, S, S] and even out its contrast, so that faint texture counts beside strong edges."""
    detail = blur(images, 1.0) - blur(images, 2.5)
    energy = blur(detail**2, 3.0)
    floor = 0.05 * energy.mean(axis=(1, 2), keepdims=True) + 1e-8
    return detail / np.sqrt(energy + floor)


@cache
def grid(side: int) -> np.ndarray:
    """Return the [2, side * side] centres of an image's pixels, row by row."""
    centres = (np.arange(side, dtype=np.float32) + 0.5) * 2 / side - 1
    return np.stack(np.meshgrid(centres, centres)).reshape(2, -1)


def transformed(transforms: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Apply [n, 3, 3] affine transforms to [2, P] points, giving [n, 2, P]."""
    return transforms[:, :2, :2] @ points + transforms[:, :2, 2:]


def sample(images: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Interpolate [n, ..., S, S] images bilinearly at [n, 2, P] points, giving [n, ..., P].

    Outside an image, its nearest edge is read.
    """
    count = len(images)
    side = images.shape[-1]
    position = ((points + 1) * (side / 2) - 0.5).clip(0, side - 1.001)
    corner = np.floor(position)
    fraction = position - corner
    across, down = fraction[:, :1], fraction[:, 1:]
    starts = np.arange(0, images.size, side**2).reshape(count, -1, 1)
    index = starts + (corner[:, 1:] * side + corner[:, :1]).astype(np.intp)
    flat = images.reshape(-1)
    top, bottom = flat.take(index), flat[side:].take(index)
    top += across * (flat[1:].take(index) - top)
    bottom += across * (flat[side + 1 :].take(index) - bottom)
    return (top + down * (bottom - top)).reshape(*images.shape[:-2], -1)
