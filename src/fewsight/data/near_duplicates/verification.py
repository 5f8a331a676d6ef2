"""Measuring candidate pairs: cheaply at first, and at a finer resolution for those that hold up."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import minimum_spanning_tree

from fewsight.data.near_duplicates.alignment import align, is_tilted, zooms
from fewsight.data.near_duplicates.candidates import Candidates, batches
from fewsight.data.near_duplicates.comparison import (
    Overlay,
    colours_disagree,
    detail_agreement,
    largest_differences,
    with_equal_highlights,
)
from fewsight.data.near_duplicates.thumbnails import SIDES, Thumbnails, local_contrast, to_grey

MATCH = np.dtype(
    [
        ("pair", "i8", 2),
        ("transform", "f4", (3, 3)),
        ("is_resized", "?"),  # Whether the two differ in their number of pixels.
        ("correlation", "f4"),  # Of the two images' outlines, at the lowest resolution.
        ("agreement", "f4"),  # The correlation of their fine detail.
        ("coverage", "f4"),  # The share of their area that has such detail.
        ("inner_spot", "f4"),  # Their largest local difference, away from any corner's fill.
        ("spot", "f4"),  # The same, wherever they overlap.
    ]
)
LOWEST_AGREEMENT = 0.6
ALIKE_OUTLINES = 0.85
_LOWEST_CORRELATION = 0.65
_LARGEST_SHIFT = 0.27
"""In halves of the image's side."""
_LARGEST_ZOOM = 1.4
_FORESTS = 3
_VALUES_IN_A_BATCH = 2**18
_TITLE = "Checking near-duplicates"


def verify(thumbnails: Thumbnails, candidates: Candidates) -> np.ndarray:
    """Return a ``MATCH`` for each pair that looks alike once it is aligned.

    Spots are measured only for the pairs that :func:`may_be_copies`.
    """
    matches = np.zeros(len(candidates.pairs), MATCH)
    matches["pair"], matches["transform"] = candidates
    matches["is_resized"] = np.diff(thumbnails.sizes[candidates.pairs], axis=1).any(axis=(1, 2))
    matches = matches[_is_plausible(matches["transform"], slack=1.5)]
    for rows in batches(_TITLE, np.arange(len(matches)), _batch_size(thumbnails, SIDES[0])):
        matches[rows] = _measured_coarsely(thumbnails, matches[rows])
    is_alike = may_be_copies(matches, slack=0.1) | (matches["correlation"] >= ALIKE_OUTLINES)
    matches = _strongest(matches[is_alike], len(thumbnails))

    sides = thumbnails.finest_sides[matches["pair"]].min(axis=1)
    for side in SIDES:
        chosen = np.flatnonzero((sides == side) & may_be_copies(matches, slack=0.1))
        thumbnails.prepare(side, np.unique(matches["pair"][chosen]))
        for rows in batches(_TITLE, chosen, _batch_size(thumbnails, side)):
            matches[rows] = _measured_finely(thumbnails, matches[rows], side)
    return matches


def is_plainly_edited(matches: np.ndarray) -> np.ndarray:
    """Return which pairs have the same outlines after a small turn, or a change of size.

    Chance seldom does that, and such edits can wear away all the detail of a smooth image.
    """
    transforms = matches["transform"]
    correlation = matches["correlation"]
    keeps_area = np.abs(np.abs(np.linalg.det(transforms)) - 1) < 0.06
    is_turned = is_tilted(transforms) & keeps_area & (correlation >= 0.93)
    return is_turned | (matches["is_resized"] & (correlation >= 0.985))


def may_be_copies(matches: np.ndarray, slack: float = 0) -> np.ndarray:
    """Return which pairs agree well enough to be copies, in a set without look-alikes."""
    return is_plainly_edited(matches) | (matches["agreement"] >= LOWEST_AGREEMENT - slack)


def _is_plausible(transforms: np.ndarray, slack: float = 1) -> np.ndarray:
    return np.abs(transforms[:, :2, 2]).max(axis=1) < slack * _LARGEST_SHIFT


def _batch_size(thumbnails: Thumbnails, side: int) -> int:
    return max(1, _VALUES_IN_A_BATCH // (side**2 * max(thumbnails.bands, 3)))


def _measured_coarsely(thumbnails: Thumbnails, matches: np.ndarray) -> np.ndarray:
    first, second = (to_grey(thumbnails.take(SIDES[0], images)) for images in matches["pair"].T)
    transforms, correlation = align(local_contrast(first), local_contrast(second), matches["transform"], 4)
    matches["transform"] = transforms
    holds = (correlation > _LOWEST_CORRELATION) & _is_plausible(transforms)
    holds[holds] = zooms(transforms[holds]) < _LARGEST_ZOOM
    if holds.any():
        overlay = Overlay.of(first[holds, None], second[holds, None], transforms[holds])
        matches["correlation"][holds] = correlation[holds]
        matches["agreement"][holds], _ = detail_agreement(overlay)
    return matches


def _measured_finely(thumbnails: Thumbnails, matches: np.ndarray, side: int) -> np.ndarray:
    first, second = (thumbnails.take(side, images) for images in matches["pair"].T)
    greys = to_grey(first), to_grey(second)
    for level in SIDES[1 : SIDES.index(side) + 1]:
        own, other = (local_contrast(_shrunk(grey, level)) for grey in greys)
        matches["transform"], _ = align(own, other, matches["transform"], steps=3, stride=1 + level // 64)
    overlay = with_equal_highlights(Overlay.of(first, second, matches["transform"]))
    matches["agreement"], matches["coverage"] = detail_agreement(overlay)
    # Smooth images have so few degrees of freedom that their grey levels can agree by chance.
    is_other_picture = colours_disagree(overlay)
    matches["agreement"][is_other_picture] = 0
    matches["correlation"][is_other_picture] = 0
    holds = may_be_copies(matches)
    if holds.any():
        matches["inner_spot"][holds], matches["spot"][holds] = largest_differences(overlay.subset(holds))
    return matches


def _shrunk(images: np.ndarray, side: int) -> np.ndarray:
    if images.shape[-1] == side:
        return images
    return (images[:, ::2, ::2] + images[:, 1::2, ::2] + images[:, ::2, 1::2] + images[:, 1::2, 1::2]) / 4


def _strongest(matches: np.ndarray, count: int) -> np.ndarray:
    """Keep the matches of a few maximum spanning forests.

    That bounds the work for each image where all look alike, and leaves connected whatever was.
    """
    matches = matches[np.argsort(-matches["agreement"] - matches["correlation"], kind="stable")]
    ranks = np.unique(matches["pair"], axis=0, return_index=True)[1]
    graph = sparse.csr_matrix((ranks + 1.0, matches["pair"][ranks].T), shape=(count, count))
    kept = []
    for _ in range(_FORESTS):
        forest = minimum_spanning_tree(graph)
        kept.append(forest.data.astype(np.int64) - 1)
        graph = graph - forest
    return matches[np.sort(np.concatenate(kept))]
