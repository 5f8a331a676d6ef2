"""The edits that ``sensitivity`` makes to one image, and the mask that tells its object from its backdrop.

Pixels are [H, W, bands], uint8 or float32, and every edit keeps their type.
"""

import numpy as np
from scipy import ndimage
from skimage.filters import threshold_otsu

SPOTS = 12

# As shares of the object's width.
_SPOT_RADII = (0.012, 0.03)
_SPOT_DARKNESS = 0.85

# The share of the picture that an object may cover.
_SMALLEST_OBJECT = 0.02
_LARGEST_OBJECT = 0.95
# A region under this share of the largest one's area is a speck, and no part of the object.
_SPECK = 0.05
_LEAST_CONTRAST = 20
_MOST_OBJECT_ON_BORDER = 0.35


def object_mask(picture: np.ndarray) -> np.ndarray | None:
    """Return the object's [H, W] mask in an [H, W, 3] uint8 picture, or ``None`` without a plain backdrop.

    The backdrop is the colour of the border. The object is every sizeable region that differs from it,
    with holes filled so that highlights count as inside.
    """
    border = np.ones(picture.shape[:2], dtype=bool)
    border[1:-1, 1:-1] = False
    contrast = np.linalg.norm(picture - np.median(picture[border], axis=0), axis=-1)
    contrast = ndimage.gaussian_filter(contrast, min(contrast.shape) / 150)
    # Otsu's threshold alone would cut through an object that has both dark and pale parts.
    threshold = max(_LEAST_CONTRAST, threshold_otsu(contrast) / 2)
    regions, count = ndimage.label(contrast > threshold)
    if not count:
        return None
    areas = np.bincount(regions.ravel())[1:]
    sizeable = 1 + np.flatnonzero(areas >= _SPECK * areas.max())
    mask = ndimage.binary_fill_holes(np.isin(regions, sizeable))
    has_plain_backdrop = (contrast[border] > threshold).mean() <= _MOST_OBJECT_ON_BORDER
    if has_plain_backdrop and _SMALLEST_OBJECT <= mask.mean() <= _LARGEST_OBJECT:
        return mask
    return None


def dark_spots(
    pixels: np.ndarray, mask: np.ndarray, black: np.ndarray, generator: np.random.Generator
) -> np.ndarray:
    """Add small soft spots inside ``mask``, clear of its outline. ``black`` [bands] is their colour."""
    object_width = np.sqrt(mask.sum())
    depth = ndimage.distance_transform_edt(np.pad(mask, 1))[1:-1, 1:-1]
    centres = np.argwhere(depth >= 0.3 * depth.max())
    rows, columns = np.ogrid[: mask.shape[0], : mask.shape[1]]
    cover = np.zeros(mask.shape)
    for row, column in generator.choice(centres, SPOTS):
        radius = max(0.7, object_width * generator.uniform(*_SPOT_RADII))
        distance = np.hypot(rows - row, columns - column)
        cover = np.maximum(cover, np.clip(2.5 - 2 * distance / radius, 0, 1))
    opacity = (_SPOT_DARKNESS * cover * mask)[..., None]
    return _in_type_of(pixels, pixels + opacity * (black - pixels))


def matched_noise(pixels: np.ndarray, edited: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Return a sham for ``edited``: a change of the same energy, spread over the image as noise."""
    change = np.nan_to_num(resample(edited, pixels.shape[:2]).astype(np.float32) - pixels)
    amplitude = np.sqrt(np.square(change).mean((0, 1)))
    noise = amplitude * generator.choice([-1, 1], (*pixels.shape[:2], 1))
    if pixels.dtype != np.uint8:
        return _in_type_of(pixels, pixels + noise)
    # Clipping on a white or black backdrop would lose half of the energy, so the sign is turned there.
    would_clip = np.abs(pixels + noise - 127.5) > 127.5
    return _in_type_of(pixels, np.where(would_clip, pixels - noise, pixels + noise))


def swap_backdrop(
    pixels: np.ndarray, mask: np.ndarray, donor: np.ndarray, donor_mask: np.ndarray
) -> np.ndarray:
    """Put the object of ``pixels`` on the backdrop of ``donor``."""
    # The donor's object goes with a margin for its blurred edge; the nearest backdrop fills the hole.
    hole = ndimage.binary_dilation(donor_mask, iterations=max(1, min(donor_mask.shape) // 50))
    if hole.all():
        hole = donor_mask
    _, nearest = ndimage.distance_transform_edt(hole, return_indices=True)
    backdrop = resample(donor[tuple(nearest)], mask.shape)
    return np.where(mask[..., None], pixels, backdrop)


def resample(pixels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resize by taking the nearest pixels, which neither invents values nor spreads no-data."""
    picks = (
        ((np.arange(new) + 0.5) * old / new).astype(int)
        for new, old in zip(shape, pixels.shape, strict=False)
    )
    return pixels[np.ix_(*picks)]


def shrunk(pixels: np.ndarray, side: int) -> np.ndarray:
    """Average over the largest whole blocks that leave at least ``side`` pixels on the shorter edge."""
    step = min(pixels.shape[:2]) // side
    if step < 2:
        return pixels
    height = pixels.shape[0] // step
    width = pixels.shape[1] // step
    blocks = pixels[: height * step, : width * step].reshape(height, step, width, step, -1)
    return _in_type_of(pixels, blocks.mean((1, 3), dtype=np.float32))


def _in_type_of(original: np.ndarray, values: np.ndarray) -> np.ndarray:
    if original.dtype == np.uint8:
        return values.round().clip(0, 255).astype(np.uint8)
    return values.astype(np.float32)
