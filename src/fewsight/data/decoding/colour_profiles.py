"""Colours from the space of an ICC profile to sRGB, which images without a profile are taken to be in."""

import io
from functools import lru_cache

import imagecodecs
import numpy as np
from PIL import Image, ImageCms

_MODES = {1: "L", 3: "RGB", 4: "CMYK"}
_PROFILES_REMEMBERED = 32
_LEVELS_PROBED = np.linspace(0, 255, 18).round().astype(np.uint8)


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
    """The many profiles of sRGB differ by rounding, which would tell their files from untagged ones."""
    transform = _transform(profile, bands)
    if transform is None or bands == 4:
        return False
    probe = np.stack(np.meshgrid(*[_LEVELS_PROBED] * bands), axis=-1).reshape(1, -1, bands)
    return bool(np.abs(_applied(transform, probe).astype(int) - probe).max() <= 1)


def _converted_deep(colour: np.ndarray, profile: bytes) -> np.ndarray:
    """ImageCms stops at 8 bits. This is the same library, Little CMS."""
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
