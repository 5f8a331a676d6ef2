"""A data set whose rows are images."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, notify
from fewsight.data.conversion import ConvertedImages
from fewsight.data.dataset import Dataset
from fewsight.data.file_properties import file_properties
from fewsight.data.io.keyed_store import combined_keys
from fewsight.data.io.listing import Files, InShards
from fewsight.data.io.store import ImageStore, resized_in_memory
from fewsight.data.near_duplicates.search import copy_keys
from fewsight.data.transforms.resizing import Fit, conform


@dataclass(frozen=True, eq=False)
class ImageDataset(Dataset):
    """Images from one or more listings.

    The paths, labels, splits and files are known without decoding, and so is any subset of them. The first
    use of pixels, or of a column that rests on them, decodes whatever the cache lacks of a listing.
    """

    parts: tuple[ConvertedImages, ...]
    """One for each listing."""
    places: np.ndarray
    """[n, 2] the part of each image, and its row there."""
    wanted_bands: int | None = None
    """The bands to read the images with, if not their own."""

    def subset(self, indices: Sequence[int] | np.ndarray) -> Self:
        rows = np.asarray(indices, dtype=np.int64)
        return replace(super().subset(rows), places=self.places[rows])

    @cached_property
    def bands(self) -> int:
        """The number of bands that :meth:`read` and the store give."""
        return self.wanted_bands or max(part.bands for part in self.parts)

    @property
    def are_channels(self) -> bool:
        """Whether there are several bands, which are not red, green and blue."""
        return self.bands > 1 and self.parts[0].reading.are_channels

    @cached_property
    def dtype(self) -> np.dtype:
        """The type that :meth:`read` and the store give: uint8 if that holds every image, else float32."""
        return np.result_type(*(part.dtype for part in self.parts))

    @cached_property
    def content_hashes(self) -> np.ndarray:
        return self._fact("content_hash")

    @cached_property
    def sizes(self) -> np.ndarray:
        """[n, 2] the height and width of each image, once it is upright."""
        return np.stack([self._fact("height"), self._fact("width")], axis=1).astype(np.int64)

    @cached_property
    def depths(self) -> np.ndarray:
        """[n] the ``Depth`` at which each image was saved."""
        return self._fact("depth")

    def signatures(self) -> np.ndarray:
        return self._fact("signature")

    def file_properties(self) -> np.ndarray:
        properties = super().file_properties()
        for number, part in enumerate(self.parts):
            here = self.places[:, 0] == number
            properties[here] = file_properties(part.decoded, self.places[here, 1])
        return properties

    def copy_keys(self) -> np.ndarray:
        return copy_keys(self.parts, self.content_hashes)

    def read(self, index: int) -> np.ndarray:
        """Return [H, W, bands] at full size: uint8, or float32 in nominal units with NaN for no data.

        Nominal units are 8-bit values over 255, 16-bit values over 65535, and floats as they are.
        """
        part, row = self.places[index]
        return np.array(conform(self.parts[part].pixels(row), self.bands, self.dtype), order="C")

    def file(self, index: int) -> str | None:
        """Return the whole path of an image, if it is a file of its own."""
        part, row = self.places[index]
        source = self.parts[part].listed.listing.source
        return source.path(row) if isinstance(source, Files) and source.is_one_file(row) else None

    def files(self, index: int) -> tuple[Files, int] | None:
        """Return the files among which an image is, with its row there, unless it came from elsewhere."""
        part, row = self.places[index].tolist()
        source = self.parts[part].listed.listing.source
        return (source, row) if isinstance(source, Files) else None

    def shards(self, index: int) -> tuple[InShards, int] | None:
        """Do as :meth:`files`, for an image in a shard."""
        part, row = self.places[index].tolist()
        source = self.parts[part].listed.listing.source
        return (source, row) if isinstance(source, InShards) else None

    def store(self, size: tuple[int, int] | int, fit: Fit = "stretch") -> ImageStore:
        """Return these images at ``size``, which is a height and a width. Each is resized only once."""
        if isinstance(size, int):
            size = (size, size)
        height, width = size
        return ImageStore(self.parts, self.places, (int(height), int(width)), fit, self.bands, self.dtype)

    def resized(
        self, indices: Sequence[int] | np.ndarray, size: tuple[int, int], fit: Fit = "stretch"
    ) -> np.ndarray:
        """Return what ``store(size, fit).take(indices)`` would, without caching it."""
        places = self.places[np.asarray(indices, dtype=np.int64)]
        return resized_in_memory(self.parts, places, size, fit, self.bands, self.dtype)

    def with_bands(self, bands: int) -> Self:
        """Return these images for a model that takes ``bands``. Only grey and colour can be converted."""
        if bands == self.bands:
            return self
        if {bands, self.bands} != {1, 3}:
            raise FewsightError(
                f"The images in {self.name} have {counted(self.bands, 'band')}, and the model was fitted on "
                f"{bands}. Give it images with the same bands."
            )
        if self.are_channels:
            raise FewsightError(
                f"The images in {self.name} have three channels, and the model was fitted on grey images. "
                "To take each channel's file as an image, give --channel-pattern none."
            )
        if bands == 1:
            notify(
                f"The model was fitted on grey images, so those in {self.name} are turned grey.",
                kind="colour images turned grey",
            )
        return replace(self, wanted_bands=bands)

    def content_fingerprint(self) -> str:
        """Return a hash of the content, of how each image is turned, and of the bands that it is read with.

        Output folders store it, so it rests on the stored values and not on how they are converted.
        """
        stored_dtype = np.result_type(*(part.stored_dtype for part in self.parts))
        described = f"{super().content_fingerprint()},{self.bands},{stored_dtype}"
        content = hashlib.blake2b(described.encode(), digest_size=12)
        content.update(self._fact("orientation").tobytes())
        return content.hexdigest()

    def pixel_keys(self) -> np.ndarray:
        """Return [n] uint64 keys, each of which changes with anything that :meth:`read` or the store gives.

        They are for caches, and are not stable between releases.
        """
        keys = [combined_keys(part.pixel_keys, part.bands, part.dtype.itemsize) for part in self.parts]
        return combined_keys(self._column(keys), self.bands, self.dtype.itemsize)

    def facts(self) -> np.ndarray:
        """Return [n] of ``FACTS``: what decoding showed of each image."""
        return self._column([part.decoded.facts for part in self.parts])

    def _fact(self, name: str) -> np.ndarray:
        """Return one field of ``FACTS`` for each image."""
        return self._column([part.decoded.facts[name] for part in self.parts])

    def _column(self, by_part: Sequence[np.ndarray]) -> np.ndarray:
        """Pick each image's value from arrays that have one for every row of every part."""
        column = np.zeros((len(self), *by_part[0].shape[1:]), by_part[0].dtype)
        for number, values in enumerate(by_part):
            here = self.places[:, 0] == number
            column[here] = values[self.places[here, 1]]
        return column
