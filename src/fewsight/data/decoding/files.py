"""Decoding an image file. Its format is recognised by content, never by name.

A file that is damaged or not there is ``Unreadable``, and is left out. A fault of the system may pass, so it
stops the command instead.
"""

import errno
import hashlib
import io
import math
import os
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import BinaryIO

import numpy as np
from PIL import Image, UnidentifiedImageError
from PIL.ImageFile import ImageFile

from fewsight.core.errors import MachineFault
from fewsight.core.extras import install_command
from fewsight.core.threads import ignoring_warnings
from fewsight.data.decoding.dicom.recognition import (
    DICOM_SUFFIXES,
    PREAMBLE_BYTES,
    is_dicom,
    why_dicom_is_unread,
)
from fewsight.data.decoding.gdal_metadata import (
    SIDECAR_SUFFIXES,
    band_metadata,
    described,
    mask_sidecar,
    metadata_sidecar,
)
from fewsight.data.decoding.picture import Layers, Picture, Unreadable, check_size, flattened, too_large
from fewsight.data.decoding.pillow_images import from_pillow, orientation_of, profile_of
from fewsight.data.decoding.projection import Projection

_IMAGE_SUFFIXES = frozenset(
    [
        ".jpg",
        ".jpeg",
        ".jpe",
        ".jfif",
        ".png",
        ".tif",
        ".tiff",
        ".webp",
        ".bmp",
        ".gif",
        ".avif",
        ".jp2",
        ".j2k",
        ".jpx",
        ".heic",
        ".heif",
        ".pgm",
        ".ppm",
        ".pbm",
        ".pnm",
        *DICOM_SUFFIXES,
    ]
)
NOT_AN_IMAGE = "not an image in a format that fewsight reads"

REDUCED_SIDE = 672
"""A JPEG is decoded at a half, a quarter or an eighth of its size, if both sides keep so many pixels."""
LARGEST_SIZE_FROM_REDUCED = REDUCED_SIDE // 2
"""An input up to this size is made from the reduced picture, whose coarser filter then hardly shows."""
_FEWEST_BYTES_TO_REDUCE = 2**14

TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEIC_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif1")
_JPEG_START = b"\xff\xd8\xff"
_OTHER_STARTS = (_JPEG_START, b"\x89PNG", b"GIF8")
_CAMERA_RAW_SUFFIXES = (".cr2", ".nef", ".arw", ".dng", ".pef", ".srw", ".nrw")
_HEAD_BYTES = PREAMBLE_BYTES
_BYTES_HASHED_AT_ONCE = 2**16

_START_OF_SCAN = 0xDA
_FRAMES = (0xC0, 0xC1, 0xC2)
_TABLES_AND_COMMENTS = (0xE0, 0xC4, 0xDB, 0xDD, 0xFE)

_ERRORS_OF_THE_FILE = (
    None,  # Decoders raise OSError without a number.
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EISDIR,
    errno.EACCES,
    errno.EPERM,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.EILSEQ,
    # A damaged header can ask to seek anywhere.
    errno.EINVAL,
    errno.EOVERFLOW,
    errno.EFBIG,
)


@cache
def readable_formats() -> tuple[str, ...]:
    """Return Pillow's names for the formats that are read.

    A fixed list keeps out its rarely tested plugins, and EPS, which runs a program.
    """
    Image.init()
    with suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    wanted = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "AVIF", "JPEG2000", "PPM", "HEIF")
    return tuple(name for name in wanted if name in Image.OPEN)


def has_image_suffix(name: str) -> bool:
    """Tell whether a name ends as that of an image file does."""
    return name[name.rfind(".") :].lower() in _IMAGE_SUFFIXES


def looks_like_image(path: str) -> bool:
    """Tell whether a file is an image, by its name or, failing that, by its first bytes."""
    if has_image_suffix(path):
        return True
    if path.endswith(SIDECAR_SUFFIXES):
        return False
    try:
        with opened(path) as file:
            head = file.read(_HEAD_BYTES)
            if not head.startswith(TIFF_STARTS + _OTHER_STARTS) and not is_dicom(head):
                Image.open(file, formats=readable_formats())
    except (MemoryError, MachineFault):
        raise
    except Exception as error:
        raise_if_system_fault(error, path)
        return False
    return True


def starts_as_an_image(content: bytes) -> bool:
    """Tell whether these bytes are those of an image file, by its header."""
    if content.startswith(TIFF_STARTS + _OTHER_STARTS) or is_dicom(content[:_HEAD_BYTES]):
        return True
    with suppress(Unreadable), as_unreadable():
        return bool(Image.open(io.BytesIO(content), formats=readable_formats()))
    return False


@contextmanager
def as_unreadable(path: str | None = None) -> Iterator[None]:
    """Turn whatever a decoder raises on a damaged file into a reason to leave that file out."""
    try:
        yield
    except (Unreadable, MemoryError, MachineFault):
        raise
    except Image.DecompressionBombError:
        raise too_large(f"over {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels") from None
    except Exception as error:
        raise_if_system_fault(error, path)
        raise Unreadable(f"damaged or cut off ({str(error) or type(error).__name__})") from error


@contextmanager
def quiet_decoders() -> Iterator[None]:
    """Hide Pillow's warnings of large images and odd metadata, for which we have a limit and notices."""
    with ignoring_warnings(module=r"PIL\."):
        yield


def read_file(path: str, z: Projection | None = None) -> Picture:
    """Decode an image file with its sidecars, or raise ``Unreadable``."""
    if path.endswith(SIDECAR_SUFFIXES):
        raise Unreadable(NOT_AN_IMAGE)  # A mask or an overview is a TIFF, but belongs to another image.
    with opened(path) as file, as_unreadable(path):
        head = file.read(_HEAD_BYTES)
        file.seek(0)
        if is_dicom(head):
            return _read_dicom(file, z)
        if head.startswith(TIFF_STARTS):
            if path.lower().endswith(_CAMERA_RAW_SUFFIXES):
                raise Unreadable("a camera's raw file; develop it to TIFF or JPEG")
            from fewsight.data.decoding.tiff import read_tiff  # Slow to import, and most sets have no TIFF.

            return read_tiff(file, path, z)
        return _with_sidecars(_read_other_format(file, head), path)


def is_reducible(image: str | bytes) -> bool:
    """Tell whether a file, or its content, is a JPEG for :func:`read_reduced`: large, with no sidecar."""
    with suppress(Unreadable), _as_file(image) as file:
        if file.read(3) != _JPEG_START or file.seek(0, os.SEEK_END) < _FEWEST_BYTES_TO_REDUCE:
            return False
        if min(Image.open(file, formats=["JPEG"]).size) < 2 * REDUCED_SIDE:
            return False
        return not isinstance(image, str) or (metadata_sidecar(image) or mask_sidecar(image)) is None
    return False


def read_reduced(image: str | bytes) -> Picture:
    """Decode a large JPEG from its low frequencies alone, in a fraction of the time."""
    with _as_file(image) as file, Image.open(file, formats=["JPEG"]) as jpeg:
        check_size(jpeg.height, jpeg.width, 1)
        jpeg.draft(jpeg.mode, (REDUCED_SIDE, REDUCED_SIDE))
        return from_pillow(jpeg)


@contextmanager
def _as_file(image: str | bytes) -> Iterator[BinaryIO]:
    path = image if isinstance(image, str) else None
    with opened(image) if isinstance(image, str) else io.BytesIO(image) as file, as_unreadable(path):
        yield file


def reduced_size(height: int, width: int) -> tuple[int, int]:
    """Return the size that :func:`read_reduced` gives an image."""
    factor = max(each for each in (1, 2, 4, 8) if each * REDUCED_SIDE <= min(height, width))
    return math.ceil(height / factor), math.ceil(width / factor)


def read_bytes(content: bytes | bytearray | memoryview, z: Projection | None = None) -> Picture:
    """Decode the content of an image file, or raise ``Unreadable``."""
    file = io.BytesIO(content)
    head = bytes(content[:_HEAD_BYTES])
    with as_unreadable():
        if is_dicom(head):
            return _read_dicom(file, z)
        if head.startswith(TIFF_STARTS):
            from fewsight.data.decoding.tiff import read_tiff

            return read_tiff(file, None, z)
        return _read_other_format(file, head)


def hash_file(path: str) -> int:
    """Return a 64-bit hash of all that :func:`read_file` goes by: the bytes, the sidecars and some suffixes.

    Raises ``Unreadable`` if a file cannot be opened.
    """
    is_refused_by_name = path.endswith(SIDECAR_SUFFIXES) or path.lower().endswith(_CAMERA_RAW_SUFFIXES)
    digest = hashlib.sha256(b"%d" % is_refused_by_name)
    for part in (path, metadata_sidecar(path), mask_sidecar(path)):
        length = 0
        if part is not None:
            with opened(str(part), buffering=0) as file, as_unreadable(path):
                while block := file.read(_BYTES_HASHED_AT_ONCE):
                    digest.update(block)
                    length += len(block)
        digest.update(b";%d,%d" % (part is not None, length))
    return int.from_bytes(digest.digest()[:8], "little")


def _read_dicom(file: BinaryIO, z: Projection | None) -> Picture:
    if reason := why_dicom_is_unread():
        raise Unreadable(reason)
    from fewsight.data.decoding.dicom.reading import read_dicom

    return read_dicom(file, z)


def _read_other_format(file: BinaryIO, head: bytes) -> Picture:
    if head.startswith(_JPEG_START):
        values = plain_jpeg_values(file.read())
        if values is not None:
            return flattened(Layers(values))
    try:
        image = Image.open(file, formats=readable_formats())
    except UnidentifiedImageError:
        raise Unreadable(_why_unidentified(head)) from None
    with image:
        check_size(image.height, image.width, 1)
        deep = _deep_values(image, head, file)
        if deep is None:
            return from_pillow(image)
        return _from_deep_values(deep, profile_of(image)).upright(orientation_of(image))


def _with_sidecars(picture: Picture, path: str) -> Picture:
    metadata_file = metadata_sidecar(path)
    mask_file = mask_sidecar(path)
    if metadata_file is None and mask_file is None:
        return picture
    from fewsight.data.decoding.tiff import read_mask

    metadata = band_metadata(picture.pixels.shape[2], sidecar=metadata_file)
    return described(picture, metadata, None if mask_file is None else read_mask(mask_file))


def opened(path: str, buffering: int = -1) -> BinaryIO:
    """Open a regular file, or raise ``Unreadable``."""
    # The os functions, because building a Path costs a tenth of decoding a small image.
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # noqa: PTH116
            raise Unreadable("not a regular file")
        return open(path, "rb", buffering)  # noqa: PTH123
    except FileNotFoundError:
        raise Unreadable("a link to nothing" if os.path.lexists(path) else "no such file") from None
    except (OSError, ValueError) as error:
        raise_if_system_fault(error, path)
        raise Unreadable(f"cannot be opened ({getattr(error, 'strerror', error)})") from None


def _why_unidentified(head: bytes) -> str:
    if not head:
        return "an empty file"
    if head[4:].startswith(_HEIC_BRANDS) and "HEIF" not in readable_formats():
        return f"HEIC needs an extra: {install_command('heic')}"
    if head.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer; run `git lfs pull`"
    if head.startswith(_OTHER_STARTS):
        return "damaged or cut off (its header cannot be read)"
    return NOT_AN_IMAGE


def _deep_values(image: ImageFile, head: bytes, file: BinaryIO) -> np.ndarray | None:
    """Return the 16-bit values of a file that Pillow would cut to 8 bits, or else ``None``."""
    import imagecodecs

    if image.format == "PNG" and head[24] == 16:
        file.seek(0)
        return imagecodecs.png_decode(file.read())
    if image.format == "JPEG2000":
        file.seek(0)
        values = imagecodecs.jpeg2k_decode(file.read())
        return values if values.itemsize > 1 else None
    arguments = image.tile[0].args if head.startswith(b"P6") else None
    if isinstance(arguments, tuple) and arguments[-1] > 255:
        file.seek(image.tile[0].offset)
        values = np.frombuffer(file.read(), ">u2", image.height * image.width * 3)
        return (values * (65535 / arguments[-1])).round().astype(np.uint16).reshape(image.height, -1, 3)
    return None


def _from_deep_values(values: np.ndarray, profile: bytes | None) -> Picture:
    values = np.atleast_3d(values)
    if values.shape[2] in (2, 4):
        return flattened(Layers(values[..., :-1], values[..., -1:], profile=profile))
    return flattened(Layers(values, profile=profile))


def plain_jpeg_values(content: bytes) -> np.ndarray | None:
    """Decode a JPEG to [H, W, 1 or 3] uint8, or return ``None`` if it has metadata or is unusual.

    Sets of many small images mostly have this form. Pillow spends two thirds of its time on such a file in
    Python, holding the GIL, so this hands it straight to the same library, libjpeg-turbo.
    """
    import imagecodecs

    if not content.endswith(b"\xff\xd9"):
        return None
    position = 2
    try:
        while True:
            lead, marker, length = struct.unpack_from(">BBH", content, position)
            if lead != 0xFF or marker not in (_START_OF_SCAN, *_FRAMES, *_TABLES_AND_COMMENTS):
                return None
            if marker == _START_OF_SCAN:
                return np.atleast_3d(imagecodecs.jpeg8_decode(content))
            if marker in _FRAMES:
                bits, height, width, bands = struct.unpack_from(">BHHB", content, position + 4)
                if bits != 8 or bands not in (1, 3):
                    return None
                check_size(height, width, bands)
            position += 2 + length
    except (struct.error, imagecodecs.Jpeg8Error):
        return None


def is_system_fault(error: BaseException) -> bool:
    """Tell whether an error comes from the disk or the network, and not from the file."""
    return isinstance(error, OSError) and error.errno not in _ERRORS_OF_THE_FILE


def raise_if_system_fault(error: BaseException, path: object = None) -> None:
    """Stop the command, as leaving the file out would let a passing fault change the result."""
    if isinstance(error, OSError) and is_system_fault(error):
        raise MachineFault(
            f"Cannot read {error.filename or path or 'an image'}: {error.strerror}. Check the disk or the "
            "connection, then repeat the command."
        ) from error
