"""The cache's size limit, and making room under it by deleting what was used longest ago."""

import os
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from pydantic import ByteSize, TypeAdapter, ValidationError

from fewsight.core.errors import FewsightError
from fewsight.core.files import cache_root
from fewsight.core.numbers import bytes_in_words
from fewsight.data.io import cache

LIMIT_VARIABLE = "FEWSIGHT_CACHE_LIMIT"
_USUAL_SHARE_OF_DISK = 0.5
_MOST_SHARE_OF_FREE_DISK = 0.9
_LONGEST_BARE_NUMBER_REFUSED = 5
_SECONDS_A_COUNT_HOLDS = 30


@dataclass
class _Count:
    """The bytes that a cache held when it was last measured, and those that were granted since."""

    used: int
    taken_at: float


_counts: dict[Path, _Count] = {}


def cache_limit(used: int) -> int:
    """Return the most bytes that the cache may hold, given those that it holds now."""
    root = cache_root().absolute()
    with cache.writing_cache():
        free = shutil.disk_usage(next(filter(Path.exists, [root, *root.parents]))).free
    asked = _asked_limit()
    if asked is None:
        return int(_USUAL_SHARE_OF_DISK * (used + free))
    return min(asked, used + int(_MOST_SHARE_OF_FREE_DISK * free))


def room() -> int:
    """Return how many more bytes the cache may take, without deleting anything."""
    used = _count().used
    return max(0, cache_limit(used) - used)


def make_room(size: int, is_granted: bool = True) -> bool:
    """Return whether ``size`` more bytes fit under the limit, once old entries are deleted for them.

    Entries that a command is using stay. If the bytes cannot fit, only what exceeds the limit goes.
    Bytes that are granted count as used from now on.
    """
    count = _count()
    if count.used + size > cache_limit(count.used):
        count = _count(is_fresh=True)
        limit = cache_limit(count.used)
        idle = {entry: cache.size_of(entry) for entry in cache.idle_entries()}
        can_fit = count.used - sum(idle.values()) + size <= limit
        for entry, own_size in idle.items():
            if count.used + size * can_fit > limit and cache.remove_entry(entry):
                count.used -= own_size
        if count.used + size > limit:
            return False
    count.used += size * is_granted
    return True


def count_as_used(size: int) -> None:
    """Count bytes that were added within :func:`room`."""
    _count().used += size


def lack_of_room(size: int) -> str:
    """Say in a clause that these bytes do not fit."""
    return f"would take {bytes_in_words(size)}, and the cache has room for {bytes_in_words(room())}"


def _count(is_fresh: bool = False) -> _Count:
    """Measure the cache, though not again for each of many small additions."""
    root = cache_root()
    now = time.monotonic()
    if is_fresh or root not in _counts or now - _counts[root].taken_at > _SECONDS_A_COUNT_HOLDS:
        _counts[root] = _Count(sum(map(cache.bytes_used, cache.SECTIONS)), now)
    return _counts[root]


def _asked_limit() -> int | None:
    text = os.environ.get(LIMIT_VARIABLE, "").strip()
    if not text:
        return None
    refusal = FewsightError(f"{LIMIT_VARIABLE} is '{text}'. Give a size with its unit, such as 200GB, or 0.")
    try:
        size = TypeAdapter(ByteSize).validate_python(text)
    except ValidationError:
        raise refusal from None
    # Whoever writes 200 does not mean bytes, and the reading of 1,5GB would stop at its comma.
    if "," in text or (size and text.isdecimal() and len(text) <= _LONGEST_BARE_NUMBER_REFUSED):
        raise refusal
    return size
