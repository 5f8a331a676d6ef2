"""A folder of release 0.1.0 keeps the split that it was trained on, and is scored on nothing like it."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest

import fewsight
from tests.stored.make import unpack
from tests.stored.make_splits import ARCHIVE, COMPARE, PRETRAIN, RUN, many_labels

pytestmark = pytest.mark.usefixtures("blank_figures")


@pytest.fixture
def expected(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FEWSIGHT_DATA", raising=False)
    return unpack(ARCHIVE)


def paths_in(predictions):
    return {row["path"] for row in csv.DictReader(io.StringIO(predictions.lstrip("\ufeff")))}


def clean_part(tested):
    """Return those of the ``tested`` paths whose picture is in no other file, by the files' names."""
    everything = {file.relative_to("photos").as_posix() for file in Path("photos").rglob("*.png")}
    trained_on = {path.partition("-")[0] for path in everything - tested}
    return {path for path in tested if path.partition("-")[0] not in trained_on}


@pytest.mark.sweep
def test_a_stopped_training_and_its_branch_lose_the_copies_in_their_test_set(expected, capsys):
    old_test = paths_in(expected["tested"])
    result = fewsight.pretrain("photos", "stopped", branch="4steps", **PRETRAIN)
    assert "Carrying on from step 2" in capsys.readouterr().err
    assert result.images == 36 - len(old_test) and 0 < len(clean_part(old_test)) < len(old_test)
    for folder in ("stopped", "stopped/branches/4steps"):
        assert paths_in(Path(folder, "predictions.csv").read_text()) == clean_part(old_test)
    evaluated = fewsight.evaluate("photos", "stopped", settings={"probe.test_fraction": 0.9})
    assert {row.n for row in evaluated.results} == {len(clean_part(old_test))}


def test_a_stopped_training_resumes_though_its_table_now_gives_groups(expected, capsys):
    result = fewsight.pretrain("participants.csv", "stopped-table", **PRETRAIN)
    assert "Carrying on from step 2" in capsys.readouterr().err and result.images == 14
    tested = paths_in(Path("stopped-table/predictions.csv").read_text())
    assert 0 < len(tested) < 10 and all(int(Path(path).name.partition("-")[0]) >= 12 for path in tested)


@pytest.mark.sweep
def test_a_stopped_run_keeps_its_validation_set_and_so_do_its_replays(expected):
    runs = [fewsight.run(many_labels(), "stopped-run", **RUN)]
    runs.append(fewsight.run(many_labels(), "replay", replay="stopped-run", **RUN))
    runs.append(fewsight.run(many_labels(), "second-replay", replay="replay", **RUN))
    for result in runs:
        assert [each.value for each in result.candidates] == pytest.approx(expected["validation"], abs=0.01)
        for row, value in zip(result.results, expected["run"], strict=True):
            # The untrained network alone is not the release's, as its batch-norm statistics are now fitted.
            assert row.encoder == "untrained" or row.value == pytest.approx(value, abs=0.01)
        assert paths_in(Path(result.out, "predictions.csv").read_text()) == paths_in(
            Path("stopped-run/predictions.csv").read_text()
        )


@pytest.mark.sweep
def test_a_repeated_comparison_gives_its_numbers_again_unless_copies_had_flattered_them(expected):
    again = fewsight.compare(many_labels(40), out="compare", **COMPARE)
    np.testing.assert_allclose(
        np.array([[row.value, row.p] for row in again.results], float),
        np.array(expected["compare"], float),
        atol=1e-4,
    )
    mended, new = (fewsight.compare("photos", out=out, **COMPARE) for out in ("compare-photos", "new"))
    assert mended.units == 24 and mended.results == new.results


def test_a_study_is_scored_again_without_the_copies_and_trains_nothing(expected):
    weights = {file: file.read_bytes() for file in Path("study").rglob("encoder.safetensors")}
    stored = json.loads(next(Path("study").rglob("scores/*.json")).read_text())
    result = fewsight.study("study.toml", "study", device="cpu")
    assert weights == {file: file.read_bytes() for file in Path("study").rglob("encoder.safetensors")}
    assert all(0 < row.n < stored["scores"][0]["row"]["n"] for row in result.results) and result.results
    assert fewsight.study("study.toml", "study", device="cpu").ran == 0
