"""Which matches are copies, judged against how alike the other images of the set are."""

from typing import NamedTuple

import numpy as np

from fewsight.data.catalogue import components
from fewsight.data.near_duplicates.comparison import is_unmoved
from fewsight.data.near_duplicates.verification import LOWEST_AGREEMENT

_HIGHEST_BAR = 0.95
_BAR_FOR_WORN_COPIES = 0.85
_LOOK_ALIKE_SHARES = (0.02, 0.10)
"""Between these shares of images with a look-alike, the bar rises from its lowest to its highest."""
_PLAIN, _DETAILED = 0.5, 0.85
"""Shares of an image that have fine detail. Plain images, such as drawn shapes, are easily alike."""
_NO_SPOT, _FAINT_SPOT, _CLEAR_SPOT = 1.2, 3.0, 6.0
_SMALLEST_SCENE = 5
_LARGEST_FAMILY_SHARE = 1 / 3
_LARGEST_FAMILY_IN_A_SMALL_SET = 10


class Families(NamedTuple):
    ids: np.ndarray
    """[n], shared by the copies of one picture."""
    indistinct: np.ndarray
    """[n] the images that would be one family, were it not so large a part of the set."""


def find_families(matches: np.ndarray, count: int) -> Families:
    """Join those of ``count`` images that ``matches`` show to be copies of one picture."""
    is_copy = (matches["agreement"] >= _bars(matches, count)) & (matches["inner_spot"] < _CLEAR_SPOT)

    # Many look-alikes that differ in spots are the frames of one camera, or the prints of one template.
    spots = np.where(is_unmoved(matches["transform"]), matches["spot"], matches["inner_spot"])
    for rows in _crowds(matches, matches["agreement"] >= LOWEST_AGREEMENT, count):
        if np.median(spots[rows]) > _FAINT_SPOT:
            is_copy[rows] &= _stand_out(matches[rows])

    # Many plain images that fit on each other are one shape drawn many times.
    for rows in _crowds(matches, is_copy, count):
        if np.median(matches["coverage"][rows]) < _PLAIN:
            is_copy[rows] = _stand_out(matches[rows]) & is_unmoved(matches["transform"][rows])

    # Whatever the reason for so large a family, joining it would leave nothing to split.
    indistinct = _is_in_oversized(_joined(matches[is_copy], count))
    if indistinct.any():
        rows = np.flatnonzero(is_copy & indistinct[matches["pair"][:, 0]])
        is_copy[rows] = _stand_out(matches[rows])
        is_copy &= ~_is_in_oversized(_joined(matches[is_copy], count))[matches["pair"][:, 0]]
    return Families(_joined(matches[is_copy], count), indistinct)


def _bars(matches: np.ndarray, count: int) -> np.ndarray:
    """Return the agreement that each match needs: more where look-alikes are common, or images are plain."""
    may_be_copy = (matches["agreement"] >= LOWEST_AGREEMENT) & (matches["inner_spot"] < _CLEAR_SPOT)
    first, second = _joined(matches[may_be_copy], count)[matches["pair"].T]
    look_alike_share = len(np.unique(matches["pair"][first != second])) / count
    strictness = np.maximum(
        np.interp(look_alike_share, _LOOK_ALIKE_SHARES, (0, 1)),
        np.interp(matches["coverage"], (_PLAIN, _DETAILED), (1, 0)),
    )
    bars = LOWEST_AGREEMENT + strictness * (_HIGHEST_BAR - LOWEST_AGREEMENT)

    # Editing wears away detail. It shows as a change of size or a small turn, which the images of one
    # instrument do not have, or as differences that are faint everywhere.
    is_worn = matches["is_resized"] | _is_tilted(matches["transform"]) | (matches["inner_spot"] < _NO_SPOT)
    return np.where(is_worn, np.minimum(bars, _BAR_FOR_WORN_COPIES), bars)


def _is_tilted(transforms: np.ndarray) -> np.ndarray:
    degrees = np.degrees(
        np.arctan2(transforms[:, 1, 0] - transforms[:, 0, 1], transforms[:, 0, 0] + transforms[:, 1, 1])
    )
    return (np.linalg.det(transforms) > 0) & (np.abs(degrees) > 1.5) & (np.abs(degrees) < 25)


def _stand_out(matches: np.ndarray) -> np.ndarray:
    """Return which of a crowd's matches differ far less than is usual in that crowd."""
    return matches["spot"] < min(_FAINT_SPOT, np.median(matches["spot"]) / 2)


def _joined(matches: np.ndarray, count: int) -> np.ndarray:
    return components(count, *matches["pair"].T)


def _is_in_oversized(families: np.ndarray) -> np.ndarray:
    largest = max(_LARGEST_FAMILY_IN_A_SMALL_SET, _LARGEST_FAMILY_SHARE * len(families))
    return np.bincount(families)[families] > largest


def _crowds(matches: np.ndarray, is_chosen: np.ndarray, count: int) -> list[np.ndarray]:
    """Return the rows of the chosen matches, for each set of ``_SMALLEST_SCENE`` or more that they join."""
    crowds = _joined(matches[is_chosen], count)
    crowd_of = crowds[matches["pair"][:, 0]]
    rows = np.flatnonzero(is_chosen & (np.bincount(crowds)[crowd_of] >= _SMALLEST_SCENE))
    rows = rows[np.argsort(crowd_of[rows], kind="stable")]
    return np.split(rows, np.flatnonzero(np.diff(crowd_of[rows])) + 1) if len(rows) else []
