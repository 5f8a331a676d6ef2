"""The distinct images of some sets, as small arrays."""

from collections.abc import Sequence

import numpy as np

from fewsight.data.conversion import ConvertedImages
from fewsight.data.io.keyed_store import MappedArrays
from fewsight.data.io.listing import Files
from fewsight.data.io.store import resized
from fewsight.data.transforms.resizing import LUMA

SIDES = (32, 64, 128)
_SHORTEST_SIDE = 16
"""Smaller images have too few pixels to tell a copy from a coincidence."""


class Thumbnails:
    """One image for each content hash, in the hashes' order, so that no result depends on that of rows."""

    def __init__(self, parts: Sequence[ConvertedImages]) -> None:
        self._parts = parts
        rows = [_searchable_rows(part) for part in parts]
        facts = np.concatenate([part.decoded.facts[own] for part, own in zip(parts, rows, strict=True)])
        keys = np.concatenate([part.pixel_keys[own] for part, own in zip(parts, rows, strict=True)])
        self.content_hashes, first = np.unique(facts["content_hash"], return_index=True)
        self.pixel_keys = keys[first]
        self._part_of = np.repeat(np.arange(len(parts)), [len(own) for own in rows])[first]
        self._row_of = np.concatenate(rows)[first]
        self._stores: dict[tuple[int, int], MappedArrays] = {}

        self.sizes = np.stack([facts["height"][first], facts["width"][first]], axis=1)
        native = np.sqrt(self.sizes.prod(axis=1, dtype=float))
        self.finest_sides = np.select([native >= 128, native >= 56], [128, 64], 32)
        """[n] the largest of ``SIDES`` at which each image still has detail."""
        counts = {part.bands for part in parts}
        self.bands = counts.pop() if len(counts) == 1 else 1

    def __len__(self) -> int:
        return len(self.content_hashes)

    def names(self) -> list[str]:
        """Return each image's file name, or "" for one that is no file."""
        sources = [part.decoded.source for part in self._parts]
        names = []
        for number, row in zip(self._part_of.tolist(), self._row_of.tolist(), strict=True):
            source = sources[number]
            names.append(source.names[row] if isinstance(source, Files) else "")
        return names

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
            pixels = self._stores[side, number].take(self._row_of[images[here]]).transpose(0, 3, 1, 2)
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
