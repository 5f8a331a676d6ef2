from collections import Counter
from itertools import product

import pytest

import fewsight
from fewsight.core.recipe_files import built_in_recipes
from fewsight.workflows.study.grid import arms_of
from fewsight.workflows.study.spec import read_study

FULL = ["beyond-data-size", "dino-multi-crop", "graph-consistency", "method-cost", "objective-matters"]


@pytest.fixture
def cells_of(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("FEWSIGHT_DATA", str(tmp_path))
    monkeypatch.chdir(tmp_path)

    def dry_run(name, missing):
        result = cli("study", name, "--dry-run", "--json").json
        assert all(any(word in line for line in result["missing"]) for word in missing), result["missing"]
        assert {cell["status"] for cell in result["cells"]} == {"missing data"}
        assert all(result["needs"][key] > 0 for key in ("gpu_hours", "disk", "memory", "gpu_memory"))
        assert "Rough estimates" in result["summary"] and "not known" not in result["summary"]
        return result["cells"]

    return dry_run


def grid(cells, experiment, *axes):
    return Counter(
        tuple(cell["axes"].get(axis) for axis in axes) for cell in cells if cell["experiment"] == experiment
    )


def test_every_paper_has_a_claim_study_with_a_published_effect():
    assert built_in_recipes("studies") == sorted(["from-scratch", *FULL, *(f"{name}-claim" for name in FULL)])
    for name in FULL:
        study = read_study(f"{name}-claim")
        assert study.claims[0].published > 0
        assert len(study.experiments[0].seeds) >= 5


@pytest.mark.sweep
@pytest.mark.parametrize("name", FULL)
def test_a_claim_study_says_how_to_get_its_data(name, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("FEWSIGHT_DATA", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    missing = cli("study", f"{name}-claim", "--dry-run", "--json").json["missing"]

    assert missing and all("--download" in line or "to be had from" in line for line in missing)


@pytest.mark.sweep
def test_dino_multi_crop(cells_of):
    cells = cells_of("dino-multi-crop", ["tiny-imagenet-200", "cifar10", "smallnorb_ele"])
    sizes = [str(1000 * size) for size in (1, 2, 4, 8, 16, 32, 64, 100)]
    expected = {(crops, size): 3 if crops == "6" else 1 for crops, size in product("046", sizes)}
    assert grid(cells, "data", "views.local_crops", "subset") == expected | {(None, None): 3}
    assert grid(cells, "duration", "views.local_crops") == {("0",): 3, ("6",): 2, ("8",): 1}
    steps = {cell["images"]: cell["steps"] for cell in cells if cell["experiment"] == "data"}
    assert (steps[1000], steps[100_000]) == (600, 78_000) and cells[-1]["method"] == "supervised"
    assert {(cell["data_seed"], cell["model_seed"]) for cell in cells} == {(42, 0), (43, 1), (44, 2)}


@pytest.mark.sweep
def test_graph_consistency(cells_of):
    cells = cells_of("graph-consistency", ["imagenet-25", "resisc45", "caltech256", "food101"])
    counts = {
        "methods": 30,
        "labels": 6,
        "from-scratch": 20,
        "patch-mean": 12,
        "neighbours": 9,
        "layer": 4,
        "head": 6,
        "weights": 6,
    }
    assert Counter(cell["experiment"] for cell in cells) == counts
    assert {cell["method"] for cell in cells[:30]} == {"byol", "simclr", "barlow", "dino", "dino+sgc"}
    assert {int(k) for (k,) in grid(cells, "head", "sgc.outputs")} == {512, 1024, 4096, 16384, 65536, 262144}
    assert {int(k) for (k,) in grid(cells, "neighbours", "sgc.neighbours")} == {3, 5, 10, 20, 30}
    assert cells[-1]["steps"] == 300 * (32_285 // 128)


def test_objective_matters(cells_of):
    assert [cell["method"] for cell in cells_of("objective-matters", ["emeralds-edited"])] == [
        "compare",
        "sensitivity",
    ]
    probes = read_study("objective-matters").experiments[0].settings
    assert (len(probes["encoders"]), len(probes["probes"]), probes["permutations"]) == (6, 4, 1000)


@pytest.mark.sweep
def test_beyond_data_size(cells_of):
    cells = cells_of("beyond-data-size", ["maxar-tiles", "uc-merced", "brick-kiln"])
    # The trunk, and the last tenth of each branch, at a batch of 1,600.
    assert [(cell["images"], cell["steps"]) for cell in cells[:2]] == [
        (n, (400 + 75) * 625) for n in (51_197_237, 750_000)
    ]
    assert {cell["steps"] for cell in cells[2:]} == {(50 + 10) * 625} and len(cells) == 10


@pytest.mark.sweep
def test_method_cost(cells_of):
    cells = cells_of("method-cost", ["imagenet-21k", "dfn-2b", "infograph"])
    assert [cell["method"] for cell in cells] == ["dino", "ibot", "beit", "mae", "aim", "xtra"]
    assert [round(cell["images"] / 1e6) for cell in cells] == [1, 1, 14, 1, 2000, 14]


@pytest.mark.real_data
@pytest.mark.parametrize("name", FULL)
def test_the_claim_studies_find_their_data(name, real_data, monkeypatch):
    # The search for near-duplicates takes minutes on these sets, and has tests of its own.
    for module in ("splits", "image_dataset"):
        monkeypatch.setattr(f"fewsight.data.{module}.copy_keys", lambda parts, hashes: hashes)
    assert {cell.status for cell in fewsight.study(f"{name}-claim", dry_run=True).cells} <= {"new", "waiting"}


def test_the_study_from_scratch_has_an_untrained_twin_for_each_network(cells_of):
    cells = cells_of("from-scratch", ["tiny-imagenet-200", "cifar10"])

    assert {cell["experiment"] for cell in cells if "untrained" in cell["name"]} == {
        "patchnet",
        "last-stage",
        "plain",
    }


def test_each_generative_method_has_the_untrained_form_of_its_own_network():
    arms = arms_of(read_study("method-cost-claim").experiments[0])

    assert {arm.own.get("method") for arm in arms if arm.baseline} == {"xtra", "mae", "aim"}
