"""Run by each process of test_distributed.py: two steps of every method, with what they leave saved."""

import sys
from pathlib import Path

import torch

from fewsight.data.pixel_scaling import PixelScaling
from fewsight.encoders.network import untrained_encoder
from fewsight.methods.registry import method_names
from fewsight.targets.classes import Classes
from fewsight.training.followers import announce_training, run_distributed
from fewsight.training.recipe import UserSettings
from fewsight.training.setup import set_up_training
from tests import tiny

CPU = torch.device("cpu")
CASES = {name: (name, {}) for name in method_names()} | {
    "centring": ("dino", {"dino.balance": "centring", "views.local_crops": 2}),
    "drop path and koleo": ("ibot", {"backbone.drop_path": 0.4, "ibot.koleo": 0.1}),
    # Pieces draw in another order, so nothing may really be dropped.
    "drop path in pieces": ("mae", {"backbone.drop_path": 1e-6, "optim.accumulate": 3}),
    "a process without masks": ("ibot", {"ibot.mask_probability": 0.01}),
    "online": ("distil", {"distil.targets": "online", "distil.label_weight": 1}),
    "timm": ("simclr", {"backbone.name": "test_resnet"}),
}


def training_of(case):
    method, settings = CASES[case]
    images, teacher = tiny.make_images(16), None
    # The rate is next to nothing, so that the second step's gradient is compared at the same weights.
    settings = settings | {"optim.batch_size": 8, "optim.precision": "fp32", "optim.clip": 0}
    settings |= {"optim.name": "sgd", "optim.lr": 1e-12}
    if method in ("distil", "semi-supervised", "self-training"):
        teacher = untrained_encoder("teacher", tiny.TEACHER, PixelScaling.fit(images), 7, CPU)
        settings |= {f"{method}.teacher_width": [24, 24]}
    request = UserSettings.read(method, budget="4steps", overrides=settings)
    return set_up_training(request, images, Classes(tiny.CLASSES), seed=0, device=CPU, teacher=teacher)


def outcomes():
    found = {}
    for case in CASES:
        announce_training(case)
        training = training_of(case)
        trainer = training.trainer(recipe := training.recipe)
        trainer.prepare()
        losses = [trainer.step(recipe.timeline(16).at(step))["loss"] for step in range(2)]
        gradients = {
            name: each.grad for name, each in trainer.method.named_parameters() if each.grad is not None
        }
        found[case] = {
            "losses": torch.tensor(losses),
            "gradients": gradients,
            "buffers": dict(trainer.method.named_buffers()),
        }
    return found


if __name__ == "__main__":
    run_distributed(CPU, lambda: torch.save(outcomes(), sys.argv[1]), training_of)
    # Only Linux lists them. Any that is left may abort the process as it exits.
    assert not [name for name in Path("/proc/self/task").glob("*/comm") if "gloo" in name.read_text()]
