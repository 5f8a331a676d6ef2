"""Thresholds for a minimum recall."""

import numpy as np
import pytest
import torch

from fewsight import FewsightError
from fewsight.targets.classes import Classes
from fewsight.targets.min_recall import by_class_index, offsets_for, parse_min_recall


def scored(rng, count, skill=1.0):
    y = np.arange(count) % 3
    return rng.normal(size=(count, 3)) + skill * np.eye(3)[y], y


def recall(scores, y, offsets, index):
    return ((scores + offsets).argmax(axis=1)[y == index] == index).mean()


@pytest.mark.parametrize("labels", [30, 300])
def test_new_images_are_found_at_the_rate_that_was_asked(labels):
    rng = np.random.default_rng(0)
    new = scored(rng, 3000)
    found = [recall(*new, offsets_for(*scored(rng, labels), {1: 0.9})[0], 1) for _ in range(150)]
    assert np.mean(found) == pytest.approx(0.9, abs=0.02)


def test_a_class_that_is_found_often_enough_is_not_held_back():
    offsets, _ = offsets_for(*scored(np.random.default_rng(0), 300, skill=5), {1: 0.5})
    assert not offsets.any()


def test_two_recalls_hold_together_or_the_later_is_given_up():
    scores, y = scored(np.random.default_rng(0), 600, skill=1.5)
    offsets, given_up = offsets_for(scores, y, {0: 0.8, 2: 0.8})
    assert not given_up and min(recall(scores, y, offsets, index) for index in (0, 2)) >= 0.8
    offsets, given_up = offsets_for(scores, y, {2: 0.98, 0: 0.98})
    assert given_up == [0] and recall(scores, y, offsets, 2) >= 0.98


def test_a_threshold_moves_the_label_and_leaves_the_probabilities():
    target = Classes(["a", "b"])
    scores = np.array([[1.0, 0.0], [3.0, 0.0]])
    calibration = {"inverse_temperature": 1.0, "offsets": [0.0, 2.0]}
    decided = target.decide(scores, calibration)
    assert decided["label"] == ["b", "a"]
    assert decided["probability"] == pytest.approx([1 / (1 + np.e), 1 / (1 + np.e**-3)])
    outputs = target.graph_outputs(torch.tensor(scores), calibration)
    assert outputs["label"].tolist() == [1, 0]
    assert outputs["probabilities"][0, 1] == pytest.approx(decided["probability"][0])


@pytest.mark.parametrize("given", ["a=b=0.9", [" a=b = 90% "], "a=b=0,9", {"a=b": 0.9}, ["A=B=.9"]])
def test_it_is_read_as_people_type_it(given):
    assert by_class_index(parse_min_recall(given), ["x", "a=b"]) == {1: 0.9}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        *((text, "like cracked=0.9") for text in ("x", "=0.9", "x=90", "x=1", "x=0", "x=nan", "x=", 0.9)),
        (["x=0.9", "x=0.8"], "twice"),
        (["x=0.9", "X=0.8"], "twice"),
        ("craked=0.9", "Did you mean 'cracked'"),
    ],
)
def test_a_mistake_is_named(given, message):
    with pytest.raises(FewsightError, match=message):
        by_class_index(parse_min_recall(given), ["x", "cracked"])
