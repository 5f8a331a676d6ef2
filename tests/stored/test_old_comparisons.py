"""A ``compare`` folder of release 0.1.0 predicts as it did, also once its command has been repeated."""

import csv
from pathlib import Path

import pytest

import fewsight
from tests.stored.make import unpack
from tests.stored.make_comparisons import ARCHIVE, COMPARISONS, QUICK, predictions_of, write_model


@pytest.fixture
def expected(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return unpack(ARCHIVE)


def scores_in(folder):
    with Path(folder, "results.csv").open(encoding="utf-8-sig") as file:
        return [float(row[column]) for row in csv.DictReader(file) for column in ("value", "low", "high")]


@pytest.mark.parametrize("folder", COMPARISONS)
@pytest.mark.first_case
def test_it_predicts_the_same_before_and_after_a_repeat(expected, folder, monkeypatch):
    # The report takes most of the time, and other tests draw it.
    monkeypatch.setattr("fewsight.workflows.compare.output.draw", lambda out: out / "report.html")
    if folder == "pretrained":
        write_model()
    predictions = [pytest.approx(row, abs=5e-3) for row in expected[folder]]
    scores = scores_in(folder)
    assert predictions_of(folder) == predictions

    result = fewsight.compare(**COMPARISONS[folder], **QUICK, out=folder)
    assert (result.encoders[0].fit == "crop") == (folder == "pretrained")
    assert scores_in(folder) == pytest.approx(scores, abs=1e-4)
    assert predictions_of(folder) == predictions


def test_another_fit_is_refused(expected):
    with pytest.raises(fewsight.FewsightError, match="fit: was unset, now 'stretch'"):
        fewsight.compare(**COMPARISONS["features"], **QUICK, out="features", fit="stretch")
