"""What each release stored still opens, and gives the numbers that it gave then."""

import json
import re
import zipfile
from importlib import import_module
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest
from pydantic import create_model

import fewsight
from fewsight.core.config import ADDED_LATER
from fewsight.data.image_table import ImageTable
from fewsight.data.loading import load_images
from fewsight.evaluation.seen_images import seen_by
from tests.pictures import write_class_folders
from tests.small_runs import scored_in
from tests.stored.make import unpack

ARCHIVES = sorted(Path(__file__).parent.glob("*.zip"))
# The oldest is the one that needs migrations, so the later ones are left to the sweeps.
SAMPLES = [ARCHIVES[0], *(pytest.param(archive, marks=pytest.mark.sweep) for archive in ARCHIVES[1:])]
REPORTED = ["pretrain", "run", "compare", "sensitivity", "scaling", "study"]


@pytest.fixture(params=SAMPLES, ids=lambda archive: archive.stem)
def expected(request, tmp_path, monkeypatch):
    """Unpacks a sample into the working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FEWSIGHT_DATA", raising=False)
    return unpack(request.param)


def test_every_past_release_has_a_sample_and_none_names_a_machine():
    changelog = (Path(__file__).parents[2] / "CHANGELOG.md").read_text("utf-8")
    releases = set(re.findall(r"^## (\d\S*)", changelog, re.MULTILINE))
    # The present version has none until it is released.
    assert releases == {fewsight.__version__, *(archive.stem for archive in ARCHIVES)}
    for archive in Path(__file__).parent.rglob("*.zip"):
        with zipfile.ZipFile(archive) as stored:
            content = b"".join(map(stored.read, stored.namelist())).replace(b"\0", b"")
        assert not re.search(rb"/(tmp|home|work|root|Users)/", content) and archive.stat().st_size < 400_000


@pytest.mark.parametrize("folder", REPORTED)
@pytest.mark.first_case
def test_a_report_is_drawn(expected, folder):
    assert "<table" in fewsight.report(folder).report.read_text("utf-8")


def test_an_encoder_gives_the_stored_features(expected):
    stored = np.load("features.npz")["features"]
    np.testing.assert_allclose(fewsight.embed("images", "pretrain").features, stored, atol=1e-4)
    assert fewsight.inspect("features.npz").classes == {"ash": 8, "beech": 8, "cedar": 8}


def test_a_stopped_run_carries_on_to_the_stored_end(expected, capsys):
    assert fewsight.pretrain("images", "stopped", **expected["pretrain"]).steps == 4
    assert "Carrying on from step 2" in capsys.readouterr().err
    stored = np.load("features.npz")["features"]
    np.testing.assert_allclose(fewsight.embed("images", "stopped").features, stored, atol=2e-3)


def test_a_finished_run_is_known_and_its_recipe_is_read(expected, capsys):
    stored = json.loads(Path("pretrain/result.json").read_text())
    assert fewsight.pretrain("images", "pretrain", **expected["pretrain"]).summary == stored["summary"]
    assert "already finished" in capsys.readouterr().err
    assert fewsight.cost("images", recipe="pretrain/recipe.toml", measure=False).flops > 0


def add_new_images():
    for file in write_class_folders(Path("new"), per_class=5, side=16, seed=77).glob("*/*"):
        file.rename(Path("images", file.parent.name, f"new-{file.name}"))


@pytest.mark.parametrize("folder", ["run", "compare"])
def test_a_classifier_is_not_scored_on_what_it_learned_from(expected, folder):
    add_new_images()
    tested = scored_in("run") if folder == "run" else set()
    result = fewsight.evaluate("images", model=folder)
    assert result.results[0].n == 15 + len(tested) and result.stored[0].value > 0


@pytest.mark.sweep
def test_a_run_is_updated_with_its_split(expected):
    add_new_images()
    result = fewsight.run("images", "next", update="run")
    tested = [scored_in("run"), scored_in("next")]
    assert {path for path in tested[1] if "new" not in path} == tested[0] != tested[1]
    assert result.update.results[0].n == len(tested[1])


@pytest.mark.parametrize("folder", ["run", "compare"])
def test_a_classifier_predicts_as_it_did(expected, folder):
    labels, probabilities = zip(*expected["predictions"][folder], strict=True)
    predictions = fewsight.predict(folder, "images").predictions
    assert tuple(each.label for each in predictions) == labels
    assert [each.probability for each in predictions] == pytest.approx(probabilities, abs=5e-3)


@pytest.mark.parametrize("folder", ["run", "compare", "profiled-run"])
def test_a_classifier_reads_colour_profiles_as_it_did(expected, folder):
    labels, probabilities = zip(*expected["predictions of profiled"][folder], strict=True)
    predictions = fewsight.predict(folder, "profiled").predictions
    assert tuple(each.label for each in predictions) == labels
    assert [each.probability for each in predictions] == pytest.approx(probabilities, abs=5e-3)


def test_an_encoder_knows_the_profiled_images_that_it_has_seen(expected):
    seen = ImageTable.load(Path("profiled-run")).content_hashes
    fewsight.embed("profiled", "pixels", "profiled.npz")
    assert len(seen) and np.isin(seen, np.load("profiled.npz")["digests"]).all()


def test_a_comparison_as_an_encoder_has_seen_what_its_winner_saw(expected):
    images = [load_images("images")]
    seen = seen_by(["pretrain"], images)
    assert len(seen) and np.array_equal(seen_by(["compare"], images), seen)


def test_a_stopped_search_resumes_with_its_own_split_and_ends_as_the_unbroken_one(expected, capsys):
    result = fewsight.run("images", "stopped-run", **expected["run"])
    assert "Carrying on from step 2" in capsys.readouterr().err
    unbroken = json.loads(Path("run/result.json").read_text())
    assert [row.value for row in result.results] == pytest.approx(
        [row["value"] for row in unbroken["results"]]
    )
    # The untrained network alone is not the release's, as its batch-norm statistics are now fitted.
    ours, theirs = (
        [line for line in Path(folder, "predictions.csv").read_text().splitlines() if "untrained" not in line]
        for folder in ("stopped-run", "run")
    )
    assert ours == theirs


def test_a_finished_search_is_known(expected, capsys):
    stored = json.loads(Path("run/result.json").read_text())
    assert fewsight.run("images", "run", **expected["run"]).summary == stored["summary"]
    assert "already finished" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["compare", "sensitivity"])
def test_a_new_setting_at_its_default_makes_no_other_run(expected, monkeypatch, command):
    module, name = import_module(f"fewsight.workflows.{command}.api"), f"{command.title()}Settings"
    grown = create_model(name, __base__=getattr(module, name), novel=(Annotated[int, ADDED_LATER], 1))
    monkeypatch.setattr(module, name, grown)
    options = {"encoder": "pretrain", "edit": "spots", "label": "ash"}
    if command == "compare":
        options = {"encoder": ["pretrain", "gaussian"], "probe": "logistic", "permutations": 19}
    assert getattr(fewsight, command)("images", out=command, **options).results
    with pytest.raises(fewsight.FewsightError, match="novel: was unset, now 2"):
        getattr(fewsight, command)("images", out=command, settings={"novel": 2}, **options)


@pytest.mark.parametrize("name", ["encoder.safetensors", "classifier.safetensors"])
@pytest.mark.first_case
def test_a_repeat_makes_a_lost_model_file_again(expected, name):
    Path("run", name).unlink()
    fewsight.run("images", "run", **expected["run"])
    labels = [label for label, _ in expected["predictions"]["run"]]
    assert [each.label for each in fewsight.predict("run", "images").predictions] == labels


def test_a_subset_and_tiles_are_data(expected):
    assert (fewsight.inspect("subset.csv").images, fewsight.inspect("tiles").images) == (9, 4)
    assert len(fewsight.predict("run", "tiles", map="map.tif").maps) == 1


def test_a_study_keeps_its_cells(expected):
    result = fewsight.study("study.toml", "study", device="cpu")
    assert result.ran == 0 and [row.value for row in result.results] == pytest.approx(expected["study"])
    encoder = next(Path("study/cells").glob("*/encoders/end"))
    assert fewsight.embed("images", encoder).width == 8


@pytest.mark.parametrize(
    ("folder", "command"),
    [
        *((folder, f"report {folder}") for folder in REPORTED),
        ("pretrain", "embed images --encoder pretrain --out new.npz"),
        ("pretrain", "export pretrain --out new"),
        ("pretrain", "pretrain images --init pretrain --out new"),
        ("stopped", "pretrain images --out stopped"),
        ("run", "predict run images"),
        ("run", "run images --from-scratch --out run"),
        ("compare", "predict compare images"),
        ("tiles", "inspect tiles"),
        ("tiles", "tile scene.png --size 16 --out tiles"),
        ("study", "study study.toml --out study"),
        ("study", "report study/results.csv"),
        ("study", "scaling study"),
        ("scaling", "scaling runs.csv --law compute --out scaling"),
    ],
)
def test_a_newer_folder_is_refused_and_left_alone(expected, cli, folder, command):
    manifest = Path(folder, "fewsight.json")
    # A later format owes us nothing but its number.
    manifest.write_text(json.dumps({"format": 99}))
    before = {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}
    outcome = cli(*command.split())
    assert outcome.code == 2 and "has format 99" in outcome.err and "Upgrade fewsight" in outcome.err
    assert before == {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def test_newer_features_are_refused(cli, tmp_path):
    np.savez(tmp_path / "same.npz", features=np.eye(3), fewsight_format=1)
    np.savez(tmp_path / "newer.npz", vectors=np.eye(3), fewsight_format=2)
    assert cli("inspect", tmp_path / "same.npz", "--json").json["notices"] == []
    outcome = cli("inspect", tmp_path / "newer.npz")
    assert outcome.code == 2 and "has format 2" in outcome.err
