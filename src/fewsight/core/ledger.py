"""The hashes of the files that a command wrote, by which it tells its own files from the user's."""

import hashlib
import json
import os
import threading
from contextlib import suppress
from pathlib import Path

from fewsight.core.errors import FewsightError

FOLDER_LEDGER = "fewsight.hashes"
_OPENING = b'\n{"path": '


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
