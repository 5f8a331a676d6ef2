"""Approximate nearest neighbours by cosine, through an inverted file."""

import math

import numpy as np

from fewsight.core.messages import progress

_MOST_SEARCHED_EXACTLY = 6000
_LISTS_SEARCHED = 4
_BLOCK = 128


def nearest_neighbours(vectors: np.ndarray, owners: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return, for [n, D] unit vectors, ``count`` near ones of other ``owners``, and the cosines to them.

    Both are [n, count], nearest first. Where there are too few, the cosine is -1.
    """
    lists = _nearest_lists(vectors)
    per_vector = lists.shape[1]
    found = np.zeros((len(vectors), per_vector, count), np.int32)
    cosines = np.full(found.shape, -1, np.float32)
    list_count = int(lists.max(initial=0)) + 1
    stored = _members(lists[:, 0], list_count)
    visiting = _members(lists.ravel(), list_count)
    with progress("Matching images", lists.size) as advance:
        for members, visits in zip(stored, visiting, strict=True):
            # Only where very many images look alike is a list this long. Cutting it bounds the time.
            searched = members[:_MOST_SEARCHED_EXACTLY]
            targets = vectors[searched].T
            for start in range(0, len(visits) if len(searched) else 0, _BLOCK):
                rows, turn = np.divmod(visits[start : start + _BLOCK], per_vector)
                block = vectors[rows] @ targets
                block[owners[rows, None] == owners[searched]] = -1
                best, cosines[rows, turn] = _largest(block, count)
                found[rows, turn] = searched[best]
            advance(len(visits))
    shape = (len(vectors), per_vector * count)
    best, nearest = _largest(cosines.reshape(shape), count)
    return np.take_along_axis(found.reshape(shape), best, axis=1), nearest


def _nearest_lists(vectors: np.ndarray) -> np.ndarray:
    """Return the [n, L] lists that each vector is sought in. It is stored in the first."""
    if len(vectors) <= _MOST_SEARCHED_EXACTLY:
        return np.zeros((len(vectors), 1), np.int64)
    count = int(2 * math.sqrt(len(vectors)))
    training = vectors[:: max(1, len(vectors) // (32 * count))]
    centres = training[:: len(training) // count][:count].copy()
    for _ in range(3):
        np.add.at(centres, _nearest_centres(training, centres, 1)[:, 0], training)
        centres /= np.linalg.norm(centres, axis=1, keepdims=True)
    return _nearest_centres(vectors, centres, _LISTS_SEARCHED)


def _nearest_centres(vectors: np.ndarray, centres: np.ndarray, count: int) -> np.ndarray:
    starts = range(0, len(vectors), _BLOCK)
    return np.concatenate([_largest(vectors[at : at + _BLOCK] @ centres.T, count)[0] for at in starts])


def _members(lists: np.ndarray, count: int) -> list[np.ndarray]:
    ends = np.cumsum(np.bincount(lists, minlength=count))
    return np.split(np.argsort(lists, kind="stable"), ends[:-1])


def _largest(values: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns and values of each row's few largest, and overwrite them in ``values``."""
    rows = np.arange(len(values))
    columns = np.empty((len(values), count), np.int64)
    largest = np.empty((len(values), count), np.float32)
    for rank in range(count):
        best = values.argmax(axis=1)
        columns[:, rank] = best
        largest[:, rank] = values[rows, best]
        values[rows, best] = -1
    return columns, largest
