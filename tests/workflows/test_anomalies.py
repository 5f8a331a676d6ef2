"""Anomalies through run, predict and export, and the heat maps of every kind of model."""

import shutil

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import fewsight
from fewsight import FewsightError
from tests.painted import part, save, write_parts
from tests.released_models import save_released

pytestmark = pytest.mark.usefixtures("blank_figures")


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    return {"encoder": save_released(tmp_path_factory.mktemp("model"), "dinov2"), "budget": "2steps"}


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    root = tmp_path_factory.mktemp("anomalies") / "parts"
    write_parts(root / "train/good", range(24))
    write_parts(root / "test/good", range(100, 130))
    write_parts(root / "test/spot", range(200, 210), has_spots=True)
    return root


@pytest.fixture(scope="module")
def made(parts, options):
    return fewsight.run(parts, parts.with_name("model"), false_alarms="10%", **options)


def peak_of(heat):
    return np.unravel_index(np.argmax(heat), np.shape(heat))


def test_defects_are_found_at_the_rate_of_false_alarms_that_was_asked_for(parts, made):
    auroc, false_alarms, found = made.results[:3]
    assert auroc.value > 0.95 and found.value > 0.8
    assert false_alarms.low < false_alarms.baseline == 0.1 < false_alarms.high
    result = fewsight.predict(made.out, parts / "test")
    assert [row.value for row in result.results] == pytest.approx([row.value for row in made.results[:3]])
    assert all((row.score > 1) == (row.label == "anomaly") for row in result.predictions)
    assert "cannot promise" not in made.summary and "Defects that it finds" in made.report.read_text("utf-8")


def test_a_defect_among_the_good_training_images_is_shown_beside_a_test_set(parts, options, tmp_path):
    data = shutil.copytree(parts, tmp_path / "parts")
    save(data / "train/good/fault.png", part(77, (16, 24)))
    page = fewsight.run(data, tmp_path / "model", **options).report.read_text("utf-8")
    assert "fault.png" in page.partition("The training images that it doubts most")[2]


def test_defects_have_no_say_in_the_model(parts, made, options, tmp_path):
    data = shutil.copytree(parts / "train", tmp_path / "parts")
    write_parts(data / "dent", range(300, 305), has_spots=True)
    other = fewsight.run(data, tmp_path / "model", task="anomaly", false_alarms=0.1, **options)
    ours, theirs = (fewsight.predict(each.out, parts / "test").predictions for each in (made, other))
    assert [row.score for row in ours] == pytest.approx([row.score for row in theirs])
    # The good images that set the threshold cannot also vouch for it.
    assert "false_alarm_rate" not in {row.metric for row in other.results}


@pytest.mark.first_case
@pytest.mark.parametrize(("pictures", "copies"), [(1, 1), (5, 1), (5, 5)])
def test_too_few_good_images_promise_nothing_and_raise_few_alarms(parts, options, pictures, copies, tmp_path):
    made = fewsight.run(
        [part(seed) for seed in range(pictures)] * copies, tmp_path, task="anomaly", **options
    )
    result = fewsight.predict(made.out, parts / "test/good")
    assert "cannot promise" in made.summary and any("cannot promise" in each for each in result.notices)
    assert sum(row.label == "anomaly" for row in result.predictions) <= 3


@pytest.mark.sweep
def test_labels_that_mean_nothing_give_no_finding(options, tmp_path):
    write_parts(tmp_path / "parts/OK", range(20))
    write_parts(tmp_path / "parts/bad", range(20, 40))
    made = fewsight.run(tmp_path / "parts", tmp_path / "model", task="anomaly", **options)
    assert not made.results[0].beats_baseline and "Do not rely" in made.summary
    result = fewsight.predict(made.out, write_parts(tmp_path / "new/pass", [50, 51]).parent, normal="pass")
    assert "Do not rely" in " ".join(result.notices) and result.results[0].metric == "false_alarm_rate"


def test_the_good_class_has_to_be_clear(tmp_path):
    for name in ("pass", "fail"):
        write_parts(tmp_path / name, range(len(name), 9) if name == "pass" else range(3))
    with pytest.raises(FewsightError, match="--normal"):
        fewsight.inspect(tmp_path, task="anomaly")
    assert "--normal Pass" in fewsight.inspect(tmp_path, normal="Pass").command


def test_a_heat_map_is_written_at_the_images_size_with_its_peak_on_the_defect(made, tmp_path):
    save(tmp_path / "new/line/a.png", part(400, (20, 70), (64, 96)))
    (file,) = fewsight.predict(made.out, tmp_path / "new", heatmaps=tmp_path / "heat").heatmaps
    assert file == tmp_path / "heat/line/a.png" and Image.open(file).size == (96, 64)
    assert peak_of(Image.open(file)) == pytest.approx((20, 70), abs=10)


@pytest.mark.sweep
@pytest.mark.parametrize("fit", ["stretch", "windows"])
def test_the_exported_graph_scores_as_predict_does(parts, options, fit, tmp_path):
    out = fewsight.run(parts / "train", tmp_path / "model", fit=fit, precision="fp32", **options).out
    fewsight.export(out, tmp_path / "onnx", with_head=True)
    image = part(400, (20, 70), (64, 96))
    label, score = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx").run(
        ["label", "score"], {"image": image[None]}
    )
    (row,) = fewsight.predict(out, [image]).predictions
    assert (label[0], score[0]) == (row.label == "anomaly", pytest.approx(row.score, rel=0.01))


@pytest.mark.first_case
@pytest.mark.parametrize(
    ("fit", "task"),
    [
        (None, "classification"),
        ("windows", "classification"),
        ("pad", "classification"),
        (None, "regression"),
    ],
)
@pytest.mark.usefixtures("network_wins")
def test_a_classifier_looks_at_the_spot_also_once_exported(options, fit, task, tmp_path):
    rng = np.random.default_rng(0)
    has_spot = np.arange(64) % 2
    images = [
        part(seed, rng.integers(8, 56, 2) if own else None, (64, 80)) for seed, own in enumerate(has_spot)
    ]
    labels = has_spot + rng.normal(0, 0.01, 64) if task == "regression" else has_spot
    made = fewsight.run((images, labels), tmp_path / "model", fit=fit, task=task, precision="fp32", **options)
    assert "detailed" in [row.kind for row in made.candidates] and "Where it looks" in made.report.read_text(
        "utf-8"
    )
    spots = rng.integers(8, 56, (5, 2))
    heat = fewsight.Predictor.load(made.out).heatmaps([part(100, spot, (64, 80)) for spot in spots])
    assert np.median(np.abs([*map(peak_of, heat)] - spots).max(axis=1)) <= 8
    assert fewsight.export(made.out, tmp_path / "onnx", with_head=True, data=images[:2]).checked_images
