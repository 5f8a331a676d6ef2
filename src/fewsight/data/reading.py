"""How the files of a set become pixels, so that the way in which one is stored never becomes a feature.

The choices are made once for a set, and are stored with a model that is fitted on it. Other images are then
read as the model's were.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar, cast

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify
from fewsight.data.band_names import positions
from fewsight.data.conversion import Conversion, Reading
from fewsight.data.dataset import Dataset
from fewsight.data.decoding.transparency import BACKGROUNDS, WHITE
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.io.store import Shelf
from fewsight.data.traits import HIDDEN_ON, Trait, having
from fewsight.data.value_ranges import ValueRange, gain_towards

SetT = TypeVar("SetT", bound=Dataset)

THE_MODEL = "the model's training data"


def reading_of(images: ImageDataset) -> Reading:
    """How these images are being read."""
    conversions = [shelf.conversion for shelf in images.shelves]
    ranges = [
        values.model_copy(update={"gain": gain})
        for shelf in images.shelves
        for values, gain in zip(shelf.reading.ranges, shelf.conversion.gains, strict=True)
    ]
    return Reading(
        background=next((each.background for each in conversions if each.background is not None), None),
        band_names=next((each.band_names for each in conversions if each.band_names), ()),
        ranges=tuple(dict.fromkeys(ranges)),
    )


def read_like(images: ImageDataset, reading: Reading, whose: str = THE_MODEL) -> ImageDataset:
    """These images on the background, in the band order and on the scale that ``reading`` records.

    It rests on the whole of each set as it was loaded, so a subset is read as the whole would be.
    """
    return _converted(images, {shelf: _conversion(images, shelf, reading, whose) for shelf in _open(images)})


def read_as_stored(images: ImageDataset, low: float, high: float, assumed: ValueRange) -> ImageDataset:
    """These images for a model of version 0.1.0, which applied no profile, mask, scale, offset or band name.

    Only values far outside its nominal range, ``low`` to ``high``, are brought to the ``assumed`` scale.
    """
    conversions = {}
    for shelf in _open(images):
        gains = []
        for values in shelf.reading.ranges:
            is_kept = values.is_calibrated or not is_far_outside(values, 1, low, high)
            gains.append(1.0 if is_kept else _gain(images.name, values, [assumed], THE_MODEL))
        conversions[shelf] = Conversion(applies_metadata=False, gains=tuple(gains))
    return _converted(images, conversions)


def is_far_outside(values: ValueRange, gain: float, low: float, high: float) -> bool:
    """Whether a model whose range is ``low`` to ``high`` would see these images nearly black or white."""
    factor = gain / values.depth.unit
    span = high - low
    return values.peak * factor < low + 0.07 * span or values.usual_peak * factor > high + 2 * span


def on_one_scale(joined: ImageDataset, first: ImageDataset) -> ImageDataset:
    """``joined`` starts with the shelves of ``first``. The others are read as those are."""
    reading = reading_of(first)
    conversions = {}
    for shelf in _open(joined):
        if shelf not in first.shelves:
            conversion = _conversion(joined, shelf, reading, first.name)
            applies_metadata = first.shelves[0].conversion.applies_metadata
            conversions[shelf] = replace(conversion, applies_metadata=applies_metadata)
    return _converted(joined, conversions)


def read_like_the_first(sets: Sequence[SetT]) -> list[SetT]:
    """Sets that one command uses together, such as DATA and its test set. Features stay as they are."""
    first = sets[0]
    if not isinstance(first, ImageDataset):
        return list(sets)
    reading = reading_of(first)
    return [first] + [
        cast(SetT, read_like(each, reading, first.name)) if isinstance(each, ImageDataset) else each
        for each in sets[1:]
    ]


def as_edited_copies(copies: ImageDataset) -> ImageDataset:
    """Mark arrays that were made from the pixels of a set, and so are in its form already."""
    return replace(copies, shelves=tuple(replace(shelf, is_final=True) for shelf in copies.shelves))


def _open(images: ImageDataset) -> list[Shelf]:
    return [shelf for shelf in images.shelves if not shelf.is_final]


def _converted(images: ImageDataset, conversions: dict[Shelf, Conversion]) -> ImageDataset:
    shelves = tuple(shelf.converted(conversions.get(shelf, shelf.conversion)) for shelf in images.shelves)
    if shelves == images.shelves:
        return images
    has_other_bands = any(new.bands != old.bands for new, old in zip(shelves, images.shelves, strict=True))
    return replace(
        images,
        shelves=shelves,
        bands=max(shelf.bands for shelf in shelves) if has_other_bands else images.bands,
        dtype=np.result_type(*(shelf.dtype for shelf in shelves)),
    )


def _conversion(images: ImageDataset, shelf: Shelf, reading: Reading, whose: str) -> Conversion:
    own = shelf.reading
    gain = _gain(images.name, own.ranges[0], reading.ranges, whose) if reading.ranges else 1.0
    return Conversion(
        background=_background(images.name, shelf, reading, whose),
        band_names=_band_names(images.name, own, reading, whose),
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


TWO_READINGS = (
    "Either the values mean the same and the images are that much brighter or darker, or one kind was "
    "rescaled, as when it is exported for display; the values do not show which, or by how much."
)


def scale_in_words(values: ValueRange, gain: float, other: ValueRange) -> str:
    white = values.whites[0] if values.whites else 1
    equal = white / values.depth.unit * gain / other.gain * other.depth.unit
    return f"{white:g} in the first equals {equal:g} in the second"


def _background(name: str, shelf: Shelf, reading: Reading, whose: str) -> int | None:
    own = shelf.reading.background
    if own is None or reading.background is None or own == reading.background:
        return own
    hidden = int(having(shelf.survey.facts, HIDDEN_ON[reading.background]).sum())
    warning = f" The shapes in {hidden:,} of them hardly show on it." if hidden else ""
    notify(
        f"Transparent images in {name} are laid on {BACKGROUNDS[reading.background]} instead, as in "
        f"{whose}.{warning}",
        kind="transparent images laid on the training background",
    )
    return reading.background


def best_background(facts: np.ndarray) -> int | None:
    """The background that hides the fewest of these images, or ``None`` if none is transparent."""
    if not having(facts, Trait.TRANSPARENT).any():
        return None
    return min(BACKGROUNDS, key=lambda level: (having(facts, HIDDEN_ON[level]).sum(), level != WHITE))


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
