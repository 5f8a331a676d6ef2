"""The rules for choosing, on made-up predictions."""

import numpy as np

from fewsight.evaluation.held_out import HeldOut
from fewsight.targets.classes import Classes
from fewsight.workflows.run.choosing import Contender, best_screened, keeps_pool, replaces


def predictions(count, wrong, is_cross_validated=True):
    """Return predictions of which the first ``wrong`` are."""
    y = np.arange(count) % 2
    answers = np.where(np.arange(count) < wrong, 1 - y, y)
    return HeldOut(np.eye(2)[answers], y, np.arange(count), Classes(["a", "b"]), (), is_cross_validated)


def contender(count, wrong, flops=10.0, is_default=False):
    return Contender(predictions(count, wrong), flops, True, is_default)


def test_the_default_stays_unless_another_is_shown_to_be_better():
    default = contender(40, wrong=12, is_default=True)
    assert best_screened([default, contender(40, wrong=9)]) == 0
    assert best_screened([default._replace(is_default=False), contender(40, wrong=9)]) == 1
    assert best_screened([default, contender(40, wrong=9), contender(40, wrong=2)]) == 2


def test_a_quicker_one_is_taken_only_if_a_point_cannot_have_been_lost():
    def takes(count, wrong, flops):
        default, quicker = contender(count, 10, is_default=True), contender(count, wrong, flops)
        assert best_screened([default, quicker]) == replaces(quicker, default)
        return replaces(quicker, default)

    assert takes(1000, wrong=10, flops=2)
    assert not takes(100, wrong=10, flops=2)
    assert not takes(1000, wrong=10, flops=9)
    assert not takes(5000, wrong=11, flops=2)


def test_a_paired_test_decides_on_the_pool_and_no_fixed_margin():
    assert keeps_pool(predictions(20, wrong=6), predictions(20, wrong=4))
    assert not keeps_pool(predictions(400, wrong=52), predictions(400, wrong=40))
    assert not keeps_pool(predictions(100, 6, False), predictions(100, 5, False))
