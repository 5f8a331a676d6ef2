"""What a layout, a table or a Python object says is there, before anything is decoded."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np

from fewsight.core.results import Skipped
from fewsight.data.annotations.shapes import Drawing
from fewsight.data.decoding.files import as_unreadable, hash_file, is_reducible, read_file, read_reduced
from fewsight.data.decoding.gdal_metadata import MASK_SUFFIX, METADATA_SUFFIX
from fewsight.data.decoding.picture import Picture, to_picture
from fewsight.data.decoding.projection import Projection
from fewsight.data.decoding.stacks import Channel, read_stack
from fewsight.data.decoding.video import file_of, read_frame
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


@runtime_checkable
class EncodedSource(CacheableSource, Protocol):
    """Images that are each the content of an image file, which may be a large JPEG."""

    @property
    def is_reduced(self) -> bool:
        """Whether each large JPEG is taken to be its reduced decoding, and is never decoded whole."""

    def reduced(self) -> "EncodedSource":
        """Return the same images with ``is_reduced``."""

    def encoded(self, row: int) -> str | bytes:
        """Return the whole path of an image's file, or its content."""

    def is_reducible(self, row: int) -> bool:
        """Tell whether an image is one large JPEG."""


@runtime_checkable
class InShards(Protocol):
    """Images that lie many to a file."""

    @property
    def root(self) -> Path:
        """The folder that their paths start from."""

    def whole_name(self, row: int) -> str:
        """Return the path by which a table names an image."""

    def is_untouched(self, row: int) -> bool:
        """Tell whether an image's shard still has the stamp that it was listed with."""

    def allow_any_order(self) -> None:
        """Make them quick to read one by one, or say that they are not."""


@dataclass(frozen=True)
class Files:
    """Images in files. As a rule each is a whole file, but it may be a video's frame, or several files."""

    root: Path
    names: Sequence[str]
    """Paths that are relative to ``root``, or absolute. An image of several files has its first here."""
    channels: Mapping[int, Sequence[Channel]] = field(default_factory=dict)
    """The files of each row that has several."""
    z: Projection | None = None
    is_reduced: bool = False
    """Whether each large JPEG is taken to be its reduced decoding, and is never decoded whole."""

    def __len__(self) -> int:
        return len(self.names)

    def path(self, row: int) -> str:
        """Return the whole path of an image's file, or of its first."""
        return self._whole(file_of(self.names[row]))

    def encoded(self, row: int) -> str:
        return self.path(row)

    def reduced(self) -> "Files":
        return replace(self, is_reduced=True)

    def anchored(self, row: int) -> tuple[str, tuple[Channel, ...]]:
        """Return an image's name, and its channels if it has several files, all with whole paths."""

        def whole(name: str) -> str:
            return str(Path(self._whole(name)).absolute())

        channels = self.channels.get(row, ())
        return whole(self.names[row]), tuple(
            Channel(name, tuple(map(whole, files))) for name, files in channels
        )

    def is_one_file(self, row: int) -> bool:
        """Tell whether an image is all of one file."""
        return row not in self.channels and file_of(self.names[row]) == self.names[row]

    def is_reducible(self, row: int) -> bool:
        """Tell whether an image is one large JPEG."""
        return self.is_one_file(row) and is_reducible(self.path(row))

    def decode(self, row: int) -> Picture:
        if row in self.channels:
            return read_stack(str(self.root), self.channels[row], self.z)
        if not self.is_one_file(row):
            return read_frame(self._whole(self.names[row]))
        if self.is_reduced and self.is_reducible(row):
            return read_reduced(self.path(row))
        return read_file(self.path(row), self.z)

    def key(self, row: int) -> int:
        return self._combined(row, hash_file)

    def stamp(self, row: int) -> int:
        return self._combined(row, partial(stamp_of, sidecar_suffixes=_SIDECARS), is_stamp=True)

    def stamps(self) -> np.ndarray:
        @cache
        def look_at(folder: str) -> tuple[str, tuple[str, ...]]:
            whole = self._whole(folder)
            return whole, _possible_sidecars(whole)

        # A warm start is mostly this loop, so whatever can be is done once for each folder.
        stamps = np.empty(len(self), np.uint64)
        for row, name in enumerate(self.names):
            if self.z is None and self.is_one_file(row):
                cut = max(name.rfind("/"), name.rfind(os.sep)) + 1
                folder, sidecars = look_at(name[:cut])
                stamps[row] = stamp_of(folder + name[cut:], sidecars)
            else:
                stamps[row] = self.stamp(row)
        return stamps

    def _whole(self, name: str) -> str:
        return os.path.join(self.root, name)  # noqa: PTH118  # Much quicker than a Path.

    def _combined(self, row: int, of_file: Callable[[str], int], is_stamp: bool = False) -> int:
        """Join a hash of each of an image's files with all else that decides its pixels."""
        parts: list[object]
        if row in self.channels:
            parts = [
                (name, [of_file(self._whole(file)) for file in files]) for name, files in self.channels[row]
            ]
        elif not self.is_one_file(row):
            parts = ["frame", self.names[row][-1], of_file(self.path(row))]
        elif self.is_reduced and not is_stamp and self.is_reducible(row):
            parts = ["reduced", of_file(self.path(row))]
        elif self.z is None:
            return of_file(self.path(row))
        else:
            parts = [of_file(self.path(row))]
        return key_of(ascii((parts, self.z)).encode())


def stamp_of(path: str, sidecar_suffixes: Sequence[str] = ()) -> int:
    """Return a hash that changes whenever a file, or one of these beside it, does."""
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
        stamp = stamp_of(self._path(file))
        if stamp not in self._keys_by_stamp:
            self._keys_by_stamp[stamp] = key_of(b"stack %d" % hash_file(self._path(file)))
        return (self._keys_by_stamp[stamp] + row) % 2**64

    def stamp(self, row: int) -> int:
        file, row = self._locate(row)
        return (stamp_of(self._path(file)) + 1 + row) % 2**64

    def stamps(self) -> np.ndarray:
        return np.concatenate(
            [
                np.uint64(stamp_of(self._path(file))) + np.arange(1, len(array) + 1, dtype=np.uint64)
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
    fingerprints: Sequence[str | None] | None = None
    """What a table says that each image looks like. Rows of shards are named only by their places."""
    drawings: Mapping[str, Drawing] = field(default_factory=dict)
    """The shapes that annotations give each image, by its path."""
