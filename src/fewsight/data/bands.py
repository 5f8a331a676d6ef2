"""Showing any number of bands as red, green and blue."""

import operator
import re
from collections.abc import Sequence

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted
from fewsight.data.pixel_scaling import PixelScaling


def parse_bands(bands: str | Sequence[int] | None) -> tuple[int, ...] | None:
    """Parse ``--bands``: three band numbers from 0, or one to be shown as grey."""
    if bands is None:
        return None
    try:
        if isinstance(bands, str):
            parsed = tuple(map(int, re.split(r"[\s,;]+", bands.strip("[]() "))))
        else:
            parsed = tuple(map(operator.index, bands))
    except (TypeError, ValueError):
        parsed = ()
    if len(parsed) not in (1, 3) or min(parsed) < 0:
        raise FewsightError(
            f"The bands '{bands}' are not three numbers from 0, nor one. Write them like --bands 3,2,1."
        )
    return parsed


def check_bands(bands: Sequence[int] | None, count: int) -> None:
    """Refuse ``--bands`` that images with ``count`` bands do not have."""
    if bands is not None and max(bands) >= count:
        raise FewsightError(
            f"--bands names band {max(bands)}, but these images have {counted(count, 'band')}, "
            "counted from 0."
        )


def to_rgb8(pixels: np.ndarray, scaling: PixelScaling, bands: Sequence[int] | None) -> np.ndarray:
    """Convert [..., bands] to [..., 3] uint8, for encoders that take colour pictures."""
    count = pixels.shape[-1]
    if bands is None and count not in (1, 3):
        raise FewsightError(
            f"These images have {count} bands, and this encoder takes three. Name the red, green and blue "
            f"ones, counting from 0, like --bands {'2,1,0' if count > 2 else '0,1,0'}."
        )
    check_bands(bands, count)
    if not (pixels.dtype == np.uint8 and scaling.is_identity):
        pixels = (scaling.to_unit(pixels) * 255).round().astype(np.uint8)
    if bands is not None:
        pixels = pixels[..., list(bands)]
    return np.ascontiguousarray(pixels if pixels.shape[-1] == 3 else pixels.repeat(3, axis=-1))


def preview(pixels: np.ndarray, scaling: PixelScaling, bands: Sequence[int] | None = None) -> np.ndarray:
    """Do as :func:`to_rgb8` for a page. Unless usable bands are named, the first ones are shown."""
    count = pixels.shape[-1]
    if bands is None or max(bands) >= count:
        bands = None if count in (1, 3) else (0, 1, 2 % count)
    return to_rgb8(pixels, scaling, bands)
