"""The accelerator's ways of training. What a CPU can imitate runs everywhere; the rest needs CUDA."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch._dynamo.exc import TorchDynamoException

import fewsight
from fewsight.core.errors import FewsightError
from fewsight.nn.ops import compiling
from fewsight.training.step import Trainer
from tests.tiny import VIT, assert_same_tensors, make_trainer, make_training, poison, snapshot
from tests.training.test_loop import CENTRING
from tests.training.test_loss_curves import CASES, curve, stored

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]
ADAMW = {"optim.name": "adamw"}
# cuDNN's convolutions round to TF32.
TOLERANCE = {"cpu": 1e-3, "cuda": 2e-2}


def as_on_a_gpu(trainer):
    trainer.feed.make_resident(math.inf)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
def test_resident_images_keep_the_curve(case, device):
    assert curve(case, device=device, prepare=as_on_a_gpu) == stored(case, TOLERANCE[device])


def test_images_that_do_not_fit_stay_on_the_host():
    feed = make_trainer("dino")[0].feed
    feed.make_resident(100)
    assert feed.resident is None


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["dino", "byol", "ibot"])
def test_a_bad_step_on_resident_images_changes_nothing(method, device, monkeypatch):
    trainer, timeline = make_trainer(method, ADAMW, device=device)
    as_on_a_gpu(trainer)
    for step in range(2):
        trainer.step(timeline.at(step))
    before = snapshot(trainer.method)
    poison(monkeypatch, {2})
    assert trainer.step(timeline.at(2)) is None
    assert_same_tensors(before, snapshot(trainer.method))
    assert math.isfinite(trainer.step(timeline.at(3))["loss"])


def run_out_of_memory(monkeypatch, until):
    backward = Trainer.backward

    def limited(self, batch, clock):
        losses = backward(self, batch, clock)
        if not until(self):
            raise torch.OutOfMemoryError
        return losses

    monkeypatch.setattr(Trainer, "backward", limited)


def test_lack_of_memory_frees_the_images_then_splits_the_batch(monkeypatch, capsys):
    def losses():
        trainer, timeline = make_trainer("dino", CENTRING, backbone=VIT)
        trainer.feed.make_resident(math.inf)
        return [trainer.step(timeline.at(step))["loss"] for step in range(4)]

    whole = losses()
    run_out_of_memory(monkeypatch, until=lambda trainer: trainer.config.accumulate >= 4)
    assert losses() == pytest.approx(whole, rel=1e-4)
    said = capsys.readouterr().err
    assert "stay on the host" in said and "4 micro-batches" in said


def test_a_batch_that_cannot_be_split_is_not(monkeypatch):
    trainer, timeline = make_trainer("simclr")
    run_out_of_memory(monkeypatch, until=lambda trainer: trainer.config.accumulate > 1)
    with pytest.raises(FewsightError, match="smaller --batch-size"):
        trainer.step(timeline.at(0))


@pytest.mark.sweep
def test_a_failing_compiler_is_dropped_with_a_notice(monkeypatch, capsys):
    def broken(*_, **__):
        raise TorchDynamoException("no compiler")

    monkeypatch.setattr(compiling.torch, "compile", broken)
    assert curve("multi-crop", {"speed.compile": "graphs"}) == stored("multi-crop")
    assert "speed.compile is now off" in capsys.readouterr().err


@needs_cuda
@pytest.mark.parametrize("compilation", ["on", "graphs"])
@pytest.mark.parametrize(("case", "micro_batches"), [("multi-crop", 1), ("simclr", 1), ("mae", 2)])
def test_compiling_keeps_the_curve(case, micro_batches, compilation, capsys):
    settings = {"speed.compile": compilation, "optim.accumulate": micro_batches}
    assert curve(case, settings, "cuda") == stored(case, TOLERANCE["cuda"])
    assert "Compiling failed" not in capsys.readouterr().err


@needs_cuda
def test_a_run_begun_on_a_gpu_resumes_on_a_cpu(tmp_path):
    training = make_training("dino")
    replace(training, device=torch.device("cuda")).run(tmp_path, lambda: 0)
    assert training.run(tmp_path, lambda: 0)[2].done == 6


@needs_cuda
def test_the_commands_agree_with_the_cpu(class_folders, tmp_path):
    fewsight.pretrain(class_folders, tmp_path / "run", budget="10steps", device="cuda")
    on_gpu, on_cpu = (
        fewsight.embed(class_folders, tmp_path / "run", device=d).features for d in ("cuda", "cpu")
    )
    np.testing.assert_allclose(on_gpu, on_cpu, atol=0.02 * np.abs(on_cpu).max())
    scores = fewsight.evaluate(
        class_folders, [tmp_path / "run"], protocol=["linear-sgd", "attentive"], device="cuda"
    )
    assert all(0 <= row.low <= row.value <= row.high <= 1 for row in scores.results)
