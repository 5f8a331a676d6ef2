"""Small sets of three kinds of image, as a folder with a label table."""

import csv

import numpy as np
from PIL import Image

from tests.pictures import photograph, with_noise


def faint_stripes(count, seed=0, tint=0):
    """Return images and their kinds. Colour varies at random, so that no score is perfect."""
    rng = np.random.default_rng([1, seed])
    kinds = np.arange(count) % 3
    phases = rng.normal(0, 0.7, (count, 1))
    waves = np.sin(np.arange(14) * (kinds[:, None] + 1) * 0.7 + phases)[:, :, None, None]
    colours = rng.uniform(70, 180, (count, 1, 1, 3))
    colours[np.arange(count), ..., kinds] += tint
    return with_noise(rng, np.broadcast_to(colours + 10 * waves, (count, 14, 14, 3)), 22), kinds


def shuffled(count, seed=0):
    """Return such images with their kinds in a random order."""
    images, kinds = faint_stripes(count, seed)
    return images, np.random.default_rng([2, seed]).permutation(kinds)


def copied(pictures, copies):
    """Return each picture several times, at other sizes and with other noise, under an arbitrary kind."""
    rng = np.random.default_rng(0)
    originals = [Image.fromarray(photograph(rng, 32)) for _ in range(pictures)]
    images = [
        with_noise(rng, np.asarray(original.resize((32 - 2 * copy,) * 2)), 2)
        for original in originals
        for copy in range(copies)
    ]
    return images, (np.arange(pictures) % 3).repeat(copies)


def write_table(folder, images, labels, order=None, **columns):
    """Save the images, and return their table, whose rows are in this ``order``."""
    folder.mkdir(parents=True)
    order = range(len(images)) if order is None else order
    with (folder / "labels.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["file", "label", *columns])
        for place, row in enumerate(order):
            # Files are named by their place, as the rows of a folder are sorted by name.
            name = f"{place:03}-{row}.png"
            Image.fromarray(images[row]).save(folder / name)
            table.writerow([name, labels[row], *(column[row] for column in columns.values())])
    return folder / "labels.csv"


def row_of(path):
    """Return the row of the images that a file of :func:`write_table` holds."""
    return int(path.removesuffix(".png").rpartition("-")[2])
