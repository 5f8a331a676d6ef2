"""Images at one size: in memory-mapped files that later commands reuse, or streamed if those have no room.

Each size has one keyed store for all data sets, in which an image is known by its pixel key. Both ways
give the same pixels, so the choice between them never changes a result.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fewsight.data.conversion import ConvertedImages
from fewsight.data.decoding.files import LARGEST_SIZE_FROM_REDUCED, quiet_decoders
from fewsight.data.io.decoded import decoder_version
from fewsight.data.io.keyed_store import MappedArrays, open_store, scratch_store
from fewsight.data.io.listing import InShards
from fewsight.data.io.parallel import map_rows
from fewsight.data.io.room import make_room
from fewsight.data.io.workers import in_workers
from fewsight.data.transforms.resizing import Fit, check_fit, conform, resize


@dataclass(frozen=True)
class Streamed:
    """Images that are decoded and resized whenever they are taken."""

    images: ConvertedImages
    size: tuple[int, int]
    fit: Fit

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Return what ``MappedArrays.take`` would."""
        images = self.images
        places = np.stack([np.zeros_like(rows), rows], axis=1)
        return resized_in_memory([images], places, self.size, self.fit, images.bands, images.dtype)


def resized(
    images: ConvertedImages, rows: np.ndarray, size: tuple[int, int], fit: Fit
) -> MappedArrays | Streamed:
    """Resize those of ``rows`` that the cache lacks, if it has room. The result takes rows of ``images``."""
    check_fit(size, fit)
    stored = _stored(images, rows, size, fit)
    needed = len(rows) * image_bytes(size, images.bands, images.dtype)
    # A store that is open cannot be deleted, and this one may be full of other images.
    if stored is None and make_room(needed, is_granted=False):
        stored = _stored(images, rows, size, fit)
    return Streamed(images, size, fit) if stored is None else stored


def _stored(
    images: ConvertedImages, rows: np.ndarray, size: tuple[int, int], fit: Fit
) -> MappedArrays | None:
    height, width = size
    bands = images.bands
    dtype = images.dtype
    keys = images.pixel_keys

    def prepare(row: int) -> tuple[int, bytes]:
        return int(keys[row]), _resized_image(images, row, size, fit).tobytes()

    if images.decoded.is_cached:
        opened = open_store("images", f"{fit} to {height}x{width}x{bands} {dtype}", decoder_version())
    else:
        opened = scratch_store()
    with opened as store, quiet_decoders():
        # In the order of the rows, in which a shard is quickest to read.
        missing = np.sort(rows[store.missing(keys[rows])])
        if len(missing):
            if not make_room(len(missing) * image_bytes(size, bands, dtype)):
                return None
            title = f"Resizing to {height}" if height == width else f"Resizing to {height} x {width}"
            for key, content in map_rows(title, prepare, missing, images.is_thread_safe):
                store.add(key, content)
        return MappedArrays(store.read(keys), (height, width, bands), dtype)


def image_bytes(size: tuple[int, int], bands: int, dtype: np.dtype) -> int:
    """Return what one decoded image takes."""
    return math.prod(size) * bands * dtype.itemsize


def _resized_image(images: ConvertedImages, row: int, size: tuple[int, int], fit: Fit) -> np.ndarray:
    pixels = images.pixels(row, may_reduce=max(size) <= LARGEST_SIZE_FROM_REDUCED)
    return conform(resize(pixels, size, fit), images.bands, images.dtype)


def resized_in_memory(
    parts: Sequence[ConvertedImages],
    places: np.ndarray,
    size: tuple[int, int],
    fit: Fit,
    bands: int,
    dtype: np.dtype,
) -> np.ndarray:
    """Return the images at ``places`` as an ``ImageStore`` would, without touching the cache."""
    check_fit(size, fit)
    batch = np.empty((len(places), *size, bands), dtype)

    def prepare(index: int) -> np.ndarray:
        part, row = places[index].tolist()
        return conform(_resized_image(parts[part], row, size, fit), bands, dtype)

    threaded = all(part.is_thread_safe for part in parts)
    order = np.lexsort(places.T[::-1])
    with quiet_decoders():
        for index, pixels in zip(order, map_rows(None, prepare, order, threaded), strict=True):
            batch[index] = pixels
    return batch


def allow_any_order(parts: Iterable[ConvertedImages]) -> None:
    """Get ready to decode these images out of order, as training does."""
    for part in parts:
        if isinstance(part.decoded.source, InShards):
            part.decoded.source.allow_any_order()


class ImageStore:
    """The images of a set, in its order, all at one size."""

    def __init__(
        self,
        parts: Sequence[ConvertedImages],
        places: np.ndarray,
        size: tuple[int, int],
        fit: Fit,
        bands: int,
        dtype: np.dtype,
    ) -> None:
        self.size = size
        self.bands = bands
        self.dtype = dtype
        self._places = places
        self._arrays = {
            number: resized(parts[number], places[places[:, 0] == number, 1], size, fit)
            for number in np.unique(places[:, 0]).tolist()
        }
        self.streamed_parts = [each.images for each in self._arrays.values() if isinstance(each, Streamed)]
        """The parts for which the cache has no room."""

    def __len__(self) -> int:
        return len(self._places)

    @property
    def image_bytes(self) -> int:
        """The size of one image."""
        return image_bytes(self.size, self.bands, self.dtype)

    def take(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        """Return a new array of [B, height, width, bands], in the type and units of the set's ``read``."""
        part_numbers, rows = self._places[np.asarray(indices, dtype=np.int64)].T
        if len(self._arrays) == 1:
            (arrays,) = self._arrays.values()
            return conform(arrays.take(rows), self.bands, self.dtype)
        batch = np.empty((len(rows), *self.size, self.bands), self.dtype)
        for number, arrays in self._arrays.items():
            here = part_numbers == number
            batch[here] = conform(arrays.take(rows[here]), self.bands, self.dtype)
        return batch

    def stream(
        self, batches: Iterable[np.ndarray], batch_size: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each batch's indices with its images. Streamed ones are decoded ahead, by workers."""
        if self.streamed_parts and all(part.is_thread_safe for part in self.streamed_parts):
            return in_workers(self.take, batches, batch_size * self.image_bytes)
        return ((indices, self.take(indices)) for indices in batches)
