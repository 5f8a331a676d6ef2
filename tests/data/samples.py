"""Small files for the tests of reading."""

import zlib

import numpy as np
from PIL import Image

from fewsight.core.messages import collect_notices
from fewsight.data.loading import load_images


def noise(seed, shape=(6, 8, 3), top=256, dtype=np.uint8):
    return np.random.default_rng(seed).integers(0, top, shape).astype(dtype)


def pixels_of(name):
    """What :func:`write_images` puts in the file of this name."""
    return noise(zlib.crc32(name.encode("utf-8", "surrogateescape")))


def write_images(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels_of(name)).save(root / name, format="PNG")
    return root


def load(data):
    """The images, and all notices as one text."""
    with collect_notices() as notices:
        return load_images(data), "\n".join(notices)


def by_path(images, *columns):
    values = [getattr(images, column) for column in columns]
    rows = values[0] if len(values) == 1 else zip(*values, strict=True)
    return dict(zip(images.paths, rows, strict=True))


def reasons(images):
    return {skip.path: skip.reason for skip in images.skipped}


def unit_pixels(path):
    """The one image at ``path``, in nominal units."""
    pixels = load_images(path).read(0)
    return pixels / 255 if pixels.dtype == np.uint8 else pixels
