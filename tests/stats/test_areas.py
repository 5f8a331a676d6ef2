"""The estimator of areas, against the worked example of Olofsson and others (2014) and against SciPy."""

import numpy as np
import pytest
from scipy import stats

from fewsight.stats.areas import estimate_areas, stratified_share, undersampled_strata

# Deforestation, forest gain, stable forest and stable non-forest, in pixels of 0.09 ha.
MAPPED = 0.09 * np.array([200_000, 150_000, 3_200_000, 6_450_000])
COUNTS = np.array([[66, 0, 5, 4], [0, 55, 8, 12], [1, 0, 153, 11], [2, 1, 9, 313]])


def test_the_papers_worked_example():
    areas, accuracy = estimate_areas(MAPPED, COUNTS)
    assert [round(each.value) for each in areas] == [21_158, 11_686, 285_770, 581_386]
    assert accuracy.value == pytest.approx(0.9465, abs=1e-4)
    # Where a class is common, the paper's interval holds, and ours is not much wider.
    for own, reach in zip(areas[2:], (15_510, 16_282), strict=True):
        assert 1 <= (own.high - own.low) / (2 * reach) < 1.2


@pytest.mark.parametrize("hits", [0, 1, 17, 40])
def test_one_stratum_gives_clopper_and_pearsons_interval(hits):
    exact = stats.binomtest(hits, 40).proportion_ci()
    _, low, high = stratified_share(np.array([1.0]), np.array([hits]), np.array([40]))
    assert (low, high) == pytest.approx((exact.low, exact.high), abs=1e-9)


def test_a_class_with_area_and_one_point_allows_no_estimate_and_one_without_area_needs_none():
    counts = np.array([[20, 1, 1], [0, 1, 0], [0, 0, 0]])
    assert estimate_areas(np.array([9, 1, 0]), counts) is None
    assert undersampled_strata(np.array([9, 1, 0]), counts).tolist() == [1]
    assert estimate_areas(np.array([11, 0, 0]), counts).areas[2].value == pytest.approx(0.5)


def test_a_rare_class_that_hides_in_a_large_stratum_is_covered_where_the_normal_interval_is_not():
    weights, rates, sizes = np.array([0.004, 0.996]), np.array([0.75, 0.002]), np.array([50, 250])
    hits = np.random.default_rng(0).binomial(sizes, rates, (2000, 2))
    value, low, high = stratified_share(weights, hits, sizes)
    truth = weights @ rates
    reach = 1.96 * np.sqrt((weights**2 * hits / sizes * (1 - hits / sizes) / (sizes - 1)).sum(axis=1))
    assert (np.abs(value - truth) <= reach).mean() < 0.6
    assert ((low <= truth) & (truth <= high)).mean() >= 0.93
    assert np.median(high) < 0.025
