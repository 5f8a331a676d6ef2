import numpy as np
import pytest

from fewsight.data.folds import Scheme
from fewsight.evaluation.comparison import STOP_AFTER, Comparison, adjusted_floors
from fewsight.evaluation.cross_validation import Representation
from fewsight.evaluation.task import Task
from fewsight.heads.settings import ProbeSettings

LABELS = np.arange(18) % 3


def encoder(gap, seed=0, labels=LABELS):
    return Representation(
        np.random.default_rng(seed).normal(size=(len(labels), 9)) + gap * np.eye(3).repeat(3, 1)[labels]
    )


def in_folds(labels=LABELS, units=None, seed=0):
    units = np.arange(len(labels)) if units is None else units
    return Comparison(
        Task(labels, units, seed), Scheme.stratified(labels, units, 3, 1, seed), ProbeSettings(trees=4)
    )


def test_groups_that_share_noise_raise_no_false_alarms():
    units, p = np.arange(9).repeat(4), []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        features = rng.normal(size=(9, 4))[units] + 0.1 * rng.normal(size=(36, 4))
        p.append(
            in_folds(units % 3, units, seed).trials({"": Representation(features)}, {"logistic": 19})[0].p
        )
    assert np.mean(np.array(p) <= 0.05) <= 0.12


def test_trees_stop_early_only_without_signal_and_all_tests_share_the_error_rate():
    counts = {"logistic": 99, "forest": 39}
    linear, tree, _, noise = in_folds().trials(
        {"signal": encoder(6), "noise": Representation(np.ones((18, 2)))}, counts
    )
    assert (len(tree.null), tree.p) == (39, 1 / 40)
    assert len(noise.null) < 39
    assert noise.p == STOP_AFTER / len(noise.null)
    assert (linear.p_adjusted, tree.p_adjusted) == pytest.approx((0.02, 0.1))
    assert adjusted_floors(counts, 2) == pytest.approx({"logistic": 0.02, "forest": 0.1})


@pytest.mark.parametrize(("probe", "count"), [("logistic", 300), ("forest", 5)])
def test_results_do_not_depend_on_the_number_of_cores(probe, count, monkeypatch):
    def null(threads):
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        return in_folds().trials({"": encoder(0)}, {probe: count})[0].null

    np.testing.assert_array_equal(null("1"), null("2"))


def test_constant_features_are_never_an_effect():
    comparison = Comparison(Task(LABELS, np.arange(18)), Scheme.leave_one_out(np.arange(18)))
    (trial,) = comparison.trials({"": Representation(np.ones((18, 5)))}, {"logistic": 19})
    assert (trial.estimates["auc"].value, trial.p) == (0, 1)
    assert trial.estimates["auc"].limits()[1] >= 0.5
    assert comparison.auc_within_folds(trial).value == 0.5
