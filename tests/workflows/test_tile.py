import csv
import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
from PIL import Image
from rasterio.control import GroundControlPoint

import fewsight
from fewsight.data.loading import load_images
from fewsight.workflows.tile import cutting
from tests import tiny

TRANSFORM = rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000)


def noise(height, width, bands=3, dtype="uint8"):
    return np.random.default_rng(0).integers(1, 250, (height, width, bands)).astype(dtype)


def write_scene(path, values, driver="GTiff", **options):
    height, width, bands = values.shape
    shape = (width, height, bands, "EPSG:32633", TRANSFORM, values.dtype)
    with rasterio.open(path, "w", driver, *shape, **options) as file:
        file.write(np.moveaxis(values, 2, 0))
    return path


def rows_of(result):
    with result.table.open() as file:
        return list(csv.DictReader(file))


def test_tiles_keep_values_and_place_and_the_dropped_are_counted(tmp_path):
    values = noise(64, 96, 4, "uint16")
    values[:32, :32], values[:32, 32:64], values[32:40, :32] = 0, 7, 0
    result = fewsight.tile(write_scene(tmp_path / "a.tif", values, nodata=0), 32, tmp_path / "out")
    assert (result.tiles, result.blank, result.no_data) == (4, 1, 1)
    for row in rows_of(result):
        top, left = int(row["top"]), int(row["left"])
        with rasterio.open(result.out / row["path"]) as part:
            assert np.array_equal(np.moveaxis(part.read(), 0, 2), values[top:, left:][:32, :32])
            assert (part.nodata, part.crs.to_epsg()) == (0, 32633)
            assert (part.transform.c, part.transform.f) == TRANSFORM * (left, top)
            assert (float(row["x"]), float(row["y"])) == TRANSFORM * (left + 16, top + 16)
    images = load_images(result.out)
    assert (len(images), images.bands) == (4, 4)
    assert images.groups == [row["group"] for row in rows_of(result)]


def test_edges_are_covered_or_their_loss_is_reported_and_no_tiles_is_no_success(tmp_path, cli):
    Image.fromarray(noise(100, 150)).save(tmp_path / "wide.png")
    Image.fromarray(noise(40, 40)).save(tmp_path / "small.png")
    both = cli(
        "tile", tmp_path / "wide.png", tmp_path / "small.png", "--size", 64, "--out", tmp_path / "a", "--json"
    )
    assert (both.json["tiles"], both.json["uncovered_pixels"]) == (6, 0)
    assert "smaller than one tile" in both.json["skipped"][0]["reason"]
    dropped = fewsight.tile(tmp_path / "wide.png", 64, tmp_path / "b", edges="drop")
    assert (dropped.tiles, dropped.uncovered_pixels) == (2, 100 * 150 - 2 * 64**2)
    none = cli("tile", tmp_path / "small.png", "--size", 64, "--out", tmp_path / "c")
    assert none.code == 2 and "lower --size" in none.err


def test_overlapping_tiles_of_different_groups_share_no_pixel_and_dates_share_groups(tmp_path):
    scenes = [write_scene(tmp_path / f"{date}.tif", noise(200, 170)) for date in ("may", "june")]
    rows, owners = (
        rows_of(fewsight.tile(scenes, 16, tmp_path / "out", overlap=6)),
        np.full((200, 170), "", object),
    )
    for row in rows:
        covered = owners[int(row["top"]) :, int(row["left"]) :][:16, :16]
        assert set(covered.ravel()) <= {"", row["group"]}
        covered[...] = row["group"]
    assert len(set(owners.ravel())) > 5 and all(owners.ravel())


def test_a_stopped_run_carries_on_and_keeps_the_users_labels(tmp_path, monkeypatch):
    scene, written, write = write_scene(tmp_path / "a.tif", noise(64, 64)), [], cutting.write_window

    def failing(path, *rest, **options):
        written.append(path)
        if len(written) == 10:
            raise KeyboardInterrupt
        write(path, *rest, **options)

    monkeypatch.setattr(cutting, "write_window", failing)
    with pytest.raises(KeyboardInterrupt):
        fewsight.tile(scene, 16, tmp_path / "out")
    with pytest.raises(fewsight.FewsightError, match="not finished"):
        load_images(tmp_path / "out")
    written[0].write_bytes(written[0].read_bytes()[:100])
    result = fewsight.tile(scene, 16, tmp_path / "out")
    assert len(written) == 10 + 8 + 1 and len(load_images(result.out)) == 16
    result.table.write_text(labelled := result.table.read_text().replace(".tif,,", ".tif,sea,", 1))
    assert fewsight.tile(scene, 16, tmp_path / "out").table.read_text() == labelled


@pytest.mark.parametrize(("last", "bands", "tiles"), [("mask", 3, 3), ("infrared", 4, 4)])
def test_a_band_tagged_as_alpha_is_judged_once_for_the_scene(tmp_path, last, bands, tiles):
    values = noise(32, 32, 4)
    values[..., 3] = 255 if last == "mask" else values[..., 3]
    values[:16, :16, 3] = 0
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="rgb", extrasamples=["unassalpha"])
    images = load_images(fewsight.tile(tmp_path / "a.tif", 16, tmp_path / "out").out)
    assert (images.bands, len(images), images.skipped) == (bands, tiles, [])


@pytest.mark.parametrize(("name", "driver"), [("a.png", "PNG"), ("a.img", "HFA")])
def test_other_formats_keep_their_place_through_gdal(tmp_path, name, driver):
    result = fewsight.tile(write_scene(tmp_path / name, noise(32, 32), driver), 16, tmp_path / "out")
    with rasterio.open(result.out / rows_of(result)[-1]["path"]) as part:
        assert (part.crs.to_epsg(), part.transform.c) == (32633, 500_160)


def test_predict_puts_the_classes_back_on_the_scene(tmp_path, cli):
    values = noise(64, 128) // 4
    values[:, 64:, 0] += 150
    tiles = fewsight.tile(write_scene(tmp_path / "a.tif", values), 16, tmp_path / "tiles", block=1)
    lines = [f"{row['path']},{'west' if int(row['left']) < 64 else 'east'}" for row in rows_of(tiles)]
    (tiles.out / "labels.csv").write_text("\n".join(["path,label", *lines]))
    fewsight.compare(
        tiles.out / "labels.csv", "pixels", probe="logistic", permutations=0, out=tmp_path / "model"
    )
    assert cli("predict", tmp_path / "model", tiles.out, "--map", tmp_path / "map.tif").code == 0
    with rasterio.open(tmp_path / "map.tif") as classes:
        assert classes.read(1).tolist() == [[2] * 4 + [1] * 4] * 4
        assert classes.transform == TRANSFORM * rasterio.Affine.scale(16) and classes.crs.to_epsg() == 32633
    assert "needs tiles" in cli("predict", tmp_path / "model", tmp_path, "--map", tmp_path / "m.tif").err


@pytest.mark.real_data
def test_a_landsat_scene_goes_through_tile_curate_and_pretrain(real_data, tmp_path):
    tiles = fewsight.tile(real_data / "formats/geotiff/RGB.byte.tif", 32, tmp_path / "tiles")
    fewsight.curate(tiles.out, 100, tmp_path / "subset.csv", encoder="random")
    settings = tiny.settings_for("dino")
    assert (
        fewsight.pretrain(
            tmp_path / "subset.csv", tmp_path / "run", budget="5steps", settings=settings
        ).unique
        == 100
    )


@pytest.mark.real_data
def test_every_public_geotiff_is_cut_as_gdal_reads_it(real_data, tmp_path):
    for file in sorted((real_data / "formats/geotiff").iterdir()):
        with rasterio.open(file) as whole:
            size = min(whole.height, whole.width, 200)
            result = fewsight.tile(file, size, tmp_path / file.stem, max_no_data=1, keep_blank=True)
            row = rows_of(result)[result.tiles // 2]
            window = rasterio.windows.Window(int(row["left"]), int(row["top"]), size, size)
            with rasterio.open(result.out / row["path"]) as part:
                assert part.crs == whole.crs, file
                assert part.transform.almost_equals(whole.window_transform(window), 1e-4), file
                misses = np.nan_to_num(part.read().astype(float) - whole.read(window=window)[: part.count])
                misses *= whole.dataset_mask(window=window) > 0
                assert np.abs(misses).mean() <= 2 * (whole.profile.get("compress") == "jpeg"), file


@pytest.fixture
def first_release(tmp_path):
    """A scene, and the folder of its four tiles that release 0.1.0 made."""
    with zipfile.ZipFile(Path(__file__).parents[1] / "stored" / "0.1.0.zip") as stored:
        stored.extractall(
            tmp_path, [name for name in stored.namelist() if name.startswith(("tiles", "scene"))]
        )
    return tmp_path / "scene.png", tmp_path / "tiles"


def test_a_finished_folder_of_the_first_release_keeps_its_tiles_and_table(first_release):
    scene, out = first_release
    lost = next(out.glob("tiles/*/*"))
    kept = {file: file.read_bytes() for file in (*out.glob("tiles/*/*"), out / "tiles.csv")}
    lost.unlink()
    result = fewsight.tile(scene, 16, out)
    assert (result.tiles, result.groups, result.uncovered_pixels) == (4, 1, 0)
    assert np.array_equal(Image.open(lost), Image.open(io.BytesIO(kept.pop(lost))))
    Image.fromarray(noise(32, 32)).save(scene)
    with pytest.raises(fewsight.FewsightError, match="no longer gives the tiles"):
        fewsight.tile(scene, 16, out)
    assert kept == {file: file.read_bytes() for file in kept}


def test_a_stopped_folder_of_the_first_release_is_finished(first_release):
    scene, out = first_release
    for file in (out / "tiles.csv", out / "scenes.json", next(out.glob("tiles/*/*"))):
        file.unlink()
    assert fewsight.tile(scene, 16, out).tiles == len(load_images(out)) == 4


def test_control_points_move_with_each_tile(tmp_path):
    points = [
        GroundControlPoint(row, column, 100 + column, 900 - row) for row in (0, 32) for column in (0, 32)
    ]
    with rasterio.open(
        tmp_path / "a.png", "w", "PNG", 32, 32, 3, "EPSG:32633", None, "uint8", gcps=points
    ) as file:
        file.write(np.moveaxis(noise(32, 32), 2, 0))
    result = fewsight.tile(tmp_path / "a.png", 16, tmp_path / "out")
    with rasterio.open(result.out / rows_of(result)[-1]["path"]) as part:
        first = part.gcps[0][0]
        assert (first.row, first.col, first.x, first.y) == (-16, -16, 100, 900)
