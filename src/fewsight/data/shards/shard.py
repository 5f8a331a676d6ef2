"""One shard with its index, which is made once and then mapped from the cache as Arrow."""

import json
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fewsight.core.messages import launch_rank, launch_size, progress
from fewsight.core.parquet import is_parquet
from fewsight.data.decoding.files import as_unreadable, opened, raise_if_system_fault
from fewsight.data.decoding.picture import Unreadable
from fewsight.data.io.archives import DAMAGE, check_limits
from fewsight.data.io.cache import Lease, locked, taking_turns, version_folder, writing_entry
from fewsight.data.io.keyed_store import key_of
from fewsight.data.io.listing import stamp_of
from fewsight.data.io.room import make_room
from fewsight.data.shards import parquet
from fewsight.data.shards.contents import ShardContents
from fewsight.data.shards.webdataset import read_tar
from fewsight.data.tables.parquet import DamagedParquet, ParquetTable

INDEX_VERSION = 2
"""Raise it when the same shard would give other rows."""
_FIELD = "field "
_BYTES_COPIED_AT_ONCE = 2**16


@dataclass(frozen=True, eq=False)
class Shard:
    """A tar or Parquet file of images."""

    path: Path
    stamp: int
    """That of the file which the index describes."""
    index: Any
    """An Arrow table with a row for each image."""
    copy: Path
    """Where a compressed tar lies uncompressed, and where the images of a Parquet file may be copied to."""
    lease: Lease

    def __len__(self) -> int:
        return self.index.num_rows

    @cached_property
    def names(self) -> Any:
        """What each image is called within the shard, as an Arrow array."""
        return self.index["name"].combine_chunks() if not len(self) else self.index["name"].chunk(0)

    @property
    def titles(self) -> list[str]:
        """The titles of the fields that its samples have."""
        return [title.removeprefix(_FIELD) for title in self.index.column_names if title.startswith(_FIELD)]

    def cells(self, title: str) -> list[str]:
        """Return each image's cell under a title, which is empty if it has none."""
        return self.index[_FIELD + title].to_pylist() if title in self.titles else [""] * len(self)

    @property
    def left_out(self) -> list[tuple[str, str]]:
        """As in ``ShardContents``."""
        return json.loads(self.index.schema.metadata[b"left out"])

    @property
    def unread(self) -> list[str]:
        """As in ``ShardContents``."""
        return json.loads(self.index.schema.metadata[b"unread"])

    @cached_property
    def _places(self) -> np.ndarray:
        return self.index["place"].chunk(0).values.to_numpy().reshape(-1, 2)

    @cached_property
    def table(self) -> ParquetTable | None:
        """The file as a table, if it is Parquet."""
        return ParquetTable(self.path) if is_parquet(self.path) else None

    @cached_property
    def _plain_tar(self) -> str:
        return str(self.copy if self.copy.exists() else self.path)

    def content(self, row: int) -> bytes:
        """Return the bytes of one image's file, or raise ``Unreadable``."""
        if self.table is not None:
            return self._cell(self.table, *self._places[row].tolist())
        offset, length = self._places[row].tolist()
        with opened(self._plain_tar, buffering=0) as file, as_unreadable(self._plain_tar):
            file.seek(offset)
            return file.read(length)

    def _cell(self, table: ParquetTable, group: int, row: int) -> bytes:
        images = parquet.images_in_copy(self.copy, group) if self.copy.exists() else []
        if not len(images):
            read = partial(parquet.images_in_group, table, group)
            images = parquet.recent_groups().get((self.stamp, group), read)
        with as_unreadable():
            content = images[row].as_py()
        if content is None:
            raise Unreadable("its cell holds no bytes")
        return content

    def copy_images(self) -> None:
        """Copy the images of a Parquet file into the cache as they are encoded, unless they are there."""
        with taking_turns(self.copy.parent, self.stamp):
            if self.table is not None and not self.copy.exists():
                with writing_entry(self.copy) as file:
                    parquet.write_copy(self.table, file)


def open_shards(paths: Sequence[Path]) -> list[Shard]:
    """Return these shards, and index those that are new. Several processes share that work."""
    folders = {}
    for parent in dict.fromkeys(path.parent for path in paths):
        folder = version_folder("archives", f"shards in {parent}", str(INDEX_VERSION))
        with locked(folder):
            folders[parent] = folder, Lease.shared(folder)
    shards = {}
    with progress("Listing shards", len(paths)) as advance:
        for place in own_share_first(len(paths)):
            shards[place] = _opened(paths[place], *folders[paths[place].parent])
            advance(1)
    return [shards[place] for place in range(len(paths))]


def own_share_first(count: int) -> Iterator[int]:
    """Count from 0, or among several processes from where this one's share starts, and round again."""
    start = count * launch_rank() // launch_size()
    return ((start + step) % count for step in range(count))


def _opened(path: Path, folder: Path, lease: Lease) -> Shard:
    stamp = stamp_of(str(path))
    stem = f"{key_of(path.name.encode('utf-8', 'backslashreplace')):016x}"
    file = folder / f"{stem}.arrow"
    copy = folder / f"{stem}-{stamp:016x}.copy"
    index = _stored_index(file, stamp)
    if index is None:
        with taking_turns(folder, stamp):
            index = _stored_index(file, stamp)
            if index is None:
                for stale in folder.glob(f"{stem}-*.copy") if file.exists() else ():
                    stale.unlink()
                _write_index(file, stamp, _contents_of(path, copy))
                index = _stored_index(file, stamp)
    return Shard(path, stamp, index, copy, lease)


def _stored_index(file: Path, stamp: int) -> Any:
    # A missing or damaged index is made again.
    with suppress(OSError, pa.ArrowInvalid), pa.memory_map(str(file)) as mapped:
        index = pa.ipc.open_file(mapped).read_all()
        if int(index.schema.metadata[b"stamp"]) == stamp:
            return index
    return None


def _write_index(file: Path, stamp: int, contents: ShardContents) -> None:
    def texts(cells: Sequence[str]) -> Any:
        # JSON can hold half of a surrogate pair, which Arrow cannot.
        return pa.array([cell.encode("utf-8", "backslashreplace") for cell in cells], pa.large_string())

    columns = {"name": texts(contents.names), "place": pa.array(contents.places, pa.list_(pa.int64(), 2))}
    columns |= {_FIELD + title: texts(cells) for title, cells in sorted(contents.fields.items())}
    metadata = {
        "stamp": str(stamp),
        "left out": json.dumps(contents.left_out),
        "unread": json.dumps(sorted(contents.unread)),
    }
    index = pa.record_batch(columns, metadata=metadata)
    with writing_entry(file) as stream, pa.ipc.new_file(stream, index.schema) as writer:
        writer.write(index)


def _contents_of(path: Path, copy: Path) -> ShardContents:
    try:
        if not is_parquet(path):
            return read_tar(copy if _uncompressed_into(copy, path) else path)
        table = ParquetTable(path)
        if not table.image_titles:
            return ShardContents(left_out=[("", "a Parquet file with no column of images")])
        return parquet.read_parquet(table)
    except DamagedParquet as damage:
        return ShardContents(left_out=[("", f"a shard that is {damage.reason}")])
    except OSError as error:
        raise_if_system_fault(error, path)
        return ShardContents(left_out=[("", f"a shard that cannot be opened ({error.strerror})")])


def _uncompressed_into(copy: Path, path: Path) -> bool:
    """Uncompress a tar as far as it is whole, and return whether it was compressed."""
    with path.open("rb") as packed:
        try:
            archive = tarfile.open(fileobj=packed, mode="r:*")  # noqa: SIM115  # It holds only ``packed``.
        except DAMAGE:
            return False
        stream: Any = archive.fileobj
        if stream is packed:
            return False
        stream.seek(0)
        make_room(path.stat().st_size)
        with writing_entry(copy) as file:
            while block := _next_block(stream, path):
                file.write(block)
                check_limits(path, 0, file.tell())
    return True


def _next_block(stream: Any, path: Path) -> bytes:
    try:
        return stream.read1(_BYTES_COPIED_AT_ONCE)
    except (OSError, *DAMAGE) as error:
        raise_if_system_fault(error, path)
        return b""  # The copy then has no proper end, which is reported.
