"""Writes that either finish or leave the old file alone, and the place for caches."""

import errno
import glob
import json
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from fewsight.core.errors import FewsightError, MachineFault

PARTIAL_SUFFIX = ".partial"
_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_PAUSES_FOR_A_BUSY_FILE = (0.05, 0.25, 1.0)


def cache_root() -> Path:
    """Return ``FEWSIGHT_CACHE``, or the user's cache folder. Everything under it can be made again."""
    return Path(os.environ.get("FEWSIGHT_CACHE") or user_cache_path("fewsight")).expanduser()


def unwritable(path: Path | str, error: OSError) -> MachineFault:
    """Make the error for a write that failed."""
    fix = (
        "Allow writing there, close any program that has it open, or choose another place"
        if isinstance(error, PermissionError)
        else "Free some space or choose a writable place"
    )
    return MachineFault(f"Cannot write {path}: {error.strerror or error}. {fix}, then repeat the command.")


def is_disk_fault(error: BaseException) -> bool:
    """Tell whether an error means that the disk is full or read-only."""
    return isinstance(error, OSError) and error.errno in _CANNOT_WRITE


@contextmanager
def disk_faults_explained(place: Path | str) -> Iterator[None]:
    """Turn a full disk or a lack of permission, in a library's writes too, into an error for the user.

    The message names ``place`` where the error names no file.
    """
    try:
        yield
    except PermissionError as error:
        raise MachineFault(
            f"Cannot use {error.filename or place}: {error.strerror or error}. Allow it, or choose another "
            "place, then repeat the command."
        ) from error
    except OSError as error:
        if not is_disk_fault(error):
            raise
        raise unwritable(error.filename or place, error) from error


def check_writable(folder: Path) -> None:
    """Refuse, before any slow work and without making it, a folder that could not be written to."""
    try:
        nearest = next(place for place in (folder, *folder.absolute().parents) if place.exists())
        probe = _scratch_for(nearest / "probe")
        probe.mkdir()
        probe.rmdir()
    except OSError as error:
        raise unwritable(folder, error) from error


def _scratch_for(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")


def leftovers_of(path: Path) -> list[Path]:
    """Find the scratch files of writes to ``path`` that were killed, or that are still under way."""
    return list(path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}{PARTIAL_SUFFIX}"))


@contextmanager
def atomic_path(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a scratch path that replaces ``path``, whatever it holds, when the block ends without an error.

    This is for the cache and for checkpoints. What users keep is written by ``core.outputs``.
    A ``durable`` file also survives a power cut, at the price of waiting for the disk.
    """
    scratch = _scratch_for(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        if durable:
            with scratch.open("rb+") as written:
                os.fsync(written.fileno())
        _replace(scratch, path)
    except OSError as error:
        raise unwritable(path, error) from error
    finally:
        with suppress(OSError):
            scratch.unlink()


def _replace(scratch: Path, path: Path) -> None:
    # Windows refuses while anything has either file open, as a virus scanner has for a moment.
    for pause in _PAUSES_FOR_A_BUSY_FILE:
        try:
            scratch.replace(path)
            return
        except PermissionError:
            time.sleep(pause)
    scratch.replace(path)


def read_json(path: Path) -> Any:
    """Read a JSON file that fewsight stored."""
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise FewsightError(f"Cannot read {path}: {error}. Restore the file or run again.") from error
