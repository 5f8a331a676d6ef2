import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fewsight.core.timeline import Timeline
from fewsight.training.optimiser import OptimConfig


def rates(timeline, **settings):
    config = OptimConfig(lr=1.0, lr_end=0, **settings)
    return np.array([config.lr_at(timeline.at(step)) for step in range(timeline.steps)])


def test_warm_up_then_cosine():
    expected = [*np.arange(10) / 10, *(1 + np.cos(np.linspace(0, np.pi, 40))) / 2]
    np.testing.assert_allclose(rates(Timeline(50, 1280, 256), warmup="2epochs"), expected, atol=1e-12)


def test_warm_up_stable_decay_holds_every_schedule_until_the_decay():
    timeline = Timeline(50, 1280, 256, "wsd", "20%")
    expected = [*np.arange(5) / 5, *np.ones(34), *np.linspace(1, 0, 11)]
    np.testing.assert_allclose(rates(timeline, warmup="5steps"), expected, atol=1e-12)
    assert [timeline.at(step).anneal(0.9, 1) for step in (0, 39, 44, 49)] == pytest.approx(
        [0.9, 0.9, 0.95, 1]
    )


def test_a_ramp_in_epochs_moves_once_an_epoch_as_dinos_does():
    timeline = Timeline(200, 1280, 256)
    expected = np.concatenate([np.linspace(0.04, 0.07, 30), np.full(10, 0.07)]).repeat(5)
    np.testing.assert_allclose(
        [timeline.at(step).ramp(0.04, 0.07, "30epochs") for step in range(200)], expected
    )


@given(st.integers(4, 60), st.lists(st.tuples(st.floats(0, 1), st.integers(2, 60)), max_size=4))
def test_replanning_leaves_the_past_alone_and_still_ends_at_the_end(steps, changes):
    timeline, step = Timeline(steps, 100, 10), 1
    for share, remaining in changes:
        step += int(share * (timeline.steps - 2 - step))
        past = [timeline.at(earlier).position for earlier in range(step + 1)]
        timeline = timeline.with_length(step, step + remaining)
        assert [timeline.at(earlier).position for earlier in range(step + 1)] == past
    positions = [timeline.at(each).position for each in range(timeline.steps)]
    assert (np.diff(positions) > 0).all() and positions[-1] == pytest.approx(steps - 1)
