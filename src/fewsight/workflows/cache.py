"""``cache`` shows or clears the cache."""

import gc
from pathlib import Path

from fewsight.core.files import cache_root
from fewsight.core.messages import collect_notices, counted, notify
from fewsight.core.results import Result
from fewsight.data.io.cache import SECTIONS, bytes_used, clear_section
from fewsight.data.io.room import cache_limit


class CacheResult(Result):
    """Where the cache is, and how much it holds."""

    path: Path
    used: dict[str, int]
    """Bytes on disk, for decoded ``images``, unpacked ``archives`` and ``features``."""
    freed: int
    limit: int
    """The most bytes that it may hold."""


def cache(*, clear: bool = False) -> CacheResult:
    """Report where the cache is and what it holds. With ``clear``, first delete all that is not in use."""
    before = sum(map(bytes_used, SECTIONS)) if clear else 0
    with collect_notices() as notices:
        if clear:
            _clear()
    used = {section: bytes_used(section) for section in SECTIONS}
    total = sum(used.values())
    return CacheResult(
        path=cache_root(), used=used, freed=max(0, before - total), limit=cache_limit(total), notices=notices
    )


def _clear() -> None:
    gc.collect()  # Data that this process has finished with may still hold their leases.
    in_use = sum(clear_section(section) for section in SECTIONS)
    if in_use:
        notify(
            f"Kept, because a running command is using it: {counted(in_use, 'entry', 'entries')} of the "
            "cache. Clear it again when that has finished.",
            kind="cache entries in use",
            count=in_use,
        )
