"""A few blobs near the centre of each image, and what surrounds them, however it is turned or mirrored."""

from typing import NamedTuple

import numpy as np

from fewsight.data.near_duplicates.thumbnails import grid, local_contrast, sample, zoomed

_PER_ZOOM = {1.0: 6, 1.2: 3}
"""How many keypoints are taken at each zoom. A zoomed image matches a copy that was cropped more deeply."""
PER_IMAGE = sum(_PER_ZOOM.values())
FRAME = 5
_REACH = 0.55
"""How far from the centre a keypoint may lie. Farther out, its patch would reach a turned image's corners."""
_RADII = np.array([0.12, 0.23, 0.34, 0.45, 0.56], np.float32)
_HARMONICS = (2, 4, 5, 7, 8)
"""How many angular harmonics are kept on each ring. Higher ones hold no detail at this blur."""
_ANGLES = 20
_KEPT = np.arange(max(_HARMONICS)) < np.array(_HARMONICS)[:, None]
WIDTH = 2 * sum(_HARMONICS) - len(_RADII)


class Keypoints(NamedTuple):
    """The keypoints of n images."""

    descriptors: np.ndarray
    """[n, PER_IMAGE, WIDTH], of unit length, or zero where an image has too few blobs."""
    frames: np.ndarray
    """[n, PER_IMAGE, FRAME]: x, y, the patch's size and angle, and -1 if it was mirrored, else 1."""


def find_keypoints(grey: np.ndarray) -> Keypoints:
    """Describe the strongest blobs in [n, S, S] images."""
    found = [_keypoints_at(grey, zoom, count) for zoom, count in _PER_ZOOM.items()]
    return Keypoints(*(np.concatenate(arrays, axis=1) for arrays in zip(*found, strict=True)))


def _keypoints_at(grey: np.ndarray, zoom: float, count: int) -> Keypoints:
    contrast = local_contrast(zoomed(grey, zoom))
    centres, is_blob = _strongest_blobs(contrast, count)
    harmonics = _ring_harmonics(contrast, centres)

    # The patch is turned so that its bright side faces one way, as ORB does with its intensity centroid.
    angle = np.angle(harmonics[..., :3, 1] @ np.array([1, 1, 0.5], np.float32))
    orders = np.arange(harmonics.shape[-1], dtype=np.float32)
    harmonics *= np.exp(-1j * angle[..., None, None] * orders)
    # Mirroring conjugates every harmonic, so the sign of one imaginary part fixes the handedness.
    hand = np.where(harmonics[..., :3, 2].imag.sum(axis=-1) < 0, np.float32(-1), np.float32(1))

    odd = harmonics.imag[..., 1:][..., _KEPT[:, 1:]] * hand[..., None]
    descriptors = np.concatenate([harmonics.real[..., _KEPT], odd], axis=-1)
    descriptors *= is_blob[..., None] / (np.linalg.norm(descriptors, axis=-1, keepdims=True) + 1e-6)
    x, y = np.moveaxis(centres / zoom, 1, 0)
    return Keypoints(descriptors, np.stack([x, y, np.full_like(x, 1 / zoom), angle, hand], axis=-1))


def transforms_between(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the [n, 3, 3] transforms that lay each of the ``first`` frames on the ``second``."""
    return _from_patch(second) @ np.linalg.inv(_from_patch(first))


def _from_patch(frames: np.ndarray) -> np.ndarray:
    x, y, size, angle, hand = frames.T
    cos, sin = size * np.cos(angle), size * np.sin(angle)
    zero = np.zeros_like(x)
    rows = [[cos, hand * sin, x], [-sin, hand * cos, y], [zero, zero, zero + 1]]
    return np.moveaxis(np.array(rows), -1, 0)


def _strongest_blobs(contrast: np.ndarray, wanted: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the [n, 2, wanted] peaks of the Hessian's determinant, and which of them exist."""
    count, side, _ = contrast.shape
    margin = int(side * (1 - _REACH) / 2) - 2
    part = contrast[:, margin:-margin, margin:-margin]
    middle = part[:, 1:-1, 1:-1]
    xx = part[:, 1:-1, 2:] + part[:, 1:-1, :-2] - 2 * middle
    yy = part[:, 2:, 1:-1] + part[:, :-2, 1:-1] - 2 * middle
    xy = (part[:, 2:, 2:] + part[:, :-2, :-2] - part[:, 2:, :-2] - part[:, :-2, 2:]) / 4
    strength = xx * yy - xy**2

    rows = np.maximum(np.maximum(strength[:, :-2], strength[:, 2:]), strength[:, 1:-1])
    highest = np.maximum(np.maximum(rows[:, :, :-2], rows[:, :, 2:]), rows[:, :, 1:-1])
    inner = slice(margin + 2, -margin - 2)
    points = grid(side).reshape(2, side, side)[:, inner, inner]
    is_peak = (strength[:, 1:-1, 1:-1] == highest) & (np.hypot(*points) < _REACH)
    peaks = np.where(is_peak, highest, 0).reshape(count, -1)
    best = np.argpartition(-peaks, wanted, axis=1)[:, :wanted]

    image = np.arange(count)[:, None]
    row, column = np.divmod(best, points.shape[1])
    peak = strength[image, row + 1, column + 1]
    across = _vertex(strength[image, row + 1, column], peak, strength[image, row + 1, column + 2])
    down = _vertex(strength[image, row, column + 1], peak, strength[image, row + 2, column + 1])
    centres = points[:, row, column] + np.stack([across, down]) * (2 / side)
    return np.moveaxis(centres, 0, 1), peaks[image, best] > 1e-4


def _vertex(before: np.ndarray, peak: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return how far from ``peak``, in pixels, the parabola through three neighbours is highest."""
    return (0.5 * (after - before) / np.maximum(2 * peak - before - after, 1e-9)).clip(-0.5, 0.5)


def _ring_harmonics(contrast: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Return the [n, centres, rings, harmonics] Fourier series of the rings around each centre."""
    angles = np.arange(_ANGLES, dtype=np.float32) * np.float32(2 * np.pi / _ANGLES)
    rings = np.stack([np.outer(_RADII, np.cos(angles)), np.outer(_RADII, np.sin(angles))])
    points = centres[..., None, None] + rings[:, None]
    values = sample(contrast, points.reshape(len(contrast), 2, -1))
    basis = np.exp(-1j * np.outer(angles, np.arange(max(_HARMONICS)))).astype(np.complex64)
    harmonics = (values.reshape(-1, _ANGLES) @ basis.view(np.float32)).view(np.complex64)
    return harmonics.reshape(len(contrast), centres.shape[-1], len(_RADII), -1) * np.sqrt(_RADII)[:, None]
