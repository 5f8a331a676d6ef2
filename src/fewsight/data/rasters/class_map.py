"""The classes of a scene's tiles as one georeferenced raster."""

import colorsys
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fewsight.data.decoding.gdal_metadata import BandMetadata
from fewsight.data.rasters.scenes import Scene, Tiling
from fewsight.data.rasters.writing import write_image


def write_class_map(
    path: Path,
    tiling: Tiling,
    scene: Scene,
    corners: Sequence[tuple[int, int]],
    probabilities: np.ndarray,
    classes: Sequence[str],
) -> None:
    """One cell for each stride. It holds 1 + the likeliest class of the tiles over its centre, or else 0."""
    step = tiling.stride
    down, across = (
        np.minimum(np.arange(0, length, step) + step / 2, length - 0.5)
        for length in (scene.height, scene.width)
    )
    votes = np.zeros((len(down), len(across), len(classes)), np.float32)
    for (top, left), shares in zip(corners, probabilities, strict=True):
        rows, columns = (
            down.searchsorted([top, top + tiling.size]),
            across.searchsorted([left, left + tiling.size]),
        )
        votes[slice(*rows), slice(*columns)] += shares
    dtype = np.uint8 if len(classes) < 256 else np.uint16
    codes = np.where(votes.any(axis=2), votes.argmax(axis=2) + 1, 0).astype(dtype)
    palette = np.zeros((3, np.iinfo(dtype).max + 1), np.uint16)
    for code in range(len(classes)):
        # Steps of the golden ratio keep any number of hues apart.
        palette[:, code + 1] = 65535 * np.array(
            colorsys.hsv_to_rgb(code * 0.618 % 1, 0.65, 0.9 - code % 2 / 5)
        )
    legend = json.dumps(dict(enumerate(classes, start=1)))
    place = scene.place and scene.place.window(0, 0, step)
    zero_is_no_tile = BandMetadata(scales=(1,), offsets=(0,), names=("",), no_data=(0,))
    write_image(
        path,
        codes[..., None],
        place,
        zero_is_no_tile,
        photometric="palette",
        colormap=palette,
        description=legend,
    )
