"""Scores that once rested on a file's properties, a class's name, a crop or a stand-in for the encoder."""

import shutil

import numpy as np
import pytest
from PIL import Image
from PIL.ExifTags import Base as Tag

import fewsight
from tests.pictures import photograph, striped, with_noise
from tests.released_models import save_released
from tests.small_runs import RUN, SETTINGS

QUICK = {"probe": "logistic", "permutations": 39, "settings": {"folds": 4, "repeats": 1}}
HALF = {"probe.test_fraction": 0.5}
sweep = pytest.mark.sweep
pytestmark = pytest.mark.usefixtures("blank_figures")


def saved_by(camera):
    exif = Image.Exif()
    exif[Tag.Model] = camera
    return {"exif": exif}


WAYS_TO_SAVE = {
    "size": lambda kind: (16 + 8 * kind, ".png", {}),
    "format": lambda kind: (16, (".png", ".bmp")[kind], {}),
    "quality": lambda kind: (16, ".jpg", {"quality": (95, 90)[kind]}),
    "camera": lambda kind: (16, ".jpg", saved_by("XY"[kind])),
    "camera of a TIFF": lambda kind: (16, ".tif", saved_by("XY"[kind])),
}


def write_saved_apart(root, way, agreement=1.0, count=40):
    """Save two classes that differ in the picture, and in the way of saving for this share of the files."""
    rng = np.random.default_rng(0)
    for index in range(count):
        kind = index % 2
        side, suffix, options = WAYS_TO_SAVE[way](kind if index < agreement * count else 1 - kind)
        (root / "ab"[kind]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(striped(rng, kind, side)).save(root / "ab"[kind] / f"{index}{suffix}", **options)
    return root


@pytest.mark.parametrize(
    "way", [way if way == "camera" else pytest.param(way, marks=sweep) for way in WAYS_TO_SAVE]
)
def test_classes_that_the_files_alone_predict_are_no_finding(way, tmp_path):
    data = write_saved_apart(tmp_path / "data", way)
    result = fewsight.compare(data, "pixels", **QUICK)
    assert result.verdict == "confounded" and "camera tags alone" in result.summary
    evaluated = fewsight.evaluate(data, "pixels", settings=HALF)
    assert evaluated.summary.startswith("The files' size") and " beats " not in evaluated.summary


@sweep
def test_a_file_of_features_and_its_model_carry_the_confound(tmp_path):
    data = write_saved_apart(tmp_path / "data", "size")
    features = fewsight.embed(data, "pixels", tmp_path / "features.npz").out
    result = fewsight.compare(features, **QUICK, out=tmp_path / "out")
    assert result.verdict == "confounded" and "file properties" in result.report.read_text("utf-8")
    assert any("camera tags" in notice for notice in fewsight.predict(tmp_path / "out", features).notices)


@sweep
@pytest.mark.parametrize("command", ["run", "pretrain", "study"])
def test_the_training_commands_name_the_confound(command, tmp_path):
    data = write_saved_apart(tmp_path / "data", "size")
    if command == "study":
        (tmp_path / "s.toml").write_text("data = 'data'\nseeds = [0]\nencoder = 'pixels'")
        result = fewsight.study(tmp_path / "s.toml", tmp_path / "out")
    else:
        options = RUN if command == "run" else {"method": "simclr", "budget": "2steps"}
        result = getattr(fewsight, command)(data, tmp_path / "out", **options | {"settings": SETTINGS | HALF})
    assert "camera tags alone predict" in " ".join([result.summary, *result.notices])
    if command == "run":
        assert "Use " not in result.summary
        assert any("camera tags" in notice for notice in fewsight.predict(tmp_path / "out", data).notices)


@sweep
@pytest.mark.parametrize("agreement", [0.5, 0.75])
def test_an_encoder_that_beats_the_files_is_a_finding(agreement, tmp_path):
    data = write_saved_apart(tmp_path / "data", "format", agreement, count=80)
    assert fewsight.compare(data, "pixels", **QUICK).verdict == "signal"


@pytest.mark.parametrize("command", ["compare", "evaluate"])
def test_the_verdict_quotes_the_strongest_baseline(command, class_folders, tmp_path):
    if command == "evaluate":
        summary = fewsight.evaluate(class_folders, "gaussian", settings=HALF).summary
    else:
        paths = fewsight.embed(class_folders, "pixels").paths
        np.savez(tmp_path / "f.npz", features=np.random.default_rng(0).normal(size=(36, 4)), paths=paths)
        summary = fewsight.compare(class_folders, tmp_path / "f.npz", **QUICK).summary
    assert "strongest baseline, pixels" in summary


@sweep
def test_compare_and_evaluate_try_the_same_encoders(class_folders, cli, monkeypatch):
    from fewsight.encoders import loading
    from fewsight.encoders.hub.model import HubModel

    asked = []

    class Pixels:
        def encoder(self, scaling, *_):
            return loading.PixelEncoder(scaling).renamed(asked[-1])

    monkeypatch.setattr(HubModel, "open", lambda spec: asked.append(spec) or Pixels())
    compared = fewsight.compare(class_folders, probe="svm", permutations=0, settings={"gaussian_draws": 3})
    evaluated = fewsight.evaluate(class_folders)
    names = {row.encoder for row in evaluated.results}
    assert names == {row.encoder for row in compared.results} - {"gaussian"}
    assert names >= {"facebook/dinov2-small", "random", "pixels"} and not any(
        "dinov3" in name for name in names
    )


@pytest.mark.parametrize(
    "command", ["evaluate", *(pytest.param(name, marks=sweep) for name in ("compare", "embed"))]
)
def test_a_class_that_shows_near_the_edge_of_a_wide_image_is_seen(command, tmp_path):
    rng = np.random.default_rng(0)
    images = with_noise(rng, np.full((40, 16, 64, 3), 100), 10)
    images[1::2, :, :8] += 100
    data = (images, ["plain", "marked"] * 20)
    model = save_released(tmp_path / "model", "timm", crops=True)

    def accuracy(**fit):
        if command == "compare":
            rows = fewsight.compare(data, model, probe="logistic", permutations=0, **fit).results
        elif command == "embed":
            features = fewsight.embed(data, model, tmp_path / f"{len(fit)}.npz", **fit).out
            rows = fewsight.evaluate(features, protocol="linear", settings=HALF).results
        else:
            rows = fewsight.evaluate(data, model, protocol="linear", settings=HALF, **fit).results
        return next(row.value for row in rows if row.metric == "accuracy")

    assert accuracy() == 1
    assert accuracy(fit="crop") < 0.8


@pytest.mark.parametrize("protocol", ["knn", pytest.param("linear", marks=sweep)])
def test_tied_votes_do_not_go_to_the_first_name(protocol, tmp_path):
    # Each test image is equally far from the two training images.
    features = np.array([[1, 0, 0], [0, 1, 0], *([1, 1, height] for height in range(10))], np.float32)
    codes = np.array([0, 1, *[0] * 8, 1, 1])
    accuracies = []
    for names in (["a", "b"], ["b", "a"]):
        path = tmp_path / f"{names[0]}.npz"
        np.savez(path, features=features, labels=np.array(names)[codes], splits=["train"] * 2 + ["test"] * 10)
        accuracies.append(fewsight.evaluate(path, protocol=protocol).results[0].value)
    assert accuracies == [0.5, 0.5]


@pytest.mark.parametrize(
    "command", [["diversity"], pytest.param(["curate", "--size", 5, "--out", "x.csv"], marks=sweep)]
)
def test_without_the_default_encoder_nothing_stands_in(command, class_folders, cli, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    outcome = cli(command[0], class_folders, *command[1:], "--json")
    assert outcome.code == 2 and "--encoder" in outcome.err


@pytest.mark.parametrize(
    ("encoder", "out"),
    [("enc", "choice"), pytest.param("models/enc", "results/first/choice", marks=sweep)],
)
def test_a_comparison_finds_its_encoder_after_both_were_moved(encoder, out, class_folders, cli, tmp_path):
    rng = np.random.default_rng(0)
    pool = [photograph(rng, 16) for _ in range(6)]
    project = tmp_path / "project"
    training = {"method": "simclr", "budget": "1steps", "settings": SETTINGS}
    fewsight.pretrain(pool, project / encoder, **training)
    fewsight.compare(class_folders, project / encoder, **QUICK | {"permutations": 0}, out=project / out)
    before = cli("predict", project / out, class_folders, "--json").json["predictions"]
    moved = shutil.move(project, tmp_path / "renamed")
    assert cli("predict", moved / out, class_folders, "--json").json["predictions"] == before
    if encoder != "enc":
        fewsight.pretrain(pool, project / encoder, seed=1, **training)
        assert cli("predict", moved / out, class_folders, "--json").json["predictions"] == before
        shutil.rmtree(moved / encoder)
        assert "has changed" in cli("predict", moved / out, class_folders).err


@sweep
@pytest.mark.pretrained
def test_a_random_subset_is_written_to_an_npz_in_capitals(class_folders, tmp_path):
    fewsight.curate(class_folders, 5, tmp_path / "X.NPZ", method="random")
    assert np.load(tmp_path / "X.NPZ")["features"].shape == (5, 384)


@sweep
def test_a_budget_takes_the_suffixes_that_a_size_does(class_folders, cli, tmp_path):
    outcome = cli(
        "pretrain", class_folders, "--out", tmp_path, "--budget", "2Bimages", "--branch", "3Bimages"
    )
    assert outcome.code == 2 and "not a positive time or count" not in outcome.err
    assert "shorter" in outcome.err or "stable phase" in outcome.err
