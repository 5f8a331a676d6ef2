"""The keys that copies of one picture share. A search is made once, and kept in memory and in the cache."""

import hashlib
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from fewsight.core.messages import notify
from fewsight.data.conversion import ConvertedImages
from fewsight.data.io.cache import entry_path, write_entry
from fewsight.data.near_duplicates.roboflow import stems
from fewsight.data.near_duplicates.search import search
from fewsight.data.near_duplicates.thumbnails import Thumbnails

_VERSION = 7
"""Raise it when the same images would give other families."""
_FOUND = np.dtype([("content_hash", "u8"), ("key", "u8"), ("is_indistinct", "?")])
_remembered: dict[frozenset[int], np.ndarray] = {}


def copy_keys(parts: Sequence[ConvertedImages], content_hashes: np.ndarray) -> np.ndarray:
    """Return, for each of ``content_hashes``, the lowest hash among its copies in all of ``parts``."""
    if not len(content_hashes):
        return content_hashes
    found = _found_in(list(dict.fromkeys(parts)))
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
    identity = hashlib.sha256(ascii((_VERSION, formats)).encode())
    identity.update(thumbnails.pixel_keys.tobytes())
    identity.update(ascii(stems(thumbnails.names())).encode())
    return entry_path("images", f"{identity.hexdigest()[:24]}.copies.npy")
