"""Bringing pixels to a common size, band count and type."""

import numpy as np
from PIL import Image

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def resize(pixels: np.ndarray, side: int) -> np.ndarray:
    """The whole of [H, W, bands], stretched to [side, side, bands] by Pillow's antialiased bicubic."""
    if pixels.shape[:2] == (side, side):
        return pixels
    if pixels.dtype == np.uint8 and pixels.shape[2] == 3:
        return _resized(pixels, side)
    resize_band = _resized if pixels.dtype == np.uint8 else _resized_around_gaps
    return np.stack([resize_band(band, side) for band in np.moveaxis(pixels, 2, 0)], axis=2)


def _resized(values: np.ndarray, side: int, how: Image.Resampling = Image.Resampling.BICUBIC) -> np.ndarray:
    return np.asarray(Image.fromarray(values).resize((side, side), how))


def _resized_around_gaps(band: np.ndarray, side: int) -> np.ndarray:
    """Near no-data, the mean of the known pixels; a pixel stays no-data if most of what it covers is."""
    resized = _resized(band, side)
    if not np.isnan(resized).any():
        return resized
    known = ~np.isnan(band)
    share = _resized(known.astype(np.float32), side, Image.Resampling.BILINEAR)
    total = _resized(np.where(known, band, np.float32(0)), side, Image.Resampling.BILINEAR)
    mean = np.divide(total, share, out=np.full_like(total, np.nan), where=share >= 0.5)
    return np.where(np.isnan(resized), mean, resized)


def conform(pixels: np.ndarray, bands: int, dtype: np.dtype) -> np.ndarray:
    """[..., 1 or 3 or bands] as [..., bands] of ``dtype``: 8-bit to 0-1, grey to colour, colour to grey."""
    if pixels.dtype != dtype:
        pixels = pixels.astype(np.float32) / 255
    if pixels.shape[-1] == bands:
        return pixels
    if pixels.shape[-1] == 1:
        return pixels.repeat(bands, axis=-1)
    grey = (pixels @ _LUMA)[..., None]
    return grey.round().astype(np.uint8) if dtype == np.uint8 else grey
