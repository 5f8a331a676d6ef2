import csv

import numpy as np
import pytest
import timm
from PIL import Image

import fewsight
from fewsight import FewsightError
from fewsight.predictor.classifier import Classifier
from tests.pictures import write_class_folders

QUICK = {"folds": 3, "repeats": 1, "trees": 40, "rounds": 5}


@pytest.fixture(scope="module")
def new_images(tmp_path_factory):
    folder = write_class_folders(tmp_path_factory.mktemp("new") / "images", per_class=3, seed=5)
    Image.new("L", (30, 20), 255).save(folder / "ash" / "blank.png")
    (folder / "ash" / "empty.png").touch()
    return folder


@pytest.mark.parametrize(
    ("encoder", "probe", "kind"),
    [("pixels", "svm", "linear"), ("pixels", "forest", "forest"), ("classical", "xgboost", "xgboost")],
)
def test_new_images_get_labels_from_what_was_chosen(
    encoder, probe, kind, class_folders, new_images, cli, tmp_path
):
    fewsight.compare(
        class_folders, encoder, probe=probe, permutations=0, out=tmp_path / "out", settings=QUICK
    )
    assert Classifier.load(tmp_path / "out").probe.kind == kind
    result = cli("predict", tmp_path / "out", new_images, "--out", tmp_path / "labels.csv", "--json").json
    with (tmp_path / "labels.csv").open() as file:
        rows = {row["path"]: row for row in csv.DictReader(file)}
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
    save_model()
    with pytest.raises(FewsightError, match="has changed"):
        fewsight.predict(tmp_path / "out", new_images)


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


def test_the_folder_of_a_run_predicts_too(class_folders, new_images, cli, tmp_path):
    assert cli("run", class_folders, "--out", tmp_path, "--budget", "2steps", "--from-scratch").code == 0
    predictions = fewsight.predict(tmp_path, new_images).predictions
    assert sum(each.path.startswith(each.label) for each in predictions) >= 8
    assert [each.path for each in predictions if each.unfamiliar][:1] == ["ash/blank.png"]
    compared = fewsight.compare(class_folders, tmp_path, probe="logistic", permutations=0)
    assert any("was trained on" in notice for notice in compared.notices)
