"""``Preprocessing`` as ONNX nodes: from the numbers in a file to a network's input.

Until they are scaled to 0..1, values are in *levels*: nominal values times 255, so that bytes stay whole.
"""

import numpy as np
from numpy.typing import ArrayLike

from fewsight.data.decoding.picture import LARGEST_MEASUREMENT, USUAL_NO_DATA
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.data.transforms.resizing import LUMA
from fewsight.encoders.preprocessing import Preprocessing
from fewsight.encoders.runtime.symbols import Symbol
from fewsight.encoders.training_files import RawForm
from fewsight.predictor.export.resizing_graph import resamplings, resized_bytes, resized_floats
from fewsight.predictor.export.window_graph import cut_into_windows


def preprocessed(image: Symbol, form: RawForm, preprocessing: Preprocessing) -> Symbol:
    """Return the network's input [B, channels, h, w] for raw pixels [B, H, W, bands].

    With windows it is [B, windows, channels, h, w].
    """
    levels, missing = _levels(image.apply("Transpose", perm=[0, 3, 1, 2]).cast(np.float32), form)
    scaling = preprocessing.scaling
    if preprocessing.fit == "windows":
        unit = _to_unit(levels if missing is None else levels.replaced(missing, np.nan), form, scaling)
        standardised = (unit - _by_band(preprocessing.mean)) / _by_band(preprocessing.std)
        return cut_into_windows(standardised, preprocessing.size, len(preprocessing.mean))
    crop = preprocessing.crop if preprocessing.processor is None else preprocessing.processor.crop
    rows, columns = resamplings(levels, preprocessing.size, preprocessing.fit, crop)
    if crop is not None:
        picture = _picture(levels, missing, form, preprocessing)
        unit = resized_bytes(picture, rows, columns, crop) / 255
    elif not form.is_eight_bit:
        unit = _to_unit(resized_floats(levels, missing, rows, columns), form, scaling)
    else:
        resized = resized_bytes(levels, rows, columns, None)
        if missing is not None:
            # Only an image that has gaps is read as floats.
            has_gaps = missing.cast(np.float32).indexed("ReduceMax", [1, 2, 3]) > 0
            resized = resized.replaced(has_gaps, resized_floats(levels, missing, rows, columns))
        unit = _to_unit(resized, form, scaling)
    # This also gives grey images their three channels.
    return (unit - _by_band(preprocessing.mean)) / _by_band(preprocessing.std)


def _by_band(values: ArrayLike) -> np.ndarray:
    return np.array(values, np.float64).reshape(-1, 1, 1)


def _levels(raw: Symbol, form: RawForm) -> tuple[Symbol, Symbol | None]:
    """Return the bands that the encoder reads, and where they have no data if that can be."""
    missing = _missing(raw, form)
    levels = raw
    if not np.allclose(_by_band(form.scale) * 255, 1, rtol=1e-9, atol=0) or any(form.offset):
        levels = raw * (_by_band(form.scale) * 255) + _by_band(form.offset) * 255
        levels = levels.apply("Round") if form.is_eight_bit else levels
    if form.band_order is None:
        return levels, missing
    return (
        levels.indexed("Gather", form.band_order, axis=1),
        missing and missing.indexed("Gather", form.band_order, axis=1),
    )


def _missing(raw: Symbol, form: RawForm) -> Symbol | None:
    missing = None
    if any(marker is not None for marker in form.no_data):
        markers = [np.nan if marker is None else marker for marker in form.no_data]
        missing = raw.apply("Equal", _by_band(markers), dtype=bool)
        if form.type == "uint8":
            # With so few levels, a pixel has no data only if all its bands say so.
            missing = missing & (missing.cast(np.float32).indexed("ReduceMin", [1]) > 0)
    if np.dtype(form.type).kind == "u":
        return missing
    is_marked = ~(raw.apply("Abs") < LARGEST_MEASUREMENT)
    for marker in USUAL_NO_DATA:
        is_marked = is_marked | raw.apply("Equal", marker, dtype=bool)
    return is_marked if missing is None else is_marked | missing


def _to_unit(levels: Symbol, form: RawForm, scaling: PixelScaling) -> Symbol:
    """Do as ``PixelScaling.to_unit``, after turning colour grey for a model of grey images."""
    if scaling.bands == 1 and form.bands == 3:
        levels = (levels * _by_band(LUMA)).indexed("ReduceSum", [1])
        levels = levels.apply("Round") if form.is_eight_bit else levels
    unit = (levels / 255 - _by_band(scaling.low)) / _by_band(np.subtract(scaling.high, scaling.low))
    return unit.replaced(unit.apply("IsNaN", dtype=bool), _by_band(scaling.mean)).apply("Clip", 0, 1)


def _picture(levels: Symbol, missing: Symbol | None, form: RawForm, preprocessing: Preprocessing) -> Symbol:
    """Return the whole numbers in 0..255 that a pretrained model's own resizing is given."""
    scaling = preprocessing.scaling
    if missing is not None:
        levels = levels.replaced(missing, np.nan)
    is_as_it_should_be = form.is_eight_bit and missing is None and scaling.is_identity
    if not is_as_it_should_be or scaling.bands < form.bands:
        levels = (_to_unit(levels, form, scaling) * 255).apply("Round")
    if preprocessing.bands is not None:
        return levels.indexed("Gather", preprocessing.bands if form.bands > 1 else [0], axis=1)
    if preprocessing.processor is not None and scaling.bands not in (1, 3):
        return levels.indexed("ReduceMean", [1]).apply("Round")
    return levels
