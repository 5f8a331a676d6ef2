"""A time budget is used whatever its first steps cost. The clock is a pretend one, which steps move on."""

import itertools
import time

import pytest
import torch

import fewsight
from tests.tiny import settings_for

BUDGET = 10
USUAL_STEP = 0.1


@pytest.mark.parametrize(
    "slow_steps",
    [
        {0: 3.0},
        # CUDA graphs are recorded in the second step.
        pytest.param({0: 3.0, 1: 0.5}, marks=pytest.mark.sweep),
        # The whole trial is slow, so only the run itself can find out.
        pytest.param({0: 1.0, 1: 1.0}, marks=pytest.mark.sweep),
        # The run compiles again, for its frozen opening.
        pytest.param({0: 2.0, 3: 3.0}, marks=pytest.mark.sweep),
        pytest.param({10: 4.0}, marks=pytest.mark.sweep),
    ],
    ids=str,
)
def test_a_few_slow_steps_do_not_end_training_early(slow_steps, class_folders, tmp_path, monkeypatch):
    now = started = time.monotonic()
    calls = itertools.count()
    backward = torch.Tensor.backward

    def timed_backward(loss):
        nonlocal now
        now += slow_steps.get(next(calls), USUAL_STEP)
        backward(loss)

    monkeypatch.setattr(torch.Tensor, "backward", timed_backward)
    monkeypatch.setattr(time, "monotonic", lambda: now)
    fewsight.pretrain(
        class_folders, tmp_path / "out", method="simclr", budget=f"{BUDGET}s", settings=settings_for("simclr")
    )
    # Three seconds are kept for the scores and the report, which take no time on this clock.
    assert now - started == pytest.approx(BUDGET - 3, abs=0.7)
