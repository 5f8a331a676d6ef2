import json
import os

import pytest

from fewsight.training.step import Trainer
from tests.faults.commands import TRAINING
from tests.faults.disk import Killed


@pytest.fixture
def checkpoint(trial, attempt, monkeypatch):
    """Of a command that was killed in its third step."""
    step = Trainer.step

    def dying(self, clock):
        if clock.step == 2:
            raise Killed
        return step(self, clock)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Trainer, "step", dying)
        attempt(trial)
    (path,) = trial.out.rglob("checkpoint.safetensors")
    return path


def cut(path, keep=0.5):
    os.truncate(path, int(keep * path.stat().st_size))


@pytest.mark.parametrize("name", TRAINING)
@pytest.mark.parametrize("is_previous_cut", [False, True])
@pytest.mark.first_case
def test_training_goes_back_to_the_newest_whole_checkpoint(
    trial, checkpoint, is_previous_cut, attempt, whole
):
    cut(checkpoint)
    if is_previous_cut:
        cut(checkpoint.with_suffix(".previous"), 0)
    again = attempt(trial)
    said = again.err + "".join(log.read_text("utf-8") for log in trial.out.rglob("log.txt"))
    assert "is cut off or damaged" in said
    assert ("its first step" if is_previous_cut else "Carrying on from step 1 of") in said
    checkpoint.with_suffix(".damaged").unlink()
    assert trial.outcome(again.json) == whole(trial.name).outcome


@pytest.mark.parametrize("name", ["pretrain"])
def test_a_cut_off_log_loses_only_its_own_lines(trial, checkpoint, assert_carries_on):
    cut(log := checkpoint.with_name("metrics.jsonl"), 0.8)
    assert "Carrying on from step 2 of" in assert_carries_on(trial)
    assert [json.loads(line)["step"] for line in log.read_text("utf-8").splitlines()] == [1, 3]


@pytest.mark.parametrize("name", ["embed", "evaluate", "compare", "sensitivity", "curate"])
def test_what_the_other_commands_carry_on_from_is_made_again_if_cut_off(trial, attempt, assert_carries_on):
    assert attempt(trial).code == 0
    kept = [path for path in (trial.place / "cache").rglob("*") if path.is_file()]
    assert any(path.is_relative_to(trial.place / "cache" / "features") for path in kept)
    for path in kept:
        cut(path)
    assert_carries_on(trial)


@pytest.mark.parametrize("name", ["tile"])
def test_a_cut_off_journal_of_tiles(trial, attempt, assert_carries_on):
    assert attempt(trial).code == 0
    cut(trial.out / "journal" / "scene.jsonl")
    assert_carries_on(trial)
