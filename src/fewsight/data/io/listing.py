"""What a layout, a table or a Python object says is there, before anything is decoded."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from fewsight.core.results import Skipped
from fewsight.data.decoding.files import as_unreadable, read_file
from fewsight.data.decoding.gdal_metadata import MASK_SUFFIX, METADATA_SUFFIX
from fewsight.data.decoding.picture import Picture, to_picture
from fewsight.data.io.cache import Lease, file_stamp


class Source(Protocol):
    def __len__(self) -> int: ...

    def decode(self, row: int) -> Picture:
        """Raises ``Unreadable``. Called from several threads, if the source has an identity."""

    def identity(self) -> tuple[str, str] | None:
        """Where the images are, and a hash that changes when they do. ``None``: nothing can be cached."""


@dataclass(frozen=True)
class Files:
    root: Path
    names: Sequence[str]
    """Relative to ``root``, or absolute."""
    location: str = ""
    """What listed the files, if not ``root`` itself."""

    def __len__(self) -> int:
        return len(self.names)

    def path(self, row: int) -> str:
        return os.path.join(self.root, self.names[row])  # noqa: PTH118  # Much quicker than a Path.

    def decode(self, row: int) -> Picture:
        return read_file(self.path(row))

    def identity(self) -> tuple[str, str]:
        version = hashlib.sha256()
        has_sidecars = cache(_has_sidecars)
        for row, name in enumerate(self.names):
            path = self.path(row)
            version.update(name.encode("utf-8", "backslashreplace") + b"\0" + file_stamp(path))
            if has_sidecars(os.path.dirname(path)):  # noqa: PTH120
                version.update(file_stamp(path + METADATA_SUFFIX) + file_stamp(path + MASK_SUFFIX))
        return self.location or str(self.root), version.hexdigest()


def _has_sidecars(folder: str) -> bool:
    """One look at a folder is quicker than two at each of its images."""
    try:
        names = os.listdir(folder or ".")  # noqa: PTH208
    except (OSError, ValueError):
        return True
    return any(name.endswith((METADATA_SUFFIX, MASK_SUFFIX)) for name in names)


@dataclass(frozen=True)
class Stacks:
    """Files that each hold many images, as [n, H, W, bands]."""

    root: Path
    names: Sequence[str]
    arrays: Sequence[Any]

    def __len__(self) -> int:
        return sum(map(len, self.arrays))

    def decode(self, row: int) -> Picture:
        for array in self.arrays:
            if row < len(array):
                break
            row -= len(array)
        with as_unreadable():
            return to_picture(np.asarray(array[row]))

    def identity(self) -> tuple[str, str]:
        return Files(self.root, self.names).identity()


@dataclass(frozen=True)
class Listing:
    source: Source
    paths: Sequence[str]
    labels: Sequence[str | None] | None = None
    groups: Sequence[str | None] | None = None
    splits: Sequence[str | None] | None = None
    skipped: Sequence[Skipped] = field(default_factory=list)
    lease: Lease | None = None
    """Keeps files that lie in the cache, such as an archive's, from being cleared."""
