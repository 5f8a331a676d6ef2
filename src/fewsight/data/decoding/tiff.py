"""TIFF at full depth, with any number of bands. The axes come from the file's tags."""

import logging
import math
import struct
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO
from xml.etree import ElementTree

import numpy as np
import tifffile
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG

from fewsight.data.band_names import are_colours
from fewsight.data.decoding.gdal_metadata import (
    NO_DATA_TAG,
    BandMetadata,
    band_metadata,
    described,
    mask_page,
    mask_sidecar,
    metadata_sidecar,
)
from fewsight.data.decoding.picture import Layers, Picture, Unreadable, check_size, flattened, full_scale
from fewsight.data.decoding.pillow_images import from_pillow
from fewsight.data.decoding.projection import Projection, projected, projection_note

_SILENCE = logging.NullHandler()
_ORIENTATION = 274
_ICC_PROFILE = 34675
_STACK_AXES = {"Z": "depth slices", "T": "time points"}
_PLAIN = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE)


def _silence_tifffile() -> None:
    """Hide its warnings about odd tags, which would print for every file. Real faults still raise."""
    logging.getLogger("tifffile").addHandler(_SILENCE)


def read_tiff(file: BinaryIO, path: str | None, z: Projection | None = None) -> Picture:
    """Decode an open TIFF, with its metadata and mask. Any sidecars lie beside ``path``."""
    _silence_tifffile()
    with tifffile.TiffFile(file) as tiff:
        # Pages that the tags do not explain may as well be channels or times, so only --z makes them depths.
        series, notes = checked_series(tiff, depth_axes="Z" if z is None else "ZQI")
        page = series.keyframe
        height, width = page.imagelength, page.imagewidth
        check_size(height, width, math.prod(series.shape) // max(1, height * width))
        if is_plain(page):
            values = _bands_last(series)
            others = [axis for axis in series.axes if axis not in "YX"]
            for place, axis in enumerate(others, values.ndim - len(others)):
                if axis not in "SC" and values.shape[place] > 1:
                    values = np.expand_dims(projected(values, place, z), place)
                    notes += (projection_note(z),)
            values = values.reshape(height, width, -1)
            picture = _interpret(values, page, notes).upright(page.tags.valueof(_ORIENTATION))
        elif page.bitspersample > 8:
            raise Unreadable(f"{page.bitspersample}-bit {page.photometric.name} TIFF is not supported")
        else:
            file.seek(0)
            with Image.open(file, formats=["TIFF"]) as image:
                picture = from_pillow(image)
        picture = _with_metadata(picture, tiff, page, path)
        return replace(
            picture, are_channels=holds_channels(page, picture.pixels.shape[2], picture.band_names)
        )


def tiff_header(file: BinaryIO) -> tuple[int, bool]:
    """Return the bands of an open TIFF's first page, and whether it is deep or georeferenced."""
    _silence_tifffile()
    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first
        return page.samplesperpixel, bool(np.max(page.bitspersample) > 8 or page.is_geotiff)


def holds_channels(page: Any, bands: int, names: Sequence[str]) -> bool:
    """Tell whether the tags show that an image's bands are not red, green and blue."""
    if bands == 1 or are_colours(names):
        return False
    if bands != 3 or page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE):
        return True
    if page.photometric != PHOTOMETRIC.RGB or _ICC_PROFILE in page.tags:
        return False
    # tifffile calls any array of three planes RGB. A camera or scanner interleaves its colours.
    return page.planarconfig == PLANARCONFIG.SEPARATE and page.dtype.itemsize > 1


def tiff_metadata(tiff: Any, page: Any, bands: int, path: str | Path | None) -> BandMetadata:
    """Return what GDAL's tags, its sidecar file and OME's description say about the bands."""
    # The metadata of a palette image are about its indices, not about the colours that they stand for.
    is_indexed = page.photometric == PHOTOMETRIC.PALETTE
    sidecar = None if path is None else metadata_sidecar(path)
    metadata = band_metadata(bands) if is_indexed else band_metadata(bands, page, sidecar)
    if any(metadata.names):
        return metadata
    channels = _ome_channels(tiff)
    return replace(metadata, names=channels) if len(channels) == bands else metadata


def _with_metadata(picture: Picture, tiff: Any, page: Any, path: str | None) -> Picture:
    metadata = tiff_metadata(tiff, page, picture.pixels.shape[2], path)
    internal = mask_page(tiff, page)
    if internal is not None:
        return described(picture, metadata, _mask_of(internal, tiff))
    external = None if path is None else mask_sidecar(path)
    return described(picture, metadata, None if external is None else read_mask(external))


def read_mask(path: Path) -> np.ndarray:
    """Return [H, W, 1 or bands], true where a ``.msk`` file says that there is no data."""
    _silence_tifffile()
    with tifffile.TiffFile(path) as tiff:
        return _mask_of(tiff.pages.first, tiff)


def _mask_of(page: Any, tiff: Any) -> np.ndarray:
    check_size(page.imagelength, page.imagewidth, page.samplesperpixel)
    if max(np.add(page.dataoffsets, page.databytecounts)) > tiff.filehandle.size:
        raise Unreadable("damaged or cut off (part of its mask is missing)")
    return _bands_last(page).reshape(page.imagelength, page.imagewidth, -1) == 0


def _ome_channels(tiff: Any) -> tuple[str, ...]:
    if tiff.is_ome:
        with suppress(ElementTree.ParseError):
            channels = ElementTree.fromstring(tiff.ome_metadata).findall("{*}Image[1]/{*}Pixels/{*}Channel")
            return tuple(channel.get("Name", "") for channel in channels)
    return ()


def _bands_last(series: Any) -> np.ndarray:
    values = series.asarray(maxworkers=1).reshape(series.shape)
    # A side of one pixel may have no axis.
    sides = [series.axes.index(axis) for axis in "YX" if axis in series.axes]
    return np.moveaxis(values, sides, range(len(sides)))


def checked_series(tiff: Any, depth_axes: str = "") -> tuple[Any, tuple[str, ...]]:
    """Return the file's one image and notes on it. Refuse one that is cut off, or is a stack.

    It may be a stack along one of ``depth_axes``, which are in tifffile's letters.
    """
    _silence_tifffile()
    series, notes = _main_series(tiff)
    if not _is_complete(tiff, series):
        raise Unreadable("damaged or cut off (part of its pixel data is missing)")
    sizes = zip(series.axes, series.shape, strict=True)
    stacked = [(axis, size) for axis, size in sizes if size > 1 and axis not in "YXSC"]
    for axis, size in sorted(stacked, key=lambda pair: pair[0] == "Z"):
        if len(stacked) > 1 or axis not in depth_axes or not is_plain(series.keyframe):
            may_be_depths = depth_axes == "Z" and axis in "QI" and len(stacked) == 1
            raise _stack(size, _STACK_AXES.get(axis, "pages"), may_be_depths)
    return series, notes


def _stack(count: int, what: str, may_be_depths: bool = False) -> Unreadable:
    as_depths = "if they are depths, give --z max; or " if may_be_depths else ""
    return Unreadable(
        f"a stack of {count} {what}, which its tags do not call channels; {as_depths}save each as its own "
        "file, or save them as the bands of one image (with tifffile, set planarconfig)"
    )


def _main_series(tiff: Any) -> tuple[Any, tuple[str, ...]]:
    if not tiff.series:
        raise Unreadable("damaged or cut off (a TIFF with no image in it)")
    first, *others = tiff.series
    others = [other for other in others if not (other.keyframe.is_reduced or other.keyframe.is_mask)]
    if any(4 * other.size > first.size for other in others):
        raise _stack(len(tiff.pages), "pages")
    notes = ("smaller images in the same file are ignored",) if others else ()
    return first, notes


def _is_complete(tiff: Any, series: Any) -> bool:
    """Tell whether all pixel data are there. Decoders would fill a short strip or a lost page in silence."""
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
    """Tell whether the only page has lost tags and points to another. OME names its channels at the end."""
    page = tiff.pages.first
    layout = tiff.tiff
    file = tiff.filehandle
    file.seek(page.offset)
    (tag_count,) = struct.unpack(layout.tagnoformat, file.read(layout.tagnosize))
    file.seek(page.offset + layout.tagnosize + tag_count * layout.tagsize)
    return len(page.tags) < tag_count and any(file.read(layout.offsetsize))


def is_plain(page: Any) -> bool:
    """Tell whether tifffile's values are grey levels, RGB or palette indices. Pillow converts the rest."""
    decoded_to_rgb = page.compression == COMPRESSION.JPEG and page.planarconfig == PLANARCONFIG.CONTIG
    return page.photometric in _PLAIN or (page.photometric == PHOTOMETRIC.YCBCR and decoded_to_rgb)


def declared_no_data(page: Any) -> float | None:
    """Return the value that GDAL's tag marks as no data, if there is one."""
    try:
        return float(str(page.tags.valueof(NO_DATA_TAG)).replace(",", "."))
    except ValueError:
        return None


def plain_values(values: np.ndarray, page: Any) -> np.ndarray:
    """Apply any palette, make black the lowest value, and stretch depths under 8 bits to 8."""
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


def _interpret(values: np.ndarray, page: Any, notes: tuple[str, ...]) -> Picture:
    marker = declared_no_data(page)
    with np.errstate(over="ignore"):
        missing = None if marker is None else values == marker
    profile = page.tags.valueof(_ICC_PROFILE)
    layers = Layers(
        plain_values(values, page), missing=missing, profile=profile if isinstance(profile, bytes) else None
    )
    if page.extrasamples and page.extrasamples[-1] != EXTRASAMPLE.UNSPECIFIED:
        return _with_alpha(layers, page, notes)
    return flattened(layers, notes)


def _is_opaque(alpha: np.ndarray) -> np.ndarray:
    # GDAL writes 255 for opaque at any depth.
    return (alpha == full_scale(alpha.dtype)) | (alpha == 255)


def looks_like_mask(alpha: np.ndarray) -> bool:
    """Tell whether most of a band is either opaque or fully transparent."""
    opaque = _is_opaque(alpha)
    return bool(opaque.any() and (opaque | (alpha == 0)).mean() > 0.5)


def _with_alpha(whole: Layers, page: Any, notes: tuple[str, ...]) -> Picture:
    colour, alpha = whole.colour[..., :-1], whole.colour[..., -1:]
    is_premultiplied = page.extrasamples[-1] == EXTRASAMPLE.ASSOCALPHA
    evenly_faded = alpha.dtype == np.uint8 and 0 < alpha.min() == alpha.max()
    if not (is_premultiplied or evenly_faded or looks_like_mask(alpha)):
        # GDAL and tifffile tag a fourth band as alpha by default, even when it is near infrared.
        note = "the last band is tagged as transparency but looks like a measurement, so it is kept as one"
        return flattened(whole, (*notes, note))
    missing = np.zeros(alpha.shape, bool) if whole.missing is None else whole.missing[..., :-1]
    is_on_or_off = (_is_opaque(alpha) | (alpha == 0)).all()
    if alpha.itemsize > 1 and is_on_or_off:
        # Deep data seldom come near white, so white borders would take over the fitted range.
        return flattened(replace(whole, colour=colour, missing=missing | (alpha == 0)), notes)
    # On a map, transparency is one more way to mark no data.
    masked = alpha == 0 if is_on_or_off and page.is_geotiff else None
    return flattened(Layers(colour, alpha, is_premultiplied, missing, masked, whole.profile), notes)
