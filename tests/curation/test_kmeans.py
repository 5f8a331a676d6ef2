import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans

from benchmarks.curation_flatness import ARMS, flatness
from fewsight.core.messages import collect_notices
from fewsight.curation import points as streaming
from fewsight.curation.hierarchy import CurationConfig, build_hierarchy, default_levels
from fewsight.curation.kmeans import kmeans, plus_plus
from fewsight.curation.points import Points

CPU = torch.device("cpu")


def cloud(count=3000, width=6):
    return np.random.default_rng(0).normal(size=(count, width)).astype(np.float32)


@pytest.mark.parametrize("iterations", [1, 8, 200])
def test_iterations_are_lloyds(iterations):
    points = Points.plain(cloud(), CPU)
    start = plus_plus(points, 60, np.random.default_rng(1)).numpy()
    theirs = KMeans(60, init=start, n_init=1, max_iter=iterations, tol=0).fit(cloud().astype(float))
    ours = kmeans(points, 60, np.random.default_rng(1), iterations)
    assert ours.distances.sum() == pytest.approx(theirs.inertia_, rel=1e-3)
    assert (ours.members == theirs.labels_).mean() > 0.98
    assert (ours.members == cdist(cloud(), ours.centres).argmin(axis=1)).mean() > 0.999


def test_the_start_follows_the_law_of_kmeans_plus_plus():
    line = np.array([[0], [1], [3], [7]], np.float32)
    squared, expected = cdist(line, line) ** 2, np.zeros(4)
    for first, second in np.ndindex(4, 4):
        left = np.minimum(squared[first], squared[second])
        expected += squared[first, second] / squared[first].sum() / 4 * left / left.sum()
    rng = np.random.default_rng(0)
    thirds = [float(plus_plus(Points.plain(line, CPU), 3, rng)[2]) for _ in range(1500)]
    assert [thirds.count(value) / 1500 for value in line[:, 0]] == pytest.approx(expected, abs=0.04)


def test_streaming_and_a_distant_origin_change_nothing(monkeypatch):
    held = kmeans(Points.centred(cloud(), CPU), 20, np.random.default_rng(0))
    monkeypatch.setattr(streaming, "_MOST_VALUES_HELD", 0)
    monkeypatch.setattr(streaming, "_VALUES_IN_A_PIECE", 1)
    streamed = kmeans(Points.centred(cloud() + 500, CPU), 20, np.random.default_rng(0))
    assert (held.members == streamed.members).mean() > 0.97


def test_four_distinct_values_give_four_clusters_and_a_notice():
    rows = np.tile(cloud(4, 50), (10, 1))
    with collect_notices() as notices:
        hierarchy = build_hierarchy(Points.centred(rows, CPU), CurationConfig(levels=(10,)), 0)
    assert np.bincount(hierarchy.parents[0]).tolist() == [10] * 4
    assert "too few distinct" in notices[0]


@pytest.mark.sweep
def test_deeper_hierarchies_and_resampling_spread_the_centres_evenly():
    found = [flatness(*arm, seed=0) for arm in ARMS.values()]
    assert found == sorted(found, reverse=True) and found[-1] <= 0.06


@pytest.mark.parametrize("count", [1, 2, 7, 200, 10_000, 10**6, 5 * 10**7])
def test_default_levels_fall_to_a_small_top(count):
    levels = CurationConfig(levels=default_levels(count)).levels
    assert levels[0] <= count and levels[-1] <= 32
