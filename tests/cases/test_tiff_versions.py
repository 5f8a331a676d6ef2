"""TIFFs are read alike by every tifffile that may be installed, and never in part."""

import inspect

import numpy as np
import pytest
import tifffile

import fewsight
from fewsight.data.decoding.files import read_file
from fewsight.data.decoding.picture import Unreadable
from tests.data.samples import noise, write_images

LAYOUTS = {
    "interleaved": lambda values: (values, {"photometric": "minisblack", "planarconfig": "contig"}),
    "planar": lambda values: (
        values.transpose(2, 0, 1),
        {"photometric": "minisblack", "planarconfig": "separate"},
    ),
    "imagej": lambda values: (
        values.transpose(2, 0, 1)[..., None],
        {"imagej": True, "metadata": {"axes": "CYXS"}},
    ),
    "ome": lambda values: (values.transpose(2, 0, 1), {"ome": True, "metadata": {"axes": "CYX"}}),
}


def write_tiff(path, values, layout, **more):
    stored, options = LAYOUTS[layout](values)
    tifffile.imwrite(path, stored, **options, **more)


def test_a_tiff_is_read_without_the_methods_that_tifffile_dropped(tmp_path, monkeypatch):
    # The older tifffile calls them itself, so they fail only when fewsight does.
    for name in ("get_axes", "get_shape"):
        if hasattr(tifffile.TiffPageSeries, name):
            monkeypatch.setattr(tifffile.TiffPageSeries, name, only_for_tifffile(name))
    write_images(tmp_path, "a.png")
    tifffile.imwrite(tmp_path / "b.tif", noise(0))
    assert fewsight.inspect(tmp_path).images == 2


def only_for_tifffile(name):
    method = getattr(tifffile.TiffPageSeries, name)

    def guarded(*arguments, **options):
        if inspect.currentframe().f_back.f_globals["__name__"].startswith("fewsight"):
            raise AttributeError(name)
        return method(*arguments, **options)

    return guarded


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("size", [(1, 7), (7, 1), (1, 1), (5, 7)])
def test_a_side_of_one_pixel(tmp_path, layout, size):
    values = noise(1, (*size, 5))
    write_tiff(tmp_path / "bands.tif", values, layout)
    tifffile.imwrite(tmp_path / "grey.tif", values[..., 0])
    assert np.array_equal(read_file(str(tmp_path / "bands.tif")).pixels, values)
    assert np.array_equal(read_file(str(tmp_path / "grey.tif")).pixels, values[..., :1])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("options", [{}, {"compression": "zlib", "rowsperstrip": 4}])
def test_a_cut_off_tiff_is_whole_or_left_out(tmp_path, layout, options):
    values, path = noise(2, (12, 12, 5)), tmp_path / "a.tif"
    write_tiff(path, values, layout, **options)
    content = path.read_bytes()
    for length in range(4, len(content), 23):
        path.write_bytes(content[:length])
        try:
            pixels = read_file(str(path)).pixels
        except Unreadable:
            continue
        assert np.array_equal(pixels, values), f"cut to {length} bytes"


def test_a_strip_that_is_shorter_than_its_rows_is_left_out(tmp_path):
    tifffile.imwrite(write_images(tmp_path, "a.png") / "b.tif", noise(3, (12, 12)), rowsperstrip=4)
    with tifffile.TiffFile(tmp_path / "b.tif", mode="r+b") as tiff:
        tiff.pages.first.tags["StripByteCounts"].overwrite((48, 20, 48))
    assert [skip.path for skip in fewsight.inspect(tmp_path).skipped] == ["b.tif"]
