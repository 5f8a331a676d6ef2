import json
import signal
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from fewsight.core.errors import FewsightError
from fewsight.core.recipe_files import read_recipe
from fewsight.training import loop, pacing
from fewsight.training.optimiser import OptimConfig, build_optimiser, clip_gradients
from fewsight.training.recipe import UserSettings
from fewsight.training.setup import set_up_training
from fewsight.training.step import Trainer
from tests.tiny import VIT, assert_same_tensors, make_trainer, make_training, poison

CENTRING = {"dino.balance": "centring", "dino.head_batch_norm": False}


def weights(folder):
    return load_file(folder / "checkpoint.safetensors")


def logged_steps(folder):
    return [json.loads(line)["step"] for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_a_lone_bad_step_is_skipped_and_reported(tmp_path, monkeypatch, capsys):
    poison(monkeypatch, {2})
    make_training("dino").run(tmp_path, lambda: 0)
    assert logged_steps(tmp_path) == [1, 2, 4, 5, 6]
    assert "1 of 6 steps had a loss or gradient that was not finite" in capsys.readouterr().err


def test_repeated_bad_steps_stop_the_run_and_keep_the_last_good_checkpoint(tmp_path, monkeypatch):
    poison(monkeypatch, range(3, 20))
    with pytest.raises(FewsightError, match="not finite at step 8, 5 times in a row"):
        make_training("dino", {"speed.checkpoint_seconds": 0}, budget="20steps").run(tmp_path, lambda: 0)
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path).values())
    assert {tensor.item() for name, tensor in weights(tmp_path).items() if name.endswith("/step")} == {3}


@pytest.mark.parametrize(
    ("asked", "seconds_to_save", "expected"),
    [(None, 0.1, [3, 6, 9, 12]), (None, 0.9, [3, 9, 12]), (30, 0.9, [4, 8, 12])],
)
def test_slow_checkpoints_are_rarer_unless_their_gap_is_set(
    asked, seconds_to_save, expected, tmp_path, monkeypatch
):
    (trainer, timeline), now, saved = make_trainer("mae", budget="12steps"), [0.0], []
    step = trainer.step

    def slow_step(clock):
        now[0] += 10.5
        return step(clock)

    def slow_save(folder, state):
        now[0] += seconds_to_save
        saved.append(state.done)

    monkeypatch.setattr(trainer, "step", slow_step)
    monkeypatch.setattr(trainer, "save_checkpoint", slow_save)
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: now[0]))
    loop.train(trainer, timeline, tmp_path, loop.SpeedConfig(checkpoint_seconds=asked))
    assert saved == expected


def test_a_run_of_only_bad_steps_is_no_success(tmp_path, monkeypatch):
    poison(monkeypatch, range(2))
    with pytest.raises(FewsightError, match="not finite"):
        make_training("dino", budget="2steps").run(tmp_path, lambda: 0)


def test_a_huge_rate_in_low_precision_stops_with_the_cause(tmp_path):
    settings = {"optim.lr": 1e30, "optim.precision": "bf16", "speed.checkpoint_seconds": 0}
    with pytest.raises(FewsightError, match=r"not finite.*lower optim\.lr"):
        make_training("dino", settings, budget="20steps", backbone=VIT).run(tmp_path, lambda: 0)
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path).values())


def test_a_uniform_teacher_is_named_early(tmp_path):
    training = make_training("dino", CENTRING | {"dino.teacher_temperature": 50}, budget="60steps")
    (collapse,) = training.run(tmp_path, lambda: 0)[2].collapses
    assert (
        collapse.startswith("Collapse at step 20")
        and "uniform" in collapse
        and "dino.teacher_temperature" in collapse
    )


def test_a_teacher_on_one_prototype_is_named_early(tmp_path):
    trainer, timeline = make_trainer("dino", CENTRING | {"dino.centre_momentum": 1}, budget="60steps")
    trainer.method.criterion.targets.centre[3] = -5
    (collapse,) = loop.train(trainer, timeline, tmp_path, loop.SpeedConfig()).collapses
    assert (
        collapse.startswith("Collapse at step 20")
        and "one prototype" in collapse
        and "dino.balance" in collapse
    )


def test_a_healthy_run_names_no_collapse(tmp_path):
    assert make_training("dino", budget="40steps").run(tmp_path, lambda: 0)[2].collapses == []


def test_ctrl_c_finishes_the_step_saves_and_carries_on(tmp_path, monkeypatch):
    make_training("dino").run(tmp_path / "whole", lambda: 0)
    step, handler = Trainer.step, signal.signal(signal.SIGINT, signal.default_int_handler)

    def interrupted(self, clock):
        if clock.step == 2:
            signal.raise_signal(signal.SIGINT)
        return step(self, clock)

    monkeypatch.setattr(Trainer, "step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        make_training("dino").run(tmp_path / "broken", lambda: 0)
    assert logged_steps(tmp_path / "broken") == [1, 2, 3]
    assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    make_training("dino").run(tmp_path / "broken", lambda: 0)
    assert_same_tensors(weights(tmp_path / "whole"), weights(tmp_path / "broken"))


@pytest.mark.parametrize("later_seconds", [0.5, 1, 3])
@pytest.mark.first_case
def test_a_time_budget_holds_when_the_speed_changes_and_its_recipe_repeats_it(
    tmp_path, monkeypatch, later_seconds
):
    now, step = [0.0], Trainer.step

    def timed(self, clock):
        now[0] += 1 if now[0] < 15 else later_seconds
        return step(self, clock)

    monkeypatch.setattr(Trainer, "step", timed)
    for module in (loop, pacing):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now[0]))
    training = make_training("dino", budget="60s")
    _, recipe, state = training.run(tmp_path / "timed", lambda: 60 - now[0])
    assert now[0] == pytest.approx(60, rel=0.1)
    assert bool(recipe.optim.replanned) == (later_seconds != 1)
    assert read_recipe(tmp_path / "timed" / "recipe.toml")["budget"] == f"{state.steps}steps"
    request = UserSettings.read(recipe=tmp_path / "timed" / "recipe.toml")
    set_up_training(request, training.images, None, seed=0, device=training.device).run(
        tmp_path / "again", lambda: 0
    )
    assert_same_tensors(weights(tmp_path / "timed"), weights(tmp_path / "again"))


def test_every_epoch_shows_each_image_once_in_a_new_order():
    feed = make_trainer("dino")[0].feed
    epochs = [[*feed.rows(2 * epoch), *feed.rows(2 * epoch + 1)] for epoch in (0, 1, 0)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(12))
    assert epochs[2] == epochs[0] != epochs[1]


def test_clipping_is_per_tensor_or_global():
    for kind, expected in (
        ("tensor", [[0.6, 0.8], [0.5]]),
        ("global", [[3 / 25.25**0.5, 4 / 25.25**0.5], [0.5 / 25.25**0.5]]),
    ):
        gradients = [torch.tensor([3.0, 4.0]), torch.tensor([0.5])]
        assert clip_gradients(gradients, OptimConfig(clip=1, clip_kind=kind)) == pytest.approx(25.25**0.5)
        torch.testing.assert_close(gradients, [torch.tensor(values) for values in expected])


def test_lars_scales_matrices_by_their_trust_ratio_and_leaves_biases_alone():
    layer = torch.nn.Linear(3, 2)
    optimiser, weight, bias = (
        build_optimiser(OptimConfig(name="lars"), layer),
        layer.weight.clone(),
        layer.bias.clone(),
    )
    layer.weight.grad, layer.bias.grad = torch.full((2, 3), 5.0), torch.ones(2)
    for group in optimiser.param_groups:
        group["lr"] = 2.0
    optimiser.step()
    torch.testing.assert_close(weight - layer.weight, (2 * 0.001 * weight.norm() / 6**0.5).expand(2, 3))
    torch.testing.assert_close(bias - layer.bias, torch.full((2,), 2.0))


@pytest.mark.parametrize("name", ["sgd", "lars"])
def test_other_optimisers_resume_exactly(name, tmp_path):
    from fewsight.training.checkpoint import TrainingState

    (first, timeline), (second, _) = (make_trainer("simclr", {"optim.name": name}) for _ in range(2))
    first.step(timeline.at(0))
    first.save_checkpoint(tmp_path, TrainingState(6))
    second.load_checkpoint(tmp_path)
    assert first.step(timeline.at(1)) == second.step(timeline.at(1))
    assert_same_tensors(first.method.state_dict(), second.method.state_dict())
