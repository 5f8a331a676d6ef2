"""Splits follow the images' content, and no score rests on a copy, a contradiction or a placeholder."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fewsight
from tests.pictures import photograph, striped, with_noise, write_class_folders
from tests.studies import write_study
from tests.tiny import settings_for

pytestmark = pytest.mark.usefixtures("blank_figures")

SUPERVISED = {"method": "supervised", "budget": "2steps", "settings": settings_for("supervised")}
RUN = {"budget": "2steps", "from_scratch": True, "settings": settings_for("simclr")}


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write_table(root, rows, header="file,label,split"):
    (root / "labels.csv").write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
    return root / "labels.csv"


def scored_paths(folder):
    with (Path(folder) / "predictions.csv").open(encoding="utf-8-sig") as file:
        return {row["path"] for row in csv.DictReader(file)}


def write_features(path, features, labels, **columns):
    np.savez(path, features=features, labels=np.array(labels), **columns)
    return path


def weak_features(count=150):
    """Return features that show three classes only faintly, so that any other split gives other scores."""
    codes = np.arange(count) % 3
    return np.random.default_rng(0).normal(size=(count, 6)) + np.eye(6)[codes], codes


def write_copied_pictures(root, folders, pictures=30, turn=0):
    """Save each picture once in each of ``folders``, under a label that it does not show."""
    rng = np.random.default_rng(0)
    for picture in range(pictures):
        pixels = photograph(rng)
        for copy, folder in enumerate(folders):
            turned = Image.fromarray(pixels).rotate(rng.uniform(-turn, turn), Image.Resampling.BILINEAR)
            name = f"IMG_{picture}_jpg.rf.{rng.bytes(16).hex()}.jpg"
            save(root / folder / "ab"[picture % 2] / name, with_noise(rng, np.asarray(turned), copy))
    return root


def picture_of(path):
    return Path(path).name.split("_")[1]


@pytest.mark.parametrize("command", ["evaluate", "compare"])
def test_rows_and_names_change_no_score(command, tmp_path):
    features, codes = weak_features(210)
    groups, order = np.arange(210) // 6 * 3 + codes, np.random.default_rng(1).permutation(210)
    first = write_features(tmp_path / "first.npz", features, np.array([*"abc"])[codes], groups=groups)
    second = write_features(
        tmp_path / "second.npz", features[order], np.array([*"zxy"])[codes[order]], groups=999 - groups[order]
    )

    def scores(path):
        if command == "evaluate":
            rows = fewsight.evaluate(
                path, label_fraction=[0.3, 1], settings={"probe.bank_limit": 120}
            ).results
        else:
            rows = fewsight.compare(path, probe="logistic", permutations=19).results
        return [value for row in rows for value in (row.value, row.low, row.high, row.p)]

    assert scores(first) == pytest.approx(scores(second), abs=1e-3)


@pytest.mark.sweep
def test_most_images_keep_their_side_as_data_grow(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(120):
        save(tmp_path / "all" / "ab"[index % 2] / f"{rng.bytes(4).hex()}.png", striped(rng, index % 2, 12))
    shutil.copytree(tmp_path / "all", tmp_path / "first")
    for file in sorted((tmp_path / "first").rglob("*.png"))[::5]:
        file.unlink()
    before, after = (
        scored_paths(fewsight.pretrain(tmp_path / name, tmp_path / f"{name}-out", **SUPERVISED).out)
        for name in ("first", "all")
    )
    assert len(before & after) >= 0.75 * len(before)


def test_turned_copies_with_arbitrary_labels_are_no_finding(tmp_path):
    data = write_copied_pictures(tmp_path / "data", [".", ".", "."], turn=5)
    result = fewsight.compare(data, "pixels", probe="logistic", permutations=99)
    assert result.verdict != "signal" and result.units == 30


@pytest.mark.parametrize("command", ["run", pytest.param("pretrain", marks=pytest.mark.sweep)])
def test_copies_stay_on_one_side_of_our_split(command, tmp_path):
    data = write_copied_pictures(tmp_path / "data", [".", ".", "."], pictures=16)
    options = RUN if command == "run" else SUPERVISED
    tested = scored_paths(getattr(fewsight, command)(data, tmp_path / "out", **options).out)
    assert len(tested) == 3 * len(set(map(picture_of, tested)))


@pytest.mark.parametrize("command", ["evaluate", pytest.param("run", marks=pytest.mark.sweep)])
def test_training_copies_of_the_users_test_split_are_left_out(command, tmp_path):
    data = write_copied_pictures(tmp_path / "data", ["train", "test"], pictures=60)
    for file in (data / "test").rglob("*.jpg"):
        if int(picture_of(file)) >= 30:
            file.unlink()
    if command == "run":
        result = fewsight.run(data, tmp_path / "out", **RUN)
    else:
        result = fewsight.evaluate(data, "pixels")
    assert all(row.value < 0.8 and row.n == 30 for row in result.results)
    assert any(notice.startswith("Leak: 30 images") for notice in result.notices)


def test_a_split_with_every_picture_on_both_sides_is_divided(tmp_path):
    data = write_copied_pictures(tmp_path / "data", ["train", "test"], pictures=60)
    result = fewsight.evaluate(data, "pixels")
    assert all(row.value < 0.8 and row.n == 20 for row in result.results)


def test_a_split_with_every_patient_on_both_sides_is_divided(tmp_path):
    patients = np.arange(60).repeat(4)
    rng = np.random.default_rng(0)
    features = rng.normal(size=(60, 80))[patients] + rng.normal(0, 0.1, (240, 80))
    splits = ["train", "train", "train", "test"] * 60
    data = write_features(tmp_path / "f.npz", features, patients % 2, groups=patients, splits=splits)
    try:
        rows = fewsight.evaluate(data).results
    except fewsight.FewsightError:
        rows = []
    assert rows and all(row.n == 20 and row.value < 0.8 for row in rows)


def test_one_site_on_both_sides_is_shared_by_design(cli, tmp_path):
    features, codes = weak_features()
    splits = ["train"] * 120 + ["test"] * 30
    data = write_features(tmp_path / "f.npz", features, codes, groups=["site"] * 150, splits=splits)
    result = cli("evaluate", data, "--json").json
    assert result["results"][0]["n"] == 30 and "not for new groups" in " ".join(result["notices"])


@pytest.fixture(scope="module")
def trained_on_noise(tmp_path_factory):
    """Return noise images with arbitrary labels, and an encoder that learned four fifths of them."""
    root, rng = tmp_path_factory.mktemp("seen"), np.random.default_rng(0)
    for index in range(40):
        save(root / "data" / "ab"[index % 2] / f"{index}.png", rng.integers(0, 255, (12, 12, 3), np.uint8))
    return root / "data", fewsight.pretrain(root / "data", root / "out", **SUPERVISED).out


def test_an_encoder_is_scored_only_on_images_that_it_has_not_seen(trained_on_noise, cli, tmp_path):
    data, encoder = trained_on_noise
    others = write_class_folders(tmp_path / "others", "ab", per_class=4, side=12)
    assert {row.n for row in fewsight.evaluate(others, encoder, test=data).results} == {8}
    half = fewsight.evaluate(data, encoder, seed=3, settings={"probe.test_fraction": 0.5})
    assert {row.n for row in half.results} == {8}
    shutil.copytree(data, tmp_path / "seen")
    for path in scored_paths(encoder):
        (tmp_path / "seen" / path).unlink()
    for command in ("evaluate", "compare"):
        outcome = cli(command, tmp_path / "seen", "--encoder", encoder)
        assert outcome.code == 2 and str(encoder) in outcome.err


def test_a_pool_that_was_seen_without_labels_is_scored_and_labels_count_through_a_start(tmp_path, cli):
    data = write_class_folders(tmp_path / "images", per_class=6, side=12)
    pool = sorted(data.rglob("*.png"))
    small = {"budget": "1steps", "settings": settings_for("simclr"), "method": "simclr"}
    fewsight.pretrain(pool, tmp_path / "unlabelled", **small)
    result = fewsight.evaluate(data, tmp_path / "unlabelled")
    assert result.results and any("its training pool" in notice for notice in result.notices)

    others = write_class_folders(tmp_path / "others", per_class=3, side=12, seed=1)
    fewsight.pretrain(data, tmp_path / "labelled", test=others, **SUPERVISED)
    small["settings"] = {key: value for key, value in small["settings"].items() if "backbone" not in key}
    fewsight.pretrain(pool, tmp_path / "continued", init=tmp_path / "labelled", **small)
    for command in ("evaluate", "compare"):
        assert cli(command, data, "--encoder", tmp_path / "continued").code == 2


def test_compare_leaves_out_the_images_whose_labels_an_encoder_learned(trained_on_noise):
    data, encoder = trained_on_noise
    result = fewsight.compare(data, [encoder, "pixels"], probe="logistic", permutations=0)
    assert result.classes == {"a": 4, "b": 4}


@pytest.mark.sweep
def test_continued_training_is_scored_on_what_its_start_has_not_seen(trained_on_noise, tmp_path):
    data, encoder = trained_on_noise
    result = fewsight.pretrain(data, tmp_path / "out", init=encoder, seed=3, **SUPERVISED)
    assert scored_paths(result.out) == scored_paths(encoder)


def test_a_study_does_not_train_on_what_another_evaluation_scores(trained_on_noise, tmp_path):
    data, _ = trained_on_noise
    shutil.copytree(data, tmp_path / "labelled")
    (tmp_path / "images").mkdir()
    for file in data.rglob("*.png"):
        shutil.copy(file, tmp_path / "images")
    study = write_study(tmp_path, 'method = "simclr"\nseeds = [0]\nevaluate.data = "labelled"')
    result = fewsight.study(study, tmp_path / "out")
    facts = json.loads(next((tmp_path / "out").rglob("facts.json")).read_text())
    assert facts["unique"] == 32 and [row.n for row in result.results] == [8]


@pytest.mark.sweep
def test_a_study_pairs_arms_on_the_images_that_neither_has_seen(trained_on_noise, tmp_path):
    data, encoder = trained_on_noise
    write_class_folders(tmp_path / "images", "ab", per_class=6, side=12)
    text = f"seeds = [0]\ntest = '{data}'\naxes.encoder = ['pixels', '{encoder}']"
    result = fewsight.study(write_study(tmp_path, text), tmp_path / "out")
    assert [row.n for row in result.results] == [40, 8]
    assert np.isfinite([[row.value, row.low, row.high] for row in result.differences]).all()


def split_features(path, training, tested):
    labels = [*training] * 6 + [*tested] * 2
    splits = ["train"] * (6 * len(training)) + ["test"] * (2 * len(tested))
    return write_features(path, np.random.default_rng(0).normal(size=(len(labels), 4)), labels, splits=splits)


@pytest.mark.parametrize(
    ("trained", "tested"),
    [
        ("light", "lights"),
        ("berries", "berry"),
        ("tabby_cat", "tabby cat"),
        ("malignant", "malignent"),
        ("grey colour", "grey color"),
        ("forêt", "foret"),
        ("class 01", "class1"),
    ],
)
def test_two_spellings_of_a_class_across_the_split_are_refused(trained, tested, cli, tmp_path):
    outcome = cli("evaluate", split_features(tmp_path / "f.npz", ["dark", trained], ["dark", tested]))
    assert outcome.code == 2 and f"'{trained}'" in outcome.err and f"'{tested}'" in outcome.err


@pytest.mark.parametrize(
    "pair",
    [
        "class1 class2",
        "gradea gradeb",
        "typical atypical",
        "cat rat",
        "A+ A-",
        "1.5 15",
        "stage-II stage-III",
    ],
)
def test_a_new_class_in_the_test_split_is_no_misspelling(pair, tmp_path):
    trained, tested = pair.split()
    result = fewsight.evaluate(split_features(tmp_path / "f.npz", ["dark", trained], ["dark", tested]))
    assert any("count as wrong" in notice and tested in notice for notice in result.notices)


@pytest.mark.parametrize("as_option", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_a_placeholder_on_every_test_row_is_no_test_set(as_option, tmp_path):
    rng = np.random.default_rng(0)
    for split, count in (("train", 30), ("test", 9)):
        rows = ["file,label"]
        for index in range(count):
            save(tmp_path / split / f"{split}{index}.png", striped(rng, index % 3))
            rows.append(f"{split}/{split}{index}.png,{index % 3 if split == 'train' else 0}")
        (tmp_path / f"{split}.csv").write_text("\n".join(rows))
    data, test = (tmp_path / "train.csv", tmp_path / "test.csv") if as_option else (tmp_path, None)
    result = fewsight.evaluate(data, "pixels", test=test)
    assert [(row.value, row.n) for row in result.results] == [(1, 6)] * 2
    assert any("placeholder" in notice for notice in result.notices)


def test_a_test_folder_of_one_class_is_a_test_set(class_folders, tmp_path):
    test = write_class_folders(tmp_path / "test", ["ash"], per_class=4, seed=1)
    assert fewsight.evaluate(class_folders, "pixels", test=test).results[0].n == 4


@pytest.mark.parametrize(
    "command",
    [
        "compare",
        "evaluate",
        *(pytest.param(name, marks=pytest.mark.sweep) for name in ("sensitivity", "run")),
    ],
)
def test_identical_images_with_different_labels_are_left_out_and_listed(command, tmp_path):
    data = write_class_folders(tmp_path / "data", "ab", per_class=15)
    for index in range(5):
        shutil.copy(data / "a" / f"00{index}.png", data / "b" / f"copy{index}.png")
    if command == "compare":
        result = fewsight.compare(data, "pixels", probe="logistic", permutations=0)
        assert result.classes == {"a": 10, "b": 15}
    elif command == "sensitivity":
        result = fewsight.sensitivity(data, encoder="pixels", edit="spots")
        assert len(result.margins) == 25
    elif command == "evaluate":
        result = fewsight.evaluate(data, "pixels")
        assert {row.n for row in result.results} == {5}
    else:
        result = fewsight.run(data, tmp_path / "out", **RUN)
        assert result.results[0].note == "linear head, on 25 labels"
    listed = {f"a/00{index}.png" for index in range(5)} | {f"b/copy{index}.png" for index in range(5)}
    assert {skipped.path for skipped in result.skipped} == listed


def test_edits_that_changed_nothing_do_not_dilute_the_response(class_folders, tmp_path):
    for index in range(8):
        pixels = np.array(Image.open(class_folders / "ash" / f"00{index}.png"))
        save(tmp_path / "ash" / f"00{index}.png", pixels if index < 4 else pixels[..., ::-1])
    result = fewsight.sensitivity(class_folders, tmp_path, "pixels")
    assert [pair.path for pair in result.margins] == [f"ash/00{index}.png" for index in range(4, 8)]


def test_a_run_whose_labels_can_give_no_classifier_stops(cli, tmp_path):
    rng, rows = np.random.default_rng(0), []
    for index in range(16):
        save(tmp_path / "data" / f"{index}.png", striped(rng, index % 2))
        rows.append(
            (f"{index}.png", "ab"[index % 2], "test") if index < 4 else (f"{index}.png", "a", "train")
        )
    table = write_table(tmp_path / "data", rows)
    outcome = cli("run", table, "--out", tmp_path / "out", "--from-scratch", "--budget", "1steps")
    assert outcome.code == 2 and "No classifier" in outcome.err and not (tmp_path / "out").exists()
