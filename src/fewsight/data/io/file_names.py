"""File names as text that is the same in every locale, and reads that outlast a passing fault."""

import errno
import os
import stat
import time
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from fewsight.core.errors import MachineFault
from fewsight.data.decoding.files import is_system_fault

T = TypeVar("T")

_PAUSES = (0.05, 0.25, 1.0)


def as_unicode(name: str) -> str:
    """Read a name that the system gave as UTF-8. In the C locale, Python leaves its bytes undecoded."""
    try:
        return os.fsencode(name).decode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        return name  # The locale cannot spell it, so it was typed in a program and is text already.


def on_disk(name: str) -> str:
    """Give the name by which the system knows a file: the inverse of :func:`as_unicode`."""
    return os.fsdecode(name.encode("utf-8", "surrogateescape"))


def with_retries(action: Callable[[], T], place: Path | str, *, must_exist: bool) -> T:
    """Repeat an action while the system fails it, and stop the command if that goes on.

    An error that is the file's own, such as a lack of permission, is raised as it is. So is its absence,
    unless it ``must_exist`` because it was seen a moment ago.
    """
    pauses = iter(_PAUSES)
    while True:
        try:
            return action()
        except OSError as error:
            has_vanished = must_exist and error.errno == errno.ENOENT
            if not has_vanished and not is_system_fault(error):
                raise
            pause = next(pauses, None)
            if pause is None:
                raise MachineFault(
                    f"Cannot read {place}: {error.strerror}. Check that its drive is connected and that "
                    "nothing is moving it, then repeat the command."
                ) from error
            time.sleep(pause)


def existing_file(root: Path, written: str) -> str | None:
    """Spell a path as the disk does, whether its accents are composed or not. ``None`` if it is no file."""
    path = os.path.expanduser(written)  # noqa: PTH111  # A Path for each row of a table is slow.
    if _is_file(root, on_disk(path)):
        return path
    if path.isascii():
        return None
    found = Path()
    for part in Path(path).parts:
        found /= _spelling_in(root / found, part)
    return as_unicode(found.as_posix()) if _is_file(root, str(found)) else None


def _spelling_in(folder: Path, part: str) -> str:
    for spelling in (part, unicodedata.normalize("NFC", part), unicodedata.normalize("NFD", part)):
        with suppress(OSError, ValueError):
            if (folder / on_disk(spelling)).exists():
                return on_disk(spelling)
    return on_disk(part)


def _is_file(root: Path, name: str) -> bool:
    path = os.path.join(root, name)  # noqa: PTH118
    try:
        status = with_retries(lambda: os.stat(path), path, must_exist=False)  # noqa: PTH116
    except (OSError, ValueError):
        return False
    return stat.S_ISREG(status.st_mode)
