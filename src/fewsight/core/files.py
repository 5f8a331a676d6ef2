"""Writes that either finish or leave the old file alone, and the place for caches."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from fewsight.core.errors import FewsightError

PARTIAL_SUFFIX = ".partial"


def cache_root() -> Path:
    """``FEWSIGHT_CACHE``, or the user's cache folder. Everything under it can be made again."""
    return Path(os.environ.get("FEWSIGHT_CACHE") or user_cache_path("fewsight")).expanduser()


def unwritable(path: Path, error: OSError) -> FewsightError:
    return FewsightError(
        f"Cannot write {path}: {error.strerror or error}. Free some space or choose a writable place, "
        "then repeat the command."
    )


@contextmanager
def atomic_path(path: Path, durable: bool = True) -> Iterator[Path]:
    """A scratch path that replaces ``path`` when the block ends without an error.

    A ``durable`` file also survives a power cut, at the price of waiting for the disk.
    """
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        if durable:
            with scratch.open("rb+") as written:
                os.fsync(written.fileno())
        scratch.replace(path)
    except OSError as error:
        raise unwritable(path, error) from error
    finally:
        with suppress(OSError):
            scratch.unlink()


def write_bytes(path: Path, content: bytes, durable: bool = True) -> None:
    with atomic_path(path, durable) as scratch:
        scratch.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    # File names that are not valid Unicode must not make a finished result unwritable.
    write_bytes(path, text.encode("utf-8", "backslashreplace"))


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise FewsightError(f"Cannot read {path}: {error}. Restore the file or run again.") from error
