"""Bringing pixels to a common size, band count and type."""

from typing import Literal, TypeAlias, get_args

import numpy as np
from PIL import Image

from fewsight.core.errors import FewsightError, unknown_name

Fit: TypeAlias = Literal["stretch", "crop", "pad", "windows"]
"""How an image is brought to a size: stretched whole, scaled to cover it and cut to its centre, scaled to
lie within it with its edges repeated, or cut into windows at its own scale."""

LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def check_fit(size: tuple[int, int], fit: str) -> None:
    """Refuse a size or a fit that no image can be brought to."""
    if fit not in get_args(Fit):
        raise unknown_name("fit", fit, get_args(Fit))
    if min(size) < 1:
        raise FewsightError(
            f"Images cannot be resized to {size[0]} x {size[1]} pixels. Choose a positive size."
        )


def scaled_size(shape: tuple[int, int], size: tuple[int, int], fit: Fit) -> tuple[int, int]:
    """Return what an image of this ``shape`` is resized to, before it is cut or padded to ``size``."""
    if fit == "windows":
        raise FewsightError(
            "With --fit windows an image has no single view, which this needs. Use --fit pad."
        )
    if fit == "stretch":
        return size
    scale = (max if fit == "crop" else min)(size[0] / shape[0], size[1] / shape[1])
    return max(1, round(shape[0] * scale)), max(1, round(shape[1] * scale))


def resize(pixels: np.ndarray, size: tuple[int, int], fit: Fit = "stretch") -> np.ndarray:
    """Bring [H, W, bands] to [height, width, bands] by Pillow's antialiased bicubic."""
    scaled = _stretched(pixels, scaled_size(pixels.shape[:2], size, fit))
    if fit == "stretch":
        return scaled
    rows, columns = (
        (np.arange(side) + (length - side) // 2).clip(0, length - 1)
        for length, side in zip(scaled.shape, size, strict=False)
    )
    return scaled[rows][:, columns]


def _stretched(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    if pixels.shape[:2] == size:
        return pixels
    if pixels.dtype == np.uint8 and pixels.shape[2] == 3:
        return _resized(pixels, size)
    resize_band = _resized if pixels.dtype == np.uint8 else _resized_around_gaps
    return np.stack([resize_band(band, size) for band in np.moveaxis(pixels, 2, 0)], axis=2)


def _resized(
    values: np.ndarray, size: tuple[int, int], how: Image.Resampling = Image.Resampling.BICUBIC
) -> np.ndarray:
    height, width = size
    return np.asarray(Image.fromarray(values).resize((width, height), how))


def _resized_around_gaps(band: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize a band with NaN for no data. A pixel stays no-data if most of what it covers is."""
    resized = _resized(band, size)
    if not np.isnan(resized).any():
        return resized
    known = ~np.isnan(band)
    share = _resized(known.astype(np.float32), size, Image.Resampling.BILINEAR)
    total = _resized(np.where(known, band, np.float32(0)), size, Image.Resampling.BILINEAR)
    mean_of_known = np.divide(total, share, out=np.full_like(total, np.nan), where=share >= 0.5)
    return np.where(np.isnan(resized), mean_of_known, resized)


def conform(pixels: np.ndarray, bands: int, dtype: np.dtype) -> np.ndarray:
    """Convert [..., C] to [..., bands] of ``dtype``: 8-bit to 0-1, grey to colour, or colour to grey."""
    if pixels.dtype != dtype:
        pixels = pixels.astype(np.float32) / 255
    if pixels.shape[-1] == bands:
        return pixels
    if pixels.shape[-1] == 1:
        return pixels.repeat(bands, axis=-1)
    grey = (pixels @ LUMA)[..., None]
    return grey.round().astype(np.uint8) if dtype == np.uint8 else grey
