"""The graphs for ONNX Runtime, against PyTorch and against plain integer arithmetic."""

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from onnx import helper

from fewsight.encoders.runtime.graphs import RUNTIME_OPSET, NoGraphError, batched_int8_graph, network_graph
from fewsight.encoders.runtime.network import RuntimeNetwork
from fewsight.encoders.runtime.quantisation import int8_linear, outliers, quantised
from fewsight.encoders.runtime.symbols import Recording, Symbol
from fewsight.nn.backbone import BackboneConfig
from fewsight.nn.build import build_backbone
from fewsight.nn.whitening import fit_whitening

VIT = {"size": 16, "patch": 4, "width": 32, "depth": 2, "heads": 2}
sweep = pytest.mark.sweep


def backbone_and_images(settings, bands=3):
    backbone = build_backbone(BackboneConfig(**settings), bands, seed=0).eval()
    generator = torch.Generator().manual_seed(0)
    for name, tensor in backbone.state_dict().items():
        if tensor.is_floating_point():
            noise = torch.randn(tensor.shape, generator=generator)
            tensor += 0.2 * noise.abs() if name.endswith("running_var") else 0.05 * noise
    return backbone, torch.randn(5, bands, settings["size"], settings["size"], generator=generator)


def through_the_runtime(backbone, images, whitening=None, in_int8=False):
    graph = network_graph(backbone, whitening, in_int8)
    return RuntimeNetwork(graph.SerializeToString()).features(images.numpy(), threads=1)


@pytest.mark.parametrize(
    "settings",
    [
        VIT | {"registers": 2, "layer_scale": 0.5},
        VIT | {"pool": "mean"},
        VIT | {"pool": "mean", "cls_token": False, "positions": "sincos"},
        {"kind": "conv", "size": 17, "stages": [[8, 2], [16, 2]]},
        pytest.param({"kind": "timm", "name": "resnet18", "size": 32}, marks=sweep),
        pytest.param({"kind": "timm", "name": "resnet26", "size": 32}, marks=sweep),
    ],
    ids=str,
)
@torch.no_grad()
def test_a_float_graph_gives_pytorchs_features(settings):
    backbone, images = backbone_and_images(settings, bands=4)
    whitening = fit_whitening(np.random.default_rng(0).normal(size=(50, backbone.width)), 1.0)
    expected = whitening(backbone.pooled(images)).numpy()
    found = through_the_runtime(backbone, images, whitening)
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())
    expected = backbone.multilayer(images).numpy()
    np.testing.assert_allclose(
        through_the_runtime(backbone, images), expected, atol=1e-4 * np.abs(expected).max()
    )


@pytest.mark.parametrize(
    "settings",
    [
        VIT | {"pool": "mean", "cls_token": False, "causal_block": 2},
        pytest.param({"kind": "timm", "name": "seresnet18", "size": 32}, marks=sweep),
        pytest.param({"kind": "timm", "name": "test_efficientnet", "size": 32}, marks=sweep),
    ],
    ids=str,
)
def test_a_backbone_with_other_layers_gets_no_graph(settings):
    with pytest.raises(NoGraphError):
        network_graph(build_backbone(BackboneConfig(**settings), 3, seed=0), None, in_int8=False)


@torch.no_grad()
def test_int8_is_close_despite_outliers_and_the_same_in_any_batch():
    backbone, images = backbone_and_images(VIT)
    block = backbone.blocks[0]
    block.mlp.fc1.bias[3] = 300
    block.mlp.fc2.weight[:, 3] /= 300
    block.norm1.weight[5] *= 100
    block.attn.qkv.weight[:, 5] /= 100
    exact = backbone.multilayer(images).numpy()
    rough = through_the_runtime(backbone, images, in_int8=True)
    assert 0 < np.linalg.norm(rough - exact) < 0.1 * np.linalg.norm(exact - exact.mean(axis=0))
    session = onnxruntime.InferenceSession(batched_int8_graph(backbone, "x").SerializeToString())
    np.testing.assert_allclose(
        session.run(None, {"x": images.numpy()})[0], rough[:, : backbone.width], atol=1e-5
    )


@given(
    arrays(np.float32, st.tuples(st.integers(1, 4), st.integers(1, 9)), elements=st.floats(-4, 4, width=16))
)
def test_weights_are_rounded_to_the_nearest_level_and_no_pair_can_saturate(weight):
    levels, scales = quantised(weight)
    assert (np.abs(levels * scales[:, None] - weight) <= 0.5001 * scales[:, None]).all()
    for row in levels.tolist():
        for start in range(0, len(row), 2):
            pair = row[start : start + 2]
            assert 255 * sum(max(each, 0) for each in pair) < 2**15
            assert 255 * sum(min(each, 0) for each in pair) >= -(2**15)


@pytest.mark.parametrize("rows", [1, 40])
def test_the_largest_activations_give_the_exact_integer_sum_on_this_processor(rows):
    rng = np.random.default_rng(0)
    weight = rng.choice([-1.0, 0.0, 1.0], size=(24, 64)).astype(np.float32)
    x = rng.choice([0.0, 255.0], p=[0.1, 0.9], size=(rows, 64)).astype(np.float32)
    symbol = Symbol(Recording("test"), "x", np.dtype(np.float32))
    result = int8_linear(symbol, weight, np.ones(24))
    graph = helper.make_graph(
        symbol.recording.nodes, "test", [symbol.declared(None)], [result.declared(None)]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18), RUNTIME_OPSET], ir_version=9)
    (found,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    levels, scales = quantised(weight)
    np.testing.assert_allclose(found, x.astype(int) @ levels.T.astype(int) * scales + 1, rtol=1e-5, atol=1e-3)


def test_only_a_few_inputs_that_stand_out_are_outliers():
    largest = np.ones(400)
    weight = np.ones((3, 400))
    largest[7] = weight[0, 9] = 30
    assert np.flatnonzero(outliers(largest, weight)).tolist() == [7, 9]
    largest[:40] = 30
    assert np.flatnonzero(outliers(largest, weight)).tolist() == [9]
