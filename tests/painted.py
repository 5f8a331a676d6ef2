"""Small images with masks, and small parts with and without a defect."""

import numpy as np
from PIL import Image

from tests.pictures import photograph, with_noise

COLOURS = np.uint8([[0, 0, 0], [0, 176, 0], [255, 0, 0]])
_LOOKS = np.array([[200, 200, 200], [40, 140, 50], [150, 70, 20]])


def painted(seed, shape=(32, 48)):
    """Return an image and its class indices: a leaf with a spot, on a background."""
    rng = np.random.default_rng([7, seed])
    mask = np.zeros(shape, np.uint8)
    top, left = rng.integers(2, np.subtract(shape, 21))
    mask[top : top + 19, left : left + 19] = 1
    down, across = rng.integers(1, 10, 2)
    mask[top + down : top + down + 9, left + across : left + across + 9] = 2
    texture = photograph(rng, max(shape))[: shape[0], : shape[1]] / 5 - 25
    return with_noise(rng, _LOOKS[mask] + texture, 4), mask


def save(path, picture, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(path, **options)
    return path


def write_painted(
    root, seeds=range(6), image="images/{}.png", mask="masks/{}.png", stored=np.asarray, **options
):
    """Write images, and their masks as ``stored`` makes them of class indices. Return the indices."""
    pairs = [painted(seed) for seed in seeds]
    for seed, (pixels, indices) in zip(seeds, pairs, strict=True):
        save(root / image.format(seed), pixels)
        if mask:
            save(root / mask.format(seed), stored(indices), **options)
    return [indices for _, indices in pairs]


def part(seed, spot=None, shape=(32, 48)):
    """Return a grey part, with a red square at the row and column ``spot``."""
    rng = np.random.default_rng([8, seed])
    pixels = 60 + photograph(rng, max(shape))[: shape[0], : shape[1], :1].repeat(3, axis=2) / 2
    if spot is not None:
        pixels[spot[0] - 3 : spot[0] + 3, spot[1] - 3 : spot[1] + 3] = 255, 0, 0
    return with_noise(rng, pixels, 2)


def write_parts(folder, seeds, has_spots=False):
    for seed in seeds:
        save(folder / f"{seed}.png", part(seed, (8 + seed % 16, 8 + 5 * seed % 32) if has_spots else None))
    return folder
