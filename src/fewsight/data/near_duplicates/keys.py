"""The keys that copies of one picture share. A search is made once, and kept in memory and in the cache."""

import hashlib
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from fewsight.core.messages import notify
from fewsight.data.io.cache import write_entry
from fewsight.data.io.store import Shelf
from fewsight.data.near_duplicates.roboflow import stems
from fewsight.data.near_duplicates.search import search
from fewsight.data.near_duplicates.thumbnails import Thumbnails

_VERSION = 7
"""Raise it when the same images would give other families."""
_FOUND = np.dtype([("digest", "u8"), ("key", "u8"), ("is_indistinct", "?")])
_remembered: dict[frozenset[int], np.ndarray] = {}


def copy_keys(shelves: Sequence[Shelf], content_hashes: np.ndarray) -> np.ndarray:
    """Return, for each of ``content_hashes``, the lowest digest among its copies in all of ``shelves``."""
    if not len(content_hashes):
        return content_hashes
    found = _found_in(list(dict.fromkeys(shelves)))
    if indistinct := int(found["is_indistinct"].sum()):
        notify(
            f"{indistinct:,} of the {len(found):,} distinct images barely differ from one another. They are "
            "taken for frames of one scene, not for copies, so a split may part them.",
            kind="images that barely differ were not joined",
            count=indistinct,
        )
    is_searched = np.isin(content_hashes, found["digest"])
    keys = content_hashes.copy()
    keys[is_searched] = found["key"][np.searchsorted(found["digest"], content_hashes[is_searched])]
    return keys


def _found_in(shelves: Sequence[Shelf]) -> np.ndarray:
    name = frozenset(map(id, shelves))
    if name not in _remembered:
        _remembered[name] = _cached_search(shelves)
        for shelf in shelves:
            weakref.finalize(shelf, _remembered.pop, name, None)
    return _remembered[name]


def _cached_search(shelves: Sequence[Shelf]) -> np.ndarray:
    thumbnails = Thumbnails(shelves)
    path = _cache_path(shelves, thumbnails)
    if path is not None:
        # A missing or damaged entry is made again.
        with suppress(OSError, ValueError, EOFError):
            return np.load(path)

    families = search(thumbnails)
    found = np.zeros(len(thumbnails), _FOUND)
    found["digest"] = thumbnails.content_hashes
    # The digests are sorted, so a family's first is its lowest.
    found["key"] = thumbnails.content_hashes[np.unique(families.ids, return_index=True)[1][families.ids]]
    found["is_indistinct"] = families.indistinct
    if path is not None:
        write_entry(path, lambda file: np.save(file, found))
    return found


def _cache_path(shelves: Sequence[Shelf], thumbnails: Thumbnails) -> Path | None:
    """Return where the result is kept: beside the decoded images. Images in memory have no such place."""
    folders = [shelf.survey.folder for shelf in shelves if shelf.survey.folder is not None]
    if len(folders) < len(shelves):
        return None
    identity = hashlib.sha256(ascii((_VERSION, sorted(shelf.conversion_key for shelf in shelves))).encode())
    identity.update(thumbnails.content_hashes.tobytes())
    identity.update(ascii(stems(thumbnails.names())).encode())
    return min(folders) / f"copies-{identity.hexdigest()[:24]}.npy"
