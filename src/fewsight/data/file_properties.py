"""What an image's file says without its picture: its size, its format and its camera's tags.

The length of a file is no such property, as it follows from the picture. Nor are its dates.
"""

import io
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag

from fewsight.data.decoding.dicom.recognition import PREAMBLE_BYTES, is_dicom
from fewsight.data.decoding.files import TIFF_STARTS, quiet_decoders, raise_if_system_fault, readable_formats
from fewsight.data.io.decoded import DecodedImages, decoder_version
from fewsight.data.io.keyed_store import key_of, open_store
from fewsight.data.io.listing import EncodedSource
from fewsight.data.io.parallel import map_rows

_NAMING_TAGS = {
    "camera": (Tag.Make, Tag.Model, Tag.BodySerialNumber),
    "lens": (Tag.LensModel,),
    "software": (Tag.Software,),
}
_MEASURING_TAGS = {
    "exposure time": Tag.ExposureTime,
    "aperture": Tag.FNumber,
    "ISO speed": Tag.ISOSpeedRatings,
    "focal length": Tag.FocalLength,
}
_IN_HEADER = ("format", "compression", *_NAMING_TAGS, *_MEASURING_TAGS)
PROPERTIES = ("height", "width", "bands", "bit depth", "orientation", *_IN_HEADER)
"""Files of features store them in this order."""
AMOUNTS = ("height", "width", *_MEASURING_TAGS)
"""These are positive numbers, or 0 where they are not known. The others only name a kind."""
_VERSION = 1
_EXACT_IN_A_FLOAT = 2**53


def file_properties(images: DecodedImages, rows: np.ndarray) -> np.ndarray:
    """Return [rows, PROPERTIES] float64. Each file's header is read once, and then cached."""
    facts = images.facts[rows]
    decoded = [facts[name] for name in ("height", "width", "bands", "stored_depth", "orientation")]
    headers = np.zeros((len(rows), len(_IN_HEADER)))
    source = images.source
    if isinstance(source, EncodedSource) and len(rows):
        keys = images.keys[rows]
        with open_store("images", "headers", f"{_VERSION} {decoder_version()}") as store, quiet_decoders():
            missing = store.missing(keys)
            if len(missing):
                read = map_rows("Reading tags", lambda row: _header(source.encoded(row)), rows[missing])
                store.add_arrays(keys[missing], np.fromiter(read, np.dtype((float, len(_IN_HEADER)))))
            headers = store.read_arrays(keys).take(np.arange(len(rows)))
    return np.column_stack([*decoded, headers])


def _header(image: str | bytes) -> list[float]:
    """Return the values of ``_IN_HEADER``. Damaged metadata is common, and counts as none."""
    try:
        file_format, compression, tags = _read_header(image)
    except Exception as error:
        raise_if_system_fault(error)
        return [0] * len(_IN_HEADER)
    names = [[tags.get(tag) for tag in own] for own in _NAMING_TAGS.values()]
    kinds = [key_of(ascii(kind).encode()) % _EXACT_IN_A_FLOAT for kind in (file_format, compression, *names)]
    return [*kinds, *(_amount(tags.get(tag)) for tag in _MEASURING_TAGS.values())]


def _read_header(encoded: str | bytes) -> tuple[object, object, Mapping[int, Any]]:
    """Return a file's format, its settings of compression, and its EXIF tags."""
    with open(encoded, "rb") if isinstance(encoded, str) else io.BytesIO(encoded) as file:  # noqa: PTH123
        head = file.read(PREAMBLE_BYTES)
        if is_dicom(head):
            return "DICOM", None, {}  # These values are stored with features, and none of its header may be.
        if head.startswith(TIFF_STARTS):
            # Pillow cannot open every TIFF as an image, but it can read the tags of any.
            file.seek(0)
            exif = Image.Exif()
            exif.load_from_fp(file)
            return "TIFF", exif.get(Tag.Compression), _all_tags(exif)
        with Image.open(file, formats=readable_formats()) as image:
            # A PNG's own method would decode the picture, to look for tags behind it.
            exif = Image.Image.getexif(image)
            return (image.format, image.mode), getattr(image, "quantization", None), _all_tags(exif)


def _all_tags(exif: Image.Exif) -> dict[int, Any]:
    wanted = {*_MEASURING_TAGS.values(), *(tag for tags in _NAMING_TAGS.values() for tag in tags)}
    return {tag: exif[tag] for tag in wanted if tag in exif} | exif.get_ifd(IFD.Exif)


def _amount(value: Any) -> float:
    with suppress(TypeError, ValueError, ZeroDivisionError):
        if 0 < float(value) < np.inf:
            return float(value)
    return 0.0
