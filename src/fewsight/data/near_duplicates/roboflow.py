"""Roboflow's names, ``IMG_3_jpg.rf.HEX.jpg``, as evidence where the pixels are too plain to decide."""

import re
from collections import defaultdict
from itertools import combinations

import numpy as np

from fewsight.data.near_duplicates.filters import blur
from fewsight.data.near_duplicates.thumbnails import SIDES, Thumbnails, to_grey

_NAME = re.compile(r"([^/\\]+)\.rf\.[0-9a-f]{16,}\.\w+$")
_MOST_WITH_ONE_STEM = 50
"""A commoner stem, such as ``image``, names no one picture."""
_FAINT_CONTRAST = 0.1
_SAME_COLOUR = 0.3
_SAME_LAYOUT = 0.9
_MIDDLE = slice(6, -6)


def stems(names: list[str]) -> list[str]:
    """Return the name of the upload that each file was made from, or "" if Roboflow did not name it."""
    return [found[1] if (found := _NAME.search(name)) else "" for name in names]


def pairs_by_name(thumbnails: Thumbnails) -> np.ndarray:
    """Return [m, 2] images of one stem, unless they plainly differ: two uploads can have one name."""
    members = defaultdict(list)
    for image, stem in enumerate(stems(thumbnails.names())):
        members[stem].append(image)
    pairs = []
    for stem, images in members.items():
        if stem and 1 < len(images) <= _MOST_WITH_ONE_STEM:
            may_match = _may_be_one_picture(thumbnails.take(SIDES[0], np.array(images)))
            places = combinations(range(len(images)), 2)
            pairs += [(images[first], images[second]) for first, second in places if may_match[first, second]]
    return np.array(pairs, np.int64).reshape(-1, 2)


def _may_be_one_picture(images: np.ndarray) -> np.ndarray:
    """Return [n, n]: whether two images have one rough layout, or are both faint and of about one colour."""
    layouts = blur(to_grey(images), 2.0)[:, _MIDDLE, _MIDDLE].reshape(len(images), -1)
    layouts -= layouts.mean(axis=1, keepdims=True)
    layouts /= np.linalg.norm(layouts, axis=1, keepdims=True) + 1e-9

    middles = images[:, :, _MIDDLE, _MIDDLE]
    colours = middles.mean(axis=(2, 3))
    brightness = np.linalg.norm(colours, axis=1)
    is_faint = np.linalg.norm(middles.std(axis=(2, 3)), axis=1) < _FAINT_CONTRAST * brightness
    has_same_colour = np.linalg.norm(colours[:, None] - colours, axis=2) < _SAME_COLOUR * brightness
    return (layouts @ layouts.T > _SAME_LAYOUT) | (is_faint[:, None] & is_faint & has_same_colour)
