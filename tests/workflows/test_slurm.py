import json
import subprocess
import sys
import time

import pytest

import fewsight
from tests.pictures import write_class_folders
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
