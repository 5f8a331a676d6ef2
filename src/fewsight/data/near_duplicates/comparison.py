"""How well two aligned images agree: in their fine detail, and at the spot where they differ most."""

import numpy as np

from fewsight.data.near_duplicates.alignment import INNER_RADIUS
from fewsight.data.near_duplicates.filters import blur, grid, sample, transformed

_BLOCKS = 8
_FAINTEST_DETAIL = 0.002
"""Detail with less than this share of an image's mean gradient energy may come from compression alone."""
_EDGE_LEAK = 0.005
"""About this share of a clean edge's energy turns up along the edge, because of the pixel grid."""


def detail_agreement(
    first: np.ndarray, second: np.ndarray, transforms: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Correlate the fine detail of [n, S, S] images block by block, with ``second`` laid on ``first``.

    Look-alikes share their edges and stripes, and copies share what lies along and between them too. So in
    each block only one direction counts: that in which the structure tensor has the least energy.

    Returns:
        The mean correlation of the blocks that have such detail, and the share of the blocks that have it.
    """
    side = first.shape[-1]
    landing = transformed(transforms, grid(side))
    area = _inner_area(landing, side).astype(np.float32)
    first_x, first_y = _gradients(first, area)
    second_x, second_y = _gradients(sample(second, landing).reshape(first.shape), area)
    own = _block_means(first_x**2, 2 * first_x * first_y, first_y**2)
    other = _block_means(second_x**2, 2 * second_x * second_y, second_y**2)
    cross = _block_means(first_x * second_x, first_x * second_y + first_y * second_x, first_y * second_y)
    (in_area,) = _block_means(area)

    xx, twice_xy, yy = own + other
    along = np.arctan2(twice_xy, xx - yy) / 2 + np.pi / 2
    direction = np.stack([np.cos(along) ** 2, np.cos(along) * np.sin(along), np.sin(along) ** 2])
    own_energy, other_energy, product = ((tensor * direction).sum(axis=0) for tensor in (own, other, cross))
    correlation = product / (np.sqrt((own_energy * other_energy).clip(0)) + 1e-9)

    energy = (own_energy + other_energy).clip(0) / 2
    weights = in_area * energy / (energy + _FAINTEST_DETAIL + _EDGE_LEAK * (xx + yy))
    total = weights.sum(axis=(1, 2))
    agreement = (weights * correlation).sum(axis=(1, 2)) / (total + 1e-9)
    return agreement, total / (in_area.sum(axis=(1, 2)) + 1e-9)


def largest_differences(
    first: np.ndarray, second: np.ndarray, transforms: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Measure the spot where [n, bands, S, S] images differ most, once their tones are matched.

    The unit is the difference that is to be expected there, from the noise of the pair and from edges,
    which resampling blurs. Copies mostly stay under 2, and an object that only one image has gives 5 to 10.

    Returns:
        The largest difference away from the corners, and the largest anywhere that the images overlap.
    """
    side = first.shape[-1]
    landing = transformed(transforms, grid(side))
    inner = _inner_area(landing, side)[:, None].astype(np.float32)
    overlap = _overlap(landing, side)[:, None]
    second = sample(second, landing).reshape(first.shape)
    first, second = _standardised(blur(first, 1.0), inner), _standardised(blur(second, 1.0), inner)
    across, down = _differences((first + second) / 2)
    at_edges = 0.3 * np.sqrt(blur(across**2 + down**2, 1.0))

    # Brightening clips highlights, so the tones of only one of the two may follow from the other's.
    inner_spots, spots = [], []
    for source, target in ((first, second), (second, first)):
        error = np.abs(target - _tone_mapped(source, target, inner))
        error /= at_edges + (2 * _mean(error, inner) + 0.02)
        inner_spots.append((error * inner).max(axis=(2, 3)))
        spots.append((error * overlap).max(axis=(2, 3)))
    return np.min(inner_spots, axis=0).max(axis=1), np.min(spots, axis=0).max(axis=1)


def is_unmoved(transforms: np.ndarray) -> np.ndarray:
    """Return whether each transform moves no point by more than about a hundredth of the side."""
    return np.abs(transforms - np.eye(3)).sum(axis=2).max(axis=1) < 0.02


def _inner_area(landing: np.ndarray, side: int) -> np.ndarray:
    """Return the [n, S, S] pixels that both images show, and that cannot be the fill of a turned corner."""
    squared_radii = np.maximum((grid(side) ** 2).sum(axis=0), landing[:, 0] ** 2 + landing[:, 1] ** 2)
    return (squared_radii < (INNER_RADIUS - 2 / side) ** 2).reshape(-1, side, side)


def _overlap(landing: np.ndarray, side: int) -> np.ndarray:
    """Return the [n, S, S] pixels that both images show, less a rim where one was cut off or moved."""
    points = grid(side)
    is_still = np.abs(landing - points).max(axis=(1, 2)) < 1 / side
    reach = np.maximum(np.abs(points).max(axis=0), np.abs(landing).max(axis=1))
    return ((reach < 1 - 5 / side) | is_still[:, None]).reshape(-1, side, side)


def _differences(images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the central differences across and down, with zeros at the border."""
    across, down = np.zeros_like(images), np.zeros_like(images)
    across[..., 1:-1] = (images[..., 2:] - images[..., :-2]) / 2
    down[..., 1:-1, :] = (images[..., 2:, :] - images[..., :-2, :]) / 2
    return across, down


def _gradients(images: np.ndarray, area: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the gradients of the fine detail within ``area``, scaled to a mean energy of 1."""
    across, down = _differences(blur(images, 0.8) - blur(images, 2.0))
    scale = area / np.sqrt(_mean(across**2 + down**2, area) + 1e-12)
    return across * scale, down * scale


def _mean(images: np.ndarray, area: np.ndarray) -> np.ndarray:
    total = np.einsum("...hw,...hw->...", images, area)
    return (total / (area.sum(axis=(-2, -1)) + 1e-6))[..., None, None]


def _block_means(*maps: np.ndarray) -> np.ndarray:
    width = maps[0].shape[-1] // _BLOCKS
    pooling = np.repeat(np.eye(_BLOCKS, dtype=np.float32), width, axis=1) / width
    return np.stack([pooling @ values @ pooling.T for values in maps])


def _standardised(images: np.ndarray, area: np.ndarray) -> np.ndarray:
    """Centre each band and scale it to about unit variance. A nearly plain band is not magnified so far."""
    centred = images - _mean(images, area)
    variance = _mean(centred**2, area)
    return centred / np.sqrt(variance + 0.1 * variance.mean(axis=1, keepdims=True) + 1e-12)


def _tone_mapped(source: np.ndarray, target: np.ndarray, area: np.ndarray) -> np.ndarray:
    """Return the quadratic function of each band of ``source`` that is nearest to that of ``target``."""
    # Three coefficients need no more than every other pixel.
    values, wanted, inside = (
        each[..., ::2, ::2].reshape(*each.shape[:2], 1, -1) for each in (source, target, area)
    )
    powers = np.concatenate([np.ones_like(values), values, values**2], axis=2) * inside
    gram = powers @ powers.swapaxes(2, 3) + 0.01 * np.eye(3)
    coefficients = np.linalg.solve(gram, powers @ wanted.swapaxes(2, 3)).astype(np.float32)
    constant, linear, quadratic = np.split(coefficients, 3, axis=2)
    return constant + source * (linear + source * quadratic)
