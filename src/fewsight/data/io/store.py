"""Images at one size, in memory-mapped files that later commands reuse.

Each size has one keyed store for all data sets, in which an image is known by its pixel key.
"""

from collections.abc import Sequence

import numpy as np

from fewsight.data.conversion import ConvertedImages
from fewsight.data.decoding.files import LARGEST_SIZE_FROM_REDUCED, quiet_decoders
from fewsight.data.io.decoded import decoder_version
from fewsight.data.io.keyed_store import MappedArrays, open_store, scratch_store
from fewsight.data.io.parallel import map_rows
from fewsight.data.transforms.resizing import Fit, check_fit, conform, resize


def resized(images: ConvertedImages, rows: np.ndarray, size: tuple[int, int], fit: Fit) -> MappedArrays:
    """Resize those of ``rows`` that the cache lacks. The result is indexed by the rows of ``images``."""
    height, width = size
    check_fit(size, fit)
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
        missing = rows[store.missing(keys[rows])]
        if len(missing):
            title = f"Resizing to {height}" if height == width else f"Resizing to {height} x {width}"
            for key, content in map_rows(title, prepare, missing, images.is_thread_safe):
                store.add(key, content)
        return MappedArrays(store.read(keys), (height, width, bands), dtype)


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
    with quiet_decoders():
        for index, pixels in enumerate(map_rows(None, prepare, range(len(places)), threaded)):
            batch[index] = pixels
    return batch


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

    def __len__(self) -> int:
        return len(self._places)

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
