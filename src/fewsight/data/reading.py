"""Reading one set of images as another was read, such as a model's training images.

The background, the order of bands and the scale are stored with a model as a ``Reading``.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar, cast

from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify
from fewsight.data.band_names import positions
from fewsight.data.conversion import Conversion, ConvertedImages, Reading
from fewsight.data.dataset import Dataset
from fewsight.data.decoding.facts import HIDDEN_ON, having
from fewsight.data.decoding.picture import BACKGROUNDS
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.value_ranges import TWO_READINGS, ValueRange, gain_towards, scale_in_words

SetT = TypeVar("SetT", bound=Dataset)

THE_MODEL = "the model's training data"


def reading_of(images: ImageDataset) -> Reading:
    """Return the record of how these images are being read."""
    conversions = [part.conversion for part in images.parts]
    ranges = [
        values.model_copy(update={"gain": gain})
        for part in images.parts
        for values, gain in zip(part.reading.ranges, part.conversion.gains, strict=True)
    ]
    return Reading(
        background=next((each.background for each in conversions if each.background is not None), None),
        band_names=next((each.band_names for each in conversions if each.band_names), ()),
        ranges=tuple(dict.fromkeys(ranges)),
        are_channels=images.are_channels,
        is_stacked=bool(images.levels.sample),
    )


def read_like(images: ImageDataset, reading: Reading, whose: str = THE_MODEL) -> ImageDataset:
    """Return these images on the background, in the band order and on the scale that ``reading`` records.

    It rests on the whole of each set as it was loaded, so a subset is read as the whole would be.
    """
    conversions = {part: _conversion(images.name, part, reading, whose) for part in _convertible(images)}
    return _converted(images, conversions)


def read_as_stored(images: ImageDataset, low: float, high: float, assumed: ValueRange) -> ImageDataset:
    """Return these images for a model of version 0.1.0, which applied no profile, mask, scale or band name.

    Only values far outside its nominal range, ``low`` to ``high``, are brought to the ``assumed`` scale.
    """
    conversions = {}
    for part in _convertible(images):
        gains = []
        for values in part.reading.ranges:
            is_kept = values.is_calibrated or not is_far_outside(values, 1, low, high)
            gains.append(1.0 if is_kept else _gain(images.name, values, [assumed], THE_MODEL))
        conversions[part] = Conversion(applies_metadata=False, gains=tuple(gains))
    return _converted(images, conversions)


def is_far_outside(values: ValueRange, gain: float, low: float, high: float) -> bool:
    """Tell whether a model whose range is ``low`` to ``high`` would see these images as black or white."""
    factor = gain / values.depth.unit
    span = high - low
    return values.peak * factor < low + 0.07 * span or values.usual_peak * factor > high + 2 * span


def on_one_scale(joined: ImageDataset, first: ImageDataset) -> ImageDataset:
    """Return ``joined``, which starts with the parts of ``first``, with the other parts read like those."""
    reading = reading_of(first)
    applies_metadata = first.parts[0].conversion.applies_metadata
    conversions = {}
    for part in _convertible(joined):
        if part not in first.parts:
            conversion = _conversion(joined.name, part, reading, first.name)
            conversions[part] = replace(conversion, applies_metadata=applies_metadata)
    return _converted(joined, conversions)


def read_like_the_first(sets: Sequence[SetT]) -> list[SetT]:
    """Read alike the sets that one command uses, such as DATA and its test set. Features stay as they are."""
    first = sets[0]
    if not isinstance(first, ImageDataset):
        return list(sets)
    reading = reading_of(first)
    others = [
        cast(SetT, read_like(each, reading, first.name)) if isinstance(each, ImageDataset) else each
        for each in sets[1:]
    ]
    return [first, *others]


def as_edited_copies(copies: ImageDataset) -> ImageDataset:
    """Mark arrays that were made from the pixels of a set, and so are in its form already."""
    return replace(copies, parts=tuple(replace(part, is_final=True) for part in copies.parts))


def _convertible(images: ImageDataset) -> list[ConvertedImages]:
    return [part for part in images.parts if not part.is_final]


def _converted(images: ImageDataset, conversions: dict[ConvertedImages, Conversion]) -> ImageDataset:
    parts = tuple(part.converted(conversions.get(part, part.conversion)) for part in images.parts)
    if parts == images.parts:
        return images
    has_other_bands = any(new.bands != old.bands for new, old in zip(parts, images.parts, strict=True))
    return replace(images, parts=parts, wanted_bands=None if has_other_bands else images.wanted_bands)


def _conversion(name: str, part: ConvertedImages, reading: Reading, whose: str) -> Conversion:
    own = part.reading
    gain = _gain(name, own.ranges[0], reading.ranges, whose) if reading.ranges else 1.0
    return Conversion(
        background=_background(name, part, reading, whose),
        band_names=_band_names(name, own, reading, whose),
        gains=tuple(gain * values.gain for values in own.ranges),
    )


def _gain(name: str, values: ValueRange, known: Sequence[ValueRange], whose: str) -> float:
    for same in known:
        if same.model_copy(update={"gain": values.gain}) == values:
            return same.gain
    for other in sorted(known, key=lambda other: other.depth != values.depth):
        gain = gain_towards(values, other)
        if gain is None:
            continue
        if gain != other.gain or values.depth != other.depth:
            notify(
                f"{name} has {values}, and {whose} {other}. They are put on one scale, on which "
                f"{scale_in_words(values, gain, other)}.",
                kind="values brought to one scale",
            )
        return gain
    raise FewsightError(
        f"{name} has {values}, and {whose} {known[0]}. {TWO_READINGS} Save both in the same type and units."
    )


def _background(name: str, part: ConvertedImages, reading: Reading, whose: str) -> int | None:
    own = part.reading.background
    if own is None or reading.background is None or own == reading.background:
        return own
    hidden = int(having(part.decoded.facts, HIDDEN_ON[reading.background]).sum())
    warning = f" The shapes in {hidden:,} of them hardly show on it." if hidden else ""
    notify(
        f"Transparent images in {name} are laid on {BACKGROUNDS[reading.background]} instead, as in "
        f"{whose}.{warning}",
        kind="transparent images laid on the training background",
    )
    return reading.background


def _band_names(name: str, own: Reading, reading: Reading, whose: str) -> tuple[str, ...]:
    if not own.band_names or not reading.band_names:
        return own.band_names
    places = positions(reading.band_names, own.band_names)
    if places is None:
        raise FewsightError(
            f"{name} has the bands {', '.join(own.band_names)}, and {whose} "
            f"{', '.join(reading.band_names)}. Give images with those bands or, if they are the same bands, "
            "give them the same names."
        )
    if places == list(range(len(own.band_names))):
        return own.band_names
    notify(
        f"The bands of {name} are matched by name to those of {whose}: {', '.join(reading.band_names)}.",
        kind="bands matched by name",
    )
    return reading.band_names
