"""Small sets of TIFFs, one for each way in which a file can hold its pixels."""

import warnings

import numpy as np
import rasterio

from tests.pictures import striped


def with_gap(values, marker):
    values[:7, 5:] = marker
    return values


def write_tiff(path, values, scales=None, mask=None, **options):
    height, width, bands = values.shape
    with (
        warnings.catch_warnings(action="ignore"),
        rasterio.open(path, "w", "GTiff", width, height, bands, dtype=values.dtype, **options) as file,
    ):
        file.write(np.moveaxis(values, 2, 0))
        if scales:
            file.scales = scales
            file.offsets = [-0.1] * bands
        if mask is not None:
            file.write_mask(mask)


KINDS = {
    "signed": (1, lambda path, values: write_tiff(path, values.astype(np.int16) * 9 - 1000)),
    "floats with -9999": (
        1,
        lambda path, values: write_tiff(path, with_gap(values * np.float32(3.7), -9999)),
    ),
    "signed with -9999": (
        5,
        lambda path, values: write_tiff(path, with_gap(values.astype(np.int16) * 9, -9999)),
    ),
    "declared no-data": (
        3,
        lambda path, values: write_tiff(path, with_gap(values.astype(np.uint16) * 9, 65535), nodata=65535),
    ),
    "8-bit no-data": (3, lambda path, values: write_tiff(path, with_gap(values, 0), nodata=0)),
    "scale and offset": (
        2,
        lambda path, values: write_tiff(path, values.astype(np.uint16) * 9, [1e-4, 3e-4], interleave="band"),
    ),
    "doubles with NaN": (4, lambda path, values: write_tiff(path, with_gap(values / 7, np.nan))),
    "32-bit integers": (1, lambda path, values: write_tiff(path, values.astype(np.int32) * 999)),
    "grey": (1, write_tiff),
}


def write_files(root, kind):
    bands, write = KINDS[kind]
    rng = np.random.default_rng(0)
    for number in range(16):
        (root / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        write(root / "ab"[number % 2] / f"{number}.tif", striped(rng, number % 2, 40, bands)[: 22 + number])
    return sorted(root.glob("*/*.tif"))
