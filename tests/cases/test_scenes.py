"""Tiles keep what their scene means, groups follow the ground, and maps are made at the trained scale."""

import csv
import os
import sys

import numpy as np
import pytest
import rasterio
import tifffile
from PIL import Image, ImageCms
from rasterio.warp import transform as reproject

import fewsight

sweep = pytest.mark.sweep
pytestmark = pytest.mark.filterwarnings(
    "ignore::rasterio.errors.NotGeoreferencedWarning", "ignore::PendingDeprecationWarning"
)


def noise(height, width, bands=3, dtype="uint8", seed=0):
    return np.random.default_rng(seed).integers(1, 250, (height, width, bands)).astype(dtype)


def north_up(east=0, south=0, pixel=10):
    return rasterio.Affine(pixel, 0, 500_000 + east, 0, -pixel, 4_000_000 - south)


def write_scene(path, values, transform=None, crs="EPSG:32633", driver="GTiff", edit=None, **options):
    height, width, bands = values.shape
    shape = (width, height, bands, crs, transform or north_up(), values.dtype)
    with rasterio.open(path, "w", driver, *shape, **options) as file:
        file.write(np.moveaxis(values, 2, 0))
        if edit:
            edit(file)
    return path


def rows_of(folder):
    with (folder / "tiles.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def window_of(values, row, size):
    return values[int(row["top"]) :, int(row["left"]) :][:size, :size]


def as_read(path):
    """The pixels that every command sees."""
    from fewsight.data.loading import load_images

    pixels = load_images(path).read(0)
    return pixels / np.float32(255) if pixels.dtype == np.uint8 else pixels


def assert_tiles_read_as_the_scene(scene, out, size):
    whole = as_read(scene)
    for row in rows_of(out):
        tile, window = as_read(out / row["path"]), window_of(whole, row, size)
        assert tile.shape == window.shape
        np.testing.assert_allclose(tile, window, atol=1e-6)


def test_every_channel_of_an_imagej_file_with_one_page_is_cut(tmp_path):
    values = noise(32, 32, 3, "uint16")
    stack = np.moveaxis(values, 2, 0)
    tifffile.imwrite(tmp_path / "a.tif", stack, imagej=True, metadata={"axes": "CYX"}, truncate=True)
    out = fewsight.tile(tmp_path / "a.tif", 16, tmp_path / "out").out
    for row in rows_of(out):
        assert np.array_equal(tifffile.imread(out / row["path"]), window_of(values, row, 16))


@pytest.mark.parametrize("kept_in", ["the file", "msk", "aux.xml", "a png's msk"])
def test_ground_without_data_is_dropped_and_marked_however_it_is_declared(tmp_path, kept_in):
    values, has_data = noise(32, 32), np.ones((32, 32), bool)
    has_data[:, :14], has_data[:4] = False, False
    scene = tmp_path / ("a.png" if "png" in kept_in else "a.tif")
    if kept_in == "aux.xml":
        write_scene(scene, values * has_data[..., None])
        bands = "".join(
            f'<PAMRasterBand band="{n}"><NoDataValue>0</NoDataValue></PAMRasterBand>' for n in "123"
        )
        (tmp_path / "a.tif.aux.xml").write_text(f"<PAMDataset>{bands}</PAMDataset>")
    elif "png" in kept_in:
        write_scene(scene, values, driver="PNG")
        with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False):
            write_scene(tmp_path / "b.tif", values, edit=lambda file: file.write_mask(has_data)).unlink()
        (tmp_path / "b.tif.msk").rename(tmp_path / "a.png.msk")
    else:
        with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=kept_in == "the file"):
            write_scene(scene, values, edit=lambda file: file.write_mask(has_data))
    result = fewsight.tile(tmp_path, 16, tmp_path / "out")
    assert (result.tiles, result.no_data) == (2, 2)
    assert not any("not taken" in notice for notice in result.notices)
    for row in rows_of(result.out):
        with rasterio.open(result.out / row["path"]) as tile:
            assert np.array_equal(tile.dataset_mask() > 0, window_of(has_data, row, 16))
    assert_tiles_read_as_the_scene(scene, result.out, 16)


@pytest.mark.parametrize(
    "options", [{}, {"profile": "GeoTIFF"}, {"driver": "HFA"}], ids=["tags", "aux", "img"]
)
def test_tiles_keep_scale_offset_and_band_names(tmp_path, options):
    def calibrate(file):
        file.scales, file.offsets, file.descriptions = (1e-4, 2e-4), (-0.1, 0), ("red", "près <IR>")

    scene = tmp_path / ("a.img" if "driver" in options else "a.tif")
    write_scene(scene, noise(32, 32, 2, "uint16") + 1000, edit=calibrate, **options)
    out = fewsight.tile(scene, 16, tmp_path / "out").out
    with rasterio.open(out / rows_of(out)[-1]["path"]) as tile:
        assert (tile.scales, tile.offsets) == ((1e-4, 2e-4), (-0.1, 0))
        assert tile.descriptions == ("red", "près <IR>")
    if scene.suffix == ".tif":
        assert_tiles_read_as_the_scene(scene, out, 16)


@pytest.mark.parametrize("name", ["a.tif", "a.png", "a.jpg"])
def test_tiles_keep_the_colour_profile(tmp_path, name):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"####").replace(b"gXYZ", b"rXYZ").replace(b"####", b"gXYZ")
    Image.fromarray(noise(32, 32)).save(tmp_path / name, icc_profile=profile)
    out = fewsight.tile(tmp_path / name, 16, tmp_path / "out").out
    with Image.open(out / rows_of(out)[0]["path"]) as tile:
        assert tile.info.get("icc_profile") == profile
    assert_tiles_read_as_the_scene(tmp_path / name, out, 16)


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_transparent_pixels_of_a_tile_read_as_the_scenes_do(tmp_path, dtype):
    values = noise(32, 32, 4, dtype)
    values[..., 3] = np.iinfo(dtype).max
    values[:5, :, 3], values[20:, 20:, 0] = 0, 0
    scene = write_scene(tmp_path / "a.tif", values, photometric="RGB", alpha="YES")
    assert_tiles_read_as_the_scene(scene, fewsight.tile(scene, 16, tmp_path / "out").out, 16)


@pytest.mark.parametrize(
    ("mode", "name"), [("RGBA", "a.png"), ("LA", "a.png"), ("CMYK", "a.jpg"), ("P", "a.tif")]
)
def test_other_kinds_of_picture_read_alike_whole_and_in_tiles(tmp_path, mode, name):
    exif = Image.Exif()
    exif[274] = 6
    # A TIFF's palette has no alpha.
    Image.fromarray(noise(32, 48, 3 if mode == "P" else 4)).convert(mode).save(tmp_path / name, exif=exif)
    assert_tiles_read_as_the_scene(
        tmp_path / name, fewsight.tile(tmp_path / name, 16, tmp_path / "out").out, 16
    )


def test_tiles_keep_the_channel_names_of_an_ome_tiff(tmp_path):
    names = {"axes": "CYX", "Channel": {"Name": ["DAPI", "GFP"]}}
    tifffile.imwrite(tmp_path / "a.ome.tif", np.moveaxis(noise(32, 32, 2, "uint16"), 2, 0), metadata=names)
    out = fewsight.tile(tmp_path / "a.ome.tif", 16, tmp_path / "out").out
    with rasterio.open(out / rows_of(out)[0]["path"]) as tile:
        assert tile.descriptions == ("DAPI", "GFP")


@pytest.mark.parametrize("orientation", range(2, 9))
def test_tiles_are_upright_and_each_pixel_keeps_its_place(tmp_path, orientation):
    values = np.arange(16 * 32, dtype="uint16").reshape(16, 32)
    tags = [(274, "H", 1, orientation), (33550, "d", 3, (1, 1, 0)), (33922, "d", 6, (0, 0, 0, 0, 16, 0))]
    tifffile.imwrite(tmp_path / "a.tif", values, extratags=tags)
    out = fewsight.tile(tmp_path / "a.tif", 16, tmp_path / "out").out
    assert_tiles_read_as_the_scene(tmp_path / "a.tif", out, 16)
    with rasterio.open(out / rows_of(out)[-1]["path"]) as tile:
        x, y = tile.xy(3, 5)
        assert tile.read(1)[3, 5] == values[int(16 - y), int(x)]


def test_centres_are_right_where_coordinates_name_a_pixels_middle(tmp_path):
    write_scene(tmp_path / "a.tif", noise(16, 16), edit=lambda file: file.update_tags(AREA_OR_POINT="Point"))
    (row,) = rows_of(fewsight.tile(tmp_path / "a.tif", 16, tmp_path / "out").out)
    assert (float(row["x"]), float(row["y"])) == north_up() * (8, 8)


def test_a_colour_space_that_is_read_whole_keeps_its_place(tmp_path):
    write_scene(tmp_path / "a.tif", noise(32, 32, 4), photometric="CMYK")
    assert rows_of(fewsight.tile(tmp_path / "a.tif", 16, tmp_path / "out").out)[0]["x"] == "500080.0"


def groups_at_points(out):
    """For points all over the ground, the groups whose tiles GDAL finds there."""
    steps = np.arange(-400.0, 3000, 17)
    east, north = (each.ravel() for each in np.meshgrid(500_000 + steps, 4_000_000 - steps))
    points, found = {}, [set() for _ in east]
    for row in rows_of(out):
        with rasterio.open(out / row["path"]) as tile:
            if tile.crs not in points:
                points[tile.crs] = tuple(map(np.array, reproject("EPSG:32633", tile.crs, east, north)))
            pixels = np.array(~tile.transform * points[tile.crs])
            for point in np.flatnonzero(((pixels > 0.5) & (pixels < tile.width - 0.5)).all(axis=0)):
                found[point].add(row["group"])
    return [groups for groups in found if groups]


def elsewhere(crs, east, south, pixel):
    (x,), (y,) = reproject("EPSG:32633", crs, [500_000 + east], [4_000_000 - south])
    return {"crs": crs, "transform": rasterio.Affine(pixel, 0, x, 0, -pixel, y)}


SECOND_SCENES = {
    "shifted": {"transform": north_up(430, 250)},
    "coarser": {"transform": north_up(-300, 100, 15)},
    "turned": {"transform": rasterio.Affine(9.4, -3.42, 500_300, -3.42, -9.4, 4_000_000)},
    "next zone": elsewhere("EPSG:32634", 300, 200, 10),
    "degrees": elsewhere("EPSG:4326", 300, 200, 1e-4),
}


@pytest.mark.parametrize(
    ("second", "overlap"),
    [
        pytest.param(
            name, overlap, marks=() if (name, overlap) in [("shifted", 0), ("next zone", 0)] else sweep
        )
        for name in SECOND_SCENES
        for overlap in (0, 6)
    ],
)
def test_no_place_is_in_two_groups_and_there_are_enough(tmp_path, second, overlap):
    write_scene(tmp_path / "a.tif", noise(128, 128))
    write_scene(tmp_path / "b.tif", noise(128, 128, seed=1), **SECOND_SCENES[second])
    result = fewsight.tile(tmp_path, 16, tmp_path / "out", overlap=overlap)
    assert max(map(len, groups_at_points(result.out))) == 1
    assert result.groups >= (10 if overlap else 20)
    if second in ("shifted", "coarser"):
        assert result.tiles == len(list(result.out.glob("tiles/*/*"))) >= 128


def test_scenes_that_only_touch_or_only_share_numbers_stay_apart(tmp_path):
    for name, options in {"a": {}, "b": {"transform": north_up(320)}, "c": {"crs": "EPSG:32610"}}.items():
        write_scene(tmp_path / f"{name}.tif", noise(32, 32), **options)
    assert fewsight.tile(tmp_path, 16, tmp_path / "out", block=0).groups == 3


@pytest.mark.parametrize(("side", "filled"), [(64, 64), pytest.param(96, 96, marks=sweep), (320, 80)])
def test_one_scene_gives_enough_groups_even_if_most_of_it_is_empty(tmp_path, side, filled):
    values = np.zeros((side, side, 3), np.uint8)
    values[:filled, :filled] = noise(filled, filled)
    result = fewsight.tile(write_scene(tmp_path / "a.tif", values, nodata=0), 8, tmp_path / "out")
    assert 20 <= result.groups < result.tiles / 2


def two_fields(path, pixel, **options):
    """1280 by 640 metres: dark in the west, and red in the east."""
    values = noise(int(640 / pixel), int(1280 / pixel)) // 4
    values[:, values.shape[1] // 2 :, 0] += 150
    return write_scene(path, values, **{"transform": north_up(pixel=pixel)} | options)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    home = tmp_path_factory.mktemp("fields")
    out = fewsight.tile(two_fields(home / "a.tif", 10), 16, home / "tiles", block=1).out
    lines = [f"{row['path']},{'west' if int(row['left']) < 64 else 'east'}" for row in rows_of(out)]
    (out / "labels.csv").write_text("\n".join(["path,label", *lines]))
    fewsight.compare(out / "labels.csv", "pixels", probe="logistic", permutations=0, out=home / "model")
    return home / "model"


@pytest.mark.parametrize(
    ("pixel", "options"),
    [
        (5, {}),
        pytest.param(20, {}, marks=sweep),
        pytest.param(5, elsewhere("EPSG:4326", 0, 0, 5e-5), marks=sweep),
        pytest.param(5, elsewhere("EPSG:3857", 0, 0, 6.19), marks=sweep),
        pytest.param(5, {"crs": "EPSG:2263", "transform": north_up(pixel=16.404)}, marks=sweep),
    ],
)
def test_a_map_at_another_resolution_stops_and_names_the_size_that_works(
    model, tmp_path, cli, pixel, options
):
    scene, size = two_fields(tmp_path / "b.tif", pixel, **options), 160 // pixel
    fewsight.tile(scene, 16, tmp_path / "wrong")
    refused = cli("predict", model, tmp_path / "wrong", "--map", tmp_path / "map.tif")
    assert refused.code == 2 and f"--size {size}" in refused.err and not (tmp_path / "map.tif").exists()
    fewsight.predict(model, fewsight.tile(scene, size, tmp_path / "right").out, map=tmp_path / "map.tif")
    assert tifffile.imread(tmp_path / "map.tif").tolist() == [[2] * 4 + [1] * 4] * 4


def test_maps_of_overlapping_scenes_have_no_gaps_and_replace_nothing(model, tmp_path, cli):
    scenes = [
        two_fields(tmp_path / "a.tif", 10),
        two_fields(tmp_path / "b.tif", 10, **SECOND_SCENES["next zone"]),
    ]
    out = fewsight.tile(scenes, 16, tmp_path / "tiles").out
    (tmp_path / "map-b.tif").write_text("mine")
    refused = cli("predict", model, out, "--map", tmp_path / "map.tif")
    assert (tmp_path / "map-b.tif").read_bytes() == b"mine"
    assert refused.code == 2 and not (tmp_path / "map-a.tif").exists()
    (tmp_path / "map-b.tif").unlink()
    for _ in range(2):
        maps = fewsight.predict(model, out, map=tmp_path / "map.tif").maps
    assert len(rows_of(out)) < 64
    assert [tifffile.imread(file).tolist() for file in maps] == [[[2] * 4 + [1] * 4] * 4] * 2


@pytest.fixture
def remove_gdal(monkeypatch):
    return lambda: monkeypatch.setitem(sys.modules, "rasterio", None)


@pytest.mark.parametrize("kind", ["world file", "aux.xml", "jp2", "two systems"])
def test_without_the_extra_a_place_is_never_lost(tmp_path, cli, remove_gdal, kind):
    write_scene(tmp_path / "plain.tif", noise(32, 32))
    if kind == "world file":
        tifffile.imwrite(tmp_path / "a.tif", noise(32, 32))
        (tmp_path / "a.TFW").write_text("10\n0\n0\n-10\n500005\n3999995\n")
    elif kind == "two systems":
        write_scene(tmp_path / "a.tif", noise(32, 32), **SECOND_SCENES["next zone"])
    else:
        name, driver = ("a.jp2", "JP2OpenJPEG") if kind == "jp2" else ("a.png", "PNG")
        with rasterio.Env(GDAL_PAM_ENABLED=kind != "jp2"):
            write_scene(tmp_path / name, noise(32, 32), driver=driver)
    remove_gdal()
    outcome = cli("tile", tmp_path, "--size", 16, "--out", tmp_path / "out")
    assert outcome.code == 2 and "rasterio" in outcome.err and not (tmp_path / "out").exists()


def test_without_the_extra_what_needs_none_is_cut(tmp_path, remove_gdal):
    write_scene(tmp_path / "a.tif", noise(32, 32))
    write_scene(tmp_path / "b.tif", noise(32, 32), north_up(160))
    (tmp_path / "a.tif.aux.xml").write_text("<PAMDataset><Metadata/></PAMDataset>")
    Image.fromarray(noise(32, 32)).save(tmp_path / "c.jp2")
    remove_gdal()
    result = fewsight.tile(tmp_path, 16, tmp_path / "out")
    assert result.tiles == 12 and not any("extra" in notice for notice in result.notices)


def replace_keeping_size_and_time(scene, values, **options):
    before = scene.stat()
    write_scene(scene, values, **options)
    os.utime(scene, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert scene.stat().st_size == before.st_size


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file() and file.name != ".lock"}


def test_a_replaced_scene_gives_the_new_tiles(tmp_path):
    scene, values = write_scene(tmp_path / "a.tif", noise(32, 32)), noise(32, 32, seed=1)
    fewsight.tile(scene, 16, tmp_path / "out")
    values[:16, :16] = 9
    replace_keeping_size_and_time(scene, values)
    out = fewsight.tile(scene, 16, tmp_path / "out").out
    assert len(rows_of(out)) == len(list(out.glob("tiles/*/*"))) == 3
    for row in rows_of(out):
        assert np.array_equal(tifffile.imread(out / row["path"]), window_of(values, row, 16))


@pytest.mark.parametrize("table", ["tiles.csv", "round-1.csv"])
def test_labels_stay_with_their_pixels(tmp_path, cli, table):
    scene, out = write_scene(tmp_path / "a.tif", noise(32, 32)), tmp_path / "out"
    fewsight.tile(scene, 16, out)
    labelled = (out / "tiles.csv").read_text().replace(".tif,,", ".tif,sea,", 1)
    (out / table).write_text(labelled)
    before = contents(out)
    replace_keeping_size_and_time(scene, noise(32, 32, seed=1))
    outcome = cli("tile", scene, "--size", 16, "--out", out)
    assert outcome.code == 2 and table in outcome.err and contents(out) == before

    # The same pixels, saved in another way and given a scale, keep their labels.
    write_scene(scene, noise(32, 32), compress="lzw", edit=lambda file: setattr(file, "scales", (2, 2, 2)))
    assert fewsight.tile(scene, 16, out).tiles == 4 and (out / table).read_text() == labelled
    with rasterio.open(out / rows_of(out)[0]["path"]) as tile:
        assert tile.scales == (2, 2, 2)


def test_a_tile_that_the_user_edited_is_not_replaced(tmp_path, cli):
    Image.fromarray(noise(32, 32)).save(tmp_path / "a.png")
    out = fewsight.tile(tmp_path / "a.png", 16, tmp_path / "out").out
    edited = out / rows_of(out)[0]["path"]
    Image.new("RGB", (16, 16), "red").save(edited)
    mine = edited.read_bytes()
    cli("tile", tmp_path / "a.png", "--size", 16, "--out", out)
    assert edited.read_bytes() == mine


@pytest.mark.parametrize("is_named_one_by_one", [False, True])
@pytest.mark.parametrize("mask_name", ["town_mask.tif", "masks/town.tif", "footprint_mask.tif"])
def test_a_mask_is_not_imagery_and_gives_the_labels(tmp_path, mask_name, is_named_one_by_one):
    home, mask = tmp_path / "in", np.zeros((64, 64, 1), np.uint8)
    (home / "masks").mkdir(parents=True)
    mask[10:40, 10:40] = 255
    files = [write_scene(home / "town.tif", noise(64, 64)), write_scene(home / mask_name, mask)]
    (home / "roofs.geojson").write_text('{"type": "FeatureCollection", "features": []}')
    result = fewsight.tile(
        [*files, home / "roofs.geojson"] if is_named_one_by_one else home, 16, tmp_path / "out"
    )
    assert (result.tiles, result.masks, result.skipped) == (16, 16, [])
    assert any("hold no polygons" in notice and "roofs.geojson" in notice for notice in result.notices)


@pytest.mark.real_data
def test_the_published_mask_beside_a_geotiff_is_not_cut(real_data, tmp_path):
    result = fewsight.tile(real_data / "exports/geojson", 300, tmp_path / "out")
    assert {row["source"] for row in rows_of(result.out)} == {"sample_geotiff.tif"}
    assert "a mask" in result.skipped[0].reason
