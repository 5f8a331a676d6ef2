"""Every method takes the same steps on a pretend CUDA and MPS device as on the CPU."""

import math

import pytest
import torch

from fewsight.methods.joint import JointEmbedding
from fewsight.methods.registry import METHODS
from tests.pretend_device import KINDS, is_on_device, pretend_device
from tests.tiny import VIT, make_trainer
from tests.training.test_loss_curves import MULTI_CROP

_TIMM = {"backbone.name": "test_resnet", "backbone.size": 64}
_TURNED = {"views.quarter_turns": True, "views.pad": 0.1}
# A new method joins by itself, and fails until tests/tiny.py has sizes for it.
CASES = {name: (name, {}, None) for name in METHODS.built_in}
CASES |= {
    f"{name}+sgc": (f"{name}+sgc", {}, None)
    for name, method in METHODS.built_in.items()
    if issubclass(method, JointEmbedding)
}
CASES |= {f"optimiser {name}": ("simclr", {"optim.name": name}, None) for name in ("adamw", "sgd", "lars")}
CASES |= {
    "multi-crop": ("dino", MULTI_CROP, VIT),
    "bfloat16": ("dino", MULTI_CROP | {"optim.precision": "bf16"}, VIT),
    "pieces": ("dino", MULTI_CROP | {"optim.accumulate": 2}, VIT),
    "koleo": ("ibot", {"ibot.koleo": 0.1}, None),
    "online teacher": ("distil", {"distil.targets": "online"}, None),
    "top-k pooling": ("dino+sgc", {"sgc.pool": "topk", "sgc.layer": "gin"}, None),
    "timm backbone": ("supervised", _TURNED, _TIMM),
}
BY_DEFAULT = {("cuda", "multi-crop"), ("mps", "simclr")}


def first_losses(case, device):
    method, settings, backbone = CASES[case]
    trainer, timeline = make_trainer(method, settings | {"optim.lr": 5e-4}, backbone=backbone, device=device)
    return [trainer.step(timeline.at(step))["loss"] for step in range(2)], trainer


@pytest.mark.parametrize(
    ("kind", "case"),
    [
        pytest.param(kind, case, marks=() if (kind, case) in BY_DEFAULT else pytest.mark.sweep)
        for kind in KINDS
        for case in CASES
    ],
)
def test_the_losses_are_those_of_the_cpu(kind, case):
    expected, _ = first_losses(case, "cpu")
    with pretend_device(kind):
        losses, trainer = first_losses(case, kind)
        trainer.method.illustrate(trainer.feed.batch(trainer.method, 0))
    assert all(map(is_on_device, trainer.method.parameters()))
    assert all(map(math.isfinite, losses))
    assert losses == pytest.approx(expected, rel=0.05 if case == "bfloat16" else 1e-3)


@pytest.mark.parametrize(
    ("kind", "mistake", "complaint"),
    [
        ("cuda", lambda loss: (loss * torch.ones(3)).sum(), "same device"),
        ("cuda", lambda loss: loss * float(loss.detach().numpy()), "to numpy"),
        ("cuda", lambda loss: loss + torch.zeros(3)[loss.long()[None] * 0].sum(), "same device"),
        ("cuda", lambda loss: loss + torch.zeros(()).add_(loss.detach()), "same device"),
        ("mps", lambda loss: loss.double(), "float64"),
    ],
)
def test_a_planted_mistake_passes_on_the_cpu_and_is_caught(kind, mistake, complaint, monkeypatch):
    method = METHODS["supervised"]
    forward = method.forward

    def mistaken(self, batch, clock):
        return {name: mistake(loss) for name, loss in forward(self, batch, clock).items()}

    monkeypatch.setattr(method, "forward", mistaken)
    first_losses("supervised", "cpu")
    with pretend_device(kind), pytest.raises((RuntimeError, TypeError), match=complaint):
        first_losses("supervised", kind)
