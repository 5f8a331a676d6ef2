"""Where decoded images, unpacked archives and features are kept between commands.

``FEWSIGHT_CACHE`` may name a folder that holds other things, so every entry carries a mark, and nothing
without one is deleted. An entry is a folder with a marker file in it, or one file with a marked name.
Entries are readable by their owner alone, as the images in them may be private.
"""

import hashlib
import os
import re
import shutil
import tempfile
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any, ClassVar

from filelock import BaseFileLock, FileLock, Timeout

from fewsight.core.errors import MachineFault
from fewsight.core.files import PARTIAL_SUFFIX, atomic_path, cache_root

SECTIONS = ("images", "archives", "features")

_MARKER = ".fewsight-entry"
_FILE_MARK = "fewsight-"
_LOCK = "lock"
_LEASE = ".in-use-"
_SIZE = "size"
_FOLDER_MODE = 0o700
_FILE_MODE = 0o600
_HASHED_FOLDER = re.compile(r"[0-9a-f]{24}")
_MARKED_FILE = re.compile(rf"\.?{_FILE_MARK}[0-9a-f]{{16,}}\..+")
_TRIES = 100
_SECONDS_UNTIL_A_WRITE_IS_ABANDONED = 3600

# Version 0.1.0 marked nothing. Its folders are known by what they hold, but its files only by their place.
_CONTENTS_OF_OLD_FOLDERS = (("survey.npz", "decoded"), ("skipped.json", "files"))
_OLD_FILE = re.compile(r"[0-9a-f]{32}\.np[yz]")

_is_off: ContextVar[bool] = ContextVar("cache_is_off", default=False)


@contextmanager
def without_cache() -> Iterator[None]:
    """Decode, resize and embed in memory within this block, for images that are met only once."""
    token = _is_off.set(True)
    try:
        yield
    finally:
        _is_off.reset(token)


def cache_is_off() -> bool:
    """Tell whether this code runs inside :func:`without_cache`."""
    return _is_off.get()


@contextmanager
def writing_cache() -> Iterator[None]:
    """Turn a failure to write into an error that names the cache and the fix."""
    try:
        yield
    except OSError as error:
        raise MachineFault(
            f"Cannot write to the cache at {cache_root()}: {error.strerror or error}. Free some space "
            "(`fewsight cache --clear` helps) or point FEWSIGHT_CACHE elsewhere, then repeat the command."
        ) from error


def file_stamp(path: str | Path) -> bytes:
    """Return bytes that change when the file does, even if a copy tool puts its modification time back."""
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return b"missing;"
    return b"%d,%d,%d;" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def make_root() -> Path:
    """Create the cache's folder. One that the user made and named keeps its permissions."""
    root = cache_root()
    root.mkdir(_FOLDER_MODE, parents=True, exist_ok=True)
    if _is_default_root():
        _make_private(root)
    return root


def _is_default_root() -> bool:
    return not os.environ.get("FEWSIGHT_CACHE")


def _make_private(folder: Path) -> None:
    # Some file systems, such as a memory card's, have no permissions to set.
    with suppress(OSError):
        folder.chmod(_FOLDER_MODE)


def private_opener(path: str, flags: int) -> int:
    """Open a file for :func:`open`, and create it if need be, for its owner alone."""
    return os.open(path, flags | os.O_CREAT, _FILE_MODE)


@contextmanager
def scratch_file(buffering: int = -1) -> Iterator[IO[bytes]]:
    """Open a nameless file that lasts as long as any map of it. It is not in /tmp, which may be in memory."""
    with writing_cache():
        folder = None if cache_is_off() else make_root()
        with tempfile.TemporaryFile(dir=folder, buffering=buffering) as file:
            yield file


def entry_path(section: str, name: str) -> Path:
    """Return the place of an entry that is one file. ``name`` is at least 16 hex digits and a suffix."""
    with suppress(OSError):  # write_entry then says that it could not write.
        (make_root() / section).mkdir(_FOLDER_MODE, exist_ok=True)
    return cache_root() / section / f"{_FILE_MARK}{name}"


@contextmanager
def writing_entry(path: Path) -> Iterator[IO[bytes]]:
    """Open a private file that becomes ``path`` if the block ends without an error."""
    with (
        atomic_path(path) as scratch,
        writing_cache(),
        open(scratch, "wb", opener=private_opener) as file,
    ):
        yield file


def write_entry(path: Path, write: Callable[[IO[bytes]], object]) -> bool:
    """Keep a result that a command can do without, and return whether that worked.

    ``path`` comes from :func:`entry_path`, or lies in a folder from :func:`version_folder`.
    """
    guard = nullcontext() if path.name.startswith(_FILE_MARK) else locked(path.parent)
    try:
        with guard, writing_entry(path) as file:
            write(file)
    except MachineFault:
        return False
    return True


def version_folder(section: str, location: str, version: str) -> Path:
    """Return the folder for this version of the data at ``location``, and delete unused other versions."""
    parent = cache_root() / section / _hashed(location)
    folder = parent / _hashed(version)
    with writing_cache():
        _despite_clearing(lambda: _make_folder(folder))
        for stale in _folder_entries(parent):
            if stale != folder:
                with suppress(OSError):
                    _remove_folder(stale)
    return folder


def _hashed(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:24]


def _despite_clearing(action: Callable[[], None]) -> None:
    """Repeat ``action`` as needed, since a clear may take an empty folder away between any two steps."""
    for _ in range(_TRIES):
        with suppress(FileNotFoundError, FileExistsError):
            action()
            return
    action()


def _make_folder(folder: Path) -> None:
    """Create a folder that :func:`version_folder` named, also after the cache has been cleared."""
    make_root()
    folder.parent.parent.mkdir(_FOLDER_MODE, exist_ok=True)
    for level in (folder.parent, folder):
        level.mkdir(_FOLDER_MODE, exist_ok=True)
        _make_private(level)
    (folder / _MARKER).touch(_FILE_MODE)


def _lock_on(path: Path) -> BaseFileLock:
    return FileLock(path, mode=_FILE_MODE, thread_local=False)


@contextmanager
def taking_turns(folder: Path, task: int) -> Iterator[None]:
    """Wait for any command that is doing the same ``task``, so that its results can be used.

    This only saves work, so it does no harm if a clear deletes the lock.
    """
    name = f"{_LOCK}-{task:x}"
    try:
        with locked(folder, name):
            yield
    finally:
        with suppress(OSError):
            (folder / name).unlink()


@contextmanager
def locked(folder: Path, name: str = _LOCK) -> Iterator[None]:
    """Wait for other commands to finish with ``folder``, and keep them and any clear out of it."""
    lock = _lock_on(folder / name)

    def enter() -> None:
        _make_folder(folder)
        lock.acquire()

    with writing_cache():
        _despite_clearing(enter)
        try:
            _make_folder(folder)  # It may have been emptied during the wait.
            yield
        finally:
            lock.release()


class Lease:
    """Keeps a folder from being deleted for as long as this object lives. Take it inside :func:`locked`."""

    _held: ClassVar["weakref.WeakValueDictionary[Path, Lease]"] = weakref.WeakValueDictionary()

    def __init__(self, folder: Path) -> None:
        self._path = folder / f"{_LEASE}{uuid.uuid4().hex}"
        lock = _lock_on(self._path)
        lock.acquire()
        weakref.finalize(self, _end_lease, lock, self._path, os.getpid())

    @classmethod
    def shared(cls, folder: Path) -> "Lease":
        """Return this process's lease on a folder that it may open very often, as each takes a descriptor."""
        lease = cls._held.get(folder)
        if lease is None or not lease._path.exists():
            lease = cls._held[folder] = cls(folder)
        return lease

    def __reduce__(self) -> tuple[Any, ...]:
        """Give another process a copy that holds nothing, as the original outlives it."""
        return object, ()


def _end_lease(lock: BaseFileLock, path: Path, holder: int) -> None:
    if os.getpid() == holder:
        with suppress(OSError):
            lock.release()
            path.unlink()


def _is_leased(folder: Path) -> bool:
    """Tell whether a living command holds a lease. The system frees the lock of one that was killed."""
    for path in folder.glob(f"{_LEASE}*"):
        try:
            with _lock_on(path).acquire(timeout=0):
                pass
        except Timeout:
            return True
    return False


def _folder_entries(parent: Path) -> list[Path]:
    entries = []
    for folder in _hashed_folders(parent):
        signs = ((_MARKER,), *_CONTENTS_OF_OLD_FOLDERS)
        if any(all((folder / name).exists() for name in names) for names in signs):
            entries.append(folder)
    return entries


def _hashed_folders(parent: Path) -> list[Path]:
    return [path for path in _children(parent) if _HASHED_FOLDER.fullmatch(path.name) and path.is_dir()]


def _children(folder: Path) -> list[Path]:
    """List a folder without its links, as fewsight makes none."""
    try:
        return [path for path in folder.iterdir() if not path.is_symlink()]
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []


def _entries(section: str) -> Iterator[Path]:
    home = cache_root() / section
    for parent in _hashed_folders(home):
        yield from _folder_entries(parent)
    for path in _children(home):
        is_old = _is_default_root() and _OLD_FILE.fullmatch(path.name)
        if (is_old or _MARKED_FILE.fullmatch(path.name)) and path.is_file():
            yield path


def _remove_folder(folder: Path, heeds_leases: bool = True) -> bool:
    """Delete an entry unless a command is using it, and return whether it went."""
    lock = _lock_on(folder / _LOCK)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        return False
    except (FileNotFoundError, FileExistsError):
        return True  # Another clear was quicker.
    try:
        if heeds_leases and _is_leased(folder):
            return False
        # The marker goes last, so that an interrupted clear can be repeated.
        (folder / _MARKER).touch(_FILE_MODE)
        for path in _children(folder):
            if path.is_dir():
                shutil.rmtree(path)
            elif path.name not in (_MARKER, _LOCK):
                path.unlink(missing_ok=True)
        (folder / _MARKER).unlink()
        with suppress(OSError):  # Windows cannot delete an open file.
            (folder / _LOCK).unlink()
    finally:
        lock.release()
    with suppress(OSError):  # Another command may have started to fill it again.
        folder.rmdir()
        folder.parent.rmdir()
    return True


def _remove_file(path: Path) -> bool:
    with suppress(FileNotFoundError):
        age = time.time() - path.stat().st_mtime
        if path.name.endswith(PARTIAL_SUFFIX) and age < _SECONDS_UNTIL_A_WRITE_IS_ABANDONED:
            return False
        path.unlink()
    return True


def remove_entry(entry: Path, heeds_leases: bool = True) -> bool:
    """Delete an entry unless a command is using it, and return whether it went."""
    with writing_cache():
        return _remove_folder(entry, heeds_leases) if entry.is_dir() else _remove_file(entry)


def clear_section(section: str) -> int:
    """Delete our entries there, and return how many stay because a command is using them."""
    # What a command has mapped stays true after it is deleted. Only unpacked files are opened again by name.
    return sum(not remove_entry(entry, section == "archives") for entry in list(_entries(section)))


def idle_entries() -> list[Path]:
    """Return the entries that no command is using, from the one that was used longest ago."""
    used_at = {}
    for entry in (entry for section in SECTIONS for entry in _entries(section)):
        with suppress(OSError):
            if not entry.is_dir():
                used_at[entry] = max(entry.stat().st_atime, entry.stat().st_mtime)
            elif not _is_leased(entry):
                marker = entry / _MARKER
                used_at[entry] = (marker if marker.exists() else entry).stat().st_mtime
    return sorted(used_at, key=used_at.__getitem__)


def record_size(folder: Path, size: int) -> None:
    """Note the bytes in an entry of very many files, which would be slow to add up each time."""
    with writing_entry(folder / _SIZE) as file:
        file.write(b"%d" % size)


def size_of(entry: Path) -> int:
    """Return the disk space that an entry takes."""
    with suppress(OSError, ValueError):
        return int((entry / _SIZE).read_bytes())
    total = 0
    inside = [Path(folder, name) for folder, _, names in os.walk(entry) for name in names]
    for path in inside or [entry]:
        with suppress(OSError):
            status = path.lstat()
            # The stores of version 0.1.0 are sparse files.
            total += min(status.st_size, 512 * getattr(status, "st_blocks", status.st_size))
    return total


def bytes_used(section: str) -> int:
    """Return the disk space that our entries in a section take."""
    return sum(map(size_of, _entries(section)))
