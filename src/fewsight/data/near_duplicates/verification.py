"""Measuring candidate pairs: cheaply at first, and at a finer resolution for those that hold up."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import minimum_spanning_tree

from fewsight.data.near_duplicates import comparison
from fewsight.data.near_duplicates.alignment import align
from fewsight.data.near_duplicates.candidates import Candidates, batches
from fewsight.data.near_duplicates.filters import local_contrast
from fewsight.data.near_duplicates.thumbnails import SIDES, Thumbnails, to_grey

MATCH = np.dtype(
    [
        ("pair", "i8", 2),
        ("transform", "f4", (3, 3)),
        ("is_resized", "?"),  # Whether the two differ in their number of pixels.
        ("agreement", "f4"),  # The correlation of the two images' fine detail.
        ("coverage", "f4"),  # The share of their area that has such detail.
        ("inner_spot", "f4"),  # Their largest local difference, away from any corner's fill.
        ("spot", "f4"),  # The same, wherever they overlap.
    ]
)
LOWEST_AGREEMENT = 0.6
_LOOK_ALIKE = 0.3
_LOWEST_CORRELATION = 0.65
_LARGEST_SHIFT = 0.27
"""In halves of the image's side."""
_LARGEST_ZOOM = 1.4
_FORESTS = 3
_VALUES_IN_A_BATCH = 2**18
_TITLE = "Checking near-duplicates"


def verify(thumbnails: Thumbnails, candidates: Candidates) -> np.ndarray:
    """Return a ``MATCH`` for each pair that looks alike once it is aligned.

    Spots are measured only where the agreement is at least ``LOWEST_AGREEMENT``.
    """
    matches = np.zeros(len(candidates.pairs), MATCH)
    matches["pair"], matches["transform"] = candidates
    matches["is_resized"] = np.diff(thumbnails.sizes[candidates.pairs], axis=1).any(axis=(1, 2))
    matches = matches[_is_plausible(matches["transform"], slack=1.5)]
    for rows in batches(_TITLE, np.arange(len(matches)), _batch_size(thumbnails, SIDES[0])):
        matches[rows] = _measured_coarsely(thumbnails, matches[rows])
    matches = _strongest(matches[matches["agreement"] > _LOOK_ALIKE], len(thumbnails))

    sides = thumbnails.finest_sides[matches["pair"]].min(axis=1)
    for side in SIDES:
        chosen = np.flatnonzero((sides == side) & (matches["agreement"] >= LOWEST_AGREEMENT - 0.05))
        thumbnails.prepare(side, np.unique(matches["pair"][chosen]))
        for rows in batches(_TITLE, chosen, _batch_size(thumbnails, side)):
            matches[rows] = _measured_finely(thumbnails, matches[rows], side)
    return matches


def _zooms(transforms: np.ndarray) -> np.ndarray:
    """Return the most that each transform stretches or shrinks any direction, as a factor of 1 or more."""
    largest, smallest = np.linalg.svd(transforms[:, :2, :2], compute_uv=False).T
    return np.maximum(largest, 1 / (smallest + 1e-6))


def _is_plausible(transforms: np.ndarray, slack: float = 1) -> np.ndarray:
    return np.abs(transforms[:, :2, 2]).max(axis=1) < slack * _LARGEST_SHIFT


def _batch_size(thumbnails: Thumbnails, side: int) -> int:
    return max(1, _VALUES_IN_A_BATCH // (side**2 * max(thumbnails.bands, 3)))


def _measured_coarsely(thumbnails: Thumbnails, matches: np.ndarray) -> np.ndarray:
    first, second = (to_grey(thumbnails.take(SIDES[0], images)) for images in matches["pair"].T)
    transforms, correlation = align(local_contrast(first), local_contrast(second), matches["transform"], 4)
    matches["transform"] = transforms
    holds = (correlation > _LOWEST_CORRELATION) & _is_plausible(transforms)
    holds[holds] = _zooms(transforms[holds]) < _LARGEST_ZOOM
    if holds.any():
        agreement, _ = comparison.detail_agreement(first[holds], second[holds], transforms[holds])
        matches["agreement"][holds] = agreement
    return matches


def _measured_finely(thumbnails: Thumbnails, matches: np.ndarray, side: int) -> np.ndarray:
    first, second = (thumbnails.take(side, images) for images in matches["pair"].T)
    first_grey, second_grey = to_grey(first), to_grey(second)
    transforms = matches["transform"]
    if side > SIDES[0]:
        contrasts = [local_contrast(_shrunk(grey, SIDES[1])) for grey in (first_grey, second_grey)]
        transforms, _ = align(contrasts[0], contrasts[1], transforms, steps=3)
    matches["transform"] = transforms
    matches["agreement"], matches["coverage"] = comparison.detail_agreement(
        first_grey, second_grey, transforms
    )
    holds = matches["agreement"] >= LOWEST_AGREEMENT
    if holds.any():
        spots = comparison.largest_differences(first[holds], second[holds], transforms[holds])
        matches["inner_spot"][holds], matches["spot"][holds] = spots
    return matches


def _shrunk(images: np.ndarray, side: int) -> np.ndarray:
    if images.shape[-1] == side:
        return images
    return (images[:, ::2, ::2] + images[:, 1::2, ::2] + images[:, ::2, 1::2] + images[:, 1::2, 1::2]) / 4


def _strongest(matches: np.ndarray, count: int) -> np.ndarray:
    """Keep the matches of a few maximum spanning forests.

    That bounds the work for each image where all look alike, and leaves connected whatever was.
    """
    matches = matches[np.argsort(-matches["agreement"], kind="stable")]
    ranks = np.unique(matches["pair"], axis=0, return_index=True)[1]
    graph = sparse.csr_matrix((ranks + 1.0, matches["pair"][ranks].T), shape=(count, count))
    kept = []
    for _ in range(_FORESTS):
        forest = minimum_spanning_tree(graph)
        kept.append(forest.data.astype(np.int64) - 1)
        graph = graph - forest
    return matches[np.sort(np.concatenate(kept))]
