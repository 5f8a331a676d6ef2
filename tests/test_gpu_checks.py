"""The one command for a GPU machine, rehearsed where there is none."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import fewsight
from benchmarks import gpu_speed, harness, on_gpu
from tests.pictures import write_class_folders
from tests.pretend_device import pretend_device


@pytest.fixture
def rehearsal(tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "RESULTS", tmp_path / "results")
    monkeypatch.setenv("FEWSIGHT_DATA", str(tmp_path))
    monkeypatch.chdir(Path(__file__).parent.parent)
    for name in ("tiny-imagenet-200", "cifar10/train", "cifar10/test"):
        write_class_folders(tmp_path / name, seed=len(name))
    return harness.Ledger("rehearsal")


def test_a_crash_or_a_timeout_stops_no_other_step_and_is_tried_again(rehearsal, tmp_path):
    def step(name, code, seconds=60):
        return on_gpu.Step(name, lambda: ["-c", code], json.loads, str, seconds)

    faulty = [step("crash", "1 / 0"), step("slow", "while True: pass", 0.2), step("fine", "print(3)")]
    mended = [step("crash", "print(1)"), step("slow", "print(2)"), step("fine", "1 / 0")]

    assert on_gpu.take_turn(faulty, rehearsal, 1) == ["crash", "slow"]
    assert not on_gpu.take_turn(mended, harness.Ledger("rehearsal"), 1, tmp_path / "kept")
    kept = json.loads((tmp_path / "kept/rehearsal.json").read_text("utf-8"))
    assert [kept[name] for name in ("crash", "slow", "fine")] == [1, 2, 3]


@pytest.mark.sweep
def test_every_step_ends_on_the_cpu(rehearsal, capsys):
    assert not on_gpu.take_turn(list(on_gpu.steps("cpu", is_rehearsal=True)), rehearsal, 9)
    assert capsys.readouterr().out.count("CIFAR-10 probe") == 2


@pytest.mark.sweep
@pytest.mark.usefixtures("rehearsal", "blank_figures")
def test_the_speed_and_a_cell_end_on_a_pretend_gpu():
    file, _, out = on_gpu.cell_arguments("cuda", 1000, 6, is_rehearsal=True)[3:6]

    with pretend_device("cuda"):
        speed = gpu_speed.train("cuda", 2, 4, "off")
        cell = fewsight.study(file, out, device="cuda", workers=1)

    assert speed["per_second"] > 0 and [row.protocol for row in cell.results] == ["linear-sgd"]


@pytest.mark.sweep
def test_training_on_arrays_needs_no_imagecodecs():
    code = "import sys; sys.modules['imagecodecs'] = None; from benchmarks.gpu_speed import train; "
    command = [sys.executable, "-c", f"{code}print(train('cpu', 2, 4, 'off')['ended_as'])"]

    assert (
        subprocess.check_output(command, cwd=Path(__file__).parent.parent, env=os.environ).strip() == b"off"
    )
