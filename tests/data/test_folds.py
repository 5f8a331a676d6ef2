"""Folds and subsets go by the seed and the units' keys alone."""

from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fewsight.data.folds import stratified_assignment
from fewsight.data.splits import even_subset, hold_out

labelled_units = st.lists(st.tuples(st.integers(0, 2), st.integers(-8, 8)), min_size=2, max_size=40)


@given(labelled_units, st.permutations(range(3)), st.integers(0, 9))
def test_neither_rows_nor_class_names_move_a_unit(items, renamed, seed):
    labels, units = np.array(items).T
    rows = np.random.default_rng(seed).permutation(len(items))
    other = np.array(renamed)[labels[rows]], units[rows]
    assert (
        stratified_assignment(labels, units, 3, seed)[rows] == stratified_assignment(*other, 3, seed)
    ).all()
    assert (hold_out(labels, units, 0.3, seed)[rows] == hold_out(*other, 0.3, seed)).all()


@given(st.lists(st.integers(0, 3), min_size=5, max_size=60), st.integers(0, 9))
def test_folds_are_level_overall_and_in_each_class(labels, seed):
    labels = np.array(labels)
    assignment = stratified_assignment(labels, np.arange(len(labels)), 5, seed)
    for rows in (labels >= 0, *(labels == label for label in set(labels))):
        assert np.ptp(np.bincount(assignment[rows], minlength=5)) <= 1


def test_labellings_that_differ_within_folds_are_equally_likely_to_give_those_folds():
    """This is what makes a permutation test within folds exact."""
    counts = []
    for labels in ([0, 0, 1, 1, 1], [1, 0, 0, 1, 1]):
        drawn = (stratified_assignment(np.array(labels), np.arange(5), 2, seed) for seed in range(1500))
        # Images 0 and 2 have swapped labels, so only assignments that put them in one fold compare.
        counts.append(Counter(tuple(each) for each in drawn if each[0] == each[2]))
    assert counts[0].keys() == counts[1].keys()
    assert stats.chi2_contingency([[count[key] for key in counts[0]] for count in counts]).pvalue > 0.01


def test_most_units_keep_their_fold_as_data_grow():
    labels, units = np.arange(1100) % 2, np.arange(1100)
    before, after = (stratified_assignment(labels[:n], units[:n], 5, 0) for n in (1000, 1100))
    assert (before == after[:1000]).mean() > 0.9


def test_even_subsets_are_level_and_nested():
    labels, content_hashes = np.repeat([0, 1, 2], [30, 9, 2]), np.arange(41)
    small, large = (even_subset(labels, content_hashes, size, 0) for size in (6, 16))
    assert np.bincount(labels[small]).tolist() == [2, 2, 2] and np.bincount(labels[large]).tolist() == [
        7,
        7,
        2,
    ]
    assert set(small) < set(large)
