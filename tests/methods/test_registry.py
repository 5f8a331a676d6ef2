"""What has to hold for every method."""

import json
import runpy
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from fewsight.core.errors import FewsightError
from fewsight.core.recipe_files import built_in_recipes, read_recipe
from fewsight.encoders.training_files import RawForm
from fewsight.methods.registry import METHODS, method_names
from fewsight.nn.build import build_backbone
from fewsight.predictor.export.snippet import snippet_for, write_settings
from fewsight.predictor.export.timm import export_timm
from fewsight.training.defaults import DataFacts
from fewsight.training.measuring import counted_flops
from fewsight.training.recipe import UserSettings
from fewsight.training.resolving import resolve
from fewsight.training.step import Trainer
from tests.tiny import CONV, VIT, assert_same_tensors, make_images, make_trainer, make_training, snapshot

# One method stands for all that take the regulariser.
_FURTHER = {name for name in method_names() if "+" in name} - {"dino+sgc"}
every_method = pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.sweep] if name in _FURTHER else []) for name in method_names()],
)
CPU = torch.device("cpu")
ACCELERATORS = [
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")),
    pytest.param("mps", marks=pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs MPS")),
]


@every_method
@pytest.mark.parametrize("bands", [3, *(pytest.param(bands, marks=pytest.mark.sweep) for bands in (1, 13))])
def test_trains_and_exports(name, bands, tmp_path):
    images = make_images(bands=bands)
    training = make_training(name, images=images, backbone=VIT if bands == 3 else None)
    trainer, _, state = training.run(tmp_path, lambda: 0)
    assert (state.done, state.skipped) == (6, [])
    trained = training.trained_encoder(trainer.method.encoder())
    features = trained.embed(images)
    start = training.start_encoder().embed(images)
    assert np.isfinite(features).all() and np.abs(features - start).max() > 1e-3
    loading = export_timm(trained, tmp_path / "timm")
    write_settings(tmp_path / "timm", trained.preprocessing, RawForm.of(images))
    (tmp_path / "timm" / "load.py").write_text(snippet_for(trained.preprocessing, loading, None))
    exported = runpy.run_path(str(tmp_path / "timm" / "load.py"))["embed"](
        [images.read(row) for row in range(5)]
    )
    np.testing.assert_allclose(exported, features[:5], atol=1e-4)


@every_method
@pytest.mark.first_case
def test_a_crash_then_the_same_request_ends_bit_identical(name, tmp_path, monkeypatch):
    settings = {"speed.checkpoint_seconds": 0} | ({"backbone.drop_path": 0.2} if name == "ibot" else {})
    make_training(name, settings).run(tmp_path / "whole", lambda: 0)
    step = Trainer.step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "step", lambda self, clock: step(self, clock) if clock.step < 3 else 1 / 0)
        make_training(name, settings).run(tmp_path / "broken", lambda: 0)
    taken = []
    monkeypatch.setattr(Trainer, "step", lambda self, clock: taken.append(clock.step) or step(self, clock))
    make_training(name, settings).run(tmp_path / "broken", lambda: 0)
    assert taken == [3, 4, 5]
    assert_same_tensors(
        *(load_file(tmp_path / run / "checkpoint.safetensors") for run in ("whole", "broken"))
    )


@every_method
def test_a_step_that_is_not_finite_changes_nothing(name, monkeypatch):
    trainer, timeline = make_trainer(name)
    trainer.step(timeline.at(0))
    before = snapshot(trainer.method)
    moments = [slot.clone() for slots in trainer.optimiser.state.values() for slot in slots.values()]
    poisoned = trainer.feed.batch(trainer.method, 1)
    poisoned.views[0][0] = torch.nan
    with monkeypatch.context() as patch:
        patch.setattr(trainer.feed, "batch", lambda *_: poisoned)
        assert trainer.step(timeline.at(1)) is None
    assert_same_tensors(snapshot(trainer.method), before)
    assert all(
        map(
            torch.equal,
            moments,
            (slot for slots in trainer.optimiser.state.values() for slot in slots.values()),
        )
    )
    assert trainer.step(timeline.at(2)) is not None


@every_method
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_identical_images_give_finite_steps(name, precision):
    settings = {"optim.precision": precision} | ({"ibot.koleo": 0.1} if "ibot" in name else {})
    trainer, timeline = make_trainer(name, settings, images=make_images(identical=True), backbone=VIT)
    assert all(trainer.step(timeline.at(step)) is not None for step in range(2))


@every_method
@pytest.mark.first_case
def test_steps_epochs_and_images_give_the_same_schedules(name, tmp_path):
    logs = []
    for budget in ("4steps", "2epochs", "24images"):
        make_training(name, {"optim.weight_decay_end": 0.4}, budget=budget).run(tmp_path / budget, lambda: 0)
        lines = (tmp_path / budget / "metrics.jsonl").read_text().splitlines()
        logs.append([json.loads(line) | {"seconds": 0} for line in lines])
    assert logs[0] == logs[1] == logs[2] and len(logs[0]) == 4
    last = logs[0][-1]
    assert (last["lr"], last["weight_decay"], last.get("momentum", 1)) == pytest.approx((1e-6, 0.4, 1))


@every_method
def test_too_large_a_batch_too_long_a_warm_up_and_one_step_are_adjusted(name, tmp_path, capsys):
    training = make_training(name, {"optim.batch_size": 64, "optim.warmup": "10epochs"}, budget="1steps")
    trainer, recipe, state = training.run(tmp_path, lambda: 0)
    notices = capsys.readouterr().err
    assert "cut from 64 to 12" in notices and "does not fit a run of 1 steps" in notices
    moved = zip(
        trainer.method.student.parameters(), training.starting_backbone(recipe).parameters(), strict=True
    )
    assert state.done == 1 and any(not torch.equal(*pair) for pair in moved)


@every_method
def test_accumulation_is_exact_or_refused(name):
    base = name.partition("+")[0]
    uncoupled = (
        {f"{base}.balance": "centring", f"{base}.head_batch_norm": False} if base in ("dino", "ibot") else {}
    )
    if base in ("simclr", "byol", "barlow", "self-training"):
        with pytest.raises(FewsightError, match="ties the images of a batch together"):
            make_trainer(name, {"optim.accumulate": 4}, backbone=VIT)
        return
    states = []
    for pieces in (1, 4):
        trainer, timeline = make_trainer(name, uncoupled | {"optim.accumulate": pieces}, backbone=VIT)
        trainer.backward(trainer.feed.batch(trainer.method, 0), timeline.at(0))
        trainer.method.after_step(timeline.at(0))
        gradients = {key: parameter.grad for key, parameter in trainer.method.named_parameters()}
        states.append(gradients | dict(trainer.method.named_buffers()))
    torch.testing.assert_close(*states, atol=1e-3, rtol=1e-3)


@every_method
@pytest.mark.parametrize("kind", ["vit", "conv"])
def test_analytic_flops_are_within_five_percent_of_pytorchs_count(name, kind):
    base = name.partition("+")[0]
    if kind == "conv" and METHODS[base].needs_vit:
        with pytest.raises(FewsightError, match="cannot train a convolutional backbone: it "):
            make_trainer(name, {"backbone.kind": "conv"}, backbone=CONV)
        return
    settings = {"optim.batch_size": 48} | ({"views.local_crops": 2} if base in ("dino", "ibot") else {})
    trainer, _ = make_trainer(name, settings, backbone=VIT if kind == "vit" else CONV, images=make_images(48))
    assert 2 * trainer.method.macs() == pytest.approx(counted_flops(trainer), rel=0.05)


@every_method
@pytest.mark.parametrize("device", ACCELERATORS)
def test_an_accelerator_gives_the_cpus_loss(name, device):
    training = make_training(name, {"optim.precision": "fp32"})
    losses = []
    for where in (CPU, torch.device(device)):
        placed = replace(training, device=where)
        trainer = placed.trainer(recipe := placed.recipe)
        trainer.prepare()
        losses.append([trainer.step(recipe.timeline(12).at(step))["loss"] for step in range(2)])
    assert losses[1] == pytest.approx(losses[0], rel=0.05)


@pytest.mark.parametrize("recipe", built_in_recipes())
def test_published_recipes_resolve_to_what_they_say(recipe):
    resolved = resolve(UserSettings.read(recipe=recipe), DataFacts(10**6, 400, 3, is_framed=True), CPU)
    dumped = json.loads(resolved.model_dump_json())
    for key, value in read_recipe(recipe).items():
        table, _, leaf = key.rpartition(".")
        assert (dumped[table] if table else dumped)[leaf] == value


def test_every_published_method_has_its_recipe():
    published = {*METHODS, "dino+sgc"} - {"semi-supervised", "self-training"}
    assert {read_recipe(recipe)["method"] for recipe in built_in_recipes()} >= published


def test_the_multi_crop_recipe_is_the_papers_table_1():
    recipe = resolve(
        UserSettings.read(recipe="dino-tiny-imagenet"), DataFacts(100_000, 64, 3, is_framed=True), CPU
    )
    method = recipe.build_method(build_backbone(recipe.backbone, 3, 0), 0, 0)
    shapes = [tuple(p.shape) for p in method.criterion.head.parameters() if p.ndim == 2 and p.requires_grad]
    assert shapes == [(2048, 192), (2048, 2048), (256, 2048), (4096, 256)]
    assert [(v.crop_size, v.output_size, v.area) for v in method.views] == [(64, 64, (0.4, 1))] * 2 + [
        (32, 64, (0.05, 0.4))
    ] * 6
    timeline = recipe.timeline(100_000)
    assert (timeline.steps, recipe.optim.lr_at(timeline.at(3900))) == (78_000, 5e-4)


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("mae+sgc", {}, "two full views"),
        ("supervised+sgc", {}, "two full views"),
        ("dinno", {}, "Did you mean 'dino'"),
        ("simclr", {"views.local_crops": 2}, "no use for local crops"),
        ("dino", {"sgc.beta": 1}, r"--method dino\+sgc"),
        ("dino", {"optim.accumulate": 2}, "Sinkhorn ties"),
        ("dino+sgc", {"backbone.stages": [[8, 1]] * 4}, "at least 2×2"),
        ("xtra", {"xtra.block": 3}, "must divide the 4 patches"),
        ("xtra", {"xtra.block": 4}, "none is left to predict"),
        ("aim", {"backbone.pool": "cls"}, "needs backbone.pool = mean"),
        ("mae", {"backbone.patch": 16}, "at least 2×2"),
        ("mae", {"backbone.patch": 5}, "multiple of patch"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(name, settings, reason):
    with pytest.raises(FewsightError, match=reason):
        _ = make_training(name, settings).recipe


@pytest.mark.parametrize("method", [*METHODS.built_in, "dino+sgc"])
def test_no_built_in_method_draws_from_the_global_generator(method):
    """Such a draw would follow no seed, because built-in methods are seeded privately."""
    before = torch.get_rng_state()
    trainer, timeline = make_trainer(method, {"backbone.drop_path": 0.5}, backbone=VIT)
    trainer.step(timeline.at(0))
    assert torch.equal(torch.get_rng_state(), before)
