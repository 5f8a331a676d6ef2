"""What every target in ``TARGETS`` must do. A new one adds its example to ``LABELS``."""

import json

import numpy as np
import pytest

from fewsight import FewsightError
from fewsight.evaluation.held_out import cross_validate
from fewsight.evaluation.rows import Scored, result_rows
from fewsight.evaluation.scorer import PROTOCOLS
from fewsight.heads.base import LabelledFeatures
from fewsight.heads.registry import HEADS, make_head
from fewsight.targets.registry import TARGETS, target_from_json

LEVELS = np.arange(45) % 3
LABELS = {"classification": [["low", "middle", "high"][level] for level in LEVELS]}


@pytest.mark.parametrize("kind", TARGETS)
def test_it_encodes_its_labels_and_is_stored_as_json(kind):
    labels = [*LABELS[kind], None]
    assert [name for name, target in TARGETS.items() if target.recognises(labels)] == [kind]
    target = TARGETS[kind].of(labels)
    y = target.encode(labels)
    assert target.is_known(y).tolist() == [True] * 45 + [False]
    assert target.strata(y[:-1]).min() == 0
    read = target_from_json(json.loads(json.dumps(target.to_json())))
    np.testing.assert_array_equal(read.encode(labels), y)


@pytest.mark.parametrize("kind", TARGETS)
def test_the_heads_and_protocols_that_it_names_exist(kind):
    target = TARGETS[kind].of(LABELS[kind])
    assert {target.head, target.semi_supervised_head, *target.comparison_heads} <= {*HEADS, None}
    assert set(target.default_protocols) <= set(target.protocols) <= {*PROTOCOLS, *HEADS}


@pytest.mark.parametrize("kind", TARGETS)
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
