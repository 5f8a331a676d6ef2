import numpy as np
import pytest

from fewsight.stats import permutation


def test_pure_units_swap_whole_and_mixed_units_keep_their_labels():
    units = np.array([7, 3, 7, 5, 3, 9, 9, 9, 1, 7])
    labels = np.array([0, 1, 0, 2, 1, 0, 1, 1, 2, 0])
    shuffles = permutation.shuffled_labels(labels, units, 2000, seed=0)
    for unit in (7, 3):
        assert (np.ptp(shuffles[:, units == unit], axis=1) == 0).all()
    assert (np.sort(shuffles[:, [0, 1, 3, 8]]) == [0, 1, 2, 2]).all()
    assert (np.sort(shuffles[:, units == 9]) == [0, 1, 1]).all()
    counts = np.unique(shuffles, axis=0, return_counts=True)[1]
    assert len(counts) == 12 * 3
    assert counts.min() > 30


def test_labels_stay_in_their_stratum():
    labels, strata = np.array([0, 0, 1, 2, 0, 2]), np.array([4, 2, 4, 2, 4, 2])
    shuffles = permutation.shuffled_labels(labels, np.arange(6), 200, 0, strata)
    assert (np.sort(shuffles[:, strata == 4]) == [0, 0, 1]).all()
    assert len(np.unique(shuffles, axis=0)) == 9


def test_p_is_never_zero_and_ties_count_against_it():
    assert permutation.p_value(1.0, np.zeros(99)) == 0.01
    assert permutation.p_value(0.3, np.full(9, 0.1 + 0.2 - 1e-15)) == 1


def test_sequential_stopping_keeps_the_false_alarm_rate():
    p = []
    for observed, *null in np.random.default_rng(0).random((4000, 100)):
        used = permutation.stopping_point(observed, np.array(null), 10)
        p.append(10 / used if used else permutation.p_value(observed, np.array(null)))
    for level in (0.05, 0.2, 0.5):
        assert np.mean(np.array(p) <= level) == pytest.approx(level, abs=0.02)


def test_the_step_down_maximum_holds_the_family_error_and_spares_copies():
    tables = np.random.default_rng(0).normal(size=(2000, 5, 100)) * np.arange(1, 6)[:, None]
    smallest = np.array([permutation.step_down_max(table[:, 0], table[:, 1:]).min() for table in tables])
    assert np.mean(smallest <= 0.05) == pytest.approx(0.05, abs=0.015)
    null = tables[0, 0, 1:]
    copies = permutation.step_down_max(np.full(3, 1.5), np.stack([null] * 3))
    np.testing.assert_allclose(copies, permutation.p_value(1.5, null))


def test_holm_on_a_worked_example():
    np.testing.assert_allclose(
        permutation.holm(np.array([0.01, 0.04, 0.03, 0.005])), [0.03, 0.06, 0.06, 0.02]
    )


def test_labels_inside_many_units_move_in_whole_blocks_and_keep_their_counts():
    units, labels = np.arange(6).repeat(4), np.array([0, 1, 0, 1] * 5 + [0, 0, 0, 1])
    shuffles = permutation.shuffled_labels(labels, units, 2000, seed=0).reshape(-1, 6, 4)
    assert (shuffles[:, :5, :2] == shuffles[:, :5, 2:]).all()
    assert (shuffles.sum(axis=2) == [2] * 5 + [1]).all()
    assert len(np.unique(shuffles[:, :5], axis=0)) == 2**5


def test_inside_a_few_units_copies_keep_one_label():
    labels, copies = np.array([0, 0, 1, 1] * 2), np.arange(4).repeat(2)
    shuffles = permutation.shuffled_labels(labels, np.zeros(8, int), 500, 0, copies=copies)
    assert (shuffles[:, ::2] == shuffles[:, 1::2]).all() and len(np.unique(shuffles, axis=0)) == 6
