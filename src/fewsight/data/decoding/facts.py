"""The facts that are recorded of each decoded image. The choices for a whole set are made from these."""

import zlib
from enum import IntFlag, auto
from functools import lru_cache

import numpy as np

from fewsight.data.decoding.picture import BACKGROUNDS, Depth, Picture, is_hidden
from fewsight.data.decoding.rendering import content_hash, rendering_hash
from fewsight.data.transforms.resizing import LUMA

_VALUES_SAMPLED = 4096
_FREQUENCIES = 16
_MOST_SAMPLES_ALONG_A_SIDE = 256
_LARGEST_UNTHREADED_PRODUCT = 2**18
"""In multiply-adds. Above it OpenBLAS wakes its threads, which takes far longer than decoding the image."""
SIGNATURE_BYTES = _FREQUENCIES**2 // 8

FACTS = np.dtype(
    [
        ("height", "i4"),
        ("width", "i4"),
        ("bands", "i4"),
        ("depth", "u1"),
        ("stored_depth", "u1"),  # The depth before any scale and offset made floats of the values.
        ("orientation", "u1"),
        ("content_hash", "u8"),
        ("rendering", "u8"),  # A hash of whatever else decides the pixels.
        ("traits", "u2"),
        ("least", "f4"),  # In the units of the file, as is the peak.
        ("peak", "f4"),
        ("signature", "u1", SIGNATURE_BYTES),
        ("taken", "f8"),
        ("camera", "u4"),  # A hash of its make, model and serial number.
        ("is_dicom", "?"),
        ("patient", "u8"),  # As in ``Shown``, and so are the next two.
        ("name", "u8"),
        ("study", "u8"),
    ]
)


class Trait(IntFlag):
    """What the values of one image show of how it was stored."""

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
    REDUCIBLE = auto()
    """It is a large JPEG, and any pixels that are kept of it are those of its reduced decoding."""
    CHANNELS = auto()
    """Its bands are known not to be red, green and blue."""
    KNOWN_WHITE = auto()
    """The greatest value of its type is sure to be white."""


HIDDEN_ON = {level: Trait[f"HIDDEN_ON_{name.upper()}"] for level, name in BACKGROUNDS.items()}


def having(facts: np.ndarray, trait: Trait) -> np.ndarray:
    """Return [n] bool: which of these ``FACTS`` have the trait."""
    return (facts["traits"] & int(trait)) != 0


def facts_of(picture: Picture, result: Picture) -> np.ndarray:
    """Return one item of ``FACTS`` for an image as it is stored, and the ``result`` of rendering it."""
    facts = (
        *result.pixels.shape,
        result.depth,
        picture.depth,
        picture.orientation,
        content_hash(picture),
        rendering_hash(picture, result),
        int(_traits_of(picture, result)),
        *_extremes_of(result),
        _signature_of(result.pixels),
        picture.taken,
        zlib.crc32(picture.camera.encode()),
        picture.shown is not None,
        *(picture.shown or (0, 0, 0)),
    )
    return np.array(facts, FACTS)


def _traits_of(picture: Picture, result: Picture) -> Trait:
    traits = Trait.WHOLE_NUMBERS if result.pixels.dtype == np.uint8 else _traits_of_floats(result)
    layers = picture.layers
    if picture.are_channels:
        traits |= Trait.CHANNELS
    if result.pixels is not picture.pixels:
        traits |= Trait.CORRECTED
    if layers is not None and layers.calibration is not None:
        traits |= Trait.CALIBRATED
    if layers is not None and layers.has_known_white:
        traits |= Trait.KNOWN_WHITE
    if layers is not None and layers.alpha is not None and layers.masked is None:
        traits |= Trait.TRANSPARENT
        for level, hidden in HIDDEN_ON.items():
            if is_hidden(layers, level):
                traits |= hidden
    return traits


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


def _extremes_of(picture: Picture) -> tuple[float, float]:
    """Return the least and the greatest value, in the units of the file."""
    if picture.pixels.dtype == np.uint8:
        return float(picture.pixels.min()), float(picture.pixels.max())
    least = float(np.nanmin(picture.pixels)) * picture.depth.unit
    peak = float(np.nanmax(picture.pixels)) * picture.depth.unit
    return (least, peak) if picture.depth == Depth.FLOAT else (round(least), round(peak))


def _signature_of(pixels: np.ndarray) -> np.ndarray:
    """Return a perceptual hash: the signs of 16 x 16 low-frequency DCT coefficients of the brightness.

    A resized, recompressed or brightened copy differs in few bits, and another picture in about half.
    """
    row_step = 1 + (pixels.shape[0] - 1) // _MOST_SAMPLES_ALONG_A_SIDE
    column_step = 1 + (pixels.shape[1] - 1) // _MOST_SAMPLES_ALONG_A_SIDE
    values = pixels[row_step // 2 :: row_step, column_step // 2 :: column_step].astype(np.float32, order="C")
    height, width, bands = values.shape
    if bands == 3:
        # JPEG keeps the luma, and is careless of the colours.
        values *= LUMA
    if pixels.dtype != np.uint8:
        is_gap = np.isnan(values)
        if is_gap.any():
            values[is_gap] = 0 if is_gap.all() else values[~is_gap].mean()
    lines, across = values.reshape(height, -1), _cosines(width, bands).T
    step = max(1, _LARGEST_UNTHREADED_PRODUCT // across.size)
    narrowed = np.concatenate([lines[top : top + step] @ across for top in range(0, height, step)])
    return np.packbits(_cosines(height, 1) @ narrowed > 0)


@lru_cache(maxsize=256)
def _cosines(length: int, repeats: int) -> np.ndarray:
    """Return the DCT's basis for frequencies 1 to 16, as [16, length * repeats]."""
    centres = (np.arange(length) + 0.5) / length
    basis = np.cos(np.pi * np.arange(1, _FREQUENCIES + 1)[:, None] * centres)
    return basis.repeat(repeats, axis=1).astype(np.float32)
