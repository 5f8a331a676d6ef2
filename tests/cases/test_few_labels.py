"""A few labels, with or without a pool: nothing is wasted, nothing is assumed, and the score is honest."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import fewsight
from fewsight.data.image_table import ImageTable
from fewsight.data.loading import load_images
from fewsight.heads.propagation import PropagationHead
from fewsight.workflows.run import scoring
from tests.pictures import striped
from tests.released_models import save_released
from tests.tiny import CONV

pytestmark = pytest.mark.usefixtures("blank_figures")

HUES = {"ash": (45, 0, 0), "beech": (0, 45, 0), "cedar": (0, 0, 45), "other": (-60, -60, -60)}


def trees(count, seed, names=("ash", "beech", "cedar"), strength=1.0):
    """Return noise with a tint for each class."""
    rng = np.random.default_rng(seed)
    labels = [names[index % len(names)] for index in range(count)]
    tints = strength * np.array([HUES[label] for label in labels]) + rng.normal(0, 6, (count, 3))
    pixels = rng.normal(110, 20, (count, 16, 16, 3)) + tints[:, None, None]
    return pixels.clip(0, 255).astype(np.uint8), labels


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return [save_released(tmp_path_factory.mktemp(family), family) for family in ("dinov2", "timm")]


@pytest.fixture
def run(models, tmp_path, monkeypatch):
    """Run with the two tiny models, and with no challenger."""
    monkeypatch.setattr("fewsight.workflows.run.policy.most_challengers", lambda *_: 0)

    def call(data, out="out", **options):
        return fewsight.run(data, tmp_path / out, **{"encoder": models, "budget": "2steps"} | options)

    return call


def said(result, words):
    return any(words in notice for notice in result.notices)


@pytest.fixture(scope="module")
def fused(models, tmp_path_factory):
    """A run on 30 labels in weak tints, with a threshold."""
    out = tmp_path_factory.mktemp("fused") / "out"
    data = trees(30, 0, strength=0.15)
    return fewsight.run(data, out, encoder=models, budget="2steps", min_recall="ash=0.9", settings=CONV)


def test_thirty_labels_are_all_scored_and_all_learned_from(fused):
    assert (fused.method, fused.results[0].n, fused.scored_on) == ("fused", 30, "cross-validated images")
    assert fused.results[0].note == "ridge head, on 30 labels"
    table = ImageTable.load(Path(fused.out))
    assert (len(table.hashes("labelled")), len(table.hashes("test"))) == (30, 0)
    assert {"pixels", "untrained", fused.single_encoder} <= {row.reference for row in fused.differences}


def test_the_export_of_a_fused_model_with_a_threshold_decides_as_predict_does(fused, tmp_path):
    pixels, _ = trees(60, 1, strength=0.15)
    rows = fewsight.predict(fused.out, pixels, probabilities=True).predictions
    ours = np.array([[getattr(row, f"p_{name}") for name in fused.classes] for row in rows])
    labels = np.array([fused.classes.index(row.label) for row in rows])
    assert set(labels[labels != ours.argmax(axis=1)]) == {0}

    fewsight.export(fused.out, tmp_path, with_head=True)
    session = onnxruntime.InferenceSession(str(tmp_path / "model.onnx"))
    probabilities, label, unfamiliar = session.run(None, {"image": pixels})
    np.testing.assert_allclose(probabilities, ours, atol=1e-3)
    assert label.tolist() == labels.tolist() and unfamiliar.tolist() == [row.unfamiliar for row in rows]
    assert said(fewsight.predict(fused.out, pixels[:2]), "made with --min-recall")
    assert "Asked to find 90% of “ash”" in fused.summary and "threshold cost" in fused.report.read_text()

    # A few images go through the graphs that are stored beside the weights.
    few = fewsight.predict(fused.out, pixels[:5], probabilities=True).predictions
    assert [row.p_ash for row in few] == pytest.approx(ours[:5, 0], abs=1e-3)


def test_a_fused_folder_serves_as_one_encoder_and_never_lends_it_the_score(fused, tmp_path):
    pixels, _ = trees(9, 1)
    embedded = fewsight.embed(pixels, fused.out, out=tmp_path / "features.npz")
    assert said(embedded, "holds a fused model")
    assert np.load(tmp_path / "features.npz")["features"].shape == (9, fewsight.TorchEncoder(fused.out).width)
    assert said(fewsight.predict(fused.out, tmp_path / "features.npz"), "plain probe")

    fewsight.export(fused.out, tmp_path / "timm")
    card = (tmp_path / "timm" / "README.md").read_text()
    assert "one part of a fused model" in card and "chosen" not in card and "classifier scores" not in card


@pytest.mark.parametrize("fault", ["changed", "missing"])
def test_a_damaged_part_is_refused(fused, fault, tmp_path):
    folder = shutil.copytree(fused.out, tmp_path / "copy")
    (weights,) = folder.glob("fused/part-*/encoder.safetensors")
    weights.unlink()
    if fault == "changed":
        shutil.copy(folder / "encoder.safetensors", weights)
    with pytest.raises(fewsight.FewsightError, match=r"is not the file that|is missing"):
        fewsight.predict(folder, trees(3, 1)[0])


def test_a_class_without_labels_stays_out_of_the_propagation_and_is_named(run):
    pool, names = trees(200, 1, names=list(HUES))
    result = run(pool, labelled=trees(15, 0))
    assert result.results[0].note.startswith("propagation head") and said(result, "fits no class")
    listed = (Path(result.out) / "strays.csv").read_text("utf-8-sig").split()[1:]
    assert len(listed) > 40 and np.mean([names[int(Path(row).name)] == "other" for row in listed]) > 0.8
    new, names = trees(80, 2, names=list(HUES))
    flags = np.array([row.unfamiliar for row in fewsight.predict(result.out, new).predictions])
    is_other = np.array(names) == "other"
    assert flags[is_other].mean() > 0.8 > 0.2 > flags[~is_other].mean()


@pytest.mark.sweep
def test_propagation_that_is_shown_to_lose_is_dropped(run, monkeypatch):
    fit = PropagationHead.fit

    def misled(self, train, *others, **options):
        return fit(self, train.subset(train.y != 0), *others, **options)

    monkeypatch.setattr(PropagationHead, "fit", misled)
    result = run(trees(90, 1)[0], labelled=trees(60, 0))
    assert result.results[0].note == "ridge head, on 60 labels" and said(result, "did worse")
    assert result.results[0].value > 0.9


@pytest.mark.sweep
def test_a_winner_with_its_own_head_is_also_tried_with_the_pool(tmp_path, monkeypatch):
    monkeypatch.setattr("fewsight.workflows.run.fitting.keeps_pool", lambda *_: True)
    monkeypatch.setattr("fewsight.workflows.run.search.baseline_ahead", lambda *_: None)
    options = {"test": trees(30, 2), "from_scratch": True, "budget": "2steps", "settings": CONV}
    result = fewsight.run(trees(800, 1)[0], tmp_path, labelled=trees(450, 0), **options)
    assert result.method == "supervised"
    assert result.results[0].note.startswith("propagation head, on 450 labels")


@pytest.mark.sweep
def test_a_pool_of_another_kind_of_image_is_named_and_not_used(run):
    rng = np.random.default_rng(0)
    result = run(np.stack([striped(rng, index % 3, 16, 3) for index in range(90)]), labelled=trees(15, 0))
    assert said(result, "another kind of image") and result.results[0].note == "ridge head, on 15 labels"


@pytest.mark.sweep
def test_a_pool_of_copies_is_named_and_not_used(run):
    pixels, names = trees(15, 0)
    result = run(np.concatenate([pixels, trees(5, 1)[0]]).repeat(6, axis=0), labelled=(pixels, names))
    assert said(result, "duplicates") and result.results[0].note == "ridge head, on 15 labels"


@pytest.mark.sweep
def test_a_class_with_one_label_is_learned_and_named_but_not_scored(run):
    pixels, names = trees(20, 0, names=("ash", "beech"))
    lone, _ = trees(1, 1, names=("cedar",))
    data = (np.concatenate([pixels, lone]), [*names, "cedar"])
    result = run(data)
    assert said(result, "only one picture or group") and said(result, "do not cover")
    assert (result.results[0].n, result.classes) == (20, ["ash", "beech", "cedar"])
    assert fewsight.predict(result.out, trees(1, 5, names=("cedar",))[0]).predictions[0].label == "cedar"
    with pytest.raises(fewsight.FewsightError, match="No threshold can be set for 'cedar'"):
        run(data, "refused", min_recall="cedar=0.9")


@pytest.mark.sweep
def test_one_label_a_class_gives_a_model_and_no_score(run):
    result = run(trees(90, 1)[0], labelled=trees(3, 0))
    assert result.results == [] and said(result, "Nothing can be held out")
    pixels, names = trees(30, 2)
    assert (
        np.mean([row.label for row in fewsight.predict(result.out, pixels).predictions] == np.array(names))
        > 0.9
    )


@pytest.mark.sweep
def test_no_label_has_a_say_in_its_own_prediction(run, monkeypatch):
    """Changing the labels of one fold, with the folds held fixed, changes none of that fold's scores."""
    pixels, names = trees(30, 0, strength=0.2)
    found = []
    nested = scoring.nested_scores

    def recording(search, folds):
        found.append((search.context.data.labelled.content_hashes, folds, nested(search, folds)))
        return found[-1][-1]

    monkeypatch.setattr(scoring, "nested_scores", recording)
    options = {"min_recall": "ash=0.8", "settings": CONV}
    pool = trees(60, 1, strength=0.2)[0]
    run(pool, labelled=(pixels, names), **options)
    ((hashes, folds, before),) = found
    assert np.array_equal(hashes, load_images(pixels).content_hashes)
    is_held = folds.assignment == 0
    changed = [
        {"ash": "beech", "beech": "ash"}.get(name, name) if held else name
        for name, held in zip(names, is_held, strict=True)
    ]
    monkeypatch.setattr(scoring.ScoringFolds, "of", lambda *_: folds)
    run(pool, "changed", labelled=(pixels, changed), **options)
    after = found[1][-1]
    np.testing.assert_allclose(after.decided[is_held], before.decided[is_held], atol=1e-5)
    assert np.abs(after.decided - before.decided)[~is_held].max() > 0.01


@pytest.mark.sweep
def test_a_timed_run_records_how_much_of_the_pool_it_embedded(run, tmp_path):
    options = {"labelled": trees(15, 0), "budget": "2m"}
    first = run(trees(150, 1)[0], **options)
    plan = json.loads((tmp_path / "out" / "plan.json").read_text())
    (key,) = (key for key in plan["decisions"] if key.startswith("pool/"))
    assert plan["decisions"][key] == 150
    plan["decisions"][key] = 120
    (tmp_path / "out" / "plan.json").write_text(json.dumps(plan))
    assert said(run(trees(150, 1)[0], "again", replay=first.out, **options), "120 of the 150")


@pytest.fixture
def self_trained(models, tmp_path, monkeypatch):
    """Run on 15 labels and a pool that counts as large."""
    monkeypatch.setattr("fewsight.workflows.run.candidates.companion.SMALLEST_POOL", 200)
    monkeypatch.setattr("fewsight.workflows.run.fitting.keeps_pool", lambda *_: True)
    monkeypatch.setattr("fewsight.workflows.run.search.baseline_ahead", lambda *_: None)

    def call(budget, out="out", **options):
        data = {"labelled": trees(15, 0, strength=0.3), "encoder": models}
        return fewsight.run(trees(250, 1, strength=0.3)[0], tmp_path / out, budget=budget, **data, **options)

    return call


def test_a_self_trained_network_votes_and_has_no_say_in_the_cross_validated_score(
    self_trained, tmp_path, monkeypatch
):
    monkeypatch.setattr("fewsight.workflows.run.voting._DISSENT", (0.98, 0.99))
    result = self_trained("3steps")
    row = result.candidates[-1]
    assert (result.method, row.kind, row.value) == ("fused", "companion", None)
    assert result.chosen.startswith("fused layers") and "semi-supervised" in result.chosen
    assert "leave out the network" in result.summary and result.unscored in result.report.read_text()
    assert result.parameters == result.candidates[0].parameters + row.parameters

    pixels, _ = trees(30, 2, strength=0.3)
    predictor = fewsight.Predictor.load(result.out)
    # The part that the folder stands for as an encoder has learned from nothing.
    assert predictor.encoder.image_table.used_labels and not len(
        ImageTable.load(Path(result.out)).of_encoder()
    )
    assert np.abs(predictor.head.weight[:, -predictor.encoder.parts[-1].width :]).sum() > 0
    many, few = (fewsight.predict(result.out, pixels[:n], probabilities=True).predictions for n in (30, 3))
    assert [row.p_ash for row in few] == pytest.approx([row.p_ash for row in many[:3]], abs=1e-3)

    monkeypatch.setattr("fewsight.workflows.run.voting._DISSENT", (-2, -1))
    alone = self_trained("3steps", "alone")
    assert (alone.method, alone.unscored, alone.candidates[-1].outcome) == (
        "fused",
        "",
        "left out of the vote",
    )
    assert (alone.results, alone.cross_validation) != ([], [])
    assert [row.value for row in alone.results] == [row.value for row in result.results]
    assert alone.cross_validation == result.cross_validation


@pytest.mark.sweep
def test_a_model_with_a_companion_is_tested_whole_and_exported_whole(self_trained, tmp_path, monkeypatch):
    monkeypatch.setattr("fewsight.workflows.run.voting._DISSENT", (0.98, 0.99))
    pixels, names = trees(60, 2, strength=0.1)
    result = self_trained("3steps", test=(pixels, names))
    predicted = [row.label for row in fewsight.predict(result.out, pixels).predictions]
    assert result.results[0].value == pytest.approx(np.mean(np.array(predicted) == names))
    assert not result.unscored
    assert any(row.reference == result.candidates[0].name for row in result.differences)
    assert fewsight.export(result.out, tmp_path / "onnx", with_head=True).largest_difference < 1e-3
    fewsight.export(result.out, tmp_path / "timm")


@pytest.mark.sweep
def test_a_fine_tuned_companion_gets_its_share_from_the_validation_images(models, tmp_path, monkeypatch):
    monkeypatch.setattr("fewsight.workflows.run.voting._SHARES", np.array([0.4, 0.5]))
    monkeypatch.setattr("fewsight.workflows.run.search._Search._seconds_after", lambda *_: np.inf)
    pixels, names = trees(60, 2, strength=0.2)
    options = {"test": (pixels, names), "encoder": models, "budget": "90s", "min_recall": "ash=0.9"}
    result = fewsight.run(trees(450, 0, strength=0.2), tmp_path, **options)
    row = result.candidates[-1]
    assert (result.method, row.outcome) == ("fused", "votes with the chosen")
    assert "validation images" in row.scored_on and "of the vote" in result.reason
    predicted = [row.label for row in fewsight.predict(result.out, pixels).predictions]
    assert result.results[0].value == pytest.approx(np.mean(np.array(predicted) == names))


@pytest.mark.sweep
def test_a_small_student_of_the_fusion_trains_on_pseudo_labels_where_they_can_be_validated(models, tmp_path):
    options = {"test": trees(30, 2), "encoder": models, "max_params": "8k", "budget": "3steps"}
    result = fewsight.run(trees(800, 1)[0], tmp_path, labelled=trees(450, 0), **options)
    (student,) = (each for each in result.candidates if each.kind == "distilled")
    assert student.outside_weights == models and student.parameters <= 8000
    (log,) = tmp_path.glob("candidates/distilled-*/metrics.jsonl")
    assert "pseudo_labels" in log.read_text()


@pytest.mark.sweep
def test_a_pool_of_the_labelled_images_over_again_is_named(run):
    pixels, names = trees(15, 0)
    assert said(
        run(pixels.repeat(4, axis=0), labelled=(pixels, names)), "60 of the 60 unlabelled images are copies"
    )


@pytest.mark.sweep
def test_finding_a_rare_class_counts_as_learning_and_a_score_has_one_interval(run):
    result = run(trees(44, 0, names=["ash"] * 10 + ["beech"]))
    own = result.results[0]
    assert own.value == 1 and not own.beats_baseline and result.summary.startswith("Use ")
    assert "Do not rely" not in result.report.read_text()
    assert (result.candidates[0].low, result.candidates[0].high) == pytest.approx((own.low, own.high))


@pytest.mark.sweep
def test_a_recall_that_was_given_up_is_warned_of(run):
    result = run(trees(60, 0, strength=0), min_recall=["ash=0.9", "beech=0.9"])
    assert [price.has_threshold for price in result.min_recall] == [True, False]
    assert "was given up" in result.summary and "could not be had for “beech”" in result.report.read_text()
