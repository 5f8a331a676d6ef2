import json
import subprocess
import sys
import time

import numpy as np
import pytest

import fewsight
from fewsight.data.loading import load_data
from tests.pictures import write_class_folders
from tests.shards import jpegs, write_tars
from tests.studies import write_study

pytestmark = pytest.mark.slurm


def start(file, out, *settings):
    command = [
        sys.executable,
        "-m",
        "fewsight",
        "study",
        file,
        "--out",
        out,
        "--executor",
        "slurm",
        "--json",
        *settings,
    ]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def weights(out):
    return {
        file.parts[-4]: file.read_bytes() for file in out.glob("cells/*/encoders/end/encoder.safetensors")
    }


def test_a_job_array_with_a_requeued_job_gives_the_local_results(tmp_path):
    write_class_folders(tmp_path / "images")
    file = write_study(
        tmp_path, 'seeds = [0]\nspeed.checkpoint_seconds = 0.2\naxes.budget = ["1500steps", "5steps"]'
    )
    study, out = start(file, tmp_path / "slurm"), tmp_path / "slurm"
    while not (
        logs := [
            log for log in out.glob("cells/*/training/metrics.jsonl") if log.read_text().count("\n") > 100
        ]
    ):
        assert study.poll() is None
        time.sleep(0.05)
    cell = logs[0].parents[1]
    job = json.loads((out / "slurm/jobs.json").read_text())[cell.name]
    # Slurm's warning of a pre-emption, at which submitit requeues the job.
    subprocess.run(["scancel", "--signal=USR2", job], check=True)
    result = json.loads(study.communicate(timeout=400)[0])
    assert "_" in job and "Carrying on from step" in (cell / "log.txt").read_text()
    local = fewsight.study(file, tmp_path / "local", workers=1)
    assert result["results"] == [row.model_dump() for row in local.results]
    assert weights(out) == weights(tmp_path / "local") and len(weights(out)) == 2


def test_a_job_of_two_tasks_trains_one_cell_together(tmp_path):
    write_class_folders(tmp_path / "images")
    file = write_study(tmp_path, 'seeds = [0]\noptim.precision = "fp32"\nslurm.tasks_per_node = 2')
    assert (
        json.loads(start(file, tmp_path / "slurm").communicate(timeout=400)[0])["cells"][0]["status"]
        == "done"
    )
    fewsight.study(file, tmp_path / "local")
    together, alone = (
        json.loads(next((tmp_path / out).glob("cells/*/training/metrics.jsonl")).read_text().splitlines()[0])
        for out in ("slurm", "local")
    )
    assert together["gradient_norm"] == pytest.approx(alone["gradient_norm"], rel=1e-3)
    assert len(list((tmp_path / "slurm/slurm").glob("*_1_log.out"))) == 1


def srun(*words):
    return subprocess.run(
        ["srun", "--ntasks=2", *map(str, words)], capture_output=True, text=True, timeout=300
    )


def test_the_tasks_of_a_step_give_embed_the_rows_that_one_process_gives(tmp_path):
    shards, out = write_tars(tmp_path / "shards", jpegs(25)), tmp_path / "features.parquet"
    done = srun(
        sys.executable, "-m", "fewsight", "embed", shards, "--encoder", "random", "--out", out, "--json"
    )
    assert done.returncode == 0 and "among the 2 tasks" in done.stderr, done.stderr
    assert json.loads(done.stdout)["images"] == 25
    together, alone = load_data(out), fewsight.embed(shards, "random")
    assert together.paths == alone.paths and together.labels == alone.labels
    np.testing.assert_allclose(together.features, alone.features, atol=1e-5)


def test_tasks_with_commands_of_their_own_are_refused_or_left_alone(tmp_path):
    shards = write_tars(tmp_path / "shards", jpegs(12), 2)
    command = f"{sys.executable} -m fewsight embed {shards}/shard-00000$SLURM_PROCID.tar --encoder pixels"
    command += f" --out {tmp_path}/$SLURM_PROCID.npz"
    refused = srun("sh", "-c", command)
    assert (
        refused.returncode == 2 and "different commands" in refused.stderr and not [*tmp_path.glob("*.npz")]
    )
    assert srun("sh", "-c", f"WORLD_SIZE=1 {command}").returncode == 0
    assert [len(load_data(tmp_path / f"{task}.npz")) for task in range(2)] == [6, 6]
