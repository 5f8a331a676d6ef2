"""The search for near-duplicates from end to end: index the images, verify the candidates, and decide.

It is made once for a set, and its result is kept in memory and in the cache. Roboflow's file names, such as
``IMG_3_jpg.rf.HEX.jpg``, count as evidence where the pixels are too plain to decide.
"""

import hashlib
import re
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import combinations
from pathlib import Path

import numpy as np

from fewsight.core.messages import notify
from fewsight.data import limits
from fewsight.data.conversion import ConvertedImages
from fewsight.data.io.cache import entry_path, write_entry
from fewsight.data.near_duplicates.by_signature import candidates_by_signature
from fewsight.data.near_duplicates.candidates import Index
from fewsight.data.near_duplicates.decision import Families, find_families, with_pairs
from fewsight.data.near_duplicates.thumbnails import SIDES, Thumbnails, blur, to_grey
from fewsight.data.near_duplicates.verification import verify

_NAME = re.compile(r"([^/\\]+)\.rf\.[0-9a-f]{16,}\.\w+$")
_MOST_WITH_ONE_STEM = 50
"""A commoner stem, such as ``image``, names no one picture."""
_FAINT_CONTRAST = 0.1
_SAME_COLOUR = 0.3
_SAME_LAYOUT = 0.9
_MIDDLE = slice(6, -6)

_VERSION = 7
"""Raise it when the same images would give other families."""
_FOUND = np.dtype([("content_hash", "u8"), ("key", "u8"), ("is_indistinct", "?")])
_remembered: dict[frozenset[int], np.ndarray] = {}


def search(thumbnails: Thumbnails) -> Families:
    """Find the copies of one picture among ``thumbnails``."""
    count = len(thumbnails)
    if count < 2:
        return Families(np.arange(count), np.zeros(count, bool))
    if count > limits.IMAGES_SEARCHED_BY_KEYPOINTS:
        candidates = candidates_by_signature(thumbnails.signatures())
        thumbnails.prepare(SIDES[0], np.unique(candidates.pairs))
        return find_families(verify(thumbnails, candidates), count)
    index = Index(thumbnails)
    matches = verify(thumbnails, index.candidates(np.arange(count)))
    families = find_families(matches, count)

    # Very close copies are each other's nearest neighbours, and hide the more distant ones.
    sizes = np.bincount(families.ids)[families.ids]
    if (sizes > 2).any():
        candidates = index.candidates(np.where(sizes > 2, families.ids, -1))
        families = find_families(np.concatenate([matches, verify(thumbnails, candidates)]), count)
    return with_pairs(families, pairs_by_name(thumbnails))


def stems(names: Iterable[str]) -> list[str]:
    """Return the name of the upload that each file was made from, or "" if Roboflow did not name it."""
    return [found[1] if found else "" for found in map(_NAME.search, names)]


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


def copy_keys(parts: Sequence[ConvertedImages], content_hashes: np.ndarray) -> np.ndarray:
    """Return, for each of ``content_hashes``, the lowest hash among its copies in all of ``parts``."""
    if not len(content_hashes):
        return content_hashes
    found = _found_in(list(dict.fromkeys(parts)))
    if len(found) > limits.IMAGES_SEARCHED_BY_KEYPOINTS:
        notify(
            f"Among {len(found):,} distinct images, copies are found if they were resized, recompressed or "
            "brightened. One that was moved, cropped, turned or mirrored is missed, so a split may part it "
            "from its original.",
            kind="near-duplicates sought by perceptual hashes alone",
        )
    indistinct = int(found["is_indistinct"].sum())
    if indistinct:
        notify(
            f"{indistinct:,} of the {len(found):,} distinct images barely differ from one another. They are "
            "taken for frames of one scene, not for copies, so a split may part them.",
            kind="images that barely differ were not joined",
            count=indistinct,
        )
    is_searched = np.isin(content_hashes, found["content_hash"])
    keys = content_hashes.copy()
    keys[is_searched] = found["key"][np.searchsorted(found["content_hash"], content_hashes[is_searched])]
    return keys


def _found_in(parts: Sequence[ConvertedImages]) -> np.ndarray:
    name = frozenset(map(id, parts))
    if name not in _remembered:
        _remembered[name] = _cached_search(parts)
        for part in parts:
            weakref.finalize(part, _remembered.pop, name, None)
    return _remembered[name]


def _cached_search(parts: Sequence[ConvertedImages]) -> np.ndarray:
    thumbnails = Thumbnails(parts)
    path = _cache_path(parts, thumbnails)
    if path is not None:
        # A missing or damaged entry is made again.
        with suppress(OSError, ValueError, EOFError):
            return np.load(path)

    families = search(thumbnails)
    found = np.zeros(len(thumbnails), _FOUND)
    found["content_hash"] = thumbnails.content_hashes
    # The hashes are sorted, so a family's first is its lowest.
    found["key"] = thumbnails.content_hashes[np.unique(families.ids, return_index=True)[1][families.ids]]
    found["is_indistinct"] = families.indistinct
    if path is not None:
        write_entry(path, lambda file: np.save(file, found))
    return found


def _cache_path(parts: Sequence[ConvertedImages], thumbnails: Thumbnails) -> Path | None:
    """Return where the result is kept, or ``None`` if any image was handed over in memory."""
    if not all(part.decoded.is_cached for part in parts):
        return None
    formats = sorted((part.bands, part.dtype.name) for part in parts)
    identity = hashlib.sha256(ascii((_VERSION, formats, limits.IMAGES_SEARCHED_BY_KEYPOINTS)).encode())
    identity.update(thumbnails.pixel_keys.tobytes())
    identity.update(ascii(stems(thumbnails.names())).encode())
    return entry_path("images", f"{identity.hexdigest()[:24]}.copies.npy")
