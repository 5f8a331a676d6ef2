import csv
import shutil
import subprocess
import sys

import numpy as np
import pytest

import fewsight
from fewsight import FewsightError
from fewsight.data.folds import Scheme
from fewsight.evaluation.ranking import Comparison, Entrant
from fewsight.heads.registry import make_head
from fewsight.targets.classes import Classes
from fewsight.workflows.compare import encoders as compare_encoders
from fewsight.workflows.compare.output import learning_curve
from fewsight.workflows.compare.report import draw

LABELS = np.repeat(["low", "mid", "high"], [8, 6, 6])


def features_file(path, gap=5.0, labels=LABELS, seed=0, **columns):
    codes = np.unique(labels, return_inverse=True)[1]
    features = np.random.default_rng(seed).normal(size=(len(codes), 12)) + gap * np.eye(12)[codes]
    np.savez(path, **{"features": features, "labels": labels} | columns)
    return path


def row_of(result, encoder, metric):
    return next(row for row in result.results if (row.encoder, row.metric) == (encoder, metric))


def test_the_whole_table_on_images(cli, class_folders, tmp_path):
    encoders = [word for name in ("pixels", "classical", "gaussian") for word in ("--encoder", name)]
    probes = [word for name in ("logistic", "svm", "forest", "xgboost") for word in ("--probe", name)]
    quick = ("trees=3", "rounds=2", "gaussian_draws=3", "tree_permutations=2", "folds=3", "repeats=2")
    settings = [word for setting in quick for word in ("--set", setting)]
    order = ("--order", "cedar,ash,beech")
    result = cli(
        "compare",
        class_folders,
        *encoders,
        *probes,
        *settings,
        *order,
        "--permutations",
        59,
        "--out",
        tmp_path,
        "--json",
    ).json
    cells = {(row["encoder"], row["protocol"], row["metric"]): row for row in result["results"]}
    assert (
        len({key for key in cells if key[2] in ("auc", "accuracy", "balanced_accuracy", "f1", "kappa")}) == 60
    )
    assert all(
        row["low"] <= row["value"] <= row["high"] and row["baseline"] is not None for row in cells.values()
    )
    assert cells["pixels", "logistic", "auc"]["p"] == result["p_floor"]["logistic"] == 1 / 60
    assert cells["gaussian", "logistic", "auc"]["value"] < 0.75
    assert result["summary"].startswith("Use pixels with the logistic probe")
    assert any("forest probe's adjusted p cannot go below" in notice for notice in result["notices"])
    assert {each["name"]: each["features"] for each in result["encoders"]}["classical"] == 14
    with (tmp_path / "predictions.csv").open() as file:
        held_out = [
            row for row in csv.DictReader(file) if (row["encoder"], row["probe"]) == ("classical", "forest")
        ]
    accuracy = np.mean([row["label"] == row["predicted"] for row in held_out])
    assert cells["classical", "forest", "accuracy"]["value"] == pytest.approx(accuracy)
    assert (tmp_path / "report.html").read_text().count("data:image/jpeg") == 7


def test_the_report_escapes_names_finds_the_wrong_label_and_is_redrawn_alike(tmp_path):
    labels = np.repeat(["<script>", "$x^$"], 8)
    data = dict(np.load(features_file(tmp_path / "x.npz", labels=labels)))
    data["labels"][3] = "$x^$"
    np.savez(tmp_path / "x.npz", **data, paths=[f"image-{row}." for row in range(16)])
    result = fewsight.compare(tmp_path / "x.npz", probe="logistic", permutations=20, out=tmp_path / "out")
    page = result.report.read_text()
    assert "<script>" not in page
    assert page.split("image-")[1].startswith("3.")
    (tmp_path / "x.npz").unlink()
    assert draw(shutil.move(tmp_path / "out", tmp_path / "moved")).read_text() == page


def test_equals_cannot_be_told_apart_and_noise_is_behind(cli, tmp_path):
    strong, twin, noise = (
        features_file(tmp_path / f"{k}.npz", gap, seed=k) for k, gap in enumerate((9, 9, 0))
    )
    result = fewsight.compare(strong, [twin, noise], probe="logistic", permutations=100)
    assert (result.chosen.indistinguishable, result.chosen.behind) == ([str(twin)], [str(noise)])
    auc = row_of(result, "0", "auc")
    assert 1 / 101 == auc.p <= auc.p_adjusted < 0.05
    assert len(result.differences) == 6
    assert "p cannot go below 0.0099" in cli("compare", strong, "--permutations", 100).out


@pytest.mark.parametrize(
    ("count", "permutations", "verdict", "words"),
    [
        (12, 39, "too few", "too few to say"),
        (400, 39, "no signal", "No encoder"),
        (12, 0, "untested", "rule out luck"),
    ],
)
def test_noise_is_never_recommended(count, permutations, verdict, words, tmp_path):
    data = features_file(tmp_path / "x.npz", 0, np.arange(count) % 2, seed=1)
    result = fewsight.compare(data, probe="logistic", permutations=permutations)
    assert (result.verdict, words in result.summary) == (verdict, True)
    assert ("stratified" in result.scheme) == (count > 100)


def test_the_learning_curve_rises_with_the_training_set():
    y = np.arange(60) % 3
    groups = np.arange(60)
    features = np.random.default_rng(0).normal(size=(60, 9)) + 1.2 * np.eye(3).repeat(3, 1)[y]
    comparison = Comparison("", y, groups, Classes(["a", "b", "c"]), Scheme.stratified(y, groups, 3, 1, 0))
    first, *_, last = learning_curve(comparison, Entrant("", make_head("logistic"), features))
    assert (first.images, last.images) == (6, 48)
    assert last.value > first.value + 0.05


def test_a_class_in_one_group_enters_no_mean(tmp_path):
    groups = np.where(LABELS == "high", 99, np.arange(20) // 2)
    result = fewsight.compare(
        features_file(tmp_path / "x.npz", 9, groups=groups), permutations=5, out=tmp_path / "out"
    )
    assert result.scheme == "leave-one-group-out over 8 groups"
    assert (
        row_of(result, "x", "balanced_accuracy").value,
        row_of(result, "x", "accuracy").value,
    ) == pytest.approx((1, 0.7))
    assert any("'high'" in notice and "undefined" in notice for notice in result.notices)


def test_test_images_and_unlabelled_ones_are_left_out_aloud(tmp_path):
    labels, splits = np.append(LABELS[:-1], ""), np.where(np.arange(20) % 5 == 0, "test", "train")
    result = fewsight.compare(features_file(tmp_path / "x.npz", labels=labels, splits=splits), permutations=0)
    assert sum(result.classes.values()) == 15
    assert len(result.notices) == 2


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"labels": ["a"] * 20}, [], "only one class, 'a'"),
        ({"labels": ["a"] * 10 + ["b"] * 9 + ["c"]}, [], "only one image of class 'c'"),
        ({"features": np.where(np.eye(20), np.nan, 1)}, [], "NaN"),
        ({"groups": LABELS}, [], "one group"),
        ({"labels": [""] * 20}, [], "no labels"),
        ({}, ["--probe", "forrest"], "Did you mean 'forest'"),
        ({}, ["--order", "low,mid"], "every class once"),
        ({}, ["--permutations", "-1"], "--permutations cannot"),
        ({}, ["--encoder", "pixels"], "needs images"),
        ({}, ["--set", "folds=1"], "folds"),
    ],
)
def test_bad_input_gets_a_clear_message(columns, options, message, cli, tmp_path):
    outcome = cli(
        "compare", features_file(tmp_path / "x.npz", **columns), *options, "--out", tmp_path / "out"
    )
    assert (outcome.code, message in outcome.err) == (2, True), outcome.err
    assert not (tmp_path / "out").exists()


def test_by_default_the_models_run_as_far_as_they_load(class_folders, monkeypatch):
    load = compare_encoders.load_encoder

    def load_some(spec, **options):
        if "/" in spec and spec != "facebook/dinov2-base":
            raise FewsightError("It cannot be had.")
        return load("pixels" if "/" in spec else spec, **options)

    monkeypatch.setattr(compare_encoders, "load_encoder", load_some)
    result = fewsight.compare(class_folders, probe="svm", permutations=0, settings={"gaussian_draws": 3})
    names = [each.name for each in result.encoders]
    assert names == ["facebook/dinov2-base", "random", "classical", "pixels", "gaussian"]
    assert len(result.unavailable) == len(result.notices) == 3
    with pytest.raises(FewsightError, match="None of the encoders"):
        fewsight.compare(class_folders, ["a/b", "c/d"])


def test_features_are_compared_without_the_slow_imports(tmp_path):
    script = (
        "import sys, fewsight; fewsight.compare(sys.argv[1], permutations=1); "
        "assert not {'torch', 'sklearn', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, features_file(tmp_path / "x.npz")], check=True)


@pytest.mark.real_data
def test_real_duplicates_stay_together(real_data):
    result = fewsight.compare(
        real_data / "gems300", ["classical", "pixels"], probe="logistic", permutations=39
    )
    assert result.units < sum(result.classes.values())
    assert result.verdict == "signal"
