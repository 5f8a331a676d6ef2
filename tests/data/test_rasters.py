import numpy as np
import pytest
import rasterio
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from fewsight.data.rasters import tiff_windows
from fewsight.data.rasters.georeference import Georeference
from fewsight.data.rasters.grid import stops_along
from fewsight.data.rasters.opening import open_raster
from fewsight.data.rasters.writing import write_image

LAYOUTS = [
    {"tile": (16, 32), "compression": "zlib", "predictor": True},
    {"rowsperstrip": 7, "compression": "lzw", "byteorder": ">", "predictor": True},
    {"rowsperstrip": 70, "compression": "zlib", "predictor": True},
    {"rowsperstrip": 70, "compression": "zstd", "bigtiff": True},
    {"byteorder": ">"},
]


@pytest.mark.parametrize("is_giant", [False, True])
@pytest.mark.parametrize("planar", ["contig", "separate"])
@pytest.mark.parametrize("dtype", ["uint16", "float32"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_windows_are_slices_of_the_whole(tmp_path, monkeypatch, layout, dtype, planar, is_giant):
    if is_giant:
        monkeypatch.setattr(tiff_windows, "_LARGEST_SEGMENT", 0)
        monkeypatch.setattr(tiff_windows, "_BYTES_AT_ONCE", 1000)
    values = np.random.default_rng(0).uniform(0, 4095, (70, 90, 5)).astype(dtype)
    stored = values if planar == "contig" else np.moveaxis(values, 2, 0)
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="minisblack", planarconfig=planar, **layout)
    with open_raster(tmp_path / "a.tif") as raster:
        for top, left, height, width in ((0, 0, 70, 90), (13, 31, 20, 35), (69, 89, 1, 1)):
            assert np.array_equal(raster.read(top, left, height, width), values[top:, left:][:height, :width])


@given(st.integers(2, 20), st.integers(0, 19), st.integers(0, 200), st.integers(0, 5))
def test_tiles_cover_the_axis_and_blocks_share_no_pixel(size, overlap, extra, block):
    owner = np.full(size + extra, -1)
    for start, number in stops_along(len(owner), size, max(1, size - overlap), block, covers_edge=True):
        assert start + size <= len(owner) and set(owner[start : start + size]) <= {-1, number}
        owner[start : start + size] = number
    assert (owner >= 0).all()


@pytest.mark.parametrize("kind", ["Area", "Point"])
@pytest.mark.parametrize("shear", [0, 3])
def test_a_window_keeps_its_place_as_gdal_reads_it(tmp_path, kind, shear):
    transform = rasterio.Affine(10, shear, 500_000, -shear, -10, 4_000_000)
    with rasterio.open(tmp_path / "a.tif", "w", "GTiff", 40, 40, 1, "EPSG:32633", transform, "uint8") as file:
        file.update_tags(AREA_OR_POINT=kind)
    with tifffile.TiffFile(tmp_path / "a.tif") as tiff:
        place = Georeference.of_tags(tiff.pages.first.tags)
    write_image(tmp_path / "b.tif", np.ones((4, 4, 1), np.uint8), place.window(5, 9, step=4))
    with rasterio.open(tmp_path / "b.tif") as part:
        assert part.crs.to_epsg() == 32633
        assert part.transform.almost_equals(transform * rasterio.Affine(4, 0, 9, 0, 4, 5))
