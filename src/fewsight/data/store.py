"""Images at one size, in memory-mapped files that later commands reuse.

A file holds a slot for every image of a survey, then one byte for each that says whether its slot is
filled. Slots are filled when first asked for. Pixels reach the disk before their byte does, so a kill or a
full disk loses only work; and whoever fills a slot writes the same bytes, so two processes need no lock.
"""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import IO

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.data.cache import Lease, locked, private_opener, writing_cache
from fewsight.data.decoding.files import quiet_decoders
from fewsight.data.parallel import map_rows
from fewsight.data.resizing import conform, resize
from fewsight.data.survey import Survey, scratch_file


@dataclass(frozen=True, eq=False)
class Shelf:
    """The images of one survey, in the band count and type that they were loaded with."""

    survey: Survey
    bands: int
    dtype: np.dtype
    lease: Lease | None = None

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
        path = self.survey.folder / f"{side}x{side}x{self.bands}.{self.dtype.name}"
        # Once it is open, the file can be deleted without harm to this command.
        with locked(self.survey.folder):
            return open(path, "r+b", opener=private_opener)

    def _fill(self, file: IO[bytes], side: int, rows: np.ndarray, slot: int) -> None:
        def prepare(row: int) -> tuple[int, bytes]:
            return row, conform(resize(self.survey.pixels(row), side), self.bands, self.dtype).tobytes()

        # Written, not mapped: a full disk then raises an error instead of killing the process.
        with quiet_decoders():
            for row, content in map_rows(f"Resizing to {side}", prepare, rows):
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
