"""Masks through run, predict, evaluate, compare, export and maps of scenes."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import rasterio
from PIL import Image

import fewsight
from fewsight import FewsightError
from tests.painted import COLOURS, painted, save, write_painted
from tests.released_models import save_released

pytestmark = pytest.mark.usefixtures("blank_figures")
PLACE = rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000)


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    encoders = [save_released(tmp_path_factory.mktemp(family), family) for family in ("dinov2", "timm")]
    return {"encoder": encoders, "budget": "40steps", "precision": "fp32"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("masks")
    for name, seeds in {"leaves": range(6), "new": range(10, 15)}.items():
        write_painted(root / name, seeds, stored=COLOURS.__getitem__)
    return root


@pytest.fixture(scope="module")
def made(root, options):
    return fewsight.run(root / "leaves", root / "model", test=root / "new", **options)


def test_the_masks_that_predict_writes_give_the_score_that_run_reports(root, made, tmp_path):
    result = fewsight.predict(made.out, root / "new", write_masks=tmp_path / "out")
    written = np.stack([Image.open(file) for file in result.masks])
    true = np.stack([COLOURS[painted(seed)[1]] for seed in range(10, 15)])
    pairs = [((written == colour).all(axis=3), (true == colour).all(axis=3)) for colour in COLOURS]
    iou = np.mean([(ours & theirs).sum() / (ours | theirs).sum() for ours, theirs in pairs])
    assert iou > 0.7
    assert (made.results[0].value, result.results[0].value) == pytest.approx((iou, iou))
    assert dict(result.predictions[0])["#ff0000"] == pytest.approx(pairs[2][0][0].mean())
    np.testing.assert_array_equal(fewsight.Predictor.load(made.out).masks(root / "new/images"), written)
    assert "Its masks beside yours" in made.report.read_text("utf-8")


def test_no_mask_of_the_users_is_replaced_and_written_ones_are_no_labels(root, made, tmp_path):
    data = shutil.copytree(root / "new", tmp_path / "new")
    with pytest.raises(FewsightError, match="--write-masks"):
        fewsight.predict(made.out, data / "images", write_masks=data / "masks")
    shutil.rmtree(data / "masks")
    first, *_ = fewsight.predict(made.out, data, write_masks=data / "masks").masks
    again = fewsight.predict(made.out, data, write_masks=data / "masks")
    assert (len(again.predictions), again.results) == (5, [])
    edited = save(first, COLOURS[painted(0)[1]]).read_bytes()
    with pytest.raises(FewsightError, match=first.name):
        fewsight.predict(made.out, data, write_masks=data / "masks")
    assert first.read_bytes() == edited


def test_masks_with_an_unknown_class_cost_predict_only_its_score(made, tmp_path):
    write_painted(tmp_path, [20], stored=np.uint8([[0, 0, 0], [0, 176, 0], [0, 0, 255]]).__getitem__)
    result = fewsight.predict(made.out, tmp_path)
    assert (len(result.predictions), result.results) == (1, []) and "#0000ff" in " ".join(result.notices)


def test_training_images_give_no_score(root, made):
    with pytest.raises(FewsightError, match="learned"):
        fewsight.evaluate(root / "leaves", model=made.out)


@pytest.mark.sweep
@pytest.mark.parametrize("copies", [1, 3])
def test_masks_of_other_images_give_no_finding_although_copies_share_them(options, copies):
    rng = np.random.default_rng(0)
    images = [painted(seed)[0] for seed in range(10)] * copies
    masks = [
        rng.integers(2, size=(2, 3), dtype=np.uint8).repeat(16, 0).repeat(16, 1) for _ in range(10)
    ] * copies
    result = fewsight.evaluate((images, masks), options["encoder"][0], settings={"probe.test_fraction": 0.4})
    assert result.results[0].value < 0.45


@pytest.mark.first_case
@pytest.mark.parametrize("fit", ["windows", "stretch", "pad"])
def test_the_exported_graph_paints_as_predict_does(root, options, fit, tmp_path):
    out = fewsight.run(root / "leaves", tmp_path / "model", fit=fit, **options).out
    fewsight.export(out, tmp_path / "onnx", with_head=True)
    session = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx")
    values = np.array(json.loads(session.get_modelmeta().custom_metadata_map["values"]))
    for shape in ((27, 31), (90, 130)):
        image = painted(20, shape)[0]
        (mask,) = session.run(["mask"], {"image": image[None]})
        assert np.mean(values[mask[0]] == fewsight.Predictor.load(out).masks(image)[0]) > 0.99


@pytest.mark.sweep
def test_compare_ranks_encoders_and_an_update_is_set_beside_its_parent(root, made, options, tmp_path):
    compared = fewsight.compare(root / "leaves", options["encoder"])
    assert [row.encoder for row in compared.results] == [*options["encoder"], "pixels"]
    more = shutil.copytree(root / "leaves", tmp_path / "leaves")
    write_painted(more, range(6, 9), stored=COLOURS.__getitem__)
    updated = fewsight.run(more, tmp_path / "next", test=root / "new", update=made.out)
    assert updated.update.changes.added == 3
    assert updated.update.results[1].value == pytest.approx(made.results[0].value)
    assert "data:image" not in fewsight.report(updated.out, images=False).report.read_text("utf-8")


@pytest.mark.sweep
def test_classes_that_differ_only_in_a_band_are_learned(options, tmp_path):
    masks = [painted(seed)[1] for seed in range(6)]
    noise = np.random.default_rng(0).normal(1000, 60, (6, 32, 48, 5))
    images = (noise + 1500 * np.eye(5)[masks]).astype(np.uint16)
    assert fewsight.run((images, masks), tmp_path, **options).results[0].value > 0.85


def write_raster(path, values, **options):
    bands = np.moveaxis(np.atleast_3d(values), 2, 0)
    shape = *values.shape[1::-1], len(bands)
    with rasterio.open(path, "w", "GTiff", *shape, "EPSG:32633", PLACE, "uint8", **options) as file:
        file.write(bands)
    return path


def landscape(rows, columns, seed):
    pairs = [
        [painted(seed + row * columns + column, (32, 32)) for column in range(columns)] for row in range(rows)
    ]
    return [np.vstack([np.hstack([pair[part] for pair in line]) for line in pairs]) for part in (0, 1)]


def test_a_scene_is_mapped_in_its_place_with_its_gaps(options, tmp_path):
    pixels, mask = landscape(3, 3, 0)
    scene, labels = write_raster(tmp_path / "a.tif", pixels), write_raster(tmp_path / "cover.tif", mask + 1)
    tiles = fewsight.tile(scene, 32, tmp_path / "tiles", masks=labels).out
    model = fewsight.run(tiles, tmp_path / "model", **options).out
    pixels, mask = (each[5:, 9:] for each in landscape(4, 5, 100))
    pixels[:40, :50] = 0
    result = fewsight.predict(
        model, write_raster(tmp_path / "b.tif", pixels, nodata=0), map=tmp_path / "map.tif"
    )
    with rasterio.open(tmp_path / "map.tif") as file:
        assert (file.crs, file.transform) == ("EPSG:32633", PLACE)
        mapped = file.read(1, masked=True)
    np.testing.assert_array_equal(mapped.mask, (pixels == 0).all(axis=2))
    assert np.mean(mapped == mask + 1) > 0.85
    assert [each.mapped for each in result.areas] == pytest.approx(
        np.bincount(mapped.compressed())[1:] / 100, rel=0.01
    )
