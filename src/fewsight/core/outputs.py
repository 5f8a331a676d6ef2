"""The one way in which an output is written: whole or not at all, and never over a file of the user's.

A ledger holds the hashes of the files that a command wrote, by which it tells them from the user's.
"""

import hashlib
import json
import os
import shutil
import stat
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fewsight.core.errors import FewsightError
from fewsight.core.files import atomic_path, unwritable
from fewsight.core.messages import say

FOLDER_LEDGER = "fewsight.hashes"
_OPENING = b'\n{"path": '

_REPLACED = "replaced"
_MACHINE_SUFFIXES = (".json", ".safetensors", ".npz")


def file_hash(path: Path) -> str:
    """Give the SHA-256 of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Ledger:
    """A log with a line of JSON for each version of a file: its ``path``, ``sha256`` and ``command``.

    A line is added before its file is put in place. So wherever a command is killed, the file that it leaves,
    old or new, is listed.
    """

    def __init__(self, file: Path) -> None:
        self.file = file
        self._lock = threading.Lock()
        self._bytes_read = 0
        self._versions: dict[str, dict[str, str]] = {}

    @classmethod
    def inside(cls, folder: Path) -> "Ledger":
        """Open the ledger of an output folder."""
        return cls(folder / FOLDER_LEDGER)

    @classmethod
    def beside(cls, path: Path) -> "Ledger":
        """Open the hidden ledger of an output that lies among the user's own files."""
        return cls(path.with_name(f".{path.name}.fewsight"))

    def versions(self, path: Path) -> dict[str, str]:
        """Give the command that wrote each version of ``path``, by the version's hash."""
        with self._lock:
            self._read_new_lines()
            return dict(self._versions.get(self._name(path), {}))

    def names(self) -> list[str]:
        """Give the files that it lists, by their paths from its own folder."""
        with self._lock:
            self._read_new_lines()
            return [name for name in self._versions if isinstance(name, str)]

    def add(self, path: Path, content_hash: str, command: str, durable: bool) -> None:
        """Record that ``command`` is about to put this content at ``path``."""
        if self.versions(path).get(content_hash) == command:
            return
        entry = {"path": self._name(path), "sha256": content_hash, "command": command}
        with self._lock, self.file.open("a+b") as log:
            log.seek(0)
            if not _OPENING.startswith(log.read(len(_OPENING))):
                raise FewsightError(
                    f"{self.file} is not the list of hashes that fewsight keeps by that name. Move it."
                )
            # The line break comes first, so that a line which a kill cut off does not spoil this one.
            log.write(b"\n" + json.dumps(entry).encode())
            if durable:
                log.flush()
                os.fsync(log.fileno())

    def _name(self, path: Path) -> str:
        return path.relative_to(self.file.parent).as_posix()

    def _read_new_lines(self) -> None:
        with suppress(FileNotFoundError, NotADirectoryError), self.file.open("rb") as log:
            log.seek(self._bytes_read)
            for line in log:
                with suppress(ValueError, KeyError, TypeError, RecursionError):
                    entry = json.loads(line)
                    self._versions.setdefault(entry["path"], {})[entry["sha256"]] = entry["command"]
                    self._bytes_read = log.tell()


@dataclass(frozen=True, eq=False)
class Destination:
    """A file or a folder that a command is writing to."""

    root: Path
    command: str
    ledger: Ledger
    predates_ledgers: bool = False
    """Whether 0.1.0 made the folder, so that the ledger does not list the files that it wrote there."""


# Not a context variable, as worker threads write outputs too.
_destinations: list[Destination] = []


@contextmanager
def writing_to(destination: Destination) -> Iterator[None]:
    """Let the writes inside this block replace what the same command left at ``destination``."""
    _destinations.append(destination)
    try:
        yield
    finally:
        _destinations.remove(destination)


def written_by(path: Path) -> str | None:
    """Name the command that wrote this file outside an output folder, whether or not it has changed since."""
    path = path.resolve()
    try:
        commands = list(Ledger.beside(path).versions(path).values())
    except OSError:
        return None
    return commands[-1] if commands else None


def is_stream(path: Path) -> bool:
    """Tell whether ``path`` is a named pipe or a device, which is written into and never replaced."""
    return path.is_fifo() or path.is_char_device()


@contextmanager
def output_path(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a scratch path, whose file becomes ``path`` when the block ends without an error.

    A file that is there already is replaced only if the running command wrote it and nobody has changed it.
    A ``durable`` file also survives a power cut, at the price of waiting for the disk.
    """
    path = path.absolute()
    destination = _destination_of(path)
    is_inside_a_folder = destination is not None and destination.root != path
    if is_stream(path) and not is_inside_a_folder:
        with _streamed_into(path) as scratch:
            yield scratch
        return
    if destination is not None and is_inside_a_folder:
        check_stays_inside(path, destination.root)
    else:
        # The user named this very file, so a link is theirs to follow.
        path = path.resolve()
    with atomic_path(path, durable) as scratch:
        yield scratch
        new_hash = file_hash(scratch)
        if path.exists() and not _loses_nothing(path, scratch, durable, destination):
            _make_way(path, destination)
        # Some file systems have no modes, and there is then nothing to keep.
        with suppress(OSError):
            scratch.chmod(stat.S_IMODE(path.stat().st_mode) | stat.S_IWUSR)
        if destination is not None:
            destination.ledger.add(path, new_hash, destination.command, durable)


def check_replaceable(path: Path, destination: Destination | None) -> None:
    """Refuse a file that the command did not write, or that has changed since it did."""
    if path.is_dir():
        raise FewsightError(f"{path} is a folder, where a file is to be written. Choose another name.")
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    versions = {} if destination is None else destination.ledger.versions(path)
    author = versions.get(file_hash(path)) if versions and path.is_file() else None
    if destination is not None and author == destination.command:
        return
    if author is not None:
        cause = f"was written by `fewsight {author}`"
    elif versions:
        cause = "has changed since fewsight wrote it"
    else:
        cause = "already exists, and is not known to be this command's own output"
    raise FewsightError(f"{path} {cause}, so it is not replaced. Move or delete it, or write somewhere else.")


def check_stays_inside(path: Path, folder: Path) -> None:
    """Refuse a path in ``folder`` that leads out of it, as a link in a colleague's folder may."""
    try:
        is_inside = path.resolve().is_relative_to(folder.resolve())
    except RuntimeError:  # Before Python 3.13, this is how a loop of links shows.
        is_inside = False
    if not is_inside:
        raise FewsightError(
            f"{path} is a link that leads out of {folder}, and fewsight reads and writes nothing through "
            "such a link. Remove it, or put a copy of what it stands for in its place."
        )


def _destination_of(path: Path) -> Destination | None:
    holding = [each for each in tuple(_destinations) if path.is_relative_to(each.root)]
    return max(holding, key=lambda each: len(each.root.parts), default=None)


def _loses_nothing(path: Path, scratch: Path, durable: bool, destination: Destination | None) -> bool:
    """Tell whether the old file equals the new one, or is an earlier write of it that was cut off."""
    if not path.is_file():
        return False
    old_size = path.stat().st_size
    if old_size == scratch.stat().st_size:
        return file_hash(path) == file_hash(scratch)
    may_be_cut_off = not durable and destination is not None and bool(destination.ledger.versions(path))
    return may_be_cut_off and scratch.read_bytes()[:old_size] == path.read_bytes()


def _make_way(path: Path, destination: Destination | None) -> None:
    if destination is None or not destination.predates_ledgers or destination.ledger.versions(path):
        check_replaceable(path, destination)
    elif path.suffix not in _MACHINE_SUFFIXES:
        # Nothing tells whether a page or a table that 0.1.0 wrote has been edited, so it is kept.
        kept = destination.root / _REPLACED / path.relative_to(destination.root)
        if not kept.parent.exists():
            say(f"The pages and tables that are drawn again are kept as they were in {kept.parent}.")
        with output_path(kept) as scratch:
            shutil.copyfile(path, scratch)


@contextmanager
def _streamed_into(stream: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder, stream.name)
        try:
            yield scratch
            with scratch.open("rb") as source, stream.open("wb") as target:
                shutil.copyfileobj(source, target)
        except OSError as error:
            raise unwritable(stream, error) from error


def write_bytes(path: Path, content: bytes, durable: bool = True) -> None:
    """Write an output file, by the rules of :func:`output_path`."""
    with output_path(path, durable) as scratch:
        scratch.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    """Write an output file as UTF-8."""
    # File names that are not valid Unicode must not make a finished result unwritable.
    write_bytes(path, text.encode("utf-8", "backslashreplace"))


def write_json(path: Path, content: Any) -> None:
    """Write an output file as indented JSON."""
    write_text(path, json.dumps(content, indent=2, allow_nan=False) + "\n")
