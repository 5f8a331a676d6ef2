"""How well two aligned images agree: in their fine detail, and at the spot where they differ most."""

from typing import NamedTuple

import numpy as np

from fewsight.data.near_duplicates.alignment import INNER_RADIUS
from fewsight.data.near_duplicates.thumbnails import blur, grid, sample, to_grey, transformed

_BLOCKS = 8
_FAINTEST_DETAIL = 0.002
"""Detail with less than this share of an image's mean gradient energy may come from compression alone."""
_EDGE_LEAK = 0.005
"""About this share of a clean edge's energy turns up along the edge, because of the pixel grid."""
_COLOURFUL = 0.25
"""The share of an image's variance that lies in the differences between its bands."""
_LOWEST_COLOUR_CORRELATION = 0.5


class Overlay(NamedTuple):
    """Pairs of images, each second one resampled so that it lies on the first."""

    first: np.ndarray
    """[n, bands, S, S], as ``second`` is."""
    second: np.ndarray
    inner: np.ndarray
    """[n, 1, S, S], 1 where both show the picture, whatever fills the corners of a turned one; else 0."""
    landing: np.ndarray
    """[n, 2, S * S] the point of the original second image that lies on each pixel."""

    @classmethod
    def of(cls, first: np.ndarray, second: np.ndarray, transforms: np.ndarray) -> "Overlay":
        """Lay each second image on the first, by the [n, 3, 3] transforms between them."""
        side = first.shape[-1]
        landing = transformed(transforms, grid(side))
        squared_radii = np.maximum((grid(side) ** 2).sum(axis=0), landing[:, 0] ** 2 + landing[:, 1] ** 2)
        inner = (squared_radii < (INNER_RADIUS - 2 / side) ** 2).reshape(-1, 1, side, side)
        return cls(first, sample(second, landing).reshape(first.shape), inner.astype(np.float32), landing)

    def subset(self, rows: np.ndarray) -> "Overlay":
        """Return these pairs."""
        return Overlay(*(array[rows] for array in self))


def with_equal_highlights(overlay: Overlay) -> Overlay:
    """Clip as much of each band in one image as brightening has burnt out in the other."""
    side = overlay.first.shape[-1]
    middle = slice(side * 3 // 16, side * 13 // 16, side // 32)
    images = np.stack([overlay.first, overlay.second])
    ranked = np.sort(images[..., middle, middle].reshape(*images.shape[:3], -1))
    darkest, brightest = ranked[..., :1], ranked[..., -1:]
    unburnt = (ranked <= brightest - 0.02 * (brightest - darkest)).sum(axis=-1, keepdims=True)
    ceilings = np.take_along_axis(
        ranked, unburnt.min(axis=0, keepdims=True).clip(0, ranked.shape[-1] - 1), -1
    )
    is_less_burnt = unburnt > unburnt[::-1] + 0.02 * ranked.shape[-1]
    first, second = np.minimum(images, np.where(is_less_burnt, ceilings, np.inf)[..., None])
    return overlay._replace(first=first, second=second)


def detail_agreement(overlay: Overlay) -> tuple[np.ndarray, np.ndarray]:
    """Correlate the fine detail of each pair, block by block.

    Look-alikes share their edges and stripes, and copies share what lies along and between them too. So in
    each block only one direction counts: that in which the structure tensor has the least energy.

    Returns:
        The mean correlation of the blocks in which both have such detail, and the share of those blocks.
    """
    area = overlay.inner[:, 0]
    first_x, first_y = _gradients(to_grey(overlay.first), area)
    second_x, second_y = _gradients(to_grey(overlay.second), area)
    own = _block_means(first_x**2, 2 * first_x * first_y, first_y**2)
    other = _block_means(second_x**2, 2 * second_x * second_y, second_y**2)
    cross = _block_means(first_x * second_x, first_x * second_y + first_y * second_x, first_y * second_y)
    (in_area,) = _block_means(area)

    xx, twice_xy, yy = own + other
    along = np.arctan2(twice_xy, xx - yy) / 2 + np.pi / 2
    direction = np.stack([np.cos(along) ** 2, np.cos(along) * np.sin(along), np.sin(along) ** 2])
    own_energy, other_energy, product = ((tensor * direction).sum(axis=0) for tensor in (own, other, cross))
    energy = np.sqrt((own_energy * other_energy).clip(0))
    correlation = product / (energy + 1e-9)

    weights = in_area * energy / (energy + _FAINTEST_DETAIL + _EDGE_LEAK * (xx + yy))
    total = weights.sum(axis=(1, 2))
    agreement = (weights * correlation).sum(axis=(1, 2)) / (total + 1e-9)
    return agreement, total / (in_area.sum(axis=(1, 2)) + 1e-9)


def colours_disagree(overlay: Overlay) -> np.ndarray:
    """Return which pairs are both colourful, with colours that vary in unrelated ways.

    A grey or a faded copy has too little colour to disagree.
    """
    chromas = []
    is_colourful = np.ones(len(overlay.first), bool)
    for images in (overlay.first, overlay.second):
        centred = images - _mean(images, overlay.inner)
        chroma = centred - centred.mean(axis=1, keepdims=True)
        is_colourful &= _product(chroma, chroma, overlay) > _COLOURFUL * _product(centred, centred, overlay)
        chromas.append(chroma)
    first, second = chromas
    energy = np.sqrt(_product(first, first, overlay) * _product(second, second, overlay))
    return is_colourful & (_product(first, second, overlay) < _LOWEST_COLOUR_CORRELATION * energy)


def _product(first: np.ndarray, second: np.ndarray, overlay: Overlay) -> np.ndarray:
    return _mean(first * second, overlay.inner).sum(axis=(1, 2, 3))


def largest_differences(overlay: Overlay) -> tuple[np.ndarray, np.ndarray]:
    """Measure the spot where the images of each pair differ most, once their tones are matched.

    The unit is the difference that is to be expected there, from the noise of the pair and from edges,
    which resampling blurs. Copies mostly stay under 2, and an object that only one image has gives 6 or more.

    Returns:
        The largest difference away from the corners, and the largest anywhere that the images overlap.
    """
    inner = overlay.inner
    overlap = _overlap(overlay.landing, inner.shape[-1])[:, None]
    first = _standardised(blur(overlay.first, 1.0), inner)
    second = _standardised(blur(overlay.second, 1.0), inner)
    # Only the edges that both images have count, or an object would excuse itself.
    first_edges, second_edges = (across**2 + down**2 for across, down in map(_differences, (first, second)))
    at_edges = 0.35 * np.sqrt(blur(np.minimum(first_edges, second_edges), 1.0))

    # Brightening clips highlights, so the tones of only one of the two may follow from the other's.
    inner_spots = []
    spots = []
    for source, target in ((first, second), (second, first)):
        error = np.abs(target - _tone_mapped(source, target, inner))
        # The mean of square roots, unlike the plain mean, is hardly raised by the spot itself.
        error /= at_edges + (2.4 * _mean(np.sqrt(error), inner) ** 2 + 0.02)
        inner_spots.append((error * inner).max(axis=(2, 3)))
        spots.append((error * overlap).max(axis=(2, 3)))
    return np.min(inner_spots, axis=0).max(axis=1), np.min(spots, axis=0).max(axis=1)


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
    powers = np.concatenate([np.ones_like(values), values, values**2], axis=2)
    # The fit is reweighted, so that an object cannot bend it to its own tones.
    fitted = values
    for _ in range(2):
        error = np.abs(wanted - fitted)
        weighted = powers * (inside / (1 + (error / (2 * _mean(error, inside) + 1e-3)) ** 4))
        gram = weighted @ powers.swapaxes(2, 3) + 0.01 * np.eye(3)
        coefficients = np.linalg.solve(gram, weighted @ wanted.swapaxes(2, 3)).astype(np.float32)
        fitted = coefficients.swapaxes(2, 3) @ powers
    constant, linear, quadratic = np.split(coefficients, 3, axis=2)
    brightest = target.max(axis=(2, 3), keepdims=True)
    return np.minimum(constant + source * (linear + source * quadratic), brightest)
