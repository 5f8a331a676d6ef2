"""The values that a mask holds, as they are stored: with no colour conversion and no scaling."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from fewsight.core.errors import FewsightError
from fewsight.data.decoding.files import as_unreadable, opened, quiet_decoders, readable_formats
from fewsight.data.decoding.gdal_metadata import NO_DATA_TAG
from fewsight.data.decoding.picture import Unreadable
from fewsight.data.limits import PIXELS_PER_IMAGE
from fewsight.targets.masks import MaskValue

BLANK = -1
"""The code of a pixel that is transparent, negative or not a number."""
_GREY = 0x010101
_HALF_OPAQUE = 128
_LOSSY_FORMATS = ("JPEG", "MPO", "WEBP")
_LARGEST_VALUE = 2**16 - 1


def code_of(value: MaskValue) -> int:
    """Return a value as one number. A colour's is ``0xRRGGBB``."""
    return value if isinstance(value, int) else int.from_bytes(bytes(value))


def colours_of(codes: np.ndarray) -> np.ndarray:
    """Return [..., 3] red, green and blue, from the codes of colours."""
    return np.stack([codes >> 16, codes >> 8 & 255, codes & 255], axis=-1)


class StoredMask(NamedTuple):
    """A mask as it lies."""

    codes: np.ndarray
    """[H, W] int32"""
    is_colour: bool = False
    palette: tuple[int, ...] = ()
    """The code of each index's colour."""
    is_lossy: bool = False
    no_data: int | None = None
    is_transparent: bool = False
    """Whether its ``BLANK`` pixels are transparent ones."""


def in_colour(codes: np.ndarray, palette: tuple[int, ...]) -> np.ndarray:
    """Return the codes of the colours that indices show: those of the palette, or else greys."""
    colours = np.take(palette, codes, mode="clip") if palette else codes.clip(0, 255) * _GREY
    return np.where(codes == BLANK, BLANK, colours).astype(np.int32)


def read_mask(source: Any, name: str) -> StoredMask:
    """Read a file, an array or a PIL image."""
    try:
        with as_unreadable(), quiet_decoders():
            if isinstance(source, np.ndarray):
                return _of_array(source)
            if isinstance(source, Image.Image):
                return _of_picture(source)
            return _of_file(source)
    except Unreadable as error:
        raise FewsightError(f"Cannot read the mask {name}: {error}. Save it again as PNG.") from None


def _of_file(path: Path) -> StoredMask:
    with opened(str(path)) as stream:
        if path.suffix.lower() in (".tif", ".tiff"):
            return _of_tiff(stream)
        with Image.open(stream, formats=readable_formats()) as picture:
            _check_size(*picture.size)
            return _of_picture(ImageOps.exif_transpose(picture))._replace(
                is_lossy=picture.format in _LOSSY_FORMATS
            )


def _check_size(*sides: int) -> None:
    if np.prod(sides, dtype=np.float64) > PIXELS_PER_IMAGE:
        raise Unreadable(f"it has over {PIXELS_PER_IMAGE:,} pixels. Cut it with its scene, by fewsight tile")


def _of_picture(picture: Image.Image) -> StoredMask:
    if picture.mode == "P":
        colours = np.reshape(picture.getpalette() or [], (-1, 3)).tolist()
        return StoredMask(
            np.asarray(picture, np.int32), palette=tuple(code_of(tuple(each)) for each in colours)
        )
    if picture.mode not in ("L", "I", "I;16", "F", "RGB", "RGBA"):
        picture = picture.convert("L" if picture.mode == "1" else "RGBA")
    return _of_array(np.asarray(picture))


def _of_tiff(stream: Any) -> StoredMask:
    import tifffile

    with tifffile.TiffFile(stream) as tiff:
        page = tiff.pages.first
        _check_size(page.imagelength, page.imagewidth)
        mask = _of_array(page.asarray())
        if page.colormap is not None and page.photometric == tifffile.PHOTOMETRIC.PALETTE:
            colours = (page.colormap[:, :256].T >> 8).tolist()
            mask = mask._replace(palette=tuple(code_of(tuple(each)) for each in colours))
        marker = float(page.tags.valueof(NO_DATA_TAG, "nan"))
        return mask._replace(
            no_data=int(marker) if marker.is_integer() else None, is_lossy=page.compression == 7
        )


def _of_array(values: np.ndarray) -> StoredMask:
    if values.ndim == 3 and values.shape[2] not in (1, 3, 4) and len(values) in (1, 3, 4):
        values = np.moveaxis(values, 0, 2)
    values = np.atleast_3d(values)
    if values.ndim != 3 or values.shape[2] not in (1, 3, 4) or values.dtype.kind not in "buif":
        raise Unreadable(
            f"it has the shape {list(values.shape)}, and is neither one band nor a colour picture"
        )
    if values.dtype.kind == "f":
        values = np.nan_to_num(values, nan=BLANK).clip(min=BLANK)
        if (values != values.round()).any():
            raise Unreadable("it holds fractions, and a class is a whole number")
    if values.max(initial=0) > (_LARGEST_VALUE if values.shape[2] == 1 else 255):
        raise Unreadable(f"it holds {values.max()}, which is too large for a class")
    bands = [band.astype(np.int32).clip(min=BLANK) for band in np.moveaxis(values, 2, 0)]
    if len(bands) == 1:
        return StoredMask(bands[0])
    red, green, blue, *alpha = bands
    is_blank = alpha[0] < _HALF_OPAQUE if alpha else np.zeros(red.shape, bool)
    is_colour = bool((((red != green) | (red != blue)) & ~is_blank).any())
    codes = np.where(is_blank, BLANK, red << 16 | green << 8 | blue if is_colour else red)
    return StoredMask(codes, is_colour, is_transparent=bool(is_blank.any()))
