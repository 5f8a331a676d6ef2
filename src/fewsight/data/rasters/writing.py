"""Pixels to a file, without loss."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fewsight.core.outputs import output_path
from fewsight.data.rasters.georeference import Georeference

GDAL_NO_DATA = 42113


def image_suffix(values: np.ndarray, is_georeferenced: bool = False) -> str:
    """PNG, which anything opens, where it can hold everything."""
    is_plain = values.dtype == np.uint8 and values.shape[2] in (1, 3) and not is_georeferenced
    return ".png" if is_plain else ".tif"


def write_image(
    path: Path,
    values: np.ndarray,
    place: Georeference | None = None,
    no_data: float | None = None,
    **tiff: Any,
) -> None:
    """``values`` is [H, W, bands]. ``tiff`` holds further arguments of ``tifffile.imwrite``."""
    flat = values[..., 0] if values.shape[2] == 1 else values
    with output_path(path, durable=False) as scratch:
        if path.suffix == ".png":
            Image.fromarray(flat).save(scratch, format="PNG", compress_level=1)
            return
        import tifffile

        tags = [] if place is None else place.tags()
        tags += [] if no_data is None else [(GDAL_NO_DATA, "s", 0, f"{no_data:.17g}", True)]
        options = {
            # As grey with further samples, a fourth band cannot be mistaken for transparency.
            "photometric": "rgb" if values.shape[2] == 3 else "minisblack",
            "planarconfig": "contig" if flat.ndim == 3 else None,
            "compression": "zlib",
            "compressionargs": {"level": 1},
            "predictor": values.dtype.kind in "iu" and values.itemsize < 8,
            "metadata": None,
        }
        tifffile.imwrite(scratch, flat, extratags=tags, maxworkers=1, **options | tiff)
