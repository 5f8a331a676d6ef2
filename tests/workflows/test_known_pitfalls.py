"""Inputs that have misled other tools of this kind, followed through whole commands."""

import shutil
import tracemalloc
import zlib

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import fewsight
from fewsight.data.folds import folds_of, stratified_assignment
from fewsight.encoders.network import NetworkEncoder
from tests.pictures import striped, write_class_folders
from tests.tiny import make_images, make_trainer, settings_for

TINY = {"method": "simclr", "budget": "2steps", "settings": settings_for("simclr")}


@pytest.fixture
def undrawn(monkeypatch):
    monkeypatch.setattr("fewsight.workflows.pretrain.report.draw", lambda folder: None)


def test_every_view_of_every_copy_gets_its_own_draw():
    copies = make_images().subset([0] * 8)
    trainer, _ = make_trainer("dino", {"optim.batch_size": 8, "views.local_crops": 2}, images=copies)
    groups = trainer.feed.batch(trainer.method, 0).views
    pictures = [picture for group in groups for picture in group.flatten(0, -4)]
    assert len({picture.to(torch.float32).numpy().tobytes() for picture in pictures}) == 8 * 4


def test_the_scaling_of_16_bit_images_is_stored_and_reused_on_darker_ones(tmp_path, undrawn):
    ramp = np.arange(4096, dtype=np.uint16).reshape(64, 64)
    for folder, ramps in (("seen", [np.roll(ramp, n) for n in range(6)]), ("dark", [ramp // 2])):
        (tmp_path / folder).mkdir()
        for number, values in enumerate(ramps):
            Image.fromarray(values).save(tmp_path / folder / f"{number}.png")
    out = fewsight.pretrain(tmp_path / "seen", tmp_path / "out", **TINY).out
    scaling = NetworkEncoder.load(out, "cpu").preprocessing.scaling
    assert scaling.high[0] * 65535 == pytest.approx(4095, abs=5)
    alone = fewsight.embed(tmp_path / "dark", out).features[0]
    shutil.copy(tmp_path / "dark" / "0.png", tmp_path / "seen" / "dark.png")
    bright, *_, among_others = fewsight.embed(tmp_path / "seen", out).features
    assert np.linalg.norm(alone - among_others) < np.linalg.norm(alone - bright) / 100


@pytest.mark.sweep
def test_a_scene_of_400_million_pixels_is_cut_in_bounded_memory(tmp_path):
    blank, marked = (zlib.compress(bytes(2000 * 2000 - 1) + last) for last in (b"\0", b"\1"))
    tiles = iter([marked, *[blank] * 98, marked])
    shape = {"shape": (20_000, 20_000), "dtype": np.uint8, "tile": (2000, 2000)}
    tifffile.imwrite(tmp_path / "scene.tif", tiles, compression="zlib", **shape)
    tracemalloc.start()
    try:
        result = fewsight.tile(tmp_path / "scene.tif", 2000, tmp_path / "out")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (result.tiles, result.blank) == (2, 98) and peak < 20_000**2 / 2


def test_wide_tall_and_odd_images_train_together_in_nested_folders_that_are_no_classes(tmp_path, undrawn):
    rng, sizes = np.random.default_rng(0), [(64, 128), (128, 64), (65, 97)]
    for number, folder in enumerate(["", "2021/may", "2021/may/cam 1", "2021/june", "2022/a/b", "2022"]):
        (tmp_path / "data" / folder).mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray(striped(rng, number % 3)).resize(sizes[number % 3])
        picture.save(tmp_path / "data" / folder / "a.png")
    result = fewsight.pretrain(tmp_path / "data", tmp_path / "out", **TINY)
    assert (result.images, result.steps, result.results) == (6, 2, [])
    assert np.isfinite(fewsight.embed(tmp_path / "data", result.out).features).all()
    fewsight.inspect(tmp_path / "data", out=tmp_path / "sheet")
    assert "stretched to a square" in next(tmp_path.glob("sheet/*.html")).read_text("utf-8")


def test_a_test_split_of_one_class_gets_an_accuracy_and_no_auc(class_folders, tmp_path):
    test = write_class_folders(tmp_path, ("ash",), per_class=4, seed=1)
    rows = fewsight.evaluate(class_folders, "pixels", test=(sorted(test.rglob("*.png")), ["ash"] * 4)).results
    assert {(row.metric, row.value, row.baseline) for row in rows} == {("accuracy", 1, 1)}


def test_a_class_in_one_group_leaves_no_fold_empty():
    units = np.array([0, 0, 0, 0, 1, 2, 3, 4])
    folds = list(folds_of(stratified_assignment((units > 0).astype(int), units, 5, seed=0)))
    assert len(folds) == 5 and all(len(train) and len(test) for train, test in folds)


def test_constant_features_get_no_finding(class_folders, tmp_path):
    paths = fewsight.embed(class_folders, "pixels").paths
    np.savez(tmp_path / "flat.npz", features=np.ones((len(paths), 5)), paths=paths)
    result = fewsight.compare(class_folders, tmp_path / "flat.npz", permutations=39)
    assert result.verdict != "signal" and any("the same features" in notice for notice in result.notices)
    aucs = [row for row in result.results if row.metric == "auc"]
    assert aucs and all(row.p == 1 and row.low <= 0.5 <= row.high for row in aucs)


def test_five_separable_encoders_reach_the_floor_of_p_and_are_corrected_for(tmp_path):
    rng, codes = np.random.default_rng(0), np.arange(30) % 2
    files = [tmp_path / f"{number}.npz" for number in range(5)]
    for file in files:
        features = rng.normal(size=(30, 8)) + 9 * np.eye(8)[codes]
        np.savez(file, features=features, labels=codes.astype(str), paths=np.arange(30).astype(str))
    result = fewsight.compare(files[0], files[1:], probe="logistic", permutations=100)
    aucs = [row for row in result.results if row.metric == "auc"]
    assert [row.p for row in aucs] == [result.p_floor["logistic"]] * 5 == [1 / 101] * 5
    assert all(row.p <= row.p_adjusted < 0.05 for row in aucs)
    for file in files:
        np.savez(file, **{**np.load(file), "features": rng.normal(size=(30, 8))})
    noise = fewsight.compare(files[0], files[1:], probe="logistic", permutations=100).results
    luckiest = min((row for row in noise if row.metric == "auc"), key=lambda row: row.p)
    assert luckiest.p_adjusted > 2 * luckiest.p


def test_one_path_listed_a_thousand_times_is_one_image(class_folders, tmp_path):
    paths = [class_folders / "ash" / "000.png"] * 1000 + [class_folders / "ash" / "001.png"]
    (tmp_path / "list.csv").write_text("\n".join(["path", *map(str, paths)]), "utf-8")
    found = fewsight.inspect(tmp_path / "list.csv")
    assert (found.images, found.duplicates) == (2, []) and "repeats a file in 999 rows" in found.notices[0]
