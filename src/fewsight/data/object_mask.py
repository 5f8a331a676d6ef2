"""Telling an object from a plain backdrop."""

import numpy as np
from scipy import ndimage
from skimage.filters import threshold_otsu

_SMALLEST_SHARE, _LARGEST_SHARE = 0.02, 0.95
_FAINTEST_EDGE = 20
_MOST_ON_BORDER = 0.35
_SPECK = 0.05


def object_mask(picture: np.ndarray) -> np.ndarray | None:
    """[H, W] bool for an [H, W, 3] uint8 picture, or ``None`` where no backdrop stands out.

    The backdrop is the colour of the border. The object is every sizeable region that differs from it,
    with holes filled so that highlights count as inside.
    """
    border = np.ones(picture.shape[:2], dtype=bool)
    border[1:-1, 1:-1] = False
    contrast = np.linalg.norm(picture - np.median(picture[border], axis=0), axis=-1)
    contrast = ndimage.gaussian_filter(contrast, min(contrast.shape) / 150)
    # Otsu's level alone would cut through an object that has both dark and pale parts.
    level = max(_FAINTEST_EDGE, threshold_otsu(contrast) / 2)
    regions, count = ndimage.label(contrast > level)
    if not count:
        return None
    areas = np.bincount(regions.ravel())[1:]
    mask = ndimage.binary_fill_holes(np.isin(regions, 1 + np.flatnonzero(areas >= _SPECK * areas.max())))
    is_plain = (contrast[border] > level).mean() <= _MOST_ON_BORDER
    return mask if is_plain and _SMALLEST_SHARE <= mask.mean() <= _LARGEST_SHARE else None
