"""Which matches are copies, judged against how alike the other images of the set are."""

from typing import NamedTuple

import numpy as np

from fewsight.data.dataset import components
from fewsight.data.near_duplicates.alignment import is_tilted, is_turned_in_place, is_unmoved, zooms
from fewsight.data.near_duplicates.verification import (
    ALIKE_OUTLINES,
    LOWEST_AGREEMENT,
    is_plainly_edited,
    may_be_copies,
)

# The agreement of fine detail that a pair needs, in the cases that _agree_enough tells apart.
_LOWEST_BAR = 0.1
_BAR_FOR_TURNED_COPIES = 0.75
_BAR_FOR_WORN_COPIES = 0.87
_HIGHEST_BAR = 0.95
_BAR_FOR_CLOSER_VIEWS = 0.98
_CROWDED_SHARES = (0.03, 0.20)
"""Between these shares of images among look-alikes, the bar rises from its lowest to its highest."""
_SMALLEST_CROWD = 7
_LARGEST_ZOOM_IN_A_CROWD = 1.15
_PLAIN = 0.5
_DETAILED = 0.85
"""Shares of an image that have fine detail. Plain images, such as drawn shapes, are easily alike."""
_NO_SPOT = 1.2
_FAINT_SPOT = 3.0
_CLEAR_SPOT = 6.0
_RARE_SHARE = 0.02
_SMALLEST_SCENE = 5
_LARGEST_STILL_SHARE = 1 / 4
_LARGEST_FAMILY_SHARE = 1 / 3
_LARGEST_FAMILY_IN_A_SMALL_SET = 10


class Families(NamedTuple):
    """The sets of copies among some images."""

    ids: np.ndarray
    """[n], shared by the copies of one picture."""
    indistinct: np.ndarray
    """[n] the images that barely differ, and are taken for frames of one scene all the same."""


def find_families(matches: np.ndarray, count: int) -> Families:
    """Join those of ``count`` images that ``matches`` show to be copies of one picture."""
    is_copy = _agree_enough(matches, count)

    # A clear spot is an object or a defect. Where it is rare, in detailed images, it is a mark on a copy.
    has_spot = is_copy & (matches["inner_spot"] >= _CLEAR_SPOT)
    spots_are_rare = len(np.unique(matches["pair"][has_spot])) < _RARE_SHARE * count
    is_copy &= ~has_spot | (spots_are_rare & (matches["coverage"] >= _DETAILED))

    # Many look-alikes that differ in spots are the frames of one camera, or the prints of one template.
    spots = np.where(is_unmoved(matches["transform"]), matches["spot"], matches["inner_spot"])
    for rows in _crowds(matches, matches["agreement"] >= LOWEST_AGREEMENT, count):
        if np.median(spots[rows]) > _FAINT_SPOT and not _are_turned_copies(matches[rows]):
            is_copy[rows] &= _stand_out(matches[rows])

    # Many plain images that fit on each other are one shape drawn many times.
    for rows in _crowds(matches, is_copy, count):
        if np.median(matches["coverage"][rows]) < _PLAIN and not _are_turned_copies(matches[rows]):
            is_copy[rows] = _stand_out(matches[rows]) & is_unmoved(matches["transform"][rows])

    repeated = _repeated_exposures(matches, is_copy, count)
    is_copy &= ~repeated[matches["pair"][:, 0]]

    # Whatever the reason for so large a family, joining it would leave nothing to split.
    oversized = _is_in_oversized(_joined(matches[is_copy], count))
    if oversized.any():
        rows = np.flatnonzero(is_copy & oversized[matches["pair"][:, 0]])
        is_copy[rows] = _stand_out(matches[rows])
        is_copy &= ~_is_in_oversized(_joined(matches[is_copy], count))[matches["pair"][:, 0]]
    return Families(_joined(matches[is_copy], count), repeated | oversized)


def with_pairs(families: Families, pairs: np.ndarray) -> Families:
    """Join the families that [m, 2] ``pairs`` of images link."""
    count = len(families.ids)
    links = families.ids[pairs]
    return families._replace(ids=components(count, *links.T)[families.ids])


def _are_turned_copies(matches: np.ndarray) -> bool:
    """Return whether a crowd is one picture at many angles, whose faint spots come from resampling."""
    is_turned = is_turned_in_place(matches["transform"])
    return bool(is_turned.mean() > 0.4 and np.median(matches["inner_spot"]) < _CLEAR_SPOT)


def _repeated_exposures(matches: np.ndarray, is_copy: np.ndarray, count: int) -> np.ndarray:
    """Return which images are among several of one size and position that differ by noise alone.

    Such a family is taken for separate frames if it is much of the set, or if other frames of the same
    view show an object or a defect.
    """
    transforms = matches["transform"]
    is_still = is_unmoved(transforms) & ~is_turned_in_place(transforms) & ~matches["is_resized"]
    views = _joined(matches[is_still & (matches["agreement"] >= LOWEST_AGREEMENT)], count)
    spotted = matches["pair"][is_still & (matches["spot"] >= _CLEAR_SPOT), 0]
    spots_in_view = np.bincount(views[spotted], minlength=count)[views]

    repeated = np.zeros(count, bool)
    for rows in _crowds(matches, is_copy, count):
        images = np.unique(matches["pair"][rows])
        is_scene = len(images) > _LARGEST_STILL_SHARE * count or spots_in_view[images].max() >= 3
        repeated[images] = is_scene and is_still[rows].mean() > 0.8
    return repeated


def _agree_enough(matches: np.ndarray, count: int) -> np.ndarray:
    """Ask for more agreement where look-alikes are common, or images are plain."""
    is_crowded = _is_among_look_alikes(matches, count)
    in_crowd = is_crowded[matches["pair"]].any(axis=1)
    crowding = np.where(in_crowd, 1, np.interp(is_crowded.mean(), _CROWDED_SHARES, (0, 1)))
    plainness = np.interp(matches["coverage"], (_PLAIN, _DETAILED), (1, 0))
    bars = LOWEST_AGREEMENT + np.maximum(crowding, plainness) * (_HIGHEST_BAR - LOWEST_AGREEMENT)

    # Edits wear away detail. They show as a new size or a small turn, which the images of one instrument
    # do not have, or as differences that are faint everywhere.
    is_edited = matches["is_resized"] | is_tilted(matches["transform"])
    is_recompressed = is_unmoved(matches["transform"]) & (matches["spot"] < _NO_SPOT)
    bars = np.where(is_edited | is_recompressed, np.minimum(bars, _BAR_FOR_WORN_COPIES), bars)
    # Without any such sign, a spot in a plain image is likely a defect or an object.
    has_spot = ~is_edited & (matches["inner_spot"] > _FAINT_SPOT) & (plainness > 0.3)
    bars = np.where(has_spot, _HIGHEST_BAR, bars)
    bars = np.where(is_plainly_edited(matches) & ~in_crowd, _LOWEST_BAR, bars)

    # Among look-alikes, a much closer view is more likely another photograph than a crop.
    is_closer = (zooms(matches["transform"]) > _LARGEST_ZOOM_IN_A_CROWD) & ~matches["is_resized"]
    bars = np.where(is_closer & (crowding == 1), _BAR_FOR_CLOSER_VIEWS, bars)
    return may_be_copies(matches) & (matches["agreement"] >= bars)


def _is_among_look_alikes(matches: np.ndarray, count: int) -> np.ndarray:
    """Return which images are linked by their outlines to many that are not clearly their copies."""
    bars = np.where(is_turned_in_place(matches["transform"]), _BAR_FOR_TURNED_COPIES, _BAR_FOR_WORN_COPIES)
    is_clear = (matches["agreement"] >= bars) & (matches["inner_spot"] < _CLEAR_SPOT)
    crowds = _joined(matches[is_clear | (matches["correlation"] >= ALIKE_OUTLINES)], count)
    one_of_each = np.unique(_joined(matches[is_clear], count), return_index=True)[1]
    return np.bincount(crowds[one_of_each])[crowds] >= _SMALLEST_CROWD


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
