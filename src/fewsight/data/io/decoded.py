"""What is known of a source's images once they have been decoded, and getting their pixels again."""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np
import PIL

from fewsight.core.errors import FewsightError
from fewsight.data.decoding.facts import Trait
from fewsight.data.decoding.files import (
    as_unreadable,
    read_reduced,
    readable_formats,
    reduced_size,
)
from fewsight.data.decoding.picture import WHITE, Picture, Unreadable
from fewsight.data.decoding.rendering import content_hash, rendered, rendering_hash
from fewsight.data.io.cache import Lease
from fewsight.data.io.keyed_store import MappedRecords
from fewsight.data.io.listing import EncodedSource, ImageSource, InShards

DECODER_VERSION = 10
"""Raise it when the same file would give other pixels, facts or notes."""
NOT_KEPT = b"-"
"""Stands for the pixels of a large image, so that they are not taken for lost."""


def decoder_version() -> str:
    """Return a text that changes with anything in this installation that could change decoded pixels."""
    return repr((DECODER_VERSION, PIL.__version__, readable_formats()))


@dataclass(frozen=True, eq=False)
class DecodedImages:
    """What decoding showed of each image of a source."""

    source: ImageSource
    is_cached: bool
    """False if nothing of the images outlasts the command, as when they were handed over in memory."""
    keys: np.ndarray
    """[n] uint64 hashes of the bytes that the images were decoded from, or zeros if they have none."""
    facts: np.ndarray
    """[n] of ``FACTS``. An unreadable image has no bands."""
    failures: dict[int, str]
    """Why each unreadable row is so."""
    notes: dict[int, tuple[str, ...]]
    """What was assumed in reading a row, if anything was."""
    band_names: list[tuple[str, ...]]
    """The distinct ways in which the images name their bands. The first is not to name them."""
    namings: np.ndarray
    """[n] each image's place in ``band_names``."""
    kept: MappedRecords
    """The pixels of small images and of reduced JPEGs, which are quicker to read back than to decode."""
    leases: tuple[Lease | None, ...] = ()
    """They keep the facts from being deleted for room while the images are in use."""

    @property
    def keeps_all(self) -> bool:
        """Whether no image has to be decoded again for its pixels."""
        return not (self.kept.lengths == len(NOT_KEPT)).any()

    def pixels(
        self, row: int, applies_metadata: bool = True, background: int = WHITE, may_reduce: bool = False
    ) -> np.ndarray:
        """Return [H, W, bands] in the file's own band order and units. The array may be read-only."""
        facts = self.facts[row]
        traits = int(facts["traits"])
        if traits & Trait.REDUCIBLE:
            if may_reduce and applies_metadata:
                return self._reduced_pixels(row)
            differs_from_kept = True
        elif applies_metadata:
            differs_from_kept = background != WHITE and bool(traits & Trait.TRANSPARENT)
        else:
            differs_from_kept = bool(traits & Trait.CORRECTED)
        if self.kept.lengths[row] > len(NOT_KEPT) and not differs_from_kept:
            shape = (int(facts["height"]), int(facts["width"]), int(facts["bands"]))
            dtype = np.float32 if traits & Trait.FLOAT_PIXELS else np.uint8
            return np.frombuffer(self.kept.get(row), dtype, math.prod(shape)).reshape(shape)
        with suppress(Unreadable):
            picture, result = decode_row(self.source, row)
            # A data set in memory may augment at random, so its images are allowed to change.
            is_trusted = not self.is_cached or self._is_in_untouched_shard(row)
            if is_trusted or _is_unchanged(picture, result, facts):
                if not applies_metadata:
                    return picture.pixels
                return result.pixels if background == WHITE else rendered(picture, background).pixels
        raise _changed_since_read()

    @cached_property
    def _is_in_shards(self) -> bool:
        return isinstance(self.source, InShards)

    def _is_in_untouched_shard(self, row: int) -> bool:
        """Tell that an image is unchanged without hashing its pixels, which streaming would feel."""
        return self._is_in_shards and cast(InShards, self.source).is_untouched(row)

    def _reduced_pixels(self, row: int) -> np.ndarray:
        facts = self.facts[row]
        shape = (*reduced_size(int(facts["height"]), int(facts["width"])), int(facts["bands"]))
        if self.kept.lengths[row] > len(NOT_KEPT):
            return np.frombuffer(self.kept.get(row), np.uint8, math.prod(shape)).reshape(shape)
        source = cast(EncodedSource, self.source)
        with suppress(Unreadable):
            pixels = decode_reduced(source, row)
            if not self.is_cached or source.key(row) == int(self.keys[row]):
                return pixels
        raise _changed_since_read()


def _changed_since_read() -> FewsightError:
    return FewsightError("An image changed or went away while fewsight was running. Repeat the command.")


def _is_unchanged(picture: Picture, result: Picture, facts: np.void) -> bool:
    return (
        picture.orientation == facts["orientation"]
        and content_hash(picture) == int(facts["content_hash"])
        and rendering_hash(picture, result) == int(facts["rendering"])
    )


def decode_row(source: ImageSource, row: int) -> tuple[Picture, Picture]:
    """Return an image as it is stored, and as it is rendered."""
    picture = source.decode(row)
    with as_unreadable():
        return picture, rendered(picture)


def decode_reduced(source: EncodedSource, row: int) -> np.ndarray:
    picture = read_reduced(source.encoded(row))
    with as_unreadable():
        return rendered(picture).pixels
