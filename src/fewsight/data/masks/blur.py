"""Masks whose edges were smoothed, or blurred by JPEG: finding their classes, and giving each pixel one."""

from collections.abc import Mapping, Sequence

import numpy as np

from fewsight.data.masks.files import BLANK, colours_of

LEAST_SEPARATION = 32
"""In levels. Classes that are closer than this cannot have survived a blur."""
_NEAR = 40
_RIPPLE = 4
"""How much JPEG unsettles a flat region."""
_FLAT_SIDE = 7
_LEAST_FLAT_PIXELS = 16
_LEAST_FLAT_SHARE = 0.1
"""Of the pixels with a class's value. A step on a smooth edge has far fewer flat ones."""
_REACH_OF_AN_EDGE = 9
_FEWEST_STEPS_OF_A_RAMP = 4


def levels_of(codes: np.ndarray | Sequence[int], is_colour: bool) -> np.ndarray:
    """Return [..., 3] for colours, and [..., 1] for greys."""
    codes = np.asarray(codes, np.int32)
    return colours_of(codes) if is_colour else codes[..., None]


def is_flat(codes: np.ndarray) -> np.ndarray:
    """Return [H, W] bool: whether each pixel equals its four neighbours."""
    padded = np.pad(codes, 1, mode="edge")
    neighbours = (padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:])
    return np.logical_and.reduce([codes == each for each in neighbours])


def classes_beneath(pixels: Mapping[int, int], flat_pixels: Mapping[int, int], is_colour: bool) -> list[int]:
    """Return the values that fill whole regions, given how many pixels of each there are, and are flat."""
    found: list[int] = []
    for code in sorted(flat_pixels, key=lambda code: -flat_pixels[code]):
        is_solid = flat_pixels[code] >= max(_LEAST_FLAT_PIXELS, _LEAST_FLAT_SHARE * pixels[code])
        if code != BLANK and is_solid and _distances([code], found, is_colour).min(initial=255) >= _NEAR:
            found.append(code)
    if not is_colour:
        # White lines may be too thin to have a flat pixel.
        found += [
            end
            for end in (0, 255)
            if all(abs(end - code) >= _NEAR for code in found)
            and any(abs(end - code) < 128 for code in pixels)
        ]
    return sorted(found)


def are_far_apart(classes: Sequence[int], is_colour: bool) -> bool:
    """Tell whether a blurred pixel could still be told to belong to one of these values."""
    distances = _distances(classes, classes, is_colour)
    return bool(distances[np.triu_indices(len(classes), 1)].min(initial=255) >= LEAST_SEPARATION)


def _distances(codes: Sequence[int] | np.ndarray, classes: Sequence[int], is_colour: bool) -> np.ndarray:
    """Return [codes, classes]: the largest difference in any band."""
    return np.abs(levels_of(codes, is_colour)[:, None] - levels_of(classes, is_colour)).max(axis=2)


def stray_value(codes: np.ndarray, classes: Sequence[int], is_colour: bool, is_lossy: bool) -> int | None:
    """Return a value that no blur between the classes explains, if the mask has one."""
    from scipy import ndimage

    values, inverse = np.unique(codes, return_inverse=True)
    is_far = (_distances(values, classes, is_colour).min(axis=1) >= _NEAR) & (values != BLANK)
    is_stray = ~np.isin(values, [*classes, BLANK])
    if not is_lossy:
        # A blur leaves a ramp of values, each of which mixes the classes.
        is_foreign = is_far & ~_are_blends(values, classes, is_colour)
        is_foreign |= is_stray & ~is_far & (is_stray.sum() < _FEWEST_STEPS_OF_A_RAMP)
        if is_foreign.any():
            return int(values[is_foreign][np.bincount(inverse.ravel())[is_foreign].argmax()])
    if not is_far.any():
        return None
    window = (_FLAT_SIDE, _FLAT_SIDE, 1)
    levels = levels_of(codes, is_colour).astype(np.int16)
    ripple = (ndimage.maximum_filter(levels, window) - ndimage.minimum_filter(levels, window)).max(axis=2)
    regions = codes[is_far[inverse.reshape(codes.shape)] & (ripple <= _RIPPLE * is_lossy)]
    return int(regions[len(regions) // 2]) if len(regions) >= _LEAST_FLAT_PIXELS else None


def _are_blends(values: np.ndarray, classes: Sequence[int], is_colour: bool) -> np.ndarray:
    """Tell for each value whether it lies near a mixture of up to three classes."""
    from scipy.optimize import nnls

    if not is_colour:
        return (values > min(classes)) & (values < max(classes))
    # The heavy last row makes the shares add up to one.
    corners = np.vstack([levels_of(classes, True).T, np.full(len(classes), 1e3)])
    sample = np.linspace(0, len(values) - 1, min(len(values), 500)).astype(int)
    are_blends = np.ones(len(values), bool)
    are_blends[sample] = [nnls(corners, [*each, 1e3])[1] < _NEAR for each in levels_of(values[sample], True)]
    return are_blends


def sharpened(codes: np.ndarray, classes: Sequence[int], is_colour: bool) -> np.ndarray:
    """Return the mask with the nearest class's value in each pixel that is not ``BLANK``.

    A blend of two classes may look like a third. So with more than two, a class that has no region nearby
    is passed over.
    """
    from scipy import ndimage

    values, inverse = np.unique(codes, return_inverse=True)
    inverse = inverse.reshape(codes.shape)
    offsets = levels_of(values, is_colour)[:, None] - levels_of(classes, is_colour)
    distances = np.linalg.norm(offsets, axis=2).astype(np.float32)
    nearest = distances.argmin(axis=1)[inverse]
    if len(classes) > 2:
        is_close = (distances.min(axis=1) < _NEAR)[inverse]
        is_nearby = np.stack(
            [
                ndimage.maximum_filter(
                    ndimage.minimum_filter(is_close & (nearest == place), 2), _REACH_OF_AN_EDGE
                )
                for place in range(len(classes))
            ],
            axis=2,
        )
        is_between = is_nearby.sum(axis=2) > 1
        nearest[is_between] = np.where(is_nearby[is_between], distances[inverse[is_between]], np.inf).argmin(
            axis=1
        )
    return np.where(codes == BLANK, BLANK, np.take(classes, nearest))
