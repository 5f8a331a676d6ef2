"""Arrays of features that may be too large for memory, and then lie in nameless files of the cache."""

import itertools
from collections.abc import Iterator

import numpy as np

from fewsight.data.io.cache import scratch_file

_MOST_BYTES_IN_MEMORY = 2**27
_BYTES_COPIED_AT_ONCE = 2**24


def stacked(batches: Iterator[np.ndarray], count: int) -> np.ndarray:
    """Join batches of ``count`` rows in all into one float32 array. A large one stays on disk."""
    first = next(batches)
    shape = (count, *first.shape[1:])
    batches = itertools.chain([first], batches)
    if 4 * np.prod(shape) <= _MOST_BYTES_IN_MEMORY:
        return np.concatenate(list(batches), dtype=np.float32)
    # Written, not mapped: a full disk then raises an error instead of killing the process.
    with scratch_file() as file:
        for batch in batches:
            file.write(np.ascontiguousarray(batch, np.float32).data)
        file.flush()
        return np.asarray(np.memmap(file, np.float32, "c", shape=shape))


def rows_of(tokens: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return float32 ``tokens[rows]``, for indices or a mask. A large result stays on disk."""
    indices = np.arange(len(tokens))[rows]
    size = len(indices) * tokens[:1].nbytes
    if size <= _MOST_BYTES_IN_MEMORY:
        return tokens[indices]
    parts = np.array_split(indices, min(len(indices), size // _BYTES_COPIED_AT_ONCE + 1))
    return stacked((tokens[part] for part in parts), len(indices))
