"""Arrays that may be too large for memory, and then lie in files that are mapped."""

import itertools
import mmap
from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np
from numpy.typing import DTypeLike

from fewsight.data.io.cache import Lease, scratch_file

MOST_BYTES_IN_MEMORY = 2**27
_BYTES_COPIED_AT_ONCE = 2**24
_MOST_BYTES_MAPPED = 2**28
_BYTES_MAPPED_FOR_A_ROW = 2**21
"""The system may map a whole huge page for one value."""


class _SharedMap(mmap.mmap):
    """A map whose pages can be let go of, as the file holds whatever they do."""

    lease: Lease | None = None
    touched = 0

    def count_read(self, size: int) -> None:
        """Let go of the pages now and then. They would otherwise count as this process's memory."""
        self.touched += size
        if self.touched > _MOST_BYTES_MAPPED:
            self.touched = 0
            release_pages(self)


def mapped(
    file: IO[bytes], shape: tuple[int, ...], dtype: DTypeLike, start: int = 0, lease: Lease | None = None
) -> np.ndarray:
    """Map the array that begins ``start`` bytes into a file. It can be changed if the file can be.

    A private map would not do, as the system refuses one that is larger than its memory.
    """
    pages = _SharedMap(file.fileno(), 0, access=mmap.ACCESS_WRITE if file.writable() else mmap.ACCESS_READ)
    pages.lease = lease
    return np.ndarray(shape, dtype, pages, start)


def _owner_of(buffer: object) -> object:
    while isinstance(buffer, np.ndarray):
        buffer = buffer.base
    return buffer


def _map_of(array: np.ndarray) -> _SharedMap | None:
    owner = _owner_of(array)
    return owner if isinstance(owner, _SharedMap) else None


def release_pages(buffer: np.ndarray | mmap.mmap) -> None:
    """Let go of the pages of a shared or read-only map, where the system can. They are read again on use."""
    owner = _owner_of(buffer)
    if isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        owner.madvise(mmap.MADV_DONTNEED)


def stacked(batches: Iterator[np.ndarray], count: int, dtype: DTypeLike = np.float32) -> np.ndarray:
    """Join batches of ``count`` rows in all into one array. A large one stays on disk."""
    first = next(batches)
    shape = (count, *first.shape[1:])
    batches = itertools.chain([first], batches)
    if np.dtype(dtype).itemsize * np.prod(shape) <= MOST_BYTES_IN_MEMORY:
        return np.concatenate(list(batches), dtype=dtype)
    # Written, not mapped: a full disk then raises an error instead of killing the process.
    with scratch_file() as file:
        for batch in batches:
            file.write(np.ascontiguousarray(batch, dtype).view(np.uint8).data)
        file.flush()
        return mapped(file, shape, dtype)


def row_pieces(array: np.ndarray) -> Iterator[np.ndarray]:
    """Yield all the rows as views of a few megabytes each, and at least one view."""
    step = max(1, _BYTES_COPIED_AT_ONCE // max(1, array[:1].nbytes))
    pages = _map_of(array)
    for start in range(0, len(array) or 1, step):
        yield array[start : start + step]
        if pages is not None:
            pages.count_read(_BYTES_COPIED_AT_ONCE)


def copied_rows(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return ``array[rows]``. A mapped array is read in the order of its file, and does not stay resident."""
    pages = _map_of(array)
    if pages is None or not len(rows):
        return array[rows]
    row_bytes = array[:1].nbytes
    order = np.argsort(rows, kind="stable")
    stretches = rows[order] // max(1, _MOST_BYTES_MAPPED // row_bytes)
    result = np.empty((len(rows), *array.shape[1:]), array.dtype)
    for places in np.split(order, np.flatnonzero(np.diff(stretches)) + 1):
        result[places] = array[rows[places]]
        span = int(rows[places[-1]] - rows[places[0]]) * row_bytes
        pages.count_read(min(span, len(places) * _BYTES_MAPPED_FOR_A_ROW) + _BYTES_MAPPED_FOR_A_ROW)
    return result


def rows_of(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return ``array[rows]``, for indices or a mask. A large result stays on disk."""
    indices = np.arange(len(array))[rows]
    size = len(indices) * array[:1].nbytes
    if size <= MOST_BYTES_IN_MEMORY:
        return copied_rows(array, indices)
    parts = np.array_split(indices, min(len(indices), size // _BYTES_COPIED_AT_ONCE + 1))
    return stacked((copied_rows(array, part) for part in parts), len(indices), array.dtype)


def nonzero_rows(array: np.ndarray) -> np.ndarray:
    """Return the rows that have a direction, and so a cosine with others."""
    return np.flatnonzero(np.concatenate([piece.any(axis=1) for piece in row_pieces(array)]))


def in_passes(lists: Sequence[np.ndarray], rows: int) -> Iterator[list[np.ndarray]]:
    """Yield lists of rows in order, about so many ``rows`` at a time, for one pass over a file to read."""
    numbers = np.cumsum([len(each) for each in lists]) // rows
    for number in np.unique(numbers):
        yield [lists[each] for each in np.flatnonzero(numbers == number).tolist()]
