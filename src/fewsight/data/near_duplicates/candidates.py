"""Finding pairs of images that may be copies, each with a first guess at how one lies on the other.

Descriptors are matched by cosine, through an inverted file where there are many. Those of many images lie
on disk.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fewsight.core.messages import progress
from fewsight.data.io.large_arrays import copied_rows, in_passes, nonzero_rows, row_pieces, rows_of, stacked
from fewsight.data.near_duplicates import keypoints
from fewsight.data.near_duplicates.thumbnails import SIDES, Thumbnails, local_contrast, to_grey

_BATCH = 128
_NEIGHBOURS = 3
_MOST_ROWS_FOR_WHITENING = 20_000

_MOST_SEARCHED_EXACTLY = 6000
_LISTS_SEARCHED = 4
_BLOCK = 128
_ROWS_READ_AT_ONCE = 2**17


class Candidates(NamedTuple):
    """Pairs of images that may be copies."""

    pairs: np.ndarray
    """[m, 2] images, the lower first."""
    transforms: np.ndarray
    """[m, 3, 3], from the points of the first image to those of the second."""


class Index:
    """Descriptors of every image: of the patches around its keypoints, and of the image as a whole.

    The keypoints find copies however they were moved. The whole image finds an unmoved copy among the
    frames of one scene, whose keypoints are all the same.
    """

    def __init__(self, thumbnails: Thumbnails) -> None:
        count = len(thumbnails)
        side = SIDES[0]
        frames = np.empty((count, keypoints.PER_IMAGE, keypoints.FRAME), np.float32)
        wholes = np.empty((count, len(range(1, side, 3)) ** 2), np.float32)

        def describe(batch: np.ndarray) -> np.ndarray:
            grey = to_grey(thumbnails.take(side, batch))
            patches, frames[batch] = keypoints.find_keypoints(grey)
            wholes[batch] = local_contrast(grey)[:, 1::3, 1::3].reshape(len(batch), -1)
            return patches.reshape(-1, keypoints.WIDTH)

        thumbnails.prepare(side, np.arange(count))
        images = batches("Seeking near-duplicates", np.arange(count), _BATCH)
        self._patches = stacked(map(describe, images), count * keypoints.PER_IMAGE)
        self._frames = frames.reshape(-1, keypoints.FRAME)
        self._wholes = wholes
        _whiten(self._patches)
        _whiten(self._wholes)

    def candidates(self, families: np.ndarray) -> Candidates:
        """Match images of different ``families``. Those of family -1 take no part."""
        matches, cosines = _matches(self._patches, families.repeat(keypoints.PER_IMAGE), _NEIGHBOURS)
        moved = matches // keypoints.PER_IMAGE
        # Where several keypoints of two images match, the closest match gives the transform.
        order = np.argsort(-cosines, kind="stable")
        best = order[np.unique(moved[order], axis=0, return_index=True)[1]]
        transforms = keypoints.transforms_between(*self._frames[matches[best].T])

        unmoved = np.unique(_matches(self._wholes, families, 1)[0], axis=0)
        identities = np.tile(np.eye(3, dtype=np.float32), (len(unmoved), 1, 1))
        return Candidates(np.concatenate([moved[best], unmoved]), np.concatenate([transforms, identities]))


def batches(title: str, rows: np.ndarray, size: int) -> Iterator[np.ndarray]:
    """Yield ``rows`` a batch at a time, and show the progress."""
    with progress(title, len(rows)) as advance:
        for start in range(0, len(rows), size):
            batch = rows[start : start + size]
            yield batch
            advance(len(batch))


def _matches(descriptors: np.ndarray, owners: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return [m, 2] rows of close descriptors, the lower first, and their cosines."""
    rows = nonzero_rows(descriptors)
    rows = rows[owners[rows] >= 0]
    vectors = descriptors if len(rows) == len(descriptors) else rows_of(descriptors, rows)
    neighbours, cosines = nearest_neighbours(vectors, owners[rows], count)
    # The more descriptors there are, the closer the nearest comes by chance.
    lowest_cosine = np.interp(np.log10(len(descriptors)), [3, 5, 6], [0.5, 0.73, 0.79])
    own, rank = np.nonzero(cosines > lowest_cosine)
    matches = np.stack([rows[own], rows[neighbours[own, rank]]], axis=1)
    return np.sort(matches, axis=1), cosines[own, rank]


def _whiten(descriptors: np.ndarray) -> None:
    """Play down, in place, what most descriptors of this set share, and give each unit length.

    Zero rows stay zero.
    """
    step = 1 + len(descriptors) // _MOST_ROWS_FOR_WHITENING
    sample = copied_rows(descriptors, np.arange(0, len(descriptors), step)).astype(np.float64)
    if not sample.any():
        return
    variances, axes = np.linalg.eigh(sample.T @ sample / len(sample))
    whitening = (axes / np.sqrt(variances + variances.mean() / 2)).astype(np.float32)
    for block in row_pieces(descriptors):
        block[:] = block @ whitening
        block /= np.linalg.norm(block, axis=1, keepdims=True) + 1e-12


def nearest_neighbours(vectors: np.ndarray, owners: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return, for [n, D] unit vectors, ``count`` near ones of other ``owners``, and the cosines to them.

    Both are [n, count], nearest first. Where there are too few, the cosine is -1.
    """
    lists = _nearest_lists(vectors)
    per_vector = lists.shape[1]
    found = np.zeros((len(vectors), count), np.int32)
    cosines = np.full(found.shape, -1, np.float32)
    list_count = int(lists.max(initial=0)) + 1
    # Only where very many images look alike is a list this long. Cutting it bounds the time.
    stored = [members[:_MOST_SEARCHED_EXACTLY] for members in _members(lists[:, 0], list_count)]
    visiting = [visits // per_vector for visits in _members(lists.ravel(), list_count)]
    with progress("Matching images", lists.size) as advance:
        for (members, targets), (visitors, sought) in zip(
            _with_vectors(stored, vectors), _with_vectors(visiting, vectors), strict=True
        ):
            if len(members):
                nearest, closeness = _nearest_among(sought, owners[visitors], targets, owners[members], count)
                best, cosines[visitors] = _largest(np.hstack([cosines[visitors], closeness]), count)
                found[visitors] = np.take_along_axis(np.hstack([found[visitors], members[nearest]]), best, 1)
            advance(len(visitors))
    return found, cosines


def _with_vectors(lists: list[np.ndarray], vectors: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each list of rows with its vectors. One pass over their file serves many lists."""
    for some in in_passes(lists, _ROWS_READ_AT_ONCE):
        read = copied_rows(vectors, np.concatenate(some))
        yield from zip(some, np.split(read, np.cumsum([len(rows) for rows in some])[:-1]), strict=True)


def _nearest_among(
    sought: np.ndarray, own: np.ndarray, targets: np.ndarray, others: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the nearest ``targets`` of other owners to each of ``sought``, and the cosines to them."""
    nearest = np.empty((len(sought), count), np.int64)
    cosines = np.empty(nearest.shape, np.float32)
    for start in range(0, len(sought), _BLOCK):
        rows = slice(start, start + _BLOCK)
        block = sought[rows] @ targets.T
        block[own[rows, None] == others] = -1
        nearest[rows], cosines[rows] = _largest(block, count)
    return nearest, cosines


def _nearest_lists(vectors: np.ndarray) -> np.ndarray:
    """Return the [n, L] lists that each vector is sought in. It is stored in the first."""
    if len(vectors) <= _MOST_SEARCHED_EXACTLY:
        return np.zeros((len(vectors), 1), np.int64)
    count = int(2 * math.sqrt(len(vectors)))
    training = copied_rows(vectors, np.arange(0, len(vectors), max(1, len(vectors) // (32 * count))))
    centres = training[:: len(training) // count][:count].copy()
    for _ in range(3):
        np.add.at(centres, _nearest_centres(training, centres, 1)[:, 0], training)
        centres /= np.linalg.norm(centres, axis=1, keepdims=True)
    return np.concatenate(
        [_nearest_centres(piece, centres, _LISTS_SEARCHED) for piece in row_pieces(vectors)]
    )


def _nearest_centres(vectors: np.ndarray, centres: np.ndarray, count: int) -> np.ndarray:
    starts = range(0, len(vectors), _BLOCK)
    nearest = [_largest(vectors[at : at + _BLOCK] @ centres.T, count)[0] for at in starts]
    return np.concatenate(nearest, dtype=np.int32)


def _members(lists: np.ndarray, count: int) -> list[np.ndarray]:
    ends = np.cumsum(np.bincount(lists, minlength=count))
    return np.split(np.argsort(lists, kind="stable").astype(np.int32), ends[:-1])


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
