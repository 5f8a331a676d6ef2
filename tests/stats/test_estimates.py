import numpy as np
import pytest
from scipy import stats

from fewsight.stats.classification import Accuracy
from fewsight.stats.estimates import corrected_for_selection
from fewsight.stats.intervals import jackknife_interval


def rate(correct, groups=None):
    groups = np.arange(len(correct)) if groups is None else groups
    return Accuracy().estimate([correct.astype(float)], groups, seed=0)


@pytest.mark.parametrize("right", [0, 30, 45, 60])
def test_an_accuracy_gets_wilsons_interval_for_two_thirds_of_the_images(right):
    expected = stats.binomtest(right * 2 // 3, 40).proportion_ci(method="wilson")
    np.testing.assert_allclose(rate(np.arange(60) < right).interval()[1:], expected, atol=0.005)


def test_copies_do_not_narrow_an_interval():
    correct = np.arange(12) < 9
    copied = rate(correct.repeat(20), np.arange(12).repeat(20))
    np.testing.assert_allclose(copied.interval(), rate(correct).interval())


def test_pairing_finds_a_gap_that_the_separate_intervals_hide():
    better, worse = rate(np.arange(200) < 130), rate(np.arange(200) < 112)
    assert better.interval().low < worse.interval().high
    assert better.minus(worse).low > 0
    p = better.p_against(worse)
    assert p < 0.05
    assert better.minus(worse, stats.norm.isf(p / 2)).low == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("right", [15, 20])
def test_equal_predictions_are_no_proof_of_equal_encoders(right):
    same = rate(np.arange(20) < right)
    assert same.minus(same).high > 0.08
    assert same.p_against(same) == 1


def test_the_luckiest_of_equals_falls_back_and_a_clear_winner_does_not():
    rng, raw, corrected = np.random.default_rng(0), [], []
    for _ in range(60):
        equals = [rate(correct) for correct in rng.random((8, 40)) < 0.6]
        winner = int(np.argmax([each.value for each in equals]))
        raw.append(equals[winner].value)
        corrected.append(corrected_for_selection(equals, equals, winner).value)
    assert np.mean(raw) > 0.68
    assert np.mean(corrected) == pytest.approx(0.6, abs=0.03)
    unequal = [rate(np.arange(200) < 180), rate(np.arange(200) < 80)]
    assert corrected_for_selection(unequal, unequal, 0).value == pytest.approx(0.9)


def test_images_that_share_a_source_count_as_dependent():
    donors = np.arange(40) % 4
    values = np.array([1.0, -1, 2, 0])[donors]
    alone, shared = (
        jackknife_interval(lambda kept: values[kept].mean(), groups)[0]
        for groups in (np.arange(40), np.column_stack([np.arange(40), 40 + donors]))
    )
    assert shared.low < 0 < alone.low


def test_the_jackknife_of_a_mean_is_students_test_over_groups():
    values = np.random.default_rng(0).normal(0.4, 1, 12)
    interval, p = jackknife_interval(lambda kept: values.repeat(3)[kept].mean(), np.arange(12).repeat(3))
    expected = stats.ttest_1samp(values, 0)
    np.testing.assert_allclose(
        [interval.low, interval.high, p], [*expected.confidence_interval(), expected.pvalue]
    )
    assert jackknife_interval(lambda kept: values[kept].mean(), np.zeros(12)) is None
