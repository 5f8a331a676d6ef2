"""Making pictures of Pillow images."""

import re
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
from PIL import ExifTags, Image
from PIL.ExifTags import Base as Tag

from fewsight.data.decoding.picture import Layers, Picture, flattened

_AS_THEY_ARE = {"L", "RGB", "F", "I", "I;16", "I;16L", "I;16B", "I;16N"}
_GREY = {"1", "L", "LA", "La"}


def orientation_of(image: Image.Image) -> object:
    """Return the image's EXIF orientation tag, or ``None``."""
    try:
        return image.getexif().get(Tag.Orientation)
    except Exception:  # Damaged metadata is common, and viewers show such a photo as it is stored.
        return None


def profile_of(image: Image.Image) -> bytes | None:
    """Return the ICC profile that still has to be applied to the image, if any."""
    profile = image.info.get("icc_profile")
    # Pillow's own conversion of Lab ends in sRGB.
    return profile if isinstance(profile, bytes) and image.mode != "LAB" else None


def from_pillow(image: Image.Image) -> Picture:
    """Decode a Pillow image of any mode."""
    notes: tuple[str, ...] = ()
    # A phone's MPO is one photo with previews or depth maps attached.
    if image.format != "MPO" and getattr(image, "is_animated", False):
        notes += ("only the first frame is read",)
    image.load()
    alpha = None
    if image.mode in _AS_THEY_ARE and not (image.mode in ("L", "RGB") and image.has_transparency_data):
        values = np.atleast_3d(np.asarray(image))
        if image.mode == "I" and image.format in ("PPM", "PNG"):
            values = values.astype(np.uint16)
    elif image.has_transparency_data:
        channels = np.asarray(image.convert("LA" if image.mode in _GREY else "RGBA"))
        values, alpha = channels[..., :-1], channels[..., -1:]
    else:
        values = np.atleast_3d(np.asarray(image.convert("L" if image.mode in _GREY else "RGB")))
    inks = np.asarray(image) if image.mode == "CMYK" else None
    layers = Layers(values, alpha, profile=profile_of(image), inks=inks)
    return _with_shot(flattened(layers, notes).upright(orientation_of(image)), image)


def _with_shot(picture: Picture, image: Image.Image) -> Picture:
    """Add when the picture was taken, and by which camera. Damaged metadata is common, and counts as none."""
    with suppress(Exception):
        exif = image.getexif()
        tags = {**exif, **exif.get_ifd(ExifTags.IFD.Exif)}
        # Editing software overwrites DateTime, and a folder of exported pictures would pass for one burst.
        is_edited = Tag.Software in tags and Tag.Make not in tags
        written = tags.get(Tag.DateTimeOriginal) or (None if is_edited else tags.get(Tag.DateTime))
        if written:
            year, month, day, hour, minute, second = map(int, re.findall(r"\d+", written)[:6])
            taken = datetime(year, month, day, hour, minute, second, tzinfo=UTC).timestamp()
            camera = ascii([tags.get(tag) for tag in (Tag.Make, Tag.Model, Tag.BodySerialNumber)])
            return replace(picture, taken=taken, camera=camera)
    return picture
