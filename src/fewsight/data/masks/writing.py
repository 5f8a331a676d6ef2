"""Predicted masks in the form of the masks that a model learned from."""

import json
import math
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import Image

from fewsight.core.outputs import output_path
from fewsight.data.decoding.gdal_metadata import BandMetadata
from fewsight.data.rasters.georeference import Georeference
from fewsight.data.rasters.writing import gdal_tags, write_image
from fewsight.reporting.overlays import distinct_colours
from fewsight.targets.masks import Legend

_TILE = 256
_LARGEST_PLAIN_TIFF = 2**31


def in_own_values(indices: np.ndarray, legend: Legend) -> np.ndarray:
    """Return class indices [H, W] as the user's values [H, W], or colours [H, W, 3]."""
    values = np.array(legend.values)
    return values.astype(np.uint8 if values.max() < 256 else np.uint16)[indices]


def class_colours(legend: Legend) -> np.ndarray:
    """Return [C, 3] uint8 to show the classes in: the user's own colours, if they tell the classes apart."""
    values = np.array(legend.values)
    if values.ndim == 2:
        return values.astype(np.uint8)
    palette = np.reshape(np.array(legend.palette, np.uint8), (-1, 3))
    if values.max() < len(palette) and len(np.unique(palette[values], axis=0)) == len(values):
        return palette[values]
    colours = distinct_colours(len(values))
    has_background = legend.names[0].casefold() == "background" or (len(values) == 2 and values[0] == 0)
    return np.vstack([np.zeros((1, 3), np.uint8), colours[:-1]]) if has_background else colours


def write_mask(path: Path, indices: np.ndarray, legend: Legend, place: Georeference | None = None) -> None:
    """Write class indices [H, W] as a PNG or, with a ``place`` on Earth, as a GeoTIFF."""
    values = in_own_values(indices, legend)
    if place is not None or not legend.palette:
        write_image(path, np.atleast_3d(values), place)
        return
    picture = Image.fromarray(values)
    picture.putpalette(legend.palette)
    with output_path(path, durable=False) as scratch:
        picture.save(scratch, format="PNG", bits=8)


def map_legend(legend: Legend) -> dict[int, str]:
    """Return the class of each value of a scene's map, which has one band. Colours become their indices."""
    values = [value if isinstance(value, int) else index for index, value in enumerate(legend.values)]
    return dict(zip(values, legend.names, strict=True))


def write_pixel_map(
    path: Path,
    bands: Iterator[np.ndarray],
    shape: tuple[int, int],
    legend: Legend,
    place: Georeference | None,
) -> None:
    """Write a tiled GeoTIFF from ``bands`` [rows, W] of class indices, in which ``VOID`` is no data."""
    import tifffile  # Slow to import, and most sets have no TIFF.

    classes = map_legend(legend)
    dtype = np.min_scalar_type(max(classes))
    entries = 256**dtype.itemsize
    no_data = next(value for value in reversed(range(entries)) if value not in classes)
    values = np.array([*classes, no_data], dtype)
    palette = np.zeros((3, entries), np.uint16)
    palette[:, list(classes)] = 257 * class_colours(legend).T.astype(np.uint16)

    def tiles() -> Iterator[np.ndarray]:
        waiting = np.empty((0, shape[1]), dtype)
        for band in chain(bands, [None]):
            waiting = waiting if band is None else np.vstack([waiting, values[band]])
            while len(waiting) >= (1 if band is None else _TILE):
                yield from (waiting[:_TILE, left : left + _TILE] for left in range(0, shape[1], _TILE))
                waiting = waiting[_TILE:]

    metadata = BandMetadata(scales=(1,), offsets=(0,), names=("",), no_data=(no_data,))
    with output_path(path) as scratch:
        tifffile.imwrite(
            scratch,
            tiles(),
            shape=shape,
            dtype=dtype,
            bigtiff=math.prod(shape) > _LARGEST_PLAIN_TIFF,
            tile=(_TILE, _TILE),
            compression="zlib",
            photometric="palette",
            colormap=palette,
            description=json.dumps(classes),
            metadata=None,
            maxworkers=1,
            extratags=[*([] if place is None else place.tags()), *gdal_tags(metadata)],
        )
