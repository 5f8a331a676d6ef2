"""Decoding every image of a source once, and keeping what later commands need of each.

Three keyed stores serve all data sets. One maps a file's stamp to the hash of its bytes, so that an
unchanged file is not read. The other two map that hash to the image's facts and to its pixels, so that a
file is decoded once wherever it lies and whatever it is called.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fewsight.core.errors import MachineFault
from fewsight.core.messages import launch_rank, launch_size
from fewsight.data.band_names import usable_names
from fewsight.data.decoding.facts import FACTS, Trait, facts_of
from fewsight.data.decoding.files import (
    NOT_AN_IMAGE,
    REDUCED_SIDE,
    quiet_decoders,
)
from fewsight.data.decoding.picture import Unreadable
from fewsight.data.io.cache import cache_is_off, taking_turns, version_folder
from fewsight.data.io.decoded import (
    NOT_KEPT,
    DecodedImages,
    decode_reduced,
    decode_row,
    decoder_version,
)
from fewsight.data.io.keyed_store import KeyedStore, MappedRecords, key_of, open_store, scratch_store
from fewsight.data.io.large_arrays import stacked
from fewsight.data.io.listing import CacheableSource, EncodedSource, ImageSource
from fewsight.data.io.parallel import map_rows
from fewsight.data.io.room import count_as_used, make_room, room

_LARGEST_KEPT_IMAGE = 2**18
_MOST_KEPT_BYTES = 2**32
_SHARE_OF_CACHE_FOR_PIXELS = 0.25
_BYTES_OF_AN_INDEX_ROW = 200
_ROWS_AT_ONCE = 2**16
_MOST_BYTES_KEPT_IN_MEMORY = 2**27
_PADDING = b"\0"
"""Follows kept pixels, so that even a single one is longer than ``NOT_KEPT``."""
_NO_TEXT: tuple[str, ...] = ()

_only_reduced: ContextVar[bool] = ContextVar("only_reduced", default=False)


@contextmanager
def only_reduced_jpegs(applies: bool = True) -> Iterator[None]:
    """Skip the whole decoding of the large JPEGs that are loaded in this block.

    A network gets the same pixels. But the images' sizes and content hashes are those of the reduced
    pictures, so this is for a command that does not look them up among a model's images.
    """
    token = _only_reduced.set(applies)
    try:
        yield
    finally:
        _only_reduced.reset(token)


def jpegs_are_only_reduced() -> bool:
    """Tell whether this code runs inside :func:`only_reduced_jpegs`."""
    return _only_reduced.get()


def decode_source(source: ImageSource) -> DecodedImages:
    """Decode those images of ``source`` that the cache does not know yet."""
    stamp_store_name = "keys by stamp"
    if _only_reduced.get() and isinstance(source, EncodedSource):
        source = source.reduced()
        stamp_store_name += ", reduced"
    if cache_is_off():
        return _decode_without_disk(source)
    if not isinstance(source, CacheableSource):
        return _decode_in_memory(source)
    stamps = source.stamps()
    _read_own_share(source, stamps, stamp_store_name)
    with _updating(source, stamps, stamp_store_name, key_of(stamps.tobytes())) as update:
        update.run(np.arange(len(source)))
        return update.gathered()


def _read_own_share(source: CacheableSource, stamps: np.ndarray, stamp_store_name: str) -> None:
    """Among several processes, decode a share of the images, and wait for those that are doing theirs."""
    if launch_size() == 1:
        return
    first_task = key_of(stamps.tobytes()) + 1
    with _updating(source, stamps, stamp_store_name, first_task + launch_rank()) as update:
        update.run(np.array_split(np.arange(len(source)), launch_size())[launch_rank()])
    for rank in range(launch_size()):
        with taking_turns(version_folder("images", "facts", decoder_version()), first_task + rank):
            pass


@contextmanager
def _updating(
    source: CacheableSource, stamps: np.ndarray, stamp_store_name: str, task: int
) -> Iterator["_CacheUpdate"]:
    version = decoder_version()
    with (
        taking_turns(version_folder("images", "facts", version), task),
        open_store("images", stamp_store_name, version) as stamp_store,
        open_store("images", "facts", version) as fact_store,
        open_store("images", "pixels", version) as pixel_store,
    ):
        yield _CacheUpdate(source, stamps, stamp_store, fact_store, pixel_store)


def _decode_in_memory(source: ImageSource) -> DecodedImages:
    """Fetch the images in order and keep them all, as a data set may augment at random."""
    failures = {}
    with scratch_store() as fact_store, scratch_store() as pixel_store, quiet_decoders():
        for row in map_rows("Reading", int, range(len(source)), threaded=False):
            try:
                records = _records_of(source, row, keeps_any_size=True)
            except Unreadable as reason:
                failures[row] = str(reason)
            else:
                fact_store.add(row, records.facts)
                pixel_store.add(row, records.pixels)
        rows = np.arange(len(source), dtype=np.uint64)
        return _gathered(source, None, fact_store.read(rows), pixel_store.read(rows), failures)


def _decode_without_disk(source: ImageSource) -> DecodedImages:
    """Keep the first images in memory. Any others are decoded again when their pixels are needed."""
    failures = {}
    facts = [b""] * len(source)
    pixels = [b""] * len(source)
    room = _MOST_BYTES_KEPT_IN_MEMORY
    with quiet_decoders():
        for row in range(len(source)):
            try:
                facts[row], kept = _records_of(source, row, keeps_any_size=True)
            except Unreadable as reason:
                failures[row] = str(reason)
            else:
                room -= len(kept)
                pixels[row] = kept if room >= 0 else NOT_KEPT
    return _gathered(source, None, MappedRecords.in_memory(facts), MappedRecords.in_memory(pixels), failures)


class _ImageRecords(NamedTuple):
    facts: bytes
    """One item of ``FACTS``, and then as JSON the image's notes and band names, if it has any."""
    pixels: bytes


def _records_of(source: ImageSource, row: int, keeps_any_size: bool = False) -> _ImageRecords:
    picture, result = decode_row(source, row)
    facts = facts_of(picture, result)
    pixels = result.pixels
    is_kept = keeps_any_size or pixels.nbytes <= _LARGEST_KEPT_IMAGE
    is_large = min(pixels.shape[:2]) >= REDUCED_SIDE
    if is_large and isinstance(source, EncodedSource) and source.is_reducible(row):
        is_kept = True
        if not source.is_reduced:
            facts["traits"] |= int(Trait.REDUCIBLE)
            pixels = decode_reduced(source, row)
    record = facts.tobytes()
    band_names = usable_names(picture.band_names)
    if result.notes or band_names:
        record += json.dumps([result.notes, band_names]).encode()
    return _ImageRecords(record, pixels.tobytes() + _PADDING if is_kept else NOT_KEPT)


def _gathered(
    source: ImageSource,
    keys: np.ndarray | None,
    fact_records: MappedRecords,
    kept: MappedRecords,
    failures: dict[int, str],
) -> DecodedImages:
    """Unpack the records of every readable image."""
    is_readable = np.ones(len(source), bool)
    is_readable[list(failures)] = False

    def facts_from(start: int) -> np.ndarray:
        is_own = is_readable[start : start + _ROWS_AT_ONCE]
        own = np.zeros(len(is_own), FACTS)
        own[is_own] = fact_records.take(start + np.flatnonzero(is_own), FACTS.itemsize).view(FACTS).ravel()
        return own

    facts = stacked(map(facts_from, range(0, len(source) or 1, _ROWS_AT_ONCE)), len(source), FACTS)

    notes = {}
    places = {_NO_TEXT: 0}
    namings = np.zeros(len(source), np.int64)
    for row in np.flatnonzero(is_readable & (fact_records.lengths > FACTS.itemsize)).tolist():
        own_notes, band_names = json.loads(fact_records.get(row)[FACTS.itemsize :].tobytes())
        if own_notes:
            notes[row] = tuple(own_notes)
        namings[row] = places.setdefault(tuple(band_names), len(places))
    return DecodedImages(
        source=source,
        is_cached=keys is not None,
        keys=np.zeros(len(source), np.uint64) if keys is None else keys,
        facts=facts,
        failures=failures,
        notes=notes,
        band_names=list(places),
        namings=namings,
        kept=kept,
    )


class _Examined(NamedTuple):
    key: int | None = None
    records: _ImageRecords | None = None
    """``None`` if the image is unreadable, or is in the cache already."""
    failure: str | None = None
    is_stamp_true: bool = False
    """Whether the file still had its stamp after it was read."""


class _CacheUpdate:
    """Finds the key of every image of a source, and adds to the stores what they lack.

    A failure is never stored, as it may have been the system's.
    """

    def __init__(
        self,
        source: CacheableSource,
        stamps: np.ndarray,
        stamp_store: KeyedStore,
        fact_store: KeyedStore,
        pixel_store: KeyedStore,
    ) -> None:
        self._source = source
        self._stamps = stamps
        self._stamp_store = stamp_store
        self._fact_store = fact_store
        self._pixel_store = pixel_store
        self._has_key = stamp_store.has(stamps)
        self.keys = np.zeros(len(stamps), np.uint64)
        self.keys[self._has_key] = stamp_store.read_arrays(stamps).take(np.flatnonzero(self._has_key))
        self.failures: dict[int, str] = {}

    def run(self, rows: np.ndarray) -> None:
        """Of these rows, hash the files that are new or changed, and decode those whose bytes are new."""
        is_known = self._has_key & self._fact_store.has(self.keys) & self._pixel_store.has(self.keys)
        rows = rows[~is_known[rows]]
        if not len(rows):
            return
        # Nothing works without the facts, so they are stored even if there is no room.
        make_room(len(rows) * _BYTES_OF_AN_INDEX_ROW)
        kept_before = self._pixel_store.size()
        share = _SHARE_OF_CACHE_FOR_PIXELS * (room() + kept_before) - kept_before
        room_for_pixels = min(_MOST_KEPT_BYTES, share) / launch_size()
        kept_bytes = 0
        with quiet_decoders():
            for row, found in zip(map(int, rows), map_rows("Reading", self._examine, rows), strict=True):
                if found.failure is not None:
                    self.failures[row] = found.failure
                if found.key is None:
                    continue
                self.keys[row] = found.key
                if found.records is not None:
                    pixels = found.records.pixels
                    if kept_bytes + len(pixels) > room_for_pixels:
                        pixels = NOT_KEPT
                    kept_bytes += len(pixels)
                    self._pixel_store.add(found.key, pixels)
                    self._fact_store.add(found.key, found.records.facts)
                if found.is_stamp_true:
                    self._stamp_store.add_arrays(self._stamps[row : row + 1], self.keys[row : row + 1])
            self._check_failures([row for row in self.failures if not self._has_key[row]])
        count_as_used(kept_bytes)

    def gathered(self) -> DecodedImages:
        """Return what the stores hold of the source, once every row has been run."""
        facts = self._fact_store.read(self.keys)
        decoded = _gathered(self._source, self.keys, facts, self._pixel_store.read(self.keys), self.failures)
        return replace(decoded, leases=(self._stamp_store.lease, self._fact_store.lease))

    def _examine(self, row: int) -> _Examined:
        try:
            key = int(self.keys[row]) if self._has_key[row] else self._source.key(row)
        except Unreadable as reason:
            return _Examined(failure=str(reason))
        records = None
        failure = None
        if key not in self._fact_store or key not in self._pixel_store:
            try:
                records = _records_of(self._source, row)
            except Unreadable as reason:
                failure = str(reason)
        is_stamp_true = self._source.stamp(row) == int(self._stamps[row])
        # Otherwise the pixels of the new bytes could be stored under the key of the old ones.
        if not is_stamp_true and not self._still_has_key(row, key):
            raise _changed_while_read()
        return _Examined(key, records, failure, is_stamp_true)

    def _still_has_key(self, row: int, key: int) -> bool:
        with suppress(Unreadable):
            return self._source.key(row) == key
        return False

    def _check_failures(self, rows: Sequence[int]) -> None:
        """Stop if a file that failed has changed since, or can be read now. It must not be left out then."""
        for row in rows:
            if self.failures[row] == NOT_AN_IMAGE:
                continue
            if self._source.stamp(row) != int(self._stamps[row]):
                raise _changed_while_read()
            with suppress(Unreadable):
                decode_row(self._source, row)
                raise _changed_while_read()


def _changed_while_read() -> MachineFault:
    return MachineFault(
        "Some images changed or were away while they were read, as on a network drive that lost its "
        "connection. Repeat the command."
    )
