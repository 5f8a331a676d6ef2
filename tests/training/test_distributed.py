import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from tests.tiny import flags, settings_for
from tests.training import two_processes

ROOT = Path(__file__).parents[2]


def start_two(*arguments):
    """As torchrun starts them, without the seconds that its own start takes."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    options = {"cwd": ROOT, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, *map(str, arguments)]
    return [subprocess.Popen(command, env=os.environ | shared | {"RANK": rank}, **options) for rank in "01"]


def finish(processes, code=0):
    outputs = [process.communicate(timeout=300) for process in processes]
    assert [process.returncode for process in processes] == [code] * 2, outputs
    return outputs


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    file = tmp_path_factory.mktemp("team") / "two.pt"
    processes, alone = start_two("-m", "tests.training.two_processes", file), two_processes.outcomes()
    finish(processes)
    return alone, torch.load(file)


@pytest.mark.sweep
@pytest.mark.parametrize("case", two_processes.CASES)
def test_two_processes_of_four_give_the_gradients_of_one_of_eight(case, both):
    one, two = (outcomes[case] for outcomes in both)
    assert one["gradients"].keys() == two["gradients"].keys()
    ours, theirs = (torch.cat([each.flatten() for each in side["gradients"].values()]) for side in (one, two))
    assert ours.norm() > 0 and (ours - theirs).norm() < 1e-3 * ours.norm()
    torch.testing.assert_close(one["losses"], two["losses"], rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(one["buffers"], two["buffers"], rtol=1e-3, atol=1e-4)


@pytest.mark.sweep
def test_under_torchrun_a_run_carries_on_after_one_process_is_killed(class_folders, tmp_path):
    settings = flags(settings_for("simclr", {"backbone.size": 16, "backbone.width": 16, "backbone.depth": 1}))

    def arguments(out):
        options = (
            "--method",
            "simclr",
            "--budget",
            "120steps",
            "--set",
            "speed.checkpoint_seconds=0.1",
            "--json",
            "--device=cpu",
        )
        return [
            "-m",
            "fewsight",
            "pretrain",
            str(class_folders),
            "--out",
            str(tmp_path / out),
            *options,
            *settings,
        ]

    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    launcher = psutil.Popen(
        [*torchrun, *arguments("broken")], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    while not (tmp_path / "broken/checkpoint.safetensors").exists():
        assert launcher.poll() is None
        time.sleep(0.01)
    next(child for child in launcher.children() if child.environ()["RANK"] == "1").kill()
    assert launcher.wait(120) != 0 and not (tmp_path / "broken/result.json").exists()
    (out, err), (silent, _) = finish(start_two(*arguments("broken")))
    assert "Carrying on from step" in err and json.loads(out)["steps"] == 120 and not silent
    finish(start_two(*arguments("whole")))
    assert len({(tmp_path / name / "encoder.safetensors").read_bytes() for name in ("broken", "whole")}) == 1


@pytest.mark.sweep
@pytest.mark.sweep
def test_a_callers_own_processes_each_embed_their_own_images():
    script = """
import numpy as np, torch, fewsight
torch.distributed.init_process_group("gloo")
count = 3 + torch.distributed.get_rank()
images = np.random.default_rng(count).integers(256, size=(count, 8, 8, 3), dtype=np.uint8)
print(len(fewsight.embed(images, "pixels").features))
"""
    assert [out.strip() for out, _ in finish(start_two("-c", script))] == ["3", "4"]


@pytest.mark.sweep
def test_an_error_of_the_leader_within_a_step_ends_both(class_folders, tmp_path):
    script = """
import os, sys, torch
from fewsight.cli.app import main
from fewsight.training.step import Trainer

def without_memory(*_):
    raise torch.OutOfMemoryError

if os.environ["RANK"] == "0":
    Trainer.backward = without_memory
main(sys.argv[1:])
"""
    command = ("pretrain", class_folders, "--out", tmp_path / "a", "--budget", "4steps", "--device=cpu")
    leader, follower = start_two("-c", script, *command, *flags(settings_for("dino")))
    assert "ran out of memory" in leader.communicate(timeout=200)[1] and leader.returncode == 2
    follower.communicate(timeout=200)
    assert follower.returncode != 0


def test_commands_for_one_process_refuse_several(cli, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "without torchrun" in cli("run", "a", "--out", "b").err
