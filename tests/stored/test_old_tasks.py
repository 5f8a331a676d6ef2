"""The models of every task, the saved labels and the Parquet files of each release open as they did."""

from pathlib import Path

import numpy as np
import pytest

import fewsight
from fewsight.data.loading import load_data
from tests.labelling import labelling, saved_labels, saved_rows
from tests.stored.make import unpack
from tests.stored.make_tasks import FOLDER, MODELS, predictions_of, run

pytestmark = pytest.mark.usefixtures("blank_figures")


def unpacked(name):
    @pytest.fixture(params=sorted((FOLDER / name).glob("*.zip")), ids=lambda archive: archive.stem)
    def fixture(request, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        return unpack(request.param)

    return fixture


models, tables = unpacked("models"), unpacked("tables")


@pytest.mark.parametrize("folder", MODELS)
def test_a_model_predicts_as_it_did(models, folder):
    assert predictions_of(folder) == [pytest.approx(row, abs=5e-3) for row in models["predictions"][folder]]


@pytest.mark.parametrize("folder", MODELS)
@pytest.mark.first_case
def test_a_finished_run_is_known_and_its_report_is_drawn(models, folder, capsys):
    assert run(folder).summary == models["summaries"][folder]
    assert "already finished" in capsys.readouterr().err
    assert "<h2" in fewsight.report(folder).report.read_text("utf-8")


def test_labels_are_read_restored_from_their_history_and_added_to(tables):
    pool = Path("pool")
    labels = saved_labels(pool)
    assert saved_rows(pool) == tables["labels"] and len(labels) > 20
    (pool / "fewsight-labels.csv").unlink()
    images = load_data(pool)
    assert labels.items() <= set(zip(images.paths, images.labels, strict=True))
    with labelling(pool) as user:
        user.answer()
    assert labels.items() < saved_labels(pool).items()


def test_features_and_a_subset_in_parquet_are_data(tables):
    stored = load_data("features.parquet")
    assert list(stored.paths) == list(tables["features"])
    np.testing.assert_array_equal(stored.features, list(tables["features"].values()))
    np.testing.assert_allclose(fewsight.embed("shards", "model").features, stored.features, atol=1e-4)
    assert fewsight.inspect("features.parquet").classes == tables["classes"]
    subset = load_data("subset.parquet")
    assert [path.removeprefix("shards/") for path in subset.paths] == tables["subset"]
