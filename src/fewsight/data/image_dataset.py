"""The readable images of a data set."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify
from fewsight.core.wording import counted
from fewsight.data.dataset import Dataset
from fewsight.data.io.listing import Files
from fewsight.data.io.store import ImageStore, Shelf
from fewsight.data.io.survey import DECODER_VERSION
from fewsight.data.near_duplicates.keys import copy_keys
from fewsight.data.transforms.resizing import conform


@dataclass(frozen=True, eq=False)
class ImageDataset(Dataset):
    bands: int
    dtype: np.dtype
    """Of what :meth:`read` and the store give: uint8 if that holds every image loaded, else float32."""
    sizes: np.ndarray
    """[n, 2] height and width, after orientation."""
    depths: np.ndarray
    """[n] the ``Depth`` of each image as it was saved."""
    shelves: tuple[Shelf, ...]
    places: np.ndarray
    """[n, 2] the shelf of each image, and its row there."""

    def subset(self, indices: Sequence[int] | np.ndarray) -> Self:
        rows = np.asarray(indices, dtype=np.int64)
        return replace(
            super().subset(rows), sizes=self.sizes[rows], depths=self.depths[rows], places=self.places[rows]
        )

    def copy_keys(self) -> np.ndarray:
        return copy_keys(self.shelves, self.content_hashes)

    def read(self, index: int) -> np.ndarray:
        """[H, W, bands] at full size: uint8, or float32 in nominal units with NaN for no data.

        Nominal units are 8-bit values over 255, 16-bit values over 65535, and floats as they are.
        """
        shelf, row = self.places[index]
        return np.array(conform(self.shelves[shelf].pixels(row), self.bands, self.dtype), order="C")

    def file(self, index: int) -> str | None:
        """The whole path of an image that is a file of its own."""
        shelf, row = self.places[index]
        source = self.shelves[shelf].survey.source
        return source.path(row) if isinstance(source, Files) else None

    def store(self, side: int) -> ImageStore:
        """These images, each stretched whole to ``side`` x ``side`` in one bicubic resize."""
        return ImageStore(side, self.bands, self.dtype, self.shelves, self.places)

    def with_bands(self, bands: int) -> Self:
        """These images for a model that takes ``bands``. Only grey and colour convert to each other."""
        if bands == self.bands:
            return self
        if {bands, self.bands} != {1, 3}:
            raise FewsightError(
                f"The images in {self.name} have {counted(self.bands, 'band')}, and the model was fitted on "
                f"{bands}. Give it images with the same bands."
            )
        if bands == 1:
            notify(
                f"The model was fitted on grey images, so those in {self.name} are turned grey.",
                kind="colour images turned grey",
            )
        return replace(self, bands=bands)

    def content_fingerprint(self) -> str:
        """Unlike the digests, it also tells how each image is turned, and how many bands it is read with.

        Output folders store it, so it rests on the stored values and not on how they are converted.
        """
        stored_dtype = np.result_type(*(shelf.stored_dtype for shelf in self.shelves))
        described = f"{super().content_fingerprint()},{self.bands},{stored_dtype}"
        content = hashlib.blake2b(described.encode(), digest_size=12)
        content.update(self._fact("orientation").tobytes())
        return content.hexdigest()

    def pixels_fingerprint(self) -> str:
        """Changes with anything that changes what :meth:`read` gives. It is for the cache."""
        described = f"{self.content_fingerprint()},{self.dtype},{DECODER_VERSION}"
        content = hashlib.blake2b(described.encode(), digest_size=12)
        content.update(self._fact("rendering").tobytes())
        for number, shelf in enumerate(self.shelves):
            here = self.places[:, 0] == number
            if shelf.conversion_key and here.any():
                content.update(ascii((shelf.conversion_key, shelf.reading.band_names)).encode())
                content.update(here.tobytes() + shelf.kinds[self.places[here, 1]].tobytes())
        return content.hexdigest()

    def _fact(self, name: str) -> np.ndarray:
        """[n] one field of the surveys' facts."""
        column = np.zeros(len(self), self.shelves[0].survey.facts[name].dtype)
        for number, shelf in enumerate(self.shelves):
            here = self.places[:, 0] == number
            column[here] = shelf.survey.facts[name][self.places[here, 1]]
        return column
