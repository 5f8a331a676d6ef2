"""Stored loss curves, which work on speed alone must not move.

After a change that is meant to alter results, store them anew: ``python -m tests.training.test_loss_curves``.
"""

import json
from pathlib import Path

import pytest

from tests.tiny import HEADS, VIT, make_trainer

STORED = Path(__file__).with_name("loss_curves.json")
STEPS = 8
MULTI_CROP = {
    "views": {"local_crops": 2, "local_size": 8, "hue": 0.1, "blur": [1, 0.1, 0.5], "solarise": [0, 0.2, 0]},
    "backbone.drop_path": 0.2,
    "dino": {
        "balance": "centring",
        "head_batch_norm": False,
        "teacher_temperature": 0.06,
        "teacher_temperature_start": 0.06,
        "student_temperature": 0.2,
    },
}
CASES = {method: (method, {}, None) for method in (*HEADS, "dino+sgc")}
CASES["multi-crop"] = ("dino", MULTI_CROP, VIT)


def curve(case, settings=None, device="cpu", prepare=lambda trainer: None):
    method, own, backbone = CASES[case]
    # A gentle rate, so that another processor's rounding does not grow from step to step.
    own = own | {"optim.lr": 5e-4} | (settings or {})
    trainer, timeline = make_trainer(method, own, backbone=backbone, budget=f"{STEPS}steps", device=device)
    prepare(trainer)
    return [trainer.step(timeline.at(step))["loss"] for step in range(STEPS)]


def stored(case, tolerance=1e-3):
    return pytest.approx(json.loads(STORED.read_text("utf-8"))[case], rel=tolerance)


@pytest.mark.parametrize("case", CASES)
def test_the_curve_is_the_stored_one(case):
    assert curve(case) == stored(case)


def test_a_small_change_of_a_setting_that_matters_is_noticed():
    assert curve("multi-crop", {"optim.lr": 7e-4}) != stored("multi-crop")


if __name__ == "__main__":
    lines = [f"  {json.dumps(case)}: {[float(f'{loss:.6g}') for loss in curve(case)]}" for case in CASES]
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
