"""Images at one size, in memory-mapped files that later commands reuse.

A file holds a slot for every image of a survey, then one byte for each that says whether its slot is
filled. Slots are filled when first asked for. Pixels reach the disk before their byte does, so a kill or a
full disk loses only work; and whoever fills a slot writes the same bytes, so two processes need no lock.
"""

import math
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import IO

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.data.band_names import positions
from fewsight.data.conversion import Conversion, Reading
from fewsight.data.decoding.files import quiet_decoders
from fewsight.data.decoding.picture import Depth
from fewsight.data.decoding.transparency import WHITE
from fewsight.data.io.cache import Lease, locked, private_opener, writing_cache
from fewsight.data.io.parallel import map_rows
from fewsight.data.io.survey import Survey, scratch_file
from fewsight.data.traits import Trait, having
from fewsight.data.transforms.resizing import conform, resize


@dataclass(frozen=True, eq=False)
class Shelf:
    """The usable images of one survey, and how they are read."""

    survey: Survey
    kinds: np.ndarray
    """For each row of the survey, its place among the ranges of ``reading``, or -1 if it is left out."""
    reading: Reading
    """As chosen for these images alone."""
    conversion: Conversion
    """As they are read now, which may be for a model."""
    lease: Lease | None = None
    is_final: bool = False
    """True for arrays that were made from converted pixels, and must not be converted again."""

    def converted(self, conversion: Conversion) -> "Shelf":
        return self if conversion == self.conversion else replace(self, conversion=conversion)

    @property
    def conversion_key(self) -> str:
        return self.conversion.key

    @cached_property
    def bands(self) -> int:
        return len(self.conversion.band_names) or int(self.survey.facts["bands"][self.kinds >= 0].max())

    @cached_property
    def stored_dtype(self) -> np.dtype:
        """The type that holds the values before any conversion."""
        is_eight_bit = (self.survey.facts["stored_depth"][self.kinds >= 0] == Depth.EIGHT).all()
        return np.dtype(np.uint8 if is_eight_bit else np.float32)

    @cached_property
    def dtype(self) -> np.dtype:
        """uint8 if every converted value is a whole number of 255ths, whatever type its file had."""
        gains = self.conversion.gains
        if not self.conversion.applies_metadata and set(gains) == {1}:
            return self.stored_dtype
        are_bytes = all(
            values.is_whole
            and 0 <= values.least <= values.peak <= 255
            and math.isclose(255 * gain, values.depth.unit)
            for values, gain in zip(self.reading.ranges, gains, strict=True)
        )
        has_gaps = having(self.survey.facts, Trait.HAS_GAPS)[self.kinds >= 0].any()
        return np.dtype(np.uint8 if are_bytes and not has_gaps else np.float32)

    @cached_property
    def _band_orders(self) -> list[list[int] | None]:
        """By an image's naming. One that lacks the names is taken to be in the order of its set."""
        wanted = self.conversion.band_names
        usual = positions(wanted, self.reading.band_names)
        return [positions(wanted, tuple(names)) or usual for names in self.survey.namings]

    def pixels(self, row: int) -> np.ndarray:
        """[H, W, bands] converted: uint8, or float32 in nominal units. Grey among colour has one band."""
        conversion = self.conversion
        background = WHITE if conversion.background is None else conversion.background
        pixels = self.survey.pixels(row, conversion.applies_metadata, background)
        if conversion.band_names and pixels.shape[2] > 1:
            pixels = pixels[..., self._band_orders[self.survey.facts["naming"][row]]]
        gain = conversion.gains[self.kinds[row]] if self.kinds[row] >= 0 else 1
        if gain == 1:
            return pixels
        nominal = conform(pixels, pixels.shape[2], np.dtype(np.float32)) * np.float32(gain)
        return (nominal * 255).round().astype(np.uint8) if self.dtype == np.uint8 else nominal

    def resized(self, side: int, rows: np.ndarray) -> np.ndarray:
        """[n, side, side, bands], read-only, in which at least ``rows`` are filled."""
        if side < 1:
            raise FewsightError(f"Images cannot be resized to {side} pixels. Choose a positive size.")
        shape = (len(self.survey.facts), side, side, self.bands)
        slot = side * side * self.bands * self.dtype.itemsize
        flags_at = shape[0] * slot
        with writing_cache(), self._open(side) as file:
            if file.seek(0, os.SEEK_END) != flags_at + shape[0]:
                file.truncate(flags_at + shape[0])
            file.seek(flags_at)
            filled = np.frombuffer(file.read(shape[0]), bool)
            if len(wanted := np.unique(rows[~filled[rows]])):
                self._fill(file, side, wanted, slot)
                for run in np.split(wanted, np.flatnonzero(np.diff(wanted) > 1) + 1):
                    file.seek(flags_at + int(run[0]))
                    file.write(b"\1" * len(run))
                file.flush()
            return np.asarray(np.memmap(file, self.dtype, "r", shape=shape))

    def _open(self, side: int) -> AbstractContextManager[IO[bytes]]:
        if self.survey.folder is None:
            return scratch_file()
        path = self.survey.folder / f"{side}x{side}x{self.bands}.{self.dtype.name}{self.conversion_key}"
        # Once it is open, the file can be deleted without harm to this command.
        with locked(self.survey.folder):
            return open(path, "r+b", opener=private_opener)

    def _fill(self, file: IO[bytes], side: int, rows: np.ndarray, slot: int) -> None:
        def prepare(row: int) -> tuple[int, bytes]:
            return row, conform(resize(self.pixels(row), side), self.bands, self.dtype).tobytes()

        # A conversion may have to fetch from a user's data set again, which need not be safe from threads.
        threaded = self.survey.folder is not None or not self.conversion_key
        # Written, not mapped: a full disk then raises an error instead of killing the process.
        with quiet_decoders():
            for row, content in map_rows(f"Resizing to {side}", prepare, rows, threaded):
                file.seek(row * slot)
                file.write(content)
        file.flush()
        if self.survey.folder is not None:
            os.fsync(file.fileno())


class ImageStore:
    """The images of a set, in its order, each ``side`` x ``side``."""

    def __init__(
        self, side: int, bands: int, dtype: np.dtype, shelves: Sequence[Shelf], places: np.ndarray
    ) -> None:
        self.side, self.bands, self.dtype = side, bands, dtype
        self._places = places
        self._slots = {
            int(number): shelves[number].resized(side, places[places[:, 0] == number, 1])
            for number in np.unique(places[:, 0])
        }

    def __len__(self) -> int:
        return len(self._places)

    def take(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        """[B, side, side, bands] as a new array: uint8, or float32 in nominal units with NaN for no data."""
        shelves, rows = self._places[np.asarray(indices, dtype=np.int64)].T
        if len(self._slots) == 1:
            (slots,) = self._slots.values()
            return conform(slots[rows], self.bands, self.dtype)
        batch = np.empty((len(rows), self.side, self.side, self.bands), self.dtype)
        for number, slots in self._slots.items():
            here = shelves == number
            batch[here] = conform(slots[rows[here]], self.bands, self.dtype)
        return batch
