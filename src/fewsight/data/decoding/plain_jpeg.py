"""A quick path for JPEGs without metadata, the usual form of sets of many small images.

Pillow spends two thirds of its time on such a file in Python, holding the GIL. This hands it straight to the
same library, libjpeg-turbo, and leaves anything unusual to Pillow.
"""

import struct

import imagecodecs
import numpy as np

from fewsight.data.decoding.picture import check_size

_START_OF_SCAN = 0xDA
_FRAMES = (0xC0, 0xC1, 0xC2)
_TABLES_AND_COMMENTS = (0xE0, 0xC4, 0xDB, 0xDD, 0xFE)


def plain_jpeg_values(content: bytes) -> np.ndarray | None:
    """[H, W, 1 or 3] uint8, or ``None`` if the file has metadata, is cut off or is otherwise unusual."""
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
