"""Rendering a picture as its file means it: with its colour profile, no-data masks, scale and offset.

Colours are converted to sRGB, which images without a profile are taken to be in.
"""

import hashlib
import io
from dataclasses import replace
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

from fewsight.data.decoding.picture import (
    WHITE,
    Depth,
    Layers,
    Picture,
    Unreadable,
    is_hidden,
    laid_on,
    to_picture,
)

_MODES = {1: "L", 3: "RGB", 4: "CMYK"}
_PROFILES_REMEMBERED = 32
_LEVELS_PROBED = np.linspace(0, 255, 18).round().astype(np.uint8)


def rendered(picture: Picture, background: int = WHITE) -> Picture:
    """Apply what the file says about its values. ``picture`` itself is returned if that changes nothing."""
    layers = picture.layers
    if layers is None:
        return picture
    colour, notes = _in_srgb(layers)
    is_same = colour is layers.colour and layers.masked is None and layers.calibration is None
    if is_same and (layers.alpha is None or background == WHITE):
        return replace(picture, notes=picture.notes + notes) if notes else picture
    if layers.alpha is not None and layers.masked is None:
        colour = laid_on(background, colour, layers.alpha, layers.is_premultiplied)
    result = to_picture(colour, missing=layers.missing)
    if layers.masked is not None:
        result = _masked(result, layers.masked)
        notes += ("pixels that are masked or marked as no data are left out",)
    if layers.calibration is not None:
        result = _calibrated(result, *layers.calibration)
        notes += ("the stored scale and offset are applied",)
    result = replace(result, notes=picture.notes + notes, band_names=picture.band_names)
    return result.upright(picture.orientation)


def _in_srgb(layers: Layers) -> tuple[np.ndarray, tuple[str, ...]]:
    source = layers.colour if layers.inks is None else layers.inks
    is_picture = source.dtype.kind == "u" and source.itemsize <= 2 and layers.calibration is None
    if not layers.profile or not is_picture or layers.colour.shape[2] not in (1, 3):
        return layers.colour, ()
    try:
        converted = to_srgb(source, layers.profile)
    except UnusableProfile:
        return layers.colour, ("the colour profile is damaged or is for other bands, so sRGB is assumed",)
    if converted is source:
        return layers.colour, ()
    return converted, ("the colours are converted from their profile to sRGB",)


def _masked(picture: Picture, masked: np.ndarray) -> Picture:
    pixels = picture.pixels.astype(np.float32)
    if picture.pixels.dtype == np.uint8:
        pixels /= 255
    pixels[np.broadcast_to(masked, pixels.shape)] = np.nan
    if np.isnan(pixels).all():
        raise Unreadable("every pixel is marked as no data")
    return replace(picture, pixels=pixels)


def _calibrated(picture: Picture, scales: tuple[float, ...], offsets: tuple[float, ...]) -> Picture:
    stored = picture.pixels
    if stored.dtype != np.uint8 and picture.depth != Depth.FLOAT:
        stored = (stored * picture.depth.unit).round()
    # One band at a time, so that double precision takes little memory.
    pixels = np.empty(stored.shape, np.float32)
    for band, (scale, offset) in enumerate(zip(scales, offsets, strict=True)):
        pixels[..., band] = stored[..., band].astype(np.float64) * scale + offset
    return replace(picture, pixels=pixels, depth=Depth.FLOAT)


def content_hash(picture: Picture) -> int:
    """Return the content hash, by which copies and the images that a model has seen are known.

    It is taken of the stored values, so that no change in how they are rendered makes a stored model forget
    its images. A white shape is lost on white, so its transparency counts too.
    """
    layers = picture.layers
    if layers is None or layers.alpha is None or not is_hidden(layers, WHITE, contrast=0):
        return picture.value_hash()
    return _joined(picture.value_hash(), layers.alpha.tobytes())


def rendering_hash(picture: Picture, result: Picture) -> int:
    """Return a hash of all that decides the rendered pixels, and that the content hash does not cover."""
    alpha = None if picture.layers is None else picture.layers.alpha
    if result.pixels is picture.pixels and alpha is None and not picture.band_names:
        return 0
    return _joined(
        result.value_hash(), ascii(picture.band_names).encode() + (b"" if alpha is None else alpha.tobytes())
    )


def _joined(first: int, more: bytes) -> int:
    return int.from_bytes(hashlib.sha256(first.to_bytes(8, "little") + more).digest()[:8], "little")


class UnusableProfile(Exception):
    """The profile is damaged, or is for another number of bands than the image has."""


def to_srgb(colour: np.ndarray, profile: bytes) -> np.ndarray:
    """Convert [H, W, 1, 3 or 4] grey, RGB or CMYK of 8 or 16 bits. Grey stays grey, and CMYK becomes RGB.

    ``colour`` itself is returned if the profile is one of sRGB.
    """
    bands = colour.shape[2]
    transform = _transform(profile, bands) if bands in _MODES else None
    if transform is None:
        raise UnusableProfile
    if _changes_nothing(profile, bands):
        return colour
    converted = _applied(transform, colour) if colour.dtype == np.uint8 else _converted_deep(colour, profile)
    return converted[..., 1:2] if bands == 1 else converted


@lru_cache(_PROFILES_REMEMBERED)
def _transform(profile: bytes, bands: int) -> ImageCms.ImageCmsTransform | None:
    # The optimised form of a grey transform is several levels off in the shadows.
    flags = ImageCms.Flags.NOOPTIMIZE if bands == 1 else ImageCms.Flags.NONE
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        return ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), _MODES[bands], "RGB", flags=flags
        )
    except (OSError, ImageCms.PyCMSError):
        return None


def _applied(transform: ImageCms.ImageCmsTransform, colour: np.ndarray) -> np.ndarray:
    height, width, bands = colour.shape
    return np.asarray(transform.apply(Image.frombytes(_MODES[bands], (width, height), colour.tobytes())))


@lru_cache(_PROFILES_REMEMBERED)
def _changes_nothing(profile: bytes, bands: int) -> bool:
    """Tell whether a profile is one of the many of sRGB.

    They differ by rounding, which would let a model tell their files from untagged ones.
    """
    transform = _transform(profile, bands)
    if transform is None or bands == 4:
        return False
    probe = np.stack(np.meshgrid(*[_LEVELS_PROBED] * bands), axis=-1).reshape(1, -1, bands)
    return bool(np.abs(_applied(transform, probe).astype(int) - probe).max() <= 1)


def _converted_deep(colour: np.ndarray, profile: bytes) -> np.ndarray:
    """Convert 16-bit colours by Little CMS, as ImageCms does those of 8 bits."""
    import imagecodecs

    is_grey = colour.shape[2] == 1
    values = np.ascontiguousarray(colour[..., 0] if is_grey else colour, np.uint16)
    return imagecodecs.cms_transform(
        values,
        profile,
        imagecodecs.cms_profile("srgb"),
        colorspace="gray" if is_grey else "rgb",
        outcolorspace="rgb",
        flags=imagecodecs.CMS.FLAGS.NOOPTIMIZE,
    )
