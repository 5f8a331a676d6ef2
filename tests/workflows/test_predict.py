import csv

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import fewsight
from fewsight import FewsightError
from fewsight.core.run_folder import claim
from fewsight.data.image_table import ImageTable
from fewsight.data.loading import load_images
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.encoders.loading import load_encoder
from fewsight.nn.weights import write_tensors
from fewsight.predictor.predictor import Predictor
from fewsight.predictor.result import Prediction, PredictResult
from fewsight.workflows.predict.api import prediction_table
from tests.pictures import write_class_folders

pytestmark = pytest.mark.usefixtures("blank_figures")

QUICK = {"folds": 3, "repeats": 1, "trees": 40, "rounds": 5}


@pytest.fixture(scope="module")
def new_images(tmp_path_factory):
    folder = write_class_folders(tmp_path_factory.mktemp("new") / "images", per_class=3, seed=5)
    Image.new("L", (30, 20), 255).save(folder / "ash" / "blank.png")
    (folder / "ash" / "empty.png").touch()
    return folder


@pytest.mark.parametrize(
    ("encoder", "probe"), [("pixels", "svm"), ("pixels", "forest"), ("classical", "xgboost")]
)
@pytest.mark.first_case
def test_new_images_get_labels_from_what_was_chosen(encoder, probe, class_folders, new_images, cli, tmp_path):
    fewsight.compare(
        class_folders, encoder, probe=probe, permutations=0, out=tmp_path / "out", settings=QUICK
    )
    assert Predictor.load(tmp_path / "out").head.kind == probe
    table = ImageTable.load(tmp_path / "out")
    assert set(table.hashes("labelled")) == set(load_images(class_folders).content_hashes)
    assert not len(table.of_encoder())
    result = cli("predict", tmp_path / "out", new_images, "--out", tmp_path / "labels.csv", "--json").json
    with (tmp_path / "labels.csv").open() as file:
        rows = {row["path"]: row for row in csv.DictReader(file)}
    assert list(rows["ash/blank.png"]) == ["path", "label", "probability", "unfamiliar"]
    assert list(result["predictions"][0]) == list(rows["ash/blank.png"])
    assert rows.pop("ash/blank.png")["unfamiliar"] == "True"
    assert sum(row["unfamiliar"] == "True" for row in rows.values()) <= 2
    assert sum(path.startswith(row["label"]) for path, row in rows.items()) >= 7
    assert all(1 / 3 <= float(row["probability"]) <= 1 for row in rows.values())
    assert [skip["path"] for skip in result["skipped"]] == ["ash/empty.png"]
    assert any("beats luck" in notice for notice in result["notices"])


def test_a_local_model_is_found_from_elsewhere_and_refused_once_changed(
    class_folders, new_images, tmp_path, monkeypatch
):
    def save_model():
        timm.models._hub.save_for_hf(
            timm.create_model("test_resnet"), tmp_path / "model", safe_serialization=True
        )

    save_model()
    monkeypatch.chdir(tmp_path)
    result = fewsight.compare(
        class_folders, "model@mean", probe="logistic", permutations=0, out="out", settings=QUICK
    )
    assert result.encoders[0].pooling == "mean of the patch tokens"
    monkeypatch.chdir(new_images)
    assert len(fewsight.predict(tmp_path / "out", new_images).predictions) == 10
    features = fewsight.embed(new_images, f"{tmp_path / 'model'}@mean", tmp_path / "new.npz").out
    save_model()
    with pytest.raises(FewsightError, match="has changed"):
        fewsight.predict(tmp_path / "out", new_images)
    # Features that were made in time need no encoder.
    assert len(fewsight.predict(tmp_path / "out", features).predictions) == 10


@pytest.mark.sweep
def test_a_folder_keeps_its_fit_and_states_it(class_folders, new_images, tmp_path):
    model = tmp_path / "model"
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), model, safe_serialization=True)

    def compare(out, **options):
        settings = {"folds": 2, "repeats": 1}
        return fewsight.compare(
            class_folders,
            model,
            probe="svm",
            permutations=0,
            out=tmp_path / out,
            settings=settings,
            **options,
        )

    assert compare("crop", fit="crop").encoders[0].fit == "crop"
    before = fewsight.predict(tmp_path / "crop", new_images).predictions
    assert "sees the centre of each image" in compare("crop").report.read_text("utf-8")
    with pytest.raises(FewsightError, match="fit: was 'crop', now 'stretch'"):
        compare("crop", fit="stretch")
    assert fewsight.predict(tmp_path / "crop", new_images).predictions == before

    whole = fewsight.embed(new_images, model, tmp_path / "whole.npz").out
    with pytest.raises(FewsightError, match="--fit stretch, and not --fit crop"):
        fewsight.predict(tmp_path / "crop", whole)


@pytest.mark.sweep
def test_a_run_states_its_fit_and_takes_its_models_own_features(class_folders, new_images, cli, tmp_path):
    model = tmp_path / "model"
    timm.models._hub.save_for_hf(timm.create_model("test_vit"), model, safe_serialization=True)
    out = tmp_path / "run"
    shown = cli("run", class_folders, "--out", out, "--encoder", model, "--fit", "crop", "--budget", "1steps")
    result = fewsight.RunResult.load(out)
    assert result.view == "the centre of each image, cropped to 160×160 px"
    assert result.view in " ".join(shown.out.split())
    assert result.view in result.report.read_text("utf-8")

    features = fewsight.embed(new_images, model, tmp_path / "cropped.npz", fit="crop").out
    from_features = fewsight.predict(out, features).predictions
    from_images = fewsight.predict(out, new_images).predictions
    assert [each.probability for each in from_features] == pytest.approx(
        [each.probability for each in from_images], abs=1e-4
    )


def test_embed_says_that_a_baseline_is_not_cropped(new_images):
    result = fewsight.embed(new_images, "pixels", fit="crop")
    assert result.fit == "stretch"
    assert any("--fit crop does not apply" in notice for notice in result.notices)


def test_a_folder_made_from_features_takes_features(new_images, cli, tmp_path):
    labels = np.arange(12) % 2
    np.savez(
        tmp_path / "x.npz",
        features=np.random.default_rng(0).random((12, 2)) + 3 * labels[:, None],
        labels=labels,
    )
    fewsight.compare(tmp_path / "x.npz", permutations=0, out=tmp_path / "out", settings=QUICK)
    predictions = fewsight.predict(tmp_path / "out", tmp_path / "x.npz").predictions
    assert [int(each.label) for each in predictions] == labels.tolist()
    outcome = cli("predict", tmp_path / "out", new_images)
    assert (outcome.code, "no encoder for images" in outcome.err) == (2, True)


@pytest.mark.sweep
def test_the_folder_of_a_run_predicts_too(class_folders, new_images, cli, tmp_path):
    assert cli("run", class_folders, "--out", tmp_path, "--budget", "2steps", "--from-scratch").code == 0
    predictions = fewsight.predict(tmp_path, new_images).predictions
    assert sum(each.path.startswith(each.label) for each in predictions) >= 8
    assert [each.path for each in predictions if each.unfamiliar][:1] == ["ash/blank.png"]
    compared = fewsight.compare(class_folders, tmp_path, probe="logistic", permutations=0)
    assert any("was trained on" in notice for notice in compared.notices)


def test_a_trained_layer_beside_an_encoder_predicts_and_says_what_it_lacks(class_folders, tmp_path):
    """This is how a study stores an encoder that learned from labels."""
    images = load_images(class_folders)
    encoder = load_encoder("random", scaling=PixelScaling.fit(images), device="cpu")
    layer = torch.nn.Linear(encoder.width, len(images.classes)).requires_grad_(False)
    with claim(tmp_path, "encoder", {}):
        encoder.whitened(images, 0.5).save(tmp_path)
        write_tensors(tmp_path / "head.safetensors", layer.state_dict(), {"classes": images.classes})
    expected = layer(torch.tensor(encoder.features(images))).softmax(dim=1).max(dim=1)
    result = fewsight.predict(tmp_path, class_folders)
    assert [each.label for each in result.predictions] == [images.classes[i] for i in expected.indices]
    assert [each.probability for each in result.predictions] == pytest.approx(
        expected.values.tolist(), abs=1e-4
    )
    assert {each.unfamiliar for each in result.predictions} == {None}
    assert "not calibrated" in " ".join(result.notices)


def test_the_terminal_shows_the_columns_of_any_target():
    row = Prediction(path="a.png", value=3.14159, grid=[[0] * 30], unfamiliar=True)
    result = PredictResult(predictions=[row], classes=[], skipped=[], out=None, maps=[])
    header, [cells] = prediction_table(result)
    assert header == ["path", "value", "grid", "flag"]
    assert (cells[1], cells[2][-1], cells[3]) == ("3.142", "…", "unlike anything seen")
    assert prediction_table(result.model_copy(update={"out": "labels.csv"})) == (["images"], [["1"]])
