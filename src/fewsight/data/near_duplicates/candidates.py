"""Pairs of images that may be copies, each with a first guess at how one lies on the other."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fewsight.core.messages import progress
from fewsight.data.near_duplicates import keypoints
from fewsight.data.near_duplicates.filters import local_contrast
from fewsight.data.near_duplicates.neighbours import nearest_neighbours
from fewsight.data.near_duplicates.thumbnails import SIDES, Thumbnails, to_grey

_BATCH = 128
_NEIGHBOURS = 3
_MOST_ROWS_FOR_WHITENING = 20_000


class Candidates(NamedTuple):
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
        count, side = len(thumbnails), SIDES[0]
        patches = np.empty((count, keypoints.PER_IMAGE, keypoints.WIDTH), np.float32)
        frames = np.empty((count, keypoints.PER_IMAGE, keypoints.FRAME), np.float32)
        wholes = np.empty((count, len(range(1, side, 3)) ** 2), np.float32)
        thumbnails.prepare(side, np.arange(count))
        for batch in batches("Seeking near-duplicates", np.arange(count), _BATCH):
            grey = to_grey(thumbnails.take(side, batch))
            patches[batch], frames[batch] = keypoints.find_keypoints(grey)
            wholes[batch] = local_contrast(grey)[:, 1::3, 1::3].reshape(len(batch), -1)
        self._patches = patches.reshape(-1, keypoints.WIDTH)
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
    rows = np.flatnonzero((owners >= 0) & descriptors.any(axis=1))
    neighbours, cosines = nearest_neighbours(descriptors[rows], owners[rows], count)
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
    sample = descriptors[::step].astype(np.float64)
    if not sample.any():
        return
    variances, axes = np.linalg.eigh(sample.T @ sample / len(sample))
    whitening = (axes / np.sqrt(variances + variances.mean() / 2)).astype(np.float32)
    for block in np.array_split(descriptors, step):
        block[:] = block @ whitening
        block /= np.linalg.norm(block, axis=1, keepdims=True) + 1e-12
