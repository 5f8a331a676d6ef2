"""Laying one image on another, by the inverse compositional form of Lucas and Kanade's method."""

import numpy as np

from fewsight.data.near_duplicates.thumbnails import grid, sample, transformed

INNER_RADIUS = 0.92
"""However an image is turned about its centre, no corner fill comes within this distance of it."""


def align(
    first: np.ndarray, second: np.ndarray, transforms: np.ndarray, steps: int, stride: int = 2
) -> tuple[np.ndarray, np.ndarray]:
    """Refine the [n, 3, 3] affine transforms that lead from ``first`` to ``second``, both [n, S, S].

    Returns:
        The transforms, and the correlation of each pair under its transform.
    """
    count, side, _ = first.shape
    rows, columns = np.divmod(np.arange(side * side), side)
    is_used = (rows % stride == 0) & (columns % stride == 0) & (np.hypot(*grid(side)) < INNER_RADIUS)
    pixels = np.flatnonzero(is_used)
    points = grid(side)[:, pixels]
    flat = first.reshape(count, -1)
    template = flat[:, pixels]
    if steps:
        across = flat[:, pixels + 1] - flat[:, pixels - 1]
        down = flat[:, pixels + side] - flat[:, pixels - side]
        gradients = np.stack([across, down], axis=1) * (side / 4)
        homogeneous = np.vstack([points, np.ones(len(pixels), np.float32)])
        jacobian = (gradients[:, :, None] * homogeneous).reshape(count, 6, -1)
        hessian = jacobian @ jacobian.transpose(0, 2, 1)
        # The damping holds still whatever the image leaves free, such as a shift along stripes.
        damping = 1e-3 * np.trace(hessian, axis1=1, axis2=2)[:, None, None] / 6 + 1e-6
        solver = np.linalg.inv(hessian + damping * np.eye(6, dtype=np.float32))

    for step in range(steps + 1):
        landing = transformed(transforms, points)
        is_inside = landing[:, 0] ** 2 + landing[:, 1] ** 2 < INNER_RADIUS**2
        own, other = template * is_inside, sample(second, landing) * is_inside
        own_length, other_length = _length(own), _length(other)
        if step < steps:
            error = other * (own_length / other_length)[:, None] - own
            update = np.zeros((count, 3, 3), np.float32)
            update[:, :2] = (solver @ (jacobian @ error[:, :, None])).reshape(count, 2, 3).clip(-0.2, 0.2)
            transforms = transforms - transforms @ update
    return transforms, np.einsum("np,np->n", own, other) / (own_length * other_length)


def _length(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("np,np->n", values, values)) + 1e-9


def zooms(transforms: np.ndarray) -> np.ndarray:
    """Return the most that each transform stretches or shrinks any direction, as a factor of 1 or more."""
    largest, smallest = np.linalg.svd(transforms[:, :2, :2], compute_uv=False).T
    return np.maximum(largest, 1 / (smallest + 1e-6))


def is_unmoved(transforms: np.ndarray) -> np.ndarray:
    """Return whether each transform moves no point by more than a hundredth of the side."""
    return np.abs(transforms - np.eye(3)).sum(axis=2).max(axis=1) < 0.02


def is_tilted(transforms: np.ndarray, least_degrees: float = 1.2) -> np.ndarray:
    """Return whether each transform is a small turn, as augmentation makes, with or without a mirror."""
    (xx, xy), (yx, yy) = np.moveaxis(transforms[:, :2, :2], 0, -1)
    hand = np.sign(xx * yy - xy * yx)
    degrees = np.abs(np.degrees(np.arctan2(hand * yx - xy, hand * xx + yy)))
    # A turn slants both axes. Stripes can be sheared along themselves at no cost, which slants only one.
    least, most = np.sort(np.abs([xy, yx]), axis=0)
    is_shear = (most > 0.04) & (least < most / 7)
    return (degrees > least_degrees) & (degrees < 25) & ~is_shear


def is_turned_in_place(transforms: np.ndarray) -> np.ndarray:
    """Return whether each transform is a small turn about the centre, and nothing else."""
    keeps_centre = np.abs(transforms[:, :2, 2]).max(axis=1) < 0.01
    keeps_area = np.abs(np.abs(np.linalg.det(transforms)) - 1) < 0.02
    return is_tilted(transforms, least_degrees=0.15) & keeps_centre & keeps_area
