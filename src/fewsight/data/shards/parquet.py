"""The images of a Parquet file. They can only be read a row group at a time."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from fewsight.data.decoding.picture import Unreadable
from fewsight.data.shards.contents import ShardContents
from fewsight.data.tables.parquet import DamagedParquet, ParquetTable, is_stored_image

_MOST_BYTES_HELD = 2**26


def read_parquet(table: ParquetTable) -> ShardContents:
    """List the rows of a file that has images, without reading those. Rows are named by their numbers."""
    image_title, *further = table.image_titles
    titles = [title for title in table.titles if title not in (*table.image_titles, table.features_title)]
    has_names = is_stored_image(table.schema.field(image_title).type)
    contents = ShardContents(
        unread={f"the column '{each}'" for each in (*further, table.features_title) if each}
    )
    start = 0
    with table.opened() as file:
        for group, count in enumerate(table.rows_by_group):
            try:
                cells = table.group_texts(file, group, [*titles, *[f"{image_title}.path"] * has_names])
            except DamagedParquet as damage:
                contents.left_out += [(str(start + row), damage.reason) for row in range(count)]
            else:
                files = cells.pop(image_title, [""] * count)
                for row in range(count):
                    name = f"{start + row}/{files[row].rpartition('/')[2]}".removesuffix("/")
                    contents.add(name, (group, row), {title: own[row] for title, own in cells.items()})
            start += count
    return contents


def images_in_group(table: ParquetTable, group: int) -> Any:
    """Return the images' bytes in one row group, as an Arrow array. Raise ``Unreadable`` if it is damaged."""
    title = table.image_titles[0]
    try:
        with table.opened() as file:
            column = file.read_row_group(group, [title], use_threads=False)[title]
    except DamagedParquet as damage:
        raise Unreadable(f"its row group is {damage.reason}") from None
    if is_stored_image(column.type):
        column = column.flatten()[column.type.get_field_index("bytes")]
    return column.cast(pa.large_binary()).combine_chunks()


def write_copy(table: ParquetTable, file: IO[bytes]) -> None:
    """Write the images' bytes as Arrow, with a batch for each row group. A damaged group's is empty."""
    schema = pa.schema({"image": pa.large_binary()})
    with pa.ipc.new_file(file, schema) as writer:
        for group in range(len(table.rows_by_group)):
            try:
                images = images_in_group(table, group)
            except Unreadable:
                images = []
            writer.write(pa.record_batch([images], schema))


def images_in_copy(copy: Path, group: int) -> Any:
    """Map one row group of what :func:`write_copy` wrote."""
    with pa.memory_map(str(copy)) as file:
        return pa.ipc.open_file(file).get_batch(group)["image"]


class RecentGroups:
    """The row groups that were read last, so that each is read once for all its rows and threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._groups: OrderedDict[object, Any] = OrderedDict()
        self._bytes = 0

    def get(self, key: object, read: Callable[[], Any]) -> Any:
        """Return the group of this key, which ``read`` gives."""
        with self._lock:
            if key not in self._groups:
                self._groups[key] = read()
                self._bytes += self._groups[key].nbytes
            self._groups.move_to_end(key)
            # Threads work on both sides of the border between two groups.
            while self._bytes > _MOST_BYTES_HELD and len(self._groups) > 2:
                self._bytes -= self._groups.popitem(last=False)[1].nbytes
            return self._groups[key]


def recent_groups() -> RecentGroups:
    """Return this process's own, as a forked one may have inherited a lock that is held."""
    return _recent_groups_of(os.getpid())


@cache
def _recent_groups_of(process: int) -> RecentGroups:
    return RecentGroups()
