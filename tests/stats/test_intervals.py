import itertools

import numpy as np
import pytest
from scipy import stats

from fewsight.stats.intervals import Interval, accuracy_interval, paired_difference, widen_for_draws


@pytest.mark.parametrize(("right", "n"), [(0, 5), (7, 7), (3, 10), (2250, 3000)])
def test_independent_images_get_wilsons_interval(right, n):
    expected = stats.binomtest(right, n).proportion_ci(method="wilson")
    assert accuracy_interval(np.arange(n) < right) == pytest.approx((right / n, *expected))


def test_the_p_value_is_mcnemars_or_the_sign_flips_of_whole_units():
    ours, theirs = np.arange(40) < 25, (np.arange(40) >= 12) & (np.arange(40) < 28)
    assert paired_difference(ours, theirs)[1] == pytest.approx(stats.binomtest(3, 15).pvalue)
    totals = (ours.astype(int) - theirs).reshape(8, 5).sum(axis=1)
    exact = np.mean(
        [abs(totals @ signs) >= abs(totals.sum()) for signs in itertools.product((-1, 1), repeat=8)]
    )
    assert paired_difference(ours, theirs, np.arange(40) // 5)[1] == pytest.approx(exact, abs=0.02)


def test_no_disagreement_is_not_certainty():
    (value, low, high), p = paired_difference(np.ones(10), np.ones(10))
    assert (value, p) == (0, 1) and low < -0.2 and high > 0.2


@pytest.mark.parametrize(("units", "size", "likeness"), [(30, 1, 0), (8, 20, 1), (25, 8, 0.5), (40, 5, 0)])
@pytest.mark.first_case
def test_intervals_cover_the_truth_when_images_come_in_groups(units, size, likeness):
    rng, ids, covered = np.random.default_rng(0), np.arange(units).repeat(size), []

    def correct(rate):
        shared = (rng.random(units) < rate)[ids]
        return np.where((rng.random(units) < likeness)[ids], shared, rng.random(len(ids)) < rate)

    for _ in range(300):
        ours, theirs = correct(0.85), correct(0.6)
        single, paired = accuracy_interval(ours, ids), paired_difference(ours, theirs, ids)[0]
        covered.append((single.low <= 0.85 <= single.high, paired.low <= 0.25 <= paired.high))
    assert (np.mean(covered, axis=0) >= 0.92).all()
    assert single.high - single.low < 3 / np.sqrt(units)


def test_the_spread_of_label_draws_widens_an_interval():
    draws = np.array([0.4, 0.5, 0.6, 0.5])
    expected = stats.ttest_1samp(draws, 0).confidence_interval()
    assert widen_for_draws(Interval(0.5, 0.5, 0.5), draws, (0, 1))[1:] == pytest.approx(tuple(expected))
