"""Blurring and sampling stacks of small square images.

Points are (x, y), with -1 and 1 at an image's edges, so that they hold at any resolution.
"""

from functools import cache

import numpy as np
from scipy import ndimage


@cache
def _gaussian_matrix(side: int, sigma: float) -> np.ndarray:
    return ndimage.gaussian_filter1d(np.eye(side, dtype=np.float32), sigma, axis=0, mode="reflect")


def blur(images: np.ndarray, sigma: float) -> np.ndarray:
    """Blur [..., S, S] with a Gaussian. At these sizes two matrix products are faster than a convolution."""
    side = images.shape[-1]
    matrix = _gaussian_matrix(side, sigma)
    return matrix @ (images.reshape(-1, side) @ matrix.T).reshape(images.shape)


@cache
def _zoom_matrix(side: int, zoom: float) -> np.ndarray:
    offset = (side - 1) / 2 * (1 - 1 / zoom)
    identity = np.eye(side, dtype=np.float32)
    return ndimage.affine_transform(identity, np.diag([1 / zoom, 1]), (offset, 0), mode="reflect")


def zoomed(images: np.ndarray, zoom: float) -> np.ndarray:
    """Enlarge the middle of [n, S, S] images by ``zoom``."""
    matrix = _zoom_matrix(images.shape[-1], zoom)
    return images if zoom == 1 else matrix @ images @ matrix.T


def local_contrast(images: np.ndarray) -> np.ndarray:
    """Band-pass [n, S, S] and even out its contrast, so that faint texture counts beside strong edges."""
    detail = blur(images, 1.0) - blur(images, 2.5)
    energy = blur(detail**2, 3.0)
    floor = 0.05 * energy.mean(axis=(1, 2), keepdims=True) + 1e-8
    return detail / np.sqrt(energy + floor)


@cache
def grid(side: int) -> np.ndarray:
    """Return the [2, side * side] centres of an image's pixels, row by row."""
    centres = (np.arange(side, dtype=np.float32) + 0.5) * 2 / side - 1
    return np.stack(np.meshgrid(centres, centres)).reshape(2, -1)


def transformed(transforms: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Apply [n, 3, 3] affine transforms to [2, P] points, giving [n, 2, P]."""
    return transforms[:, :2, :2] @ points + transforms[:, :2, 2:]


def sample(images: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Interpolate [n, ..., S, S] images bilinearly at [n, 2, P] points, giving [n, ..., P].

    Outside an image, its nearest edge is read.
    """
    count, side = len(images), images.shape[-1]
    position = ((points + 1) * (side / 2) - 0.5).clip(0, side - 1.001)
    corner = np.floor(position)
    fraction = position - corner
    across, down = fraction[:, :1], fraction[:, 1:]
    starts = np.arange(0, images.size, side**2).reshape(count, -1, 1)
    index = starts + (corner[:, 1:] * side + corner[:, :1]).astype(np.intp)
    flat = images.reshape(-1)
    top, bottom = flat.take(index), flat[side:].take(index)
    top += across * (flat[1:].take(index) - top)
    bottom += across * (flat[side + 1 :].take(index) - bottom)
    return (top + down * (bottom - top)).reshape(*images.shape[:-2], -1)
