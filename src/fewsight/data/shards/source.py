"""The images of several shards, as one source."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fewsight.core.messages import notify, progress
from fewsight.data.decoding.files import is_reducible, read_bytes, read_reduced
from fewsight.data.decoding.picture import Picture
from fewsight.data.decoding.projection import Projection
from fewsight.data.io.file_names import as_unicode
from fewsight.data.io.keyed_store import key_of
from fewsight.data.io.listing import stamp_of
from fewsight.data.io.room import LIMIT_VARIABLE, lack_of_room, make_room
from fewsight.data.shards.shard import INDEX_VERSION, Shard, own_share_first


@dataclass(frozen=True, eq=False)
class Shards:
    """Images that are decoded from their bytes in a shard, just as they would be from files."""

    root: Path
    """The folder that the images' paths start from."""
    shards: Sequence[Shard]
    places: np.ndarray
    """[n, 2] int32: the shard of each image, and its row there."""
    z: Projection | None = None
    is_reduced: bool = False

    def __len__(self) -> int:
        return len(self.places)

    def whole_name(self, row: int) -> str:
        """Return the path by which a table names an image: its shard's, and then its name there."""
        shard, place = self._locate(row)
        return f"{as_unicode(shard.path.as_posix())}/{shard.names[place].as_py()}"

    def encoded(self, row: int) -> bytes:
        shard, place = self._locate(row)
        return shard.content(place)

    def reduced(self) -> "Shards":
        return replace(self, is_reduced=True)

    def is_reducible(self, row: int) -> bool:
        return is_reducible(self.encoded(row))

    def decode(self, row: int) -> Picture:
        content = self.encoded(row)
        if self.is_reduced and is_reducible(content):
            return read_reduced(content)
        return read_bytes(content, self.z)

    def key(self, row: int) -> int:
        content = self.encoded(row)
        how = ascii((self.z, self.is_reduced and is_reducible(content)))
        return key_of(hashlib.sha256(content).digest() + how.encode())

    def stamp(self, row: int) -> int:
        shard, place = self._locate(row)
        return (self._first_stamp(stamp_of(str(shard.path))) + place) % 2**64

    def stamps(self) -> np.ndarray:
        firsts = np.array([self._first_stamp(shard.stamp) for shard in self.shards], np.uint64)
        return firsts[self.places[:, 0]] + self.places[:, 1].astype(np.uint64)

    def is_untouched(self, row: int) -> bool:
        shard, _ = self._locate(row)
        return stamp_of(str(shard.path)) == shard.stamp

    def _first_stamp(self, of_file: int) -> int:
        return key_of(ascii((of_file, self.z, INDEX_VERSION)).encode())

    def _locate(self, row: int) -> tuple[Shard, int]:
        shard, place = self.places[row].tolist()
        return self.shards[shard], place

    def allow_any_order(self) -> None:
        """Copy the images of Parquet files as they are encoded, where the cache has room."""
        lacking = [shard for shard in self.shards if len(shard) and shard.table and not shard.copy.exists()]
        if not lacking:
            return
        size = sum(sum(shard.table.bytes_by_group) for shard in lacking if shard.table)
        if not make_room(size):
            notify(
                f"A copy of the Parquet files' encoded images {lack_of_room(size)}. Without it, each image "
                f"that is taken out of order costs its whole row group. If that is slow, raise "
                f"{LIMIT_VARIABLE}, or use tar shards.",
                kind="Parquet read out of order",
            )
            return
        with progress("Copying encoded images", len(lacking)) as advance:
            for place in own_share_first(len(lacking)):
                lacking[place].copy_images()
                advance(1)
