"""Show or clear the cache."""

from pathlib import Path

from fewsight.core.files import cache_root
from fewsight.core.results import Result
from fewsight.data.cache import SECTIONS, bytes_used, clear_section


class CacheResult(Result):
    path: Path
    used: dict[str, int]
    """Bytes on disk, for decoded ``images``, unpacked ``archives`` and ``features``."""
    freed: int


def cache(*, clear: bool = False) -> CacheResult:
    """Where the cache is and how much it holds. With ``clear``, empty it; all of it can be made again."""
    before = sum(map(bytes_used, SECTIONS)) if clear else 0
    for section in SECTIONS if clear else ():
        clear_section(section)
    used = {section: bytes_used(section) for section in SECTIONS}
    return CacheResult(path=cache_root(), used=used, freed=max(0, before - sum(used.values())))
