"""What a layout, a table or a Python object says is there, before anything is decoded."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np

from fewsight.core.results import Skipped
from fewsight.data.decoding.files import as_unreadable, hash_file, is_reducible, read_file, read_reduced
from fewsight.data.decoding.gdal_metadata import MASK_SUFFIX, METADATA_SUFFIX
from fewsight.data.decoding.picture import Picture, to_picture
from fewsight.data.io.cache import Lease
from fewsight.data.io.keyed_store import key_of

_SIDECARS = (METADATA_SUFFIX, MASK_SUFFIX)


class ImageSource(Protocol):
    """Images that can be decoded by their row. On their own, these methods allow no caching."""

    def __len__(self) -> int: ...

    def decode(self, row: int) -> Picture:
        """Decode one image, or raise ``Unreadable``."""


@runtime_checkable
class CacheableSource(ImageSource, Protocol):
    """Images that are known by their bytes. Its methods are called from several threads."""

    def key(self, row: int) -> int:
        """Return a 64-bit hash of the bytes that the image is decoded from, or raise ``Unreadable``."""

    def stamp(self, row: int) -> int:
        """Return a 64-bit hash that changes whenever the key may have, without reading the image."""

    def stamps(self) -> np.ndarray:
        """Return the stamp of every row, as [n] uint64."""


@dataclass(frozen=True)
class Files:
    """Files that each hold one image."""

    root: Path
    names: Sequence[str]
    """Paths that are relative to ``root``, or absolute."""
    location: str = ""

    def __len__(self) -> int:
        return len(self.names)

    def path(self, row: int) -> str:
        """Return the whole path of a file."""
        return os.path.join(self.root, self.names[row])  # noqa: PTH118  # Much quicker than a Path.

    def decode(self, row: int) -> Picture:
        return read_file(self.path(row))

    def key(self, row: int) -> int:
        return hash_file(self.path(row))

    def stamp(self, row: int) -> int:
        return _stamp_of(self.path(row), _SIDECARS)

    def stamps(self) -> np.ndarray:
        @cache
        def look_at(folder: str) -> tuple[str, tuple[str, ...]]:
            whole = os.path.join(self.root, folder)  # noqa: PTH118
            return whole, _possible_sidecars(whole)

        # A warm start is mostly this loop, so whatever can be is done once for each folder.
        stamps = []
        for name in self.names:
            cut = max(name.rfind("/"), name.rfind(os.sep)) + 1
            folder, sidecars = look_at(name[:cut])
            stamps.append(_stamp_of(folder + name[cut:], sidecars))
        return np.array(stamps, np.uint64)


class ReducedFiles(Files):
    """Files of which each large JPEG is taken to be its reduced decoding, and is never decoded whole."""

    def decode(self, row: int) -> Picture:
        path = self.path(row)
        return read_reduced(path) if is_reducible(path) else read_file(path)

    def key(self, row: int) -> int:
        key = super().key(row)
        return key_of(b"reduced %d" % key) if is_reducible(self.path(row)) else key


def _stamp_of(path: str, sidecar_suffixes: Sequence[str] = ()) -> int:
    described = path.encode("utf-8", "backslashreplace") + _status_of(path)
    for suffix in sidecar_suffixes:
        status = _status_of(path + suffix)
        if status:
            described += suffix.encode() + status
    return key_of(described)


def _status_of(path: str) -> bytes:
    """Return bytes that change when the file does, or none if there is no such file.

    The time of change notices an edit whose modification time was put back. The inode notices that two
    folders have swapped names, although their files may have the same sizes and times.
    """
    try:
        status = os.stat(path)  # noqa: PTH116  # Building a Path for each file costs more than the call.
    except (OSError, ValueError):
        return b""
    return b"\0%d,%d,%d,%d" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


def _possible_sidecars(folder: str) -> tuple[str, ...]:
    """Return the suffixes worth looking for. One look at a folder is quicker than two at each image."""
    try:
        names = os.listdir(folder or ".")  # noqa: PTH208
    except (OSError, ValueError):
        return _SIDECARS
    return _SIDECARS if any(name.endswith(_SIDECARS) for name in names) else ()


@dataclass(frozen=True)
class Stacks:
    """Files that each hold many images, as one array of [n, H, W, bands] for each file.

    An image's key and stamp are those of its file, plus its row there.
    """

    root: Path
    names: Sequence[str]
    arrays: Sequence[Any]
    _keys_by_stamp: dict[int, int] = field(default_factory=dict)

    def __len__(self) -> int:
        return sum(map(len, self.arrays))

    def decode(self, row: int) -> Picture:
        file, row = self._locate(row)
        with as_unreadable():
            return to_picture(np.asarray(self.arrays[file][row]))

    def key(self, row: int) -> int:
        file, row = self._locate(row)
        stamp = _stamp_of(self._path(file))
        if stamp not in self._keys_by_stamp:
            self._keys_by_stamp[stamp] = key_of(b"stack %d" % hash_file(self._path(file)))
        return (self._keys_by_stamp[stamp] + row) % 2**64

    def stamp(self, row: int) -> int:
        file, row = self._locate(row)
        return (_stamp_of(self._path(file)) + 1 + row) % 2**64

    def stamps(self) -> np.ndarray:
        return np.concatenate(
            [
                np.uint64(_stamp_of(self._path(file))) + np.arange(1, len(array) + 1, dtype=np.uint64)
                for file, array in enumerate(self.arrays)
            ]
        )

    def _path(self, file: int) -> str:
        return os.path.join(self.root, self.names[file])  # noqa: PTH118

    def _locate(self, row: int) -> tuple[int, int]:
        """Return the file that holds a row, and the row within it."""
        file = 0
        while row >= len(self.arrays[file]):
            row -= len(self.arrays[file])
            file += 1
        return file, row


@dataclass(frozen=True)
class Listing:
    """The images of a source, with what their names and tables say about each."""

    source: ImageSource
    paths: Sequence[str]
    labels: Sequence[str | None] | None = None
    groups: Sequence[str | None] | None = None
    splits: Sequence[str | None] | None = None
    skipped: Sequence[Skipped] = field(default_factory=list)
    lease: Lease | None = None
    """Keeps files that lie in the cache, such as an archive's, from being cleared."""
