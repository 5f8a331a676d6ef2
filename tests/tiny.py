"""The smallest settings that still go through every part of training."""

import numpy as np
import torch

from fewsight.data.loading import load_images
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.encoders.network import untrained_encoder
from fewsight.methods.registry import parse_method
from fewsight.nn.backbone import BackboneConfig
from fewsight.targets.classes import Classes
from fewsight.training.batches import BatchFeed
from fewsight.training.recipe import UserSettings
from fewsight.training.setup import set_up_training
from tests.pictures import striped

VIT = {"backbone.size": 16, "backbone.patch": 4, "backbone.width": 16, "backbone.depth": 2}
CONV = {"backbone.size": 16, "backbone.stages": [[8, 1], [16, 1]]}
_DINO = {"prototypes": 32, "hidden": [32], "bottleneck": 16}
_DECODER = {"decoder_width": 16, "decoder_heads": 2}
HEADS = {
    "dino": _DINO,
    "ibot": _DINO,
    "simclr": {"hidden": [32], "outputs": 16},
    "byol": {"hidden": 32, "outputs": 16},
    "barlow": {"hidden": [32], "outputs": 16},
    "mae": _DECODER,
    "beit": {"codes": 8},
    "aim": {"head_width": 16},
    "xtra": _DECODER | {"block": 2, "bridge_hidden": 16, "head_hidden": 16},
    "supervised": {},
    "distil": {"teacher_width": [24, 24]},
    "semi-supervised": {"teacher_width": [24, 24]},
    "self-training": {"teacher_width": [24, 24], "hidden": [32], "outputs": 16},
}
TEACHER = BackboneConfig(size=24, patch=8, width=24, depth=1)
CLASSES = ["a", "b", "c"]


def settings_for(method, backbone=None):
    kind = parse_method(method)[0]
    head = {f"{kind.name}.{key}": value for key, value in HEADS[kind.name].items()}
    return (
        (backbone or (VIT if kind.needs_vit else CONV))
        | head
        | {"optim.batch_size": 6, "optim.precision": "fp32"}
    )


def flags(settings):
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}".lower())]


def make_images(count=12, bands=3, identical=False):
    rng = np.random.default_rng(0)
    pixels = np.stack([striped(rng, index % 3, 16, bands) for index in range(count)])
    if identical:
        pixels[:] = 128
    return load_images((pixels, [CLASSES[index % 3] for index in range(count)]))


def make_training(method, settings=None, *, backbone=None, images=None, budget="6steps", device="cpu"):
    request = UserSettings.read(
        method, budget=budget, overrides=settings_for(method, backbone) | (settings or {})
    )
    images, device, teacher = images or make_images(), torch.device(device), None
    if parse_method(method)[0].needs_teacher:
        teacher = untrained_encoder("teacher", TEACHER, PixelScaling.fit(images), 7, device)
    return set_up_training(request, images, Classes(tuple(CLASSES)), seed=0, device=device, teacher=teacher)


def make_trainer(method, settings=None, **options):
    """A prepared trainer and its timeline."""
    training = make_training(method, settings, **options)
    trainer = training.trainer()
    trainer.prepare()
    return trainer, training.recipe.timeline(len(training.images))


def poison(monkeypatch, steps):
    real = BatchFeed.batch

    def batch(self, method, step, *part):
        made = real(self, method, step, *part)
        made.views[0] *= torch.nan if step in steps else 1
        return made

    monkeypatch.setattr(BatchFeed, "batch", batch)


def snapshot(module):
    return {name: tensor.clone() for name, tensor in (*module.named_parameters(), *module.named_buffers())}


def assert_same_tensors(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not torch.equal(ours[name], theirs[name])] == []


def assert_same_value_and_gradients(ours, theirs, inputs, tolerance=1e-5):
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)
    inputs = [tensor for tensor in inputs if tensor.requires_grad]
    gradients = [
        torch.autograd.grad(loss, inputs, retain_graph=True, allow_unused=True) for loss in (ours, theirs)
    ]
    assert any(gradient is not None and gradient.abs().max() > 10 * tolerance for gradient in gradients[0])
    torch.testing.assert_close(*gradients, atol=tolerance, rtol=tolerance)
