"""What every target on pooled features must do. A new one adds its example to ``LABELS``."""

import json

import numpy as np
import pytest
import torch

from fewsight import FewsightError
from fewsight.evaluation.held_out import cross_validate
from fewsight.evaluation.rows import Scored, result_rows
from fewsight.evaluation.scorer import PROTOCOLS
from fewsight.heads.base import LabelledFeatures
from fewsight.heads.registry import HEADS, head_from_arrays, head_of_layer, make_head
from fewsight.targets.registry import TARGETS, target_from_json

LEVELS = np.arange(45) % 3
LABELS = {
    "classification": np.take(["low", "middle", "high"], LEVELS).tolist(),
    "ordinal": np.take(["1", "2", "10"], LEVELS).tolist(),
    "regression": [str(3.0**level + row / 100) for row, level in enumerate(LEVELS)],
    "multilabel": [*np.take(["(none)", "dent", "dent;rust"], LEVELS[:-1]).tolist(), "?dent;rust"],
}
POOLED = [kind for kind, target in TARGETS.items() if not target.reads_patches]
OWN_HEADS = [
    (kind, head) for kind in POOLED[1:] for head in {TARGETS[kind].head: 0, TARGETS[kind].fused_head: 0}
]


def planted(kind, seed=0):
    target = TARGETS[kind].of(LABELS[kind])
    features = np.random.default_rng(seed).normal(size=(45, 3)) + 5 * np.eye(3)[LEVELS]
    return target, LabelledFeatures(
        features.astype(np.float32), target.encode(LABELS[kind]), np.arange(45) // 2
    )


@pytest.mark.parametrize("kind", POOLED)
def test_it_encodes_its_labels_and_is_stored_as_json(kind):
    labels = [*LABELS[kind], None]
    target = TARGETS[kind].of(labels)
    y = target.encode(labels)
    assert target.is_known(y).tolist() == [True] * 45 + [False]
    assert target.strata(y[:-1]).min() == 0
    read = target_from_json(json.loads(json.dumps(target.to_json())))
    np.testing.assert_array_equal(read.encode(labels), y)


@pytest.mark.parametrize("kind", POOLED)
def test_the_heads_and_protocols_that_it_names_exist(kind):
    target = TARGETS[kind].of(LABELS[kind])
    assert {target.head, target.fused_head, target.semi_supervised_head, *target.comparison_heads} <= {
        *HEADS,
        None,
    }
    assert set(target.default_protocols) <= set(target.protocols) <= {*PROTOCOLS, *HEADS}


@pytest.mark.parametrize("kind", POOLED)
def test_its_head_finds_a_planted_signal_and_none_in_noise(kind):
    target = TARGETS[kind].of(LABELS[kind])
    noise = np.random.default_rng(0).normal(size=(45, 3))

    def held_out(features):
        data = LabelledFeatures(features, target.encode(LABELS[kind]), np.arange(45))
        return cross_validate(make_head(target.head), data, target, seed=0)

    signal = held_out(noise + 5 * np.eye(3)[LEVELS])
    nothing = held_out(noise)
    assert signal.losses.shape == (45,)
    assert signal.loss < nothing.loss
    assert result_rows(Scored("signal", target.head, "data", signal))[0].beats_baseline
    assert not result_rows(Scored("noise", target.head, "data", nothing))[0].beats_baseline
    columns = json.loads(json.dumps(target.decide(signal.scores, signal.calibration)))
    assert {len(column) for column in columns.values()} == {45}


def test_a_target_of_an_unknown_kind_is_named():
    with pytest.raises(FewsightError, match="kind 'smell'"):
        target_from_json({"kind": "smell"})


@pytest.mark.parametrize(("kind", "head"), OWN_HEADS)
def test_its_head_scores_alike_as_arrays_and_as_a_network_and_decides_alike_as_a_graph(kind, head):
    target, train = planted(kind)
    fitted = make_head(head).fit(train, target, seed=0)
    features = planted(kind, seed=1)[1].features
    scores = fitted.scores(features)
    np.testing.assert_allclose(head_from_arrays(head, fitted.arrays()).scores(features), scores, atol=1e-6)
    by_network = fitted.as_module()(torch.from_numpy(features)).detach()
    np.testing.assert_allclose(by_network, scores, atol=1e-3)

    calibration = json.loads(json.dumps(cross_validate(make_head(head), train, target, seed=0).calibration))
    outputs = {name: value.numpy() for name, value in target.graph_outputs(by_network, calibration).items()}
    columns = target.decide(scores, calibration)
    if "probabilities" in outputs:
        np.testing.assert_allclose(
            outputs["probabilities"], target.probabilities(scores, calibration), atol=1e-3
        )
        given = outputs["label"] if outputs["label"].ndim == 2 else np.eye(3)[outputs["label"]] > 0
        assert [";".join(np.array(target.names)[row]) for row in given] == columns["label"]
    else:
        np.testing.assert_allclose(list(outputs.values()), list(columns.values()), atol=1e-3)


@pytest.mark.parametrize("kind", POOLED)
def test_a_layer_that_is_trained_by_its_loss_becomes_a_head_that_has_learned(kind):
    target, train = planted(kind)
    layer = torch.nn.Linear(3, target.outputs)
    optimiser = torch.optim.Adam(layer.parameters(), lr=0.05)
    labels = torch.from_numpy(target.training_labels(train.y))
    for _ in range(150):
        optimiser.zero_grad()
        target.training_loss(layer(torch.from_numpy(train.features)), labels, 0.0).backward()
        optimiser.step()
    head = head_of_layer(layer.weight.detach().numpy(), layer.bias.detach().numpy(), target)
    metric = target.metrics[0]
    value = metric.value(metric.records(head.scores(train.features), train.y))
    assert value > 0.85 if metric.higher_is_better else value < 0.3 * metric.baseline(train.y)


@pytest.mark.parametrize(("kind", "head"), OWN_HEADS)
@pytest.mark.parametrize("rows", [[0], [0, 1], [0, 3, 6], range(45)], ids=["one", "a group", "alike", "all"])
def test_its_head_gives_finite_scores_with_nothing_to_go_by(kind, head, rows):
    target, train = planted(kind)
    train = train.subset(np.array(rows))
    if len(train) == 45:
        train = LabelledFeatures(np.ones_like(train.features), train.y, train.groups)
    assert np.isfinite(make_head(head).fit(train, target, seed=0).scores(np.ones((2, 3), np.float32))).all()
