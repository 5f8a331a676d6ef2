"""TIFF at full depth, with any number of bands. The axes come from the file's tags."""

import logging
import math
import struct
from typing import Any, BinaryIO

import numpy as np
import tifffile
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG

from fewsight.data.decoding.picture import (
    Picture,
    Unreadable,
    check_size,
    full_scale,
    over_white,
    to_picture,
)
from fewsight.data.decoding.pillow_images import from_pillow

_SILENCE = logging.NullHandler()
_ORIENTATION, _GDAL_NO_DATA = 274, 42113
_STACK_AXES = {"Z": "depth slices", "T": "time points"}
_PLAIN = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE)


def _silence_tifffile() -> None:
    """Its warnings about odd tags would print for every file; real faults raise, and become reasons."""
    logging.getLogger("tifffile").addHandler(_SILENCE)


def read_tiff(file: BinaryIO) -> Picture:
    _silence_tifffile()
    with tifffile.TiffFile(file) as tiff:
        series, notes = checked_series(tiff)
        page = series.keyframe
        height, width = page.imagelength, page.imagewidth
        bands = math.prod(series.shape) // max(1, height * width)
        check_size(height, width, bands)
        if not is_plain(page):
            if page.bitspersample > 8:
                raise Unreadable(f"{page.bitspersample}-bit {page.photometric.name} TIFF is not supported")
            file.seek(0)
            with Image.open(file, formats=["TIFF"]) as image:
                return from_pillow(image)
        values = _bands_last(series).reshape(height, width, bands)
        with np.errstate(over="ignore"):
            missing = None if (marker := declared_no_data(page)) is None else values == marker
        return _interpret(values, page, missing, notes).upright(page.tags.valueof(_ORIENTATION))


def _bands_last(series: Any) -> np.ndarray:
    values = series.asarray(maxworkers=1).reshape(series.shape)
    # A side of one pixel may have no axis.
    sides = [series.axes.index(axis) for axis in "YX" if axis in series.axes]
    return np.moveaxis(values, sides, range(len(sides)))


def checked_series(tiff: Any) -> tuple[Any, tuple[str, ...]]:
    """The file's one image, which is known to be whole and no stack, and notes on it."""
    _silence_tifffile()
    series, notes = _main_series(tiff)
    if not _is_complete(tiff, series):
        raise Unreadable("damaged or cut off (part of its pixel data is missing)")
    for axis, size in zip(series.axes, series.shape, strict=True):
        if size > 1 and axis not in "YXSC":
            raise _stack(size, _STACK_AXES.get(axis, "pages"))
    return series, notes


def _stack(count: int, what: str) -> Unreadable:
    return Unreadable(
        f"a stack of {count} {what}, which its tags do not call channels; save each as its own file, "
        "or save them as the bands of one image (with tifffile, set planarconfig)"
    )


def _main_series(tiff: Any) -> tuple[Any, tuple[str, ...]]:
    if not tiff.series:
        raise Unreadable("damaged or cut off (a TIFF with no image in it)")
    first, *others = tiff.series
    others = [other for other in others if not (other.keyframe.is_reduced or other.keyframe.is_mask)]
    if any(4 * other.size > first.size for other in others):
        raise _stack(len(tiff.pages), "pages")
    return first, ("smaller images in the same file are ignored",) if others else ()


def _is_complete(tiff: Any, series: Any) -> bool:
    """Decoders fill a short strip or a lost page in silence, or read only the channels that are left."""
    key = series.keyframe
    channels = (tiff.imagej_metadata or {}).get("channels", 1)
    if math.prod(series.shape) < channels * key.imagelength * key.imagewidth:
        return False
    if len(tiff.pages) == 1 and _has_lost_its_end(tiff):
        return False
    for page in series.pages:
        if page is None or not len(page.dataoffsets) == len(page.databytecounts) >= math.prod(key.chunked):
            return False
        ends = [start + length for start, length in zip(page.dataoffsets, page.databytecounts, strict=True)]
        if max(ends, default=0) > tiff.filehandle.size:
            return False
        # GDAL leaves out the blocks that hold no data, and gives them a length of 0.
        is_stored_whole = key.compression == COMPRESSION.NONE and all(page.databytecounts) and is_plain(key)
        if is_stored_whole and 8 * sum(page.databytecounts) < key.size * np.min(key.bitspersample):
            return False
    return True


def _has_lost_its_end(tiff: Any) -> bool:
    """Whether the only page has lost tags and points to another. OME names its channels at the end."""
    page, layout, file = tiff.pages.first, tiff.tiff, tiff.filehandle
    file.seek(page.offset)
    (tag_count,) = struct.unpack(layout.tagnoformat, file.read(layout.tagnosize))
    file.seek(page.offset + layout.tagnosize + tag_count * layout.tagsize)
    return len(page.tags) < tag_count and any(file.read(layout.offsetsize))


def is_plain(page: Any) -> bool:
    """Whether tifffile's values are grey levels, RGB or palette indices. Pillow converts the rest."""
    decoded_to_rgb = page.compression == COMPRESSION.JPEG and page.planarconfig == PLANARCONFIG.CONTIG
    return page.photometric in _PLAIN or (page.photometric == PHOTOMETRIC.YCBCR and decoded_to_rgb)


def declared_no_data(page: Any) -> float | None:
    try:
        return float(str(page.tags.valueof(_GDAL_NO_DATA)).replace(",", "."))
    except ValueError:
        return None


def plain_values(values: np.ndarray, page: Any) -> np.ndarray:
    """With any palette applied, black as the lowest value, and depths under 8 bits stretched to 8."""
    if page.photometric == PHOTOMETRIC.PALETTE and values.shape[2] == 1:
        # The standard asks for 16-bit palettes, but some programs write 8-bit ones.
        palette = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)
        return palette.astype(np.uint8)[values[..., 0].astype(np.intp)]
    white = 2**page.bitspersample - 1 if isinstance(page.bitspersample, int) else full_scale(values.dtype)
    if page.photometric == PHOTOMETRIC.MINISWHITE and values.dtype.kind in "bu":
        values = ~values if values.dtype == bool else (white - values).astype(values.dtype)
    if values.dtype == np.uint8 and white < 255:
        values = (values * (255 / white)).round().astype(np.uint8)
    return values * np.uint8(255) if values.dtype == bool else values


def _interpret(values: np.ndarray, page: Any, missing: np.ndarray | None, notes: tuple[str, ...]) -> Picture:
    values = plain_values(values, page)
    if page.extrasamples and page.extrasamples[-1] != EXTRASAMPLE.UNSPECIFIED:
        return _with_alpha(values, page.extrasamples[-1] == EXTRASAMPLE.ASSOCALPHA, missing, notes)
    return to_picture(values, notes, missing)


def _is_opaque(alpha: np.ndarray) -> np.ndarray:
    # GDAL writes 255 for opaque at any depth.
    return (alpha == full_scale(alpha.dtype)) | (alpha == 255)


def looks_like_mask(alpha: np.ndarray) -> bool:
    opaque = _is_opaque(alpha)
    return bool(opaque.any() and (opaque | (alpha == 0)).mean() > 0.5)


def _with_alpha(
    values: np.ndarray, premultiplied: bool, missing: np.ndarray | None, notes: tuple[str, ...]
) -> Picture:
    colour, alpha = values[..., :-1], values[..., -1:]
    missing_colour = np.zeros(alpha.shape, bool) if missing is None else missing[..., :-1]
    evenly_faded = alpha.dtype == np.uint8 and 0 < alpha.min() == alpha.max()
    if not (premultiplied or evenly_faded or looks_like_mask(alpha)):
        # GDAL and tifffile tag a fourth band as alpha by default, even when it is near infrared.
        note = "the last band is tagged as transparency but looks like a measurement, so it is kept as one"
        return to_picture(values, (*notes, note), missing)
    if values.itemsize > 1 and (_is_opaque(alpha) | (alpha == 0)).all():
        # Deep data seldom come near white, so white borders would take over the fitted range.
        return to_picture(colour, notes, missing_colour | (alpha == 0))
    colour, laid = over_white(colour, alpha, premultiplied)
    return to_picture(colour, notes + laid, missing_colour)
