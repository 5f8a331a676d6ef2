import numpy as np
import pytest

from fewsight.evaluation.held_out import HeldOut, choose, cross_validate, weigh
from fewsight.heads.base import LabelledFeatures
from fewsight.heads.linear import LinearHead
from fewsight.targets.classes import Classes

CLASSES = Classes(["a", "b", "c"])


def held_out(rng, y, skill):
    return HeldOut(rng.normal(size=(len(y), 3)) + skill * np.eye(3)[y], y, np.arange(len(y)), CLASSES)


@pytest.mark.sweep
def test_an_equal_challenger_is_seldom_shown_better_and_a_better_one_usually():
    rng = np.random.default_rng(0)
    y = np.arange(150) % 3

    def rate(skill):
        return np.mean([weigh(held_out(rng, y, skill), held_out(rng, y, 1.5)).is_better for _ in range(40)])

    assert rate(1.5) <= 0.075
    assert rate(2.5) >= 0.9
    assert rate(0.5) == 0


def test_copies_in_a_group_do_not_count_as_evidence():
    rng = np.random.default_rng(1)
    y = np.arange(6) % 3
    better, worse = (held_out(rng, y, skill) for skill in (3, 1))

    def copied(groups):
        return [HeldOut(one.scores.repeat(50, 0), y.repeat(50), groups, CLASSES) for one in (better, worse)]

    loose = copied(np.arange(300))
    grouped = copied(np.arange(4).repeat(75))
    assert weigh(*loose).is_better
    assert not weigh(*grouped).is_better
    assert (choose(loose, incumbent=1), choose(grouped, incumbent=1), choose(grouped)) == (0, 1, 0)


def test_cross_validation_is_at_chance_on_grouped_noise():
    rng = np.random.default_rng(0)
    groups = np.arange(60).repeat(4)
    found = []
    for seed in range(20):
        noise = LabelledFeatures(rng.normal(size=(60, 80))[groups], groups % 2, groups)
        found.append(cross_validate(LinearHead(), noise, Classes(["a", "b"]), seed).interval())
    assert abs(np.mean([each.value for each in found]) - 0.5) < 0.05
    assert sum(each.low < 0.5 < each.high for each in found) >= 16
