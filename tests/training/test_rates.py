import pytest
import torch

from fewsight.nn.ops.matmul import linear
from fewsight.training.muon import orthogonalised
from fewsight.training.pacing import seconds_per_step
from tests.tiny import CONV, VIT, assert_same_value_and_gradients, make_trainer, snapshot


def moved(trainer, clock):
    before = snapshot(trainer.method)
    trainer.step(clock)
    return {name for name, now in snapshot(trainer.method).items() if not torch.equal(now, before[name])}


@pytest.mark.parametrize("backbone", [VIT, CONV])
def test_a_frozen_backbone_keeps_weights_and_statistics_while_the_heads_learn(backbone):
    trainer, timeline = make_trainer("simclr", {"optim.freeze_backbone": "2steps"}, backbone=backbone)
    parts = [{name.partition(".")[0] for name in moved(trainer, timeline.at(step))} for step in (1, 2)]
    assert parts == [{"criterion"}, {"criterion", "student"}]


def test_only_the_last_blocks_train():
    trainer, timeline = make_trainer("supervised", {"optim.train_blocks": 1}, backbone=VIT)
    changed = moved(trainer, timeline.at(1))
    assert {"head.weight", "student.norm.weight", "student.blocks.1.mlp.fc1.weight"} <= changed
    assert not [name for name in changed if "blocks.0" in name or "embed" in name]


def test_rates_fall_towards_the_input():
    settings = {"optim.backbone_lr_scale": 0.1, "optim.layer_decay": 0.5, "optim.input_lr_scale": 0.7}
    trainer, timeline = make_trainer("supervised", settings, backbone=VIT)
    peak = trainer.step(timeline.at(1))["lr"]
    rates = {p: group["lr"] / peak for group in trainer.optimiser.param_groups for p in group["params"]}
    net = trainer.method.student
    chain = (trainer.method.head, net.blocks[1].mlp.fc1, net.blocks[0].attn.qkv, net.patch_embed.proj)
    assert [rates[layer.weight] for layer in chain] + [rates[net.pos_embed]] == pytest.approx(
        [1, 0.1, 0.05, 0.7, 0.025]
    )


@pytest.mark.parametrize("shape", [(8, 40), (40, 8)])
def test_orthogonalising_keeps_the_singular_vectors(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    core = left.T @ orthogonalised(matrix) @ right.T
    assert (core - core.diag().diag()).abs().max() < 1e-4 and (core.diag() - 1).abs().max() < 0.35


def test_muon_takes_the_inner_filters_and_adamw_the_rest():
    trainer, timeline = make_trainer("supervised", {"optim.name": "muon", "optim.weight_decay": 0.0})
    net = trainer.method.student.net
    inner, before = net.blocks[0][0].conv.weight, net.blocks[0][0].conv.weight.detach().clone()
    rate = 3.3 * trainer.step(timeline.at(1))["lr"]
    assert torch.linalg.matrix_norm((inner - before).flatten(1), 2).item() == pytest.approx(rate, rel=0.3)
    state = trainer.optimiser.state
    assert set(state[inner]) == {"momentum"} and "exp_avg_sq" in state[net.conv_stem.weight]


def test_the_convolution_path_is_a_linear_map(monkeypatch):
    monkeypatch.setattr("fewsight.nn.ops.matmul._ONEDNN_IS_FASTER", True)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((30, 10, 8), (5, 8), (5,))]
    ours, theirs = (each(*inputs).sin().mean() for each in (linear, torch.nn.functional.linear))
    assert_same_value_and_gradients(ours, theirs, inputs)


def test_steps_are_timed_with_the_backbone_learning():
    trainer, _ = make_trainer("supervised", {"optim.freeze_backbone": "10%"})
    seconds_per_step(trainer, 1e-9)
    assert all(parameter.grad is not None for parameter in trainer.method.student.layers()[0])
