import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from fewsight.curation import near_duplicates
from fewsight.curation.hierarchy import Hierarchy
from fewsight.curation.points import Points
from fewsight.curation.sampling import balanced_sample, random_sample, stratified_sample, water_fill

LEAVES = np.repeat(np.arange(5), [60, 20, 10, 8, 2])
TREE = Hierarchy([LEAVES, np.array([0, 0, 0, 1, 1])], np.arange(100)[::-1].astype(float), np.zeros((2, 1)))
NONE = np.zeros(100, bool)


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 5)), min_size=1, max_size=6), st.data())
def test_water_filling_is_giving_one_at_a_time_to_the_lowest(children, data):
    room, held = np.array(children).T
    total, naive = data.draw(st.integers(0, int(room.sum()))), np.zeros_like(room)
    for _ in range(total):
        naive[np.where(naive < room, naive + held, 99).argmin()] += 1
    assert water_fill(total, room, held, np.arange(len(room))).tolist() == naive.tolist()


def test_shares_are_even_from_the_top_down():
    assert np.bincount(LEAVES[balanced_sample(TREE, 18, NONE, 0)]).tolist() == [3, 3, 3, 7, 2]
    assert np.bincount(LEAVES[balanced_sample(TREE, 50, NONE, 0)]).tolist() == [15, 15, 10, 8, 2]
    assert balanced_sample(TREE, 18, NONE, 0, nearest_first=True)[:3].tolist() == [57, 58, 59]


@given(st.integers(1, 100))
def test_spare_points_only_make_up_the_size(size):
    spare = np.arange(100) % 3 == 0
    rows = balanced_sample(TREE, size, spare, 0)
    assert len(set(rows)) == size and spare[rows].sum() == max(0, size - 66)


@given(st.integers(1, 99), st.integers(0, 9))
def test_baselines_nest(size, seed):
    assert set(random_sample(100, size, seed)) < set(random_sample(100, size + 1, seed))
    rows = stratified_sample(LEAVES, size, seed)
    assert len(rows) == size and set(rows) < set(stratified_sample(LEAVES, size + 1, seed))
    counts = np.bincount(LEAVES[rows], minlength=5)
    assert np.ptp(counts[counts < np.bincount(LEAVES)]) <= 1


def test_near_duplicates_match_a_naive_loop(monkeypatch):
    monkeypatch.setattr(near_duplicates, "_BLOCK", 7)
    rng = np.random.default_rng(0)
    rows, clusters, order = rng.normal(size=(90, 3)).astype(np.float32), np.arange(90) % 2, rng.random(90)
    unit = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    cosines = np.where((clusters[:, None] == clusters) & (order[:, None] > order), unit @ unit.T, -1)
    expected = np.where(cosines.max(axis=1) > 0.95, cosines.argmax(axis=1), -1)
    twins = near_duplicates.find_originals(Points.plain(rows, torch.device("cpu")), clusters, order, 0.05)
    assert twins.tolist() == expected.tolist() and 10 < (twins >= 0).sum() < 80
