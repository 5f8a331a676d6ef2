"""What the values of one image show of how it was stored. The choices for a whole set are made from these."""

from enum import IntFlag, auto

import numpy as np

from fewsight.data.decoding.picture import Depth, Picture
from fewsight.data.decoding.transparency import BACKGROUNDS, is_hidden

_VALUES_SAMPLED = 4096


class Trait(IntFlag):
    FLOAT_PIXELS = auto()
    """Its rendered pixels are float32. Those of an 8-bit image are if it has no data in places."""
    CORRECTED = auto()
    """A profile, a mask, or a scale and offset changed its stored values."""
    CALIBRATED = auto()
    HAS_GAPS = auto()
    WHOLE_NUMBERS = auto()
    WIDENED = auto()
    """Its 16-bit values are those of fewer bits, multiplied to fill the range."""
    TRANSPARENT = auto()
    HIDDEN_ON_WHITE = auto()
    HIDDEN_ON_BLACK = auto()
    HIDDEN_ON_GREY = auto()


HIDDEN_ON = {level: Trait[f"HIDDEN_ON_{name.upper()}"] for level, name in BACKGROUNDS.items()}


def having(facts: np.ndarray, trait: Trait) -> np.ndarray:
    """[n] bool, for rows of a survey's facts."""
    return (facts["traits"] & int(trait)) != 0


def traits_of(picture: Picture, result: Picture) -> int:
    """``result`` is ``picture`` rendered."""
    traits = Trait.WHOLE_NUMBERS if result.pixels.dtype == np.uint8 else _traits_of_floats(result)
    layers = picture.layers
    if result.pixels is not picture.pixels:
        traits |= Trait.CORRECTED
    if layers is not None and layers.calibration is not None:
        traits |= Trait.CALIBRATED
    if layers is not None and layers.alpha is not None and layers.masked is None:
        traits |= Trait.TRANSPARENT
        for level, hidden in HIDDEN_ON.items():
            if is_hidden(layers, level):
                traits |= hidden
    return int(traits)


def _traits_of_floats(picture: Picture) -> Trait:
    traits = Trait.FLOAT_PIXELS
    values = picture.pixels.ravel()
    is_gap = np.isnan(values)
    if is_gap.any():
        traits |= Trait.HAS_GAPS
        values = values[~is_gap]
    if picture.depth != Depth.FLOAT or (values == values.round()).all():
        traits |= Trait.WHOLE_NUMBERS
    if picture.depth == Depth.SIXTEEN:
        stored = (values[:: 1 + len(values) // _VALUES_SAMPLED] * picture.depth.unit).round()
        if not (stored % 16).any() or not (stored % 257).any():
            traits |= Trait.WIDENED
    return traits


def extremes_of(picture: Picture) -> tuple[float, float]:
    """The least and the greatest value, in the units of its file."""
    if picture.pixels.dtype == np.uint8:
        return float(picture.pixels.min()), float(picture.pixels.max())
    least = float(np.nanmin(picture.pixels)) * picture.depth.unit
    peak = float(np.nanmax(picture.pixels)) * picture.depth.unit
    return (least, peak) if picture.depth == Depth.FLOAT else (round(least), round(peak))
