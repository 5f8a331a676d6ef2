"""``embed``, ``predict`` and ``curate`` give in two processes what they give in one."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import fewsight
from fewsight.core.slurm import join_slurm_step
from fewsight.data.loading import load_data
from tests.painted import write_painted
from tests.released_models import save_released
from tests.shards import jpegs, write_tars
from tests.training.test_distributed import finish, start_two

# Each process says what it was given to do, by which the work is known to have been divided.
_COUNTING = """
import json, os, sys
from fewsight.cli.app import main
from fewsight.curation import kmeans
from fewsight.encoders.base import Encoder

def counted(owner, name, place):
    work = getattr(owner, name)
    setattr(owner, name, lambda *given: print(name, len(given[place]), file=sys.stderr) or work(*given))

counted(Encoder, "_checked_batches", 1)
counted(kmeans, "_assign_alone", 0)
for command in json.loads(sys.argv[1]):
    try:
        main(command)
    except SystemExit as stop:
        print("exit", stop.code, file=sys.stderr)
    os.environ["MASTER_PORT"] = str(int(os.environ["MASTER_PORT"]) + 2)
"""


def in_two(*commands):
    """Return each process's stdout and stderr."""
    return finish(start_two("-c", _COUNTING, json.dumps([[*map(str, each)] for each in commands])))


@pytest.fixture
def shards(tmp_path, monkeypatch):
    monkeypatch.setenv("FEWSIGHT_CACHE", str(tmp_path / "cache"))
    images = jpegs(31)
    images[20] = images[20][:200]
    return write_tars(tmp_path / "shards", images)


def test_embed_gives_the_rows_of_one_process(shards, tmp_path, monkeypatch):
    out = tmp_path / "features.parquet"
    (printed, leader), (silence, follower) = in_two(
        ["embed", shards, "--encoder", "random", "--out", out, "--json"]
    )
    assert "_checked_batches 15" in leader and "_checked_batches 15" in follower
    assert not silence and len(json.loads(printed)["skipped"]) == 1
    monkeypatch.setenv("FEWSIGHT_CACHE", str(tmp_path / "another cache"))
    together, alone = load_data(out), fewsight.embed(shards, "random")
    assert together.paths == alone.paths and together.labels == alone.labels
    np.testing.assert_allclose(together.features, alone.features, atol=1e-5)


@pytest.mark.sweep
def test_under_torchrun_itself_and_with_fewer_images_than_processes(tmp_path):
    one = write_tars(tmp_path / "shards", jpegs(1), 1)
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    subprocess.run(
        [*launch, "-m", "fewsight", "embed", one, "--encoder=pixels", "--out", tmp_path / "a.npz"], check=True
    )
    assert (load_data(tmp_path / "a.npz").features == fewsight.embed(one, "pixels").features).all()


@pytest.mark.sweep
def test_predict_gives_the_table_the_score_and_the_masks_of_one_process(shards, class_folders, tmp_path):
    fewsight.compare(class_folders, "random", probe="logistic", permutations=0, out=tmp_path / "model")
    write_painted(tmp_path / "painted", range(6))
    write_painted(tmp_path / "new", range(10, 80), "{}.png", None)
    encoder = save_released(tmp_path / "dinov2", "dinov2")
    fewsight.run(tmp_path / "painted", tmp_path / "painter", encoder=encoder, budget="2steps")
    (printed, _), (_, follower) = in_two(
        ["predict", tmp_path / "model", shards, "--json"],
        ["predict", tmp_path / "painter", tmp_path / "new", "--write-masks", tmp_path / "two", "--json"],
    )
    assert "_checked_batches 15" in follower and follower.count("exit 0") == 2
    labelled, painted = map(json.loads, printed.splitlines())
    alone = fewsight.predict(tmp_path / "model", shards).model_dump()
    assert labelled["predictions"] == [pytest.approx(row, abs=1e-5) for row in alone["predictions"]]
    assert labelled["results"] == alone["results"] and labelled["notices"] == alone["notices"]
    alone = fewsight.predict(tmp_path / "painter", tmp_path / "new", write_masks=tmp_path / "one")
    assert painted["predictions"] == [pytest.approx(dict(row)) for row in alone.predictions]
    assert len(alone.masks) == 70
    assert all(file.read_bytes() == (tmp_path / "two" / file.name).read_bytes() for file in alone.masks)


@pytest.mark.sweep
def test_curate_draws_the_subset_of_one_process(shards, tmp_path, monkeypatch):
    np.savez(tmp_path / "pool.npz", features=np.random.default_rng(0).normal(size=(16_000, 16)))
    commands = [
        [
            "curate",
            tmp_path / "pool.npz",
            "--size",
            500,
            "--set",
            "iterations=3",
            "--out",
            tmp_path / "a.csv",
            "--json",
        ],
        ["curate", shards, "--size", 9, "--encoder", "classical", "--out", tmp_path / "b.csv", "--json"],
    ]
    (printed, _), (_, follower) = in_two(*commands)
    assert "_assign_alone 9010" in follower and "_checked_batches 15" in follower
    monkeypatch.setenv("FEWSIGHT_CACHE", str(tmp_path / "another cache"))
    assert [json.loads(line)["paths"] for line in printed.splitlines()] == [
        fewsight.curate(tmp_path / "pool.npz", 500, settings={"iterations": 3}).paths,
        fewsight.curate(shards, 9, encoder="classical").paths,
    ]


@pytest.mark.sweep
def test_a_fault_in_either_process_is_the_leaders_message(shards, tmp_path):
    (tmp_path / "mine.npz").write_text("Mine.")
    script = """
import os, sys
from fewsight.cli.app import main
from fewsight.core.errors import FewsightError
from fewsight.encoders.base import Encoder

def failing(*_):
    raise FewsightError("The follower failed.")

if os.environ["RANK"] == "1":
    Encoder.features = failing
main(sys.argv[1:])
"""
    for name, message in (("mine.npz", "so it is not replaced"), ("new.npz", "The follower failed")):
        processes = start_two("-c", script, "embed", shards, "--encoder=pixels", "--out", tmp_path / name)
        (_, leader), (_, follower) = finish(processes, code=2)
        assert message in leader and not follower
    assert (tmp_path / "mine.npz").read_text() == "Mine." and not (tmp_path / "new.npz").exists()


STEP = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NUM_NODES": "1", "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"}
STEP |= {"SLURM_PROCID": "3", "SLURM_LOCALID": "1"}


@pytest.mark.parametrize(
    ("variables", "rank"),
    [
        (STEP, "3"),
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, None),
        (STEP | {"SLURM_PTY_PORT": "1"}, None),
        (STEP | {"WORLD_SIZE": "8", "RANK": "5"}, "5"),
    ],
    ids=["step", "batch script", "interactive", "torchrun within srun"],
)
def test_only_the_tasks_of_a_step_join(variables, rank, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(variables))
    join_slurm_step()
    assert os.environ.get("RANK") == rank
