"""Where decoded images and unpacked archives are kept between commands."""

import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fewsight.core.errors import MachineFault
from fewsight.core.files import cache_root

SECTIONS = ("images", "archives", "features")


def bytes_used(section: str) -> int:
    total = 0
    for folder, _, names in os.walk(cache_root() / section):
        for name in names:
            with suppress(OSError):
                status = Path(folder, name).lstat()
                # A store takes disk space only for the slots that are filled.
                total += min(status.st_size, 512 * getattr(status, "st_blocks", status.st_size))
    return total


def clear_section(section: str) -> None:
    """Delete what we wrote there, known by names that are hashes: FEWSIGHT_CACHE may hold other things."""
    with writing_cache():
        for entry in (cache_root() / section).glob("*"):
            if re.match(r"\.?[0-9a-f]{16}", entry.name):
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


def version_folder(section: str, location: str, version: str) -> Path:
    """The folder for this version of the data at ``location``. Folders of other versions are deleted."""
    parent = cache_root() / section / hashlib.sha256(os.fsencode(location)).hexdigest()[:24]
    with writing_cache():
        (parent / version).mkdir(parents=True, exist_ok=True)
        for stale in parent.iterdir():
            if stale.name != version:
                shutil.rmtree(stale, ignore_errors=True)
    return parent / version


@contextmanager
def writing_cache() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MachineFault(
            f"Cannot write to the cache at {cache_root()}: {error.strerror or error}. Free some space "
            "(`fewsight cache --clear` helps) or point FEWSIGHT_CACHE elsewhere, then repeat the command."
        ) from error


def file_stamp(path: str | Path) -> bytes:
    """Changes when the file does, even if a copy tool puts its modification time back."""
    try:
        status = os.stat(path)  # noqa: PTH116  # Building a Path for each file costs more than the call.
    except (OSError, ValueError):
        return b"missing;"
    return b"%d,%d,%d;" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
