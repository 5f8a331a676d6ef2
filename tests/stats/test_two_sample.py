import itertools

import numpy as np
import pytest

from fewsight.stats.two_sample import contrast, gaussian_kernel, mean_shift, share_shift
from fewsight.stats.two_sample import smoother as of_kernel


def clouds(rng, kinds, width=12):
    return (4 * np.eye(width)[kinds] + rng.normal(size=(len(kinds), width))).astype(np.float32)


def smoother(points):
    return of_kernel(gaussian_kernel(points))


def sides(reference, batch):
    return np.repeat([False, True], [reference, batch])


def test_the_smoother_is_the_hat_matrix_of_kernel_ridge_regression():
    from sklearn.kernel_ridge import KernelRidge

    points = np.random.default_rng(0).normal(size=(30, 4))
    squared = ((points[:, None] - points) ** 2).sum(axis=2)
    oracle = KernelRidge(alpha=0.02 * 30, kernel="rbf", gamma=2 / np.median(squared))
    assert smoother(points) == pytest.approx(oracle.fit(points, np.eye(30)).predict(points), abs=1e-8)


def test_the_p_value_is_that_of_trying_every_assignment():
    points = np.random.default_rng(1).normal(size=(10, 3))
    points[6:] += 0.8
    kernel = smoother(points)
    centring = np.eye(10) - 0.1
    centred = centring @ kernel @ centring

    def statistic(batch):
        residuals = np.isin(np.arange(10), batch) - 0.4
        return sum(
            residuals[i] * residuals[j] * centred[i, j] for i, j in itertools.permutations(range(10), 2)
        )

    null = np.array([statistic(batch) for batch in itertools.combinations(range(10), 4)])
    exact = np.mean(null >= statistic([6, 7, 8, 9]) - 1e-12)
    assert 0.02 < exact < 0.9
    assert contrast(kernel, sides(6, 4), np.zeros(10, int)).p == pytest.approx(exact, abs=0.04)


def test_without_a_difference_within_the_strata_p_is_uniform_whatever_their_shares():
    rng = np.random.default_rng(2)
    found = []
    for _ in range(100):
        kinds = np.r_[rng.integers(3, size=40), rng.choice(3, 25, p=[0.8, 0.1, 0.1])]
        found.append(contrast(smoother(clouds(rng, kinds)), sides(40, 25), kinds))
    p = np.array([each.p for each in found])
    assert np.mean(p < 0.05) <= 0.1 and 0.35 < np.mean(p < 0.5) < 0.65
    assert np.mean([each.excess.low > 0 for each in found]) <= 0.05
    assert min(each.excess.high for each in found) > 0.1


@pytest.mark.parametrize("novel", [30, 100, 200])
def test_the_excess_is_the_share_that_is_of_another_kind(novel):
    rng = np.random.default_rng(3)
    strata = rng.integers(3, size=500)
    kinds = np.where(np.arange(500) >= 500 - novel, 3, strata)
    found = contrast(smoother(clouds(rng, kinds)), sides(300, 200), strata)
    assert found.p < 0.01 and found.excess.low <= novel / 200 <= found.excess.high
    assert found.stands_out[-novel:].mean() > 0.9


def test_the_mean_shift_is_in_units_of_a_stratums_spread_and_sees_a_wider_one():
    rng = np.random.default_rng(4)
    strata = np.r_[rng.integers(3, size=1000), rng.choice(3, 1000, p=[0.7, 0.2, 0.1])]
    points = clouds(rng, strata, width=25)
    assert mean_shift(points @ points.T, sides(1000, 1000), strata) < 0.05
    points[1000:, -1] += 1
    assert mean_shift(points @ points.T, sides(1000, 1000), strata) == pytest.approx(1 / 5, abs=0.02)
    points[1000:, -1] -= 1
    points[1000:, 3:] *= 1.5
    assert mean_shift(gaussian_kernel(points), sides(1000, 1000), strata) > 0.1


def test_points_that_all_coincide_do_not_differ():
    assert contrast(smoother(np.zeros((30, 4), np.float32)), sides(20, 10), np.zeros(30, int)).p == 1


def test_the_shift_in_shares_agrees_with_fishers_test():
    from scipy.stats import fisher_exact

    strata = np.repeat([0, 1, 0, 1], [20, 20, 28, 12])
    distance, p = share_shift(sides(40, 40), strata)
    assert distance == pytest.approx(0.2)
    assert p == pytest.approx(fisher_exact([[20, 20], [28, 12]]).pvalue, abs=0.03)
