"""Release 0.1.0 cropped for the pretrained models that a study named. New studies stretch."""

import json
from pathlib import Path

import pytest

import fewsight
from fewsight.encoders.preprocessing import Preprocessing
from tests.released_models import save_released
from tests.stored import make

pytestmark = pytest.mark.usefixtures("blank_figures")

_FROZEN = """
[[experiment]]
name = "main"
[[experiment]]
name = "frozen"
encoder = "model"
axes = {}
"""
_CURATED = """
[[experiment]]
name = "curated"
subset = 12
selection = "balanced"
curate_by = "model"
axes = {}
"""
_COMPARED = """
data = "images"
seeds = [0]
task = "compare"
encoders = ["model"]
probes = ["logistic"]
permutations = 19
"""
# The settings by which that release named the frozen cell.
_IDENTITY_IN_0_1 = {
    "task": "pretrain",
    "subset": 0,
    "selection": "stratified",
    "curate_by": "default",
    "encoder": "model",
    "bands": "",
    "checkpoints": [],
    "branches": [],
    "encoders": [],
    "probes": [],
    "permutations": None,
    "edits": [],
    "labels": [],
    "holds_out": False,
    "data_seed": 0,
    "model_seed": 0,
}


@pytest.fixture
def fits_of_the_model(tmp_path, monkeypatch):
    """Unpack the release's study, give it a pretrained model, and gather the fits that this is run with."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEWSIGHT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("fewsight.workflows.study.report.page.StoredStudy.figures", lambda _: [])
    make.unpack(Path(make.__file__).with_name("0.1.0.zip"))
    save_released(tmp_path / "model", "timm", crops=True)
    fits = set()
    pixels = Preprocessing.pixels

    def recorded(self, *arguments, **options):
        if self.size == (32, 32):
            fits.add(self.fit)
        return pixels(self, *arguments, **options)

    monkeypatch.setattr(Preprocessing, "pixels", recorded)
    return fits


def run(experiments, out="study", **options):
    Path("grown.toml").write_text(Path("study.toml").read_text() + experiments)
    return fewsight.study("grown.toml", out, device="cpu", **options)


def crop_notices(result):
    return [notice for notice in result.notices if "only the centre" in notice]


def test_a_study_of_the_release_goes_on_cropping_and_says_so(fits_of_the_model):
    result = run(_FROZEN)
    assert (result.ran, fits_of_the_model) == (1, {"crop"})
    job = json.loads(Path("study", result.cells[-1].folder, "cell.json").read_text())
    assert job["identity"]["settings"] == _IDENTITY_IN_0_1
    (notice,) = crop_notices(result)
    assert notice.endswith("saw a crop: frozen: the one arm.") and "the others saw all" in notice
    assert "only the centre" in result.report.read_text("utf-8")


def test_another_fit_makes_only_the_cropped_cells_stale_and_kept_results_keep_their_fit(fits_of_the_model):
    run(_FROZEN)
    kept = run(_FROZEN, fit="stretch", keep_stale=True)
    assert [cell.status for cell in kept.cells] == ["done", "done", "stale"] and crop_notices(kept)
    stretched = run(_FROZEN, fit="stretch")
    assert (stretched.ran, fits_of_the_model) == (1, {"crop", "stretch"})
    assert not crop_notices(stretched)


@pytest.mark.parametrize(
    ("out", "settings", "fit"),
    [("study", {}, "crop"), ("new", {}, "stretch"), ("new", {"curation_fit": "crop"}, "crop")],
)
def test_curation_has_the_fit_of_its_study(fits_of_the_model, out, settings, fit):
    run(_CURATED, out, settings=settings)
    assert fits_of_the_model == {fit}


def test_a_new_study_stretches_and_states_it(fits_of_the_model):
    result = run(_FROZEN.replace('[[experiment]]\nname = "main"', ""), "new")
    assert fits_of_the_model == {"stretch"} and not crop_notices(result)
    assert "each image whole (stretch)" in result.report.read_text("utf-8")


@pytest.mark.parametrize(("out", "fit"), [("study", "crop"), ("new", "stretch")])
def test_a_comparison_has_the_fit_of_its_study(fits_of_the_model, out, fit):
    Path("compare.toml").write_text(_COMPARED)
    result = fewsight.study("compare.toml", out, device="cpu")
    assert fits_of_the_model == {fit} and bool(crop_notices(result)) == (fit == "crop")
