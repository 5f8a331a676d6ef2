"""Choosing how the images of one source are read, and converting each to that form.

The bands, the background and the scale are chosen once for the whole source, so that the way in which one
image is stored never becomes a feature.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fewsight.core.config import Config
from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, notify
from fewsight.core.results import Skipped
from fewsight.data.band_names import common_names, positions
from fewsight.data.decoding.facts import HIDDEN_ON, Trait, having
from fewsight.data.decoding.picture import BACKGROUNDS, WHITE, Depth
from fewsight.data.io.decoded import DECODER_VERSION, DecodedImages
from fewsight.data.io.first_reading import decode_source
from fewsight.data.io.keyed_store import combined_keys, key_of
from fewsight.data.io.listing import Listing
from fewsight.data.transforms.resizing import conform
from fewsight.data.value_ranges import TWO_READINGS, ValueRange, gain_towards, kinds_of, scale_in_words

_LARGEST_SHARE_OF_STRAYS = 0.05
_FACTS_THAT_DECIDE_PIXELS = ("content_hash", "rendering", "orientation", "bands", "depth")


class Reading(Config):
    """What has to be known of a set to read other images like it."""

    background: int | None = None
    """The grey level under transparent pixels, or ``None`` if no image had any."""
    band_names: tuple[str, ...] = ()
    ranges: tuple[ValueRange, ...] = ()
    """One for each way in which its images are stored, the commonest first."""
    are_channels: bool = False
    """Whether there are several bands, which are not red, green and blue."""
    is_stacked: bool = False
    """Whether its images are each made of several files."""


@dataclass(frozen=True)
class Conversion:
    """The steps from the decoded images of one source to the pixels that a command gets."""

    applies_metadata: bool = True
    """Whether colour profiles, masks, scale and offset are applied. Models of version 0.1.0 have them off."""
    background: int | None = None
    band_names: tuple[str, ...] = ()
    """The bands to take, in this order. With none, each file's bands are taken as they lie."""
    gains: tuple[float, ...] = ()
    """A factor on nominal values, for each of the source's ranges."""


class UsableImages(NamedTuple):
    """The images of a source that can be used together, and how they are read on their own."""

    kinds: np.ndarray
    """For each row of the source, its place among the ranges of ``reading``, or -1 if it is left out."""
    reading: Reading
    reasons: dict[int, str]
    """Why each of the other rows is left out."""


@dataclass(frozen=True, eq=False)
class ListedImages:
    """The images of one listing. They are decoded when something first asks what they show."""

    name: str
    listing: Listing

    @cached_property
    def decoded(self) -> DecodedImages:
        """What decoding showed of each image."""
        return decode_source(self.listing.source)

    @cached_property
    def usable(self) -> UsableImages:
        """The images that share the commonest bands and a known scale."""
        decoded = self.decoded
        band_counts = decoded.facts["bands"]
        bands, has_common_bands = _common_bands(band_counts, having(decoded.facts, Trait.CHANNELS))
        reasons = dict(decoded.failures)
        for row in np.flatnonzero(~has_common_bands & (band_counts > 0)).tolist():
            own = counted(int(band_counts[row]), "band")
            reasons[row] = f"it has {own}, and most images here have {bands}"
        if not has_common_bands.any():
            return UsableImages(np.full(len(band_counts), -1, np.int8), Reading(), reasons)

        kinds, ranges, strays = self._value_ranges(np.flatnonzero(has_common_bands))
        rows = np.flatnonzero(kinds >= 0).tolist()
        namings = [decoded.band_names[naming] for naming in decoded.namings[rows].tolist()]
        reading = Reading(
            background=_best_background(decoded.facts[rows]),
            band_names=common_names(self.name, namings, [self.listing.paths[row] for row in rows]),
            ranges=ranges,
            are_channels=bands not in (1, 3)
            or bool(having(decoded.facts[rows], Trait.CHANNELS).mean() > 0.5),
        )
        return UsableImages(kinds, reading, reasons | strays)

    def skipped(self) -> list[Skipped]:
        """Return the images that are left out, with the reason for each."""
        paths = self.listing.paths
        return [Skipped(path=paths[row], reason=reason) for row, reason in self.usable.reasons.items()]

    def _value_ranges(self, rows: np.ndarray) -> tuple[np.ndarray, tuple[ValueRange, ...], dict[int, str]]:
        """Bring these images to the scale of the commonest kind.

        Returns:
            Each row's place among the ranges, or -1; the ranges; and the few rows whose scale cannot be told,
            with the reason.
        """
        facts = self.decoded.facts
        paths = self.listing.paths
        ids = kinds_of(facts[rows])
        usual_rows, *other_kinds = sorted(
            (rows[ids == each] for each in np.unique(ids)), key=len, reverse=True
        )
        usual = ValueRange.of(facts[usual_rows])
        kinds = np.full(len(facts), -1, np.int8)
        kinds[usual_rows] = 0
        ranges = [usual]
        strays: dict[int, str] = {}
        for members in other_kinds:
            values = ValueRange.of(facts[members])
            gain = gain_towards(values, usual, is_one_set=True)
            mix = (
                f"{self.name} mixes bit depths or scales: {values} in {counted(len(members), 'image')} (such "
                f"as {paths[members[0]]}), and {usual} in {usual.count:,} (such as {paths[usual_rows[0]]})."
            )
            if gain is not None:
                kinds[members] = len(ranges)
                ranges.append(values.model_copy(update={"gain": gain}))
                notify(
                    f"{mix} They are put on one scale, on which {scale_in_words(values, gain, usual)}.",
                    kind="images brought to the scale of the rest",
                    count=len(members),
                )
            elif len(members) <= _LARGEST_SHARE_OF_STRAYS * len(rows):
                reason = f"it is on another scale than most images here, which have {usual}"
                strays |= dict.fromkeys(members.tolist(), reason)
            else:
                raise FewsightError(f"{mix} {TWO_READINGS} Save them all in the same type and units.")
        return kinds, tuple(ranges), strays


def _common_bands(counts: np.ndarray, are_channels: np.ndarray) -> tuple[int, np.ndarray]:
    """Return the band count of most images, and which images have it. Grey and colour go together."""
    # Among three channels, a grey image is one that lacks two of them.
    is_colour = 2 * are_channels[counts == 3].sum() <= (counts == 3).sum()
    families = np.where(counts == 1, 3, counts) if is_colour else counts
    tally = Counter(families[counts > 0].tolist())
    family = max(tally, key=lambda bands: (tally[bands], bands), default=-1)
    is_member = families == family
    return int(counts[is_member].max(initial=0)), is_member


def _best_background(facts: np.ndarray) -> int | None:
    """Return the background that hides the fewest of these images, or ``None`` if none is transparent."""
    if not having(facts, Trait.TRANSPARENT).any():
        return None
    return min(BACKGROUNDS, key=lambda level: (having(facts, HIDDEN_ON[level]).sum(), level != WHITE))


@dataclass(frozen=True, eq=False)
class ConvertedImages:
    """The images of one listing, as they are read now. Rows are those of the listing."""

    listed: ListedImages
    imposed: Conversion | None = None
    """A conversion for a model or for another set, in place of the one that suits these images alone."""
    is_final: bool = False
    """True for arrays that were made from converted pixels, and must not be converted again."""

    @property
    def decoded(self) -> DecodedImages:
        """What decoding showed of each image."""
        return self.listed.decoded

    @property
    def reading(self) -> Reading:
        """The reading that was chosen for these images alone."""
        return self.listed.usable.reading

    @property
    def is_usable(self) -> np.ndarray:
        """[n] bool: which rows are not left out."""
        return self.listed.usable.kinds >= 0

    @cached_property
    def conversion(self) -> Conversion:
        """The conversion in force."""
        if self.imposed is not None:
            return self.imposed
        return Conversion(
            background=self.reading.background,
            band_names=self.reading.band_names,
            gains=tuple(values.gain for values in self.reading.ranges),
        )

    def converted(self, conversion: Conversion) -> "ConvertedImages":
        """Return these images under another conversion."""
        return self if conversion == self.conversion else replace(self, imposed=conversion)

    @cached_property
    def bands(self) -> int:
        """The number of bands after conversion. Grey among colour counts as colour."""
        return len(self.conversion.band_names) or int(self.decoded.facts["bands"][self.is_usable].max())

    @cached_property
    def stored_dtype(self) -> np.dtype:
        """The type that holds the values before any conversion."""
        is_eight_bit = (self.decoded.facts["stored_depth"][self.is_usable] == Depth.EIGHT).all()
        return np.dtype(np.uint8 if is_eight_bit else np.float32)

    @cached_property
    def dtype(self) -> np.dtype:
        """uint8 if every converted value is a whole number of 255ths, whatever type its file had."""
        gains = self.conversion.gains
        if not self.conversion.applies_metadata and set(gains) == {1}:
            return self.stored_dtype
        are_bytes = all(
            values.is_whole
            and 0 <= values.least <= values.peak <= 255
            and math.isclose(255 * gain, values.depth.unit)
            for values, gain in zip(self.reading.ranges, gains, strict=True)
        )
        has_gaps = having(self.decoded.facts, Trait.HAS_GAPS)[self.is_usable].any()
        return np.dtype(np.uint8 if are_bytes and not has_gaps else np.float32)

    @property
    def background(self) -> int:
        """The grey level under transparent pixels."""
        return WHITE if self.conversion.background is None else self.conversion.background

    @property
    def is_thread_safe(self) -> bool:
        """False if :meth:`pixels` may have to ask a user's data set again, which need not allow threads."""
        is_as_kept = self.conversion.applies_metadata and self.background == WHITE
        return self.decoded.is_cached or (is_as_kept and self.decoded.keeps_all)

    @cached_property
    def _band_orders(self) -> list[list[int] | None]:
        """The bands to take, by an image's naming. One without names is taken to be in its set's order."""
        wanted = self.conversion.band_names
        if not wanted:
            return [None] * len(self.decoded.band_names)
        usual = positions(wanted, self.reading.band_names)
        return [positions(wanted, names) or usual for names in self.decoded.band_names]

    def pixels(self, row: int, may_reduce: bool = False) -> np.ndarray:
        """Return [H, W, bands] as uint8, or as float32 in nominal units. Grey among colour has one band."""
        usable = self.listed.usable
        if row in usable.reasons:
            raise FewsightError(
                f"Cannot use {self.listed.listing.paths[row]}: {usable.reasons[row]}. Replace or remove it."
            )
        pixels = self.decoded.pixels(row, self.conversion.applies_metadata, self.background, may_reduce)
        band_order = self._band_orders[self.decoded.namings[row]]
        if band_order is not None and pixels.shape[2] > 1:
            pixels = pixels[..., band_order]
        gain = self.conversion.gains[usable.kinds[row]]
        if gain == 1:
            return pixels
        nominal = conform(pixels, pixels.shape[2], np.dtype(np.float32)) * np.float32(gain)
        return (nominal * 255).round().astype(np.uint8) if self.dtype == np.uint8 else nominal

    @cached_property
    def pixel_keys(self) -> np.ndarray:
        """[n] uint64 keys, each of which changes with anything that changes :meth:`pixels` for its row.

        Only the steps that touch an image count, so its key stays when other images join the set.
        """
        facts = self.decoded.facts
        gains = [(float(gain), str(self.dtype)) if gain != 1 else None for gain in self.conversion.gains]
        return combined_keys(
            self.decoded.keys,
            *(facts[name] for name in _FACTS_THAT_DECIDE_PIXELS),
            # The last is for the rows that are left out.
            _keys_of([*gains, "left out"])[self.listed.usable.kinds],
            _keys_of(self._band_orders)[self.decoded.namings],
            np.where(having(facts, Trait.TRANSPARENT), self.background, WHITE),
            self.conversion.applies_metadata,
            DECODER_VERSION,
        )


def _keys_of(steps: list) -> np.ndarray:
    return np.array([key_of(ascii(step).encode()) for step in steps], np.uint64)
