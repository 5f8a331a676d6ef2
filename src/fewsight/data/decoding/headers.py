"""What kind of values a file holds, as far as its header tells."""

from typing import NamedTuple

from PIL import Image

from fewsight.data.decoding.files import TIFF_STARTS, as_unreadable, opened, quiet_decoders, readable_formats
from fewsight.data.decoding.picture import Unreadable


class Header(NamedTuple):
    """The bands of an image file."""

    bands: int
    is_measurement: bool
    """Whether it has more than 8 bits, or a place on Earth, as no ordinary photograph does."""


def read_header(path: str) -> Header | None:
    """Return the header of an image file, or ``None`` if it cannot be read."""
    try:
        with opened(path) as file, as_unreadable(path), quiet_decoders():
            is_tiff = file.read(4) in TIFF_STARTS
            file.seek(0)
            if is_tiff:
                from fewsight.data.decoding.tiff import tiff_header  # Slow to import.

                return Header(*tiff_header(file))
            with Image.open(file, formats=readable_formats()) as image:
                return Header(len(image.getbands()), image.mode.startswith(("I", "F")))
    except Unreadable:
        return None
