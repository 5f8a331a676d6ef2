"""A stored model that answers for new images: in memory, on maps, and after its plugin has changed."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import fewsight
from fewsight import FewsightError, extend
from tests.pictures import striped
from tests.test_extend import MIXER, edit, home  # noqa: F401
from tests.tiny import CONV, settings_for

pytestmark = pytest.mark.usefixtures("blank_figures", "network_wins")


def compared(data, encoder, out):
    return fewsight.compare(data, encoder, probe="logistic", permutations=0, out=out).out


@pytest.fixture(scope="module")
def model(class_folders, tmp_path_factory):
    root = tmp_path_factory.mktemp("model")
    fewsight.pretrain(class_folders, root / "net", budget="1steps", settings=settings_for("dino", CONV))
    return compared(class_folders, root / "net", root / "model")


def answers(result):
    return [
        (row.label, pytest.approx(row.probability, abs=1e-4), row.unfamiliar) for row in result.predictions
    ]


def as_tensor(file):
    return torch.tensor(np.asarray(Image.open(file))).permute(2, 0, 1)


FORMS = {
    "text": str,
    "path": Path,
    "bytes": Path.read_bytes,
    "picture": Image.open,
    "array": lambda file: np.asarray(Image.open(file)),
    "tensor": as_tensor,
    "tensor of floats": lambda file: as_tensor(file) / 255,
}


@pytest.mark.parametrize("form", FORMS)
def test_a_predictor_answers_as_the_command_does_and_has_no_cache(form, model, class_folders, monkeypatch):
    files = sorted(class_folders.glob("*/00[01].png"))
    expected = answers(fewsight.predict(model, files))
    images = [FORMS[form](file) for file in files]
    if form == "tensor of floats":
        # Floats are not rounded when they are resized.
        expected = answers(fewsight.predict(model, images))
    assert len({label for label, *_ in expected}) > 1
    monkeypatch.setenv("FEWSIGHT_CACHE", "cache")
    predictor = fewsight.Predictor.load(model)
    assert answers(predictor.predict(images)) == expected
    assert [answers(predictor.predict(image))[0] for image in images] == expected
    if hasattr(images[0], "shape"):
        assert answers(predictor.predict(np.stack(images))) == expected
    assert not Path("cache").exists()


def test_a_predictor_prints_a_recurring_notice_once(model, class_folders, capsys):
    predictor = fewsight.Predictor.load(model)
    results = [predictor.predict(class_folders / "ash/000.png") for _ in range(3)]
    assert all("beats luck" in result.notices[0] for result in results)
    assert capsys.readouterr().err.count("beats luck") == 1


def test_every_class_gets_its_probability(model, class_folders, cli):
    rows = cli("predict", model, class_folders, "--probabilities", "--out", "p.csv", "--json").json[
        "predictions"
    ]
    assert Path("p.csv").read_text("utf-8-sig").startswith("path,label,probability,unfamiliar,p_ash,p_beech,")
    for row in rows:
        assert row[f"p_{row['label']}"] == row["probability"]
        assert row["p_ash"] + row["p_beech"] + row["p_cedar"] == pytest.approx(1)


@pytest.mark.sweep
def test_a_predictor_serves_threads_and_folders_too_large_to_hold(model, class_folders, monkeypatch):
    expected = answers(fewsight.predict(model, class_folders))
    predictor = fewsight.Predictor.load(model)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(predictor.predict, sorted(class_folders.glob("*/*.png")))
    assert [answers(result)[0] for result in results] == expected
    monkeypatch.setattr("fewsight.data.io.first_reading._MOST_BYTES_KEPT_IN_MEMORY", 5000)
    assert answers(predictor.predict(class_folders)) == expected


@pytest.mark.sweep
def test_a_predictor_takes_the_bytes_of_deep_tiffs_and_names_what_it_cannot_read():
    rng = np.random.default_rng(0)
    pixels = np.stack([striped(rng, row % 2, 16, bands=5) for row in range(12)]).astype(np.int16) * 9 - 300
    model = compared((pixels, ["a", "b"] * 6), "pixels", "model")
    tifffile.imwrite("one.tif", pixels[1], planarconfig="contig", photometric="minisblack")
    expected = answers(fewsight.predict(model, "one.tif"))
    predictor = fewsight.Predictor.load(model)
    result = predictor.predict([b"not an image", Path("one.tif").read_bytes()])
    assert answers(result) == expected == answers(predictor.predict(pixels[1]))
    assert (result.skipped[0].path, result.predictions[0].path) == ("0", "1")


def test_a_transform_leaves_nothing_in_the_cache(model, class_folders, monkeypatch):
    encoder = fewsight.TorchEncoder(model.with_name("net"))
    monkeypatch.setenv("FEWSIGHT_CACHE", "cache")
    for file in sorted(class_folders.glob("*/000.png")):
        assert encoder.preprocess(file).shape == (3, 16, 16)
    assert not list(Path("cache").rglob("*"))


@pytest.mark.parametrize("overlap", [0, pytest.param(8, marks=pytest.mark.sweep)])
def test_ground_that_fits_no_class_has_its_own_code_on_a_map(overlap):
    rng = np.random.default_rng(0)

    def ground(colour, count=1):
        return rng.normal(colour, 6, (count, 16, 16, 3)).astype(np.uint8)

    field, water, roofs = (60, 160, 60), (40, 60, 170), (220, 40, 40)
    tiles = np.concatenate([ground(field, 60), ground(water, 60)])
    model = compared((tiles, ["field"] * 60 + ["water"] * 60), "pixels", "model")
    scene = np.hstack([tile for colour in (field, water, roofs) for tile in ground(colour, 3)])
    tifffile.imwrite("scene.tif", scene)
    fewsight.predict(model, fewsight.tile("scene.tif", 16, "tiles", overlap=overlap).out, map="map.tif")
    with tifffile.TiffFile("map.tif") as tiff:
        middles = [
            part[0, part.shape[1] // 2] for part in np.hsplit(np.atleast_2d(tiff.asarray().squeeze()), 3)
        ]
        legend = json.loads(tiff.pages.first.description)
    assert middles == [1, 2, 3]
    assert legend == {"1": "field", "2": "water", "3": "(unfamiliar)"}


@pytest.mark.parametrize("command", ["run", pytest.param("compare", marks=pytest.mark.sweep)])
def test_predict_stops_when_a_plugin_gives_other_features_and_only_then(command):
    # Any network tells these colours apart, so no baseline wins the run.
    colours = np.tile([[200, 60, 60], [60, 60, 200]], (12, 1))[:, None, None]
    images = np.random.default_rng(0).normal(colours, 8, (24, 16, 16, 3)).astype(np.uint8)
    data = (images, ["red", "blue"] * 12)
    settings = MIXER | {"plugins": "mixer.py", "optim.batch_size": 6}
    if command == "run":
        model = fewsight.run(data, "model", from_scratch=True, budget="1steps", settings=settings).out
    else:
        fewsight.pretrain(images, "net", method="simclr", budget="1steps", settings=settings)
        model = compared(data, "net", "model")
    before = answers(fewsight.predict(model, images))

    original = Path("mixer.py").read_text("utf-8")
    edit("mixer.py", "x + places(x)", "places(x)")
    extend.load("mixer.py")
    with pytest.raises(FewsightError, match="has changed since"):
        fewsight.predict(model, images)

    Path("mixer.py").write_text(f"{original}\nUNUSED = 1\n", "utf-8")
    extend.load("mixer.py")
    result = fewsight.predict(model, images)
    assert answers(result) == before and not any("changed" in notice for notice in result.notices)
