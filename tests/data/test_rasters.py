from itertools import product

import numpy as np
import pytest
import rasterio
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

from fewsight.data.rasters import tiff_windows
from fewsight.data.rasters.georeference import Georeference
from fewsight.data.rasters.opening import open_raster
from fewsight.data.rasters.scenes import Scene
from fewsight.data.rasters.writing import write_image
from fewsight.workflows.tile.grid import even_borders, fixed_borders, tile_starts
from fewsight.workflows.tile.sites import divide_sites, find_sites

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


@given(st.integers(2, 20), st.integers(0, 19), st.integers(0, 200), st.integers(0, 5), st.floats(1, 6))
def test_tiles_cover_the_axis_and_cross_no_border(size, overlap, extra, block, side):
    length, stride = size + extra, max(1, size - overlap)
    for borders in (fixed_borders(length, size, stride, block), even_borders(length, size, stride, side)):
        is_covered = np.zeros(length, bool)
        for start in tile_starts(length, size, stride, borders, covers_edge=True):
            assert start + size <= length and not any(start < border < start + size for border in borders)
            is_covered[start : start + size] = True
        assert is_covered.all()


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@given(st.integers(0, 2**32), st.sampled_from([0, 3]), st.sampled_from([0, 25]))
@settings(max_examples=12)
def test_tiles_of_two_groups_share_no_ground(seed, overlap, most_degrees):
    rng, scenes = np.random.default_rng(seed), []
    for number in range(3):
        transform = rasterio.Affine.translation(*rng.uniform(0, 60, 2))
        transform *= rasterio.Affine.rotation(rng.uniform(0, most_degrees))
        transform *= rasterio.Affine.scale(rng.choice([1, 1.5]))
        place = Georeference(transform=transform[:6])
        scenes.append(Scene(name=str(number), source="", height=50, width=64, place=place))
    points, owners = np.mgrid[-40:170:1.3, 0:170:1.3].reshape(2, -1), {}
    for site in divide_sites(find_sites(scenes, 8), 8 - overlap, None, {}):
        corners = {scene.name: list(product(*site.starts(scene, 8 - overlap, True))) for scene in site.scenes}
        groups = iter(site.groups(corners))
        for scene in site.scenes:
            columns, rows = ~rasterio.Affine(*scene.place.transform) * points
            for (top, left), group in zip(corners[scene.name], groups, strict=False):
                is_inside = (np.abs(rows - top - 4) < 3.5) & (np.abs(columns - left - 4) < 3.5)
                for point in np.flatnonzero(is_inside) if group else ():
                    assert owners.setdefault(point, group) == group
    assert len(set(owners.values())) >= 10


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
