"""Telling an object from a plain backdrop.

Controlled edits of images. Pixels are [H, W, bands], uint8 or float32, and keep their type.
"""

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


SPOTS = 12
_SPOT_RADII = (0.012, 0.03)
"""As shares of the object's width."""
_SPOT_DARKNESS = 0.85


def _like(original: np.ndarray, values: np.ndarray) -> np.ndarray:
    return (
        values.round().clip(0, 255).astype(np.uint8)
        if original.dtype == np.uint8
        else values.astype(np.float32)
    )


def dark_spots(
    pixels: np.ndarray, mask: np.ndarray, black: np.ndarray, generator: np.random.Generator
) -> np.ndarray:
    """Small soft spots inside ``mask``, clear of its outline. ``black`` [bands] is what they tend to."""
    width, depth = np.sqrt(mask.sum()), ndimage.distance_transform_edt(np.pad(mask, 1))[1:-1, 1:-1]
    centres = np.argwhere(depth >= 0.3 * depth.max())
    rows, columns = np.ogrid[: mask.shape[0], : mask.shape[1]]
    cover = np.zeros(mask.shape)
    for row, column in generator.choice(centres, SPOTS):
        radius = max(0.7, width * generator.uniform(*_SPOT_RADII))
        distance = np.hypot(rows - row, columns - column)
        cover = np.maximum(cover, np.clip(2.5 - 2 * distance / radius, 0, 1))
    return _like(pixels, pixels + (_SPOT_DARKNESS * cover * mask)[..., None] * (black - pixels))


def matched_noise(pixels: np.ndarray, edited: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """A sham for ``edited``: a change of the same energy, spread over the image as meaningless noise."""
    change = np.nan_to_num(resample(edited, pixels.shape[:2]).astype(np.float32) - pixels)
    noise = np.sqrt(np.square(change).mean((0, 1))) * generator.choice([-1, 1], (*pixels.shape[:2], 1))
    if pixels.dtype != np.uint8:
        return _like(pixels, pixels + noise)
    # Clipping on a white or black backdrop would lose half of the energy.
    return _like(pixels, np.where(np.abs(pixels + noise - 127.5) > 127.5, pixels - noise, pixels + noise))


def swap_backdrop(
    pixels: np.ndarray, mask: np.ndarray, donor: np.ndarray, donor_mask: np.ndarray
) -> np.ndarray:
    """The object of ``pixels`` on the backdrop of ``donor``."""
    # The donor's object goes with a margin for its blurred edge; the nearest backdrop fills the hole.
    hole = ndimage.binary_dilation(donor_mask, iterations=max(1, min(donor_mask.shape) // 50))
    nearest = ndimage.distance_transform_edt(donor_mask if hole.all() else hole, return_indices=True)[1]
    return np.where(mask[..., None], pixels, resample(donor[tuple(nearest)], mask.shape))


def resample(pixels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The nearest pixels on another grid, which neither invents values nor spreads no-data."""
    picks = (
        ((np.arange(new) + 0.5) * old / new).astype(int)
        for new, old in zip(shape, pixels.shape, strict=False)
    )
    return pixels[np.ix_(*picks)]


def shrunk(pixels: np.ndarray, side: int) -> np.ndarray:
    """Averaged over whole blocks, as far as leaves at least ``side`` pixels on the shorter edge."""
    step = min(pixels.shape[:2]) // side
    if step < 2:
        return pixels
    height, width = pixels.shape[0] // step, pixels.shape[1] // step
    blocks = pixels[: height * step, : width * step].reshape(height, step, width, step, -1)
    return _like(pixels, blocks.mean((1, 3), dtype=np.float32))
