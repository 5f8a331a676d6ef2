"""Records under 64-bit keys, in a pair of files that only ever grow.

``data`` holds the records one after another, and ``index`` says where each lies. Records reach the disk
before their index entries do, so a kill or a full disk loses only work. Nothing is ever overwritten, so a
memory map stays true whatever other commands add, and also after the cache has been cleared.
"""

import hashlib
import io
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from fewsight.data.io.cache import Lease, locked, private_opener, scratch_file, version_folder, writing_cache
from fewsight.data.io.large_arrays import release_pages

_INDEX_ENTRY = np.dtype([("key", "<u8"), ("offset", "<i8"), ("length", "<i8")])
_LAYOUT_KEY = 0
"""The record that gives the type and shape of a store's arrays."""
_MOST_PENDING_BYTES = 2**23
_MOST_PENDING_SECONDS = 10


def key_of(content: bytes) -> int:
    """Return a 64-bit hash of ``content``."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


def mixed(values: np.ndarray) -> np.ndarray:
    """Apply SplitMix64's finaliser, a bijection in which every input bit affects every output bit."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def combined_keys(first: np.ndarray, *others: np.ndarray | int) -> np.ndarray:
    """Return [n] uint64 keys, each of which depends on its row of every column. A number counts for all."""
    keys = mixed(first.astype(np.uint64))
    for column in others:
        keys = mixed(keys ^ np.asarray(column, dtype=np.uint64))
    return keys


@dataclass(frozen=True, eq=False)
class MappedRecords:
    """The records under some keys, in the keys' order. One that is absent has the length 0."""

    data: np.ndarray
    """The bytes of the whole store, as a read-only memory map."""
    offsets: np.ndarray
    lengths: np.ndarray
    lease: Lease | None = None
    """Keeps the store from being deleted for room, which would free nothing while it is mapped."""

    @classmethod
    def in_memory(cls, records: Sequence[bytes]) -> "MappedRecords":
        """Return records that lie in no store."""
        lengths = np.array([len(record) for record in records], np.int64)
        return cls(np.frombuffer(b"".join(records), np.uint8), lengths.cumsum() - lengths, lengths)

    def get(self, row: int) -> np.ndarray:
        """Return the bytes of one record, without copying them."""
        start = self.offsets[row]
        return self.data[start : start + self.lengths[row]]

    def take(self, rows: Sequence[int] | np.ndarray, length: int) -> np.ndarray:
        """Return a copy of the first ``length`` bytes of each of these records, as [B, length]."""
        positions = np.asarray(rows, dtype=np.int64)
        if not len(positions) or not length:
            return np.zeros((len(positions), length), np.uint8)
        if self.lengths[positions].min() < length:
            raise KeyError("A record was read that had not been added.")
        windows = np.ndarray((len(self.data) - length + 1, length), np.uint8, self.data, strides=(1, 1))
        return windows[self.offsets[positions]]

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy only these records to another process, as the store may hold those of many data sets."""
        data = np.concatenate([self.data[:0], *map(self.get, range(len(self.offsets)))])
        return MappedRecords, (data, self.lengths.cumsum() - self.lengths, self.lengths)


@dataclass(frozen=True, eq=False)
class MappedArrays:
    """Arrays of one type and shape, which stay on disk until they are taken."""

    records: MappedRecords
    shape: tuple[int, ...]
    """The shape of one array."""
    dtype: np.dtype

    def take(self, rows: Sequence[int] | np.ndarray) -> np.ndarray:
        """Return these arrays as a new one of [B, *shape]."""
        length = int(np.prod(self.shape)) * self.dtype.itemsize
        return self.records.take(rows, length).view(self.dtype).reshape(len(rows), *self.shape)

    def release_pages(self) -> None:
        """Stop counting what has been taken as this process's memory."""
        release_pages(self.records.data)


class KeyedStore:
    """An open store, for one thread. A key must decide its record, as records are never replaced."""

    def __init__(self, index: IO[bytes], data: IO[bytes], folder: Path | None) -> None:
        """Take over the open files. Those in a ``folder`` are shared, and its lock must be held now."""
        self._index = index
        self._data = data
        self._folder = folder
        self.lease = None if folder is None else Lease.shared(folder)
        self._entry_count = 0
        self._entries = np.zeros(0, _INDEX_ENTRY)
        self._keys = np.zeros(0, np.uint64)
        self._unsorted = [self._read_new_entries()]
        self._added_by_others: set[int] = set()
        self._has_layout = False
        self._pending: dict[int, bytes] = {}
        self._pending_bytes = 0
        self._flushed_at = time.monotonic()
        self._sort_entries()

    def has(self, keys: np.ndarray) -> np.ndarray:
        """Return [n] bool: which keys had a record when the store was opened or last read."""
        return self._find(keys)["length"] > 0

    def __contains__(self, key: int) -> bool:
        """Do as :meth:`has` for one key. Other threads may ask this while records are being added."""
        wanted = np.uint64(key)
        position = self._keys.searchsorted(wanted)
        return bool(position < len(self._keys) and self._keys[position] == wanted)

    def missing(self, keys: np.ndarray) -> np.ndarray:
        """Return the sorted positions of the keys that have no record, with each distinct key once."""
        absent = np.flatnonzero(~self.has(keys))
        return np.sort(absent[np.unique(keys[absent], return_index=True)[1]])

    def add(self, key: int, record: bytes) -> None:
        """Add a record of at least one byte. It reaches the disk with the next few."""
        self._pending.setdefault(key, record)
        self._pending_bytes += len(record)
        is_overdue = time.monotonic() - self._flushed_at > _MOST_PENDING_SECONDS
        if is_overdue or self._pending_bytes > _MOST_PENDING_BYTES:
            self.flush()

    def add_arrays(self, keys: np.ndarray, arrays: np.ndarray) -> None:
        """Add one row of ``arrays`` [B, ...] for each key. All in a store must have one type and shape."""
        if not self._has_layout:
            self._has_layout = True
            layout = io.BytesIO()
            np.save(layout, arrays[:0])
            self.add(_LAYOUT_KEY, layout.getvalue())
        for key, array in zip(keys.tolist(), arrays, strict=True):
            self.add(key, array.tobytes())

    def read(self, keys: np.ndarray) -> MappedRecords:
        """Map the records of these keys. The map outlives the store."""
        self.flush()
        self._sort_entries()
        entries = self._find(keys)
        end = int((entries["offset"] + entries["length"]).max(initial=0))
        with writing_cache():
            data = np.asarray(np.memmap(self._data, mode="r", shape=end)) if end else np.zeros(0, np.uint8)
        return MappedRecords(data, entries["offset"].copy(), entries["length"].copy(), self.lease)

    def read_arrays(self, keys: np.ndarray) -> MappedArrays:
        """Map the arrays that :meth:`add_arrays` stored under these keys."""
        layout = self.read(np.array([_LAYOUT_KEY], np.uint64)).get(0)
        empty = np.load(io.BytesIO(layout.tobytes())) if len(layout) else np.zeros(0, np.float32)
        return MappedArrays(self.read(keys), empty.shape[1:], empty.dtype)

    def flush(self) -> None:
        """Write the records that are still in memory."""
        pending = self._pending
        self._pending = {}
        self._pending_bytes = 0
        keys = np.fromiter(pending, np.uint64)
        new_keys = keys[~self.has(keys)].tolist()
        if new_keys:
            with writing_cache(), self._lock():
                self._unsorted.append(self._read_new_entries())
                self._added_by_others.update(self._unsorted[-1]["key"].tolist())
                self._append({key: pending[key] for key in new_keys if key not in self._added_by_others})
                self._unsorted.append(self._read_new_entries())
        self._flushed_at = time.monotonic()

    def size(self) -> int:
        """Return the bytes of the records that it had when it was opened or last read."""
        return int(self._entries["length"].sum())

    def is_cut_off(self) -> bool:
        """Tell whether the index names bytes that the data file does not have."""
        ends = self._entries["offset"] + self._entries["length"]
        return int(ends.max(initial=0)) > self._data.seek(0, os.SEEK_END)

    def _lock(self) -> AbstractContextManager[None]:
        return nullcontext() if self._folder is None else locked(self._folder)

    def _append(self, records: dict[int, bytes]) -> None:
        # The files are written, not mapped: a full disk then raises an error instead of killing the process.
        start = self._data.seek(0, os.SEEK_END)
        try:
            _write_all(self._data, b"".join(records.values()))
            if self._folder is not None:
                os.fsync(self._data.fileno())
        except OSError:
            with suppress(OSError):
                self._data.truncate(start)
            raise
        entries = np.zeros(len(records), _INDEX_ENTRY)
        entries["key"] = np.fromiter(records, np.uint64)
        entries["length"] = [len(record) for record in records.values()]
        entries["offset"] = start + entries["length"].cumsum() - entries["length"]
        # A kill may have left part of an entry at the end, which these replace.
        self._index.seek(self._entry_count * _INDEX_ENTRY.itemsize)
        _write_all(self._index, entries.tobytes())

    def _read_new_entries(self) -> np.ndarray:
        self._index.seek(self._entry_count * _INDEX_ENTRY.itemsize)
        content = self._index.read()
        entries = np.frombuffer(content, _INDEX_ENTRY, len(content) // _INDEX_ENTRY.itemsize)
        self._entry_count += len(entries)
        # After a power cut, a file may end in zeros.
        return entries[entries["length"] > 0]

    def _sort_entries(self) -> None:
        if self._unsorted:
            entries = np.concatenate([self._entries, *self._unsorted])
            self._entries = entries[np.argsort(entries["key"])]
            self._keys = self._entries["key"].copy()
            self._unsorted = []

    def _find(self, keys: np.ndarray) -> np.ndarray:
        """Return the index entry of each key, or zeros."""
        if not len(self._keys):
            return np.zeros(len(keys), _INDEX_ENTRY)
        entries = self._entries[self._keys.searchsorted(keys).clip(max=len(self._keys) - 1)]
        entries[entries["key"] != keys] = 0
        return entries


def _write_all(file: IO[bytes], content: bytes) -> None:
    """Write to an unbuffered file, which may take only a part at each call."""
    rest = memoryview(content)
    while len(rest):
        rest = rest[file.write(rest) :]


@contextmanager
def open_store(section: str, name: str, version: str = "") -> Iterator[KeyedStore]:
    """Open the store called ``name`` in a section of the cache. Its other versions are deleted.

    Raises ``MachineFault`` if the cache cannot be written. What was added is kept even if the block fails.
    """
    folder = version_folder(section, name, version)
    paths = (folder / "index", folder / "data")
    with ExitStack() as files:

        def opened() -> KeyedStore:
            index, data = (files.enter_context(open(path, "r+b", 0, opener=private_opener)) for path in paths)
            return KeyedStore(index, data, folder)

        with locked(folder):
            store = opened()
            if store.is_cut_off():
                files.close()
                for path in paths:
                    path.unlink()
                store = opened()
        try:
            yield store
        finally:
            store.flush()


@contextmanager
def scratch_store() -> Iterator[KeyedStore]:
    """Open an empty store in nameless files, which last as long as any map of them."""
    with scratch_file(buffering=0) as index, scratch_file(buffering=0) as data:
        yield KeyedStore(index, data, None)
