import csv
import json
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import fewsight
from fewsight.encoders.network import NetworkEncoder
from tests.pictures import write_class_folders
from tests.tiny import CONV, VIT, flags, settings_for

TINY = settings_for("dino") | {"method": "dino", "whiten": 0}
HELD_OUT = TINY | {"probe.test_fraction": 0.2}
QUICK = ["--budget", "6steps", *flags(TINY)]
MARKUP = "<img src=x onerror=alert(1)>$_$"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    root = tmp_path_factory.mktemp("run")
    data = write_class_folders(
        root / "my data", ("ash", "=beech", MARKUP) if sys.platform != "win32" else "abc", seed=1
    )
    return data, fewsight.run(data, root / "out", budget="20steps", settings=HELD_OUT)


def test_run_scores_its_classifier_beside_its_start_and_pixels(finished):
    _, result = finished
    rows = {(row.encoder, row.protocol): row for row in result.results}
    assert set(rows) == {
        ("chosen", "classifier"),
        *((e, p) for e in ("chosen", "untrained", "pixels") for p in ("knn", "linear")),
    }
    assert all(
        row.low <= row.value <= row.high and row.baseline == pytest.approx(1 / 3) for row in rows.values()
    )
    assert rows["chosen", "classifier"].value == 1 and (result.steps, result.images) == (20, 30)
    for gain in result.differences:
        rival = rows[gain.reference, gain.protocol.replace("classifier", "linear")]
        assert gain.value == pytest.approx(rows["chosen", gain.protocol].value - rival.value)
    assert "It is not clear that training helped" in result.summary


def test_held_out_images_are_never_trained_on_and_evaluate_finds_the_same_ones(finished):
    data, result = finished
    with (result.report.parent / "predictions.csv").open() as file:
        held = sorted({row["path"].removeprefix("'") for row in csv.DictReader(file)})
    images = fewsight.data.loading.load_images(data)
    seen = NetworkEncoder.load(result.out, "cpu").image_table.learned_from
    assert sorted(np.array(images.paths)[~np.isin(images.content_hashes, seen)]) == held
    again = fewsight.evaluate(data, result.out)
    assert [row.value for row in again.results[:4]] == [row.value for row in result.results[1:5]]
    assert not any("Leak" in notice for notice in again.notices)
    other_split = fewsight.evaluate(data, result.out, seed=5)
    assert [row.value for row in other_split.results[:2]] == [row.value for row in again.results[:2]]
    assert any("Only the others can be held out" in notice for notice in other_split.notices)


def test_the_report_is_self_contained_escaped_and_redrawn_without_the_data(finished, tmp_path):
    _, result = finished
    page = result.report.read_text()
    assert MARKUP not in page and "&lt;img src=x" in page and "<script" not in page
    assert all(source.startswith("data:") for source in re.findall(r'(?:src|href)="([^"]*)"', page))
    for heading in (
        "Scores",
        "What the network saw",
        "Confusion matrix",
        "Nearest neighbours",
        "Map of",
        "Activation maps",
    ):
        assert f"<h2>{heading}" in page
    # It keeps its name, which the page's commands follow.
    moved = tmp_path / "moved" / result.report.parent.name
    shutil.copytree(result.out, moved, ignore=shutil.ignore_patterns("*.html", "*.safetensors"))
    assert fewsight.report(moved).report.read_text() == page


@pytest.mark.sweep
def test_the_exact_command_repeats_the_run(finished, cli):
    _, result = finished
    again = cli(*shlex.split(result.exact_command)[1:], "--json").json
    stored = [
        (result.report.parent.with_name(name) / "encoder.safetensors").read_bytes()
        for name in ("out", "out-again")
    ]
    assert stored[0] == stored[1] and again["parameters"] == result.parameters


def test_a_changed_request_is_refused_with_the_difference(finished, cli):
    data, result = finished
    before = result.report.read_bytes()
    refused = cli("run", data, "--out", result.out, *QUICK, "--seed", 1)
    assert (
        refused.code == 2
        and "budget: was '20steps', now '6steps'" in refused.err
        and "seed: was 0, now 1" in refused.err
    )
    assert result.report.read_bytes() == before


def test_predict_takes_a_runs_folder(finished):
    data, result = finished
    assert {row.label for row in fewsight.predict(result.out, data / "ash").predictions} == {"ash"}


def test_init_starts_from_the_earlier_weights(finished, tmp_path):
    data, result = finished
    tuned = fewsight.pretrain(
        data,
        tmp_path,
        method="supervised",
        init=result.out,
        budget="3steps",
        settings={"supervised.label_fraction": 0.5},
    )
    assert tuned.effective_rank["start"] < 16 and tuned.images == 15
    before, after = (fewsight.embed(data, folder).features for folder in (result.out, tmp_path))
    assert np.corrcoef(before.ravel(), after.ravel())[0, 1] > 0.95 and not np.array_equal(before, after)
    assert tuned.results[0].protocol == "head"


def test_a_flat_folder_trains_without_labels_and_its_vit_loads_with_create_model(
    class_folders, cli, tmp_path
):
    import timm

    result = cli(
        "pretrain",
        class_folders / "ash",
        "--out",
        tmp_path / "run",
        "--method",
        "dino+sgc",
        "--budget",
        "3steps",
        *flags(settings_for("dino", VIT)),
        "--json",
    ).json
    assert (
        result["results"] == []
        and "not known" in result["summary"]
        and result["effective_rank"]["trained"] > 1
    )
    page = (tmp_path / "run" / "report.html").read_text()
    assert "<h2>The patch graph" in page and "<h2>Attention maps" in page
    fewsight.export(tmp_path / "run", tmp_path / "timm")
    model = timm.create_model(f"local-dir:{tmp_path / 'timm'}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    theirs = model(transform(Image.open(class_folders / "ash" / "000.png"))[None]).detach()
    np.testing.assert_allclose(
        theirs[0], fewsight.embed(class_folders / "ash", tmp_path / "run").features[0], atol=1e-4
    )


@pytest.mark.parametrize("method", ["mae", "beit", "aim", "xtra"])
@pytest.mark.first_case
def test_generative_methods_show_reconstructions_and_are_judged_by_the_attentive_probe(
    method, class_folders, tmp_path
):
    settings = settings_for(method) | {"probe.attentive_epochs": 1}
    result = fewsight.pretrain(
        class_folders / "ash",
        tmp_path,
        labelled=class_folders,
        method=method,
        budget="2steps",
        settings=settings,
    )
    assert "attentive-probe accuracy" in result.summary and result.images == 10
    assert "<h2>Reconstructions" in result.report.read_text()


@pytest.mark.sweep
def test_changing_the_test_labels_changes_no_weight_and_no_prediction(class_folders, tmp_path):
    outputs = []
    for name, classes in (("right", ("ash", "beech", "cedar")), ("wrong", ("beech", "cedar", "ash"))):
        test = write_class_folders(tmp_path / name, classes, per_class=3, seed=1)
        result = fewsight.run(
            class_folders, tmp_path / f"{name}-out", test=test, budget="3steps", settings=TINY
        )
        files = [*result.report.parent.glob("encoder.*"), *result.report.parent.glob("classifier.*")]
        stored = {file.name: file.read_bytes() for file in files}
        stored["losses"] = [
            json.loads(line)["loss"]
            for log in result.report.parent.glob("candidates/*/metrics.jsonl")
            for line in log.read_text().splitlines()
        ]
        assert len(files) == len(stored["losses"]) == 3
        outputs.append((stored, result.results[0].value))
    assert outputs[0][0] == outputs[1][0] and (outputs[0][1], outputs[1][1]) == (1, 0)


_KILLED_IN_MID_WRITE = """
import os, sys
from contextlib import contextmanager
from fewsight.cli.app import main
from fewsight.training import checkpoint
atomic_path, saved = checkpoint.atomic_path, []
@contextmanager
def die_at_step_seven(path):
    saved.extend([path] * ("checkpoint" in path.name))
    with atomic_path(path) as scratch:
        yield scratch
        if len(saved) == 7:
            os.truncate(scratch, scratch.stat().st_size // 2)
            os._exit(9)
checkpoint.atomic_path = die_at_step_seven
main(sys.argv[1:])
"""


@pytest.mark.sweep
def test_killed_while_writing_a_checkpoint_then_bit_identical(finished, cli, tmp_path):
    data, result = finished
    command = ["run", data, "--out", tmp_path, "--budget", "20steps", *flags(HELD_OUT)]
    killed = subprocess.run(
        [sys.executable, "-c", _KILLED_IN_MID_WRITE, *command, "--set", "speed.checkpoint_seconds=0"]
    )
    assert killed.returncode == 9 and list(tmp_path.rglob(".*.partial"))
    assert "Carrying on from step 6 of 20" in cli(*command).err
    for file in ("encoder.safetensors", "results.csv", "predictions.csv"):
        assert (tmp_path / file).read_bytes() == (result.report.parent / file).read_bytes()
    assert [json.loads(line)["step"] for line in (tmp_path / "metrics.jsonl").open()] == list(range(1, 21))
    assert not list(tmp_path.rglob(".*.partial")) and "already finished" in cli(*command).err


@pytest.mark.parametrize(
    ("data", "extra", "message"),
    [
        ("missing", [], "does not exist"),
        ("empty", [], "no readable images"),
        (None, ["--budget", "soon"], "like 90s"),
        (None, ["--set", "optim.warmpu=5%"], "Did you mean 'optim.warmup'"),
        (None, ["--method", "mae", *flags(CONV)], "cannot train a convolutional backbone"),
        (None, ["--device", "cuda:99"], "no device"),
        (None, ["--protocol", "knm"], "Did you mean 'knn'"),
    ],
)
def test_a_mistake_exits_2_and_writes_nothing(data, extra, message, class_folders, cli, tmp_path):
    (tmp_path / "empty").mkdir()
    refused = cli("pretrain", tmp_path / data if data else class_folders, "--out", tmp_path / "out", *extra)
    assert (
        (refused.code, refused.out) == (2, "") and message in refused.err and "Traceback" not in refused.err
    )
    assert not (tmp_path / "out").exists()


def test_a_folder_with_other_work_is_left_alone(class_folders, cli, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    refused = cli("run", class_folders, "--out", tmp_path, *QUICK)
    assert refused.code == 2 and "already holds other work" in refused.err
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("report.html", "mine")]


def test_help_does_not_import_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "fewsight", "--help"], capture_output=True, text=True
    )
    assert "pretrain" in done.stdout and "typer" in done.stderr and "torch" not in done.stderr


@pytest.mark.sweep
def test_the_demo_needs_no_network(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("The demo opened a connection."))
    result = cli("demo", "--out", tmp_path, *QUICK, "--json").json
    assert len(result["classes"]) == 8 and result["results"][0]["value"] > result["results"][0]["baseline"]


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("name", "bands", "classes"), [("eurosat-ms", 13, 10), ("tiny-imagenet-200", 3, 200)]
)
def test_run_on_real_layouts(name, bands, classes, real_data, tmp_path):
    result = fewsight.run(
        real_data / name, tmp_path, budget="10steps", from_scratch=True, settings={"probe.bank_limit": 1000}
    )
    assert NetworkEncoder.load(tmp_path, "cpu").backbone.bands == bands
    assert result.results[0].baseline == pytest.approx(1 / classes) and len(result.classes) == classes
    assert result.results[0].low > result.results[0].baseline
