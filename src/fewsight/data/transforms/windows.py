"""Cutting an image into overlapping windows, and laying maps of what a network saw back on the image."""

import math

import numpy as np

from fewsight.data.transforms.resizing import Fit

OVERLAP = 0.25
"""The least that neighbouring windows share, of their side."""


def window_starts(length: int, side: int) -> np.ndarray:
    """Return where the fewest evenly spaced windows start that cover one side of an image."""
    gaps = max(0, math.ceil((length - side) / (side * (1 - OVERLAP))))
    return np.floor(np.arange(gaps + 1) * (max(0, length - side) / max(gaps, 1)) + 0.5).astype(np.int64)


def window_counts(sizes: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return [n]: how many windows of this ``size`` images of these ``sizes`` [n, 2] have."""
    gaps = np.ceil((sizes - size) / np.multiply(size, 1 - OVERLAP)).clip(min=0)
    return (gaps + 1).prod(axis=1).astype(np.int64)


def windows_of(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return [n, height, width, bands] in raster order. An image that is smaller repeats its last pixels."""
    rows, columns = (
        np.minimum(window_starts(length, side)[:, None] + np.arange(side), length - 1)
        for length, side in zip(pixels.shape, size, strict=False)
    )
    return np.stack([pixels[down][:, across] for down in rows for across in columns])


def taper(side: int) -> np.ndarray:
    """Return [side] a window's say in each of its pixels. It fades towards the edges, so no seam shows."""
    centres = np.arange(side) + 0.5
    return np.minimum(centres, side - centres).astype(np.float32)


def mosaic(maps: np.ndarray, shape: tuple[int, int], size: tuple[int, int], fit: Fit) -> np.ndarray:
    """Return an image's maps [n, K, h, w] side by side, as its windows lie: [K, rows · h, columns · w]."""
    rows = len(window_starts(shape[0], size[0])) if fit == "windows" else 1
    _, channels, height, _ = maps.shape
    return (
        maps.reshape(rows, -1, *maps.shape[1:]).transpose(2, 0, 3, 1, 4).reshape(channels, rows * height, -1)
    )


def way_back(length: int, scaled: int, side: int, cells: int, fit: Fit) -> np.ndarray:
    """Return [length, windows · cells]: bilinear interpolation in each window's map, weighted by its taper.

    Args:
        scaled: What this side of the image was resized to.
        side: That of a window.
    """
    starts = window_starts(length, side) if fit == "windows" else np.array([(scaled - side) // 2])
    # Each pixel's centre, in the pixels of each window.
    places = (np.arange(length)[:, None] + 0.5) * (scaled / length) - starts
    say = np.minimum(places, side - places).clip(min=0)
    say /= np.maximum(say.sum(axis=1, keepdims=True), 1e-9)
    in_cells = (places * (cells / side) - 0.5).clip(0, cells - 1).astype(np.float32)
    weights = (1 - np.abs(in_cells[..., None] - np.arange(cells, dtype=np.float32))).clip(min=0)
    return (weights * say[..., None].astype(np.float32)).reshape(length, -1)
