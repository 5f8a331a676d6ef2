import numpy as np
import pytest

from fewsight.data.folds import Scheme
from fewsight.evaluation.ranking import STOP_AFTER, Comparison, Entrant, adjusted_floors
from fewsight.heads.registry import make_head
from fewsight.targets.classes import Classes

CLASSES = Classes(["a", "b", "c"])
LABELS = np.arange(18) % 3


def features(gap, seed=0):
    return np.random.default_rng(seed).normal(size=(18, 9)) + gap * np.eye(3).repeat(3, 1)[LABELS]


def in_folds(labels=LABELS, groups=None, seed=0):
    groups = np.arange(len(labels)) if groups is None else groups
    return Comparison("data", labels, groups, CLASSES, Scheme.stratified(labels, groups, 3, 1, seed), seed)


def rank(comparison, encoders, permutations):
    return comparison.rank(
        [
            Entrant(name, make_head(kind, {"trees": 4}), values, count)
            for name, values in encoders.items()
            for kind, count in permutations.items()
        ]
    )


def test_groups_that_share_noise_raise_no_false_alarms():
    groups = np.arange(9).repeat(4)
    p = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        noise = rng.normal(size=(9, 4))[groups] + 0.1 * rng.normal(size=(36, 4))
        p.append(rank(in_folds(groups % 3, groups, seed), {"": noise}, {"logistic": 19}).winner.p)
    assert np.mean(np.array(p) <= 0.05) <= 0.12


def test_trees_stop_early_only_without_signal_and_all_tests_share_the_error_rate():
    counts = {"logistic": 99, "forest": 39}
    ranking = rank(in_folds(), {"signal": features(6), "noise": np.ones((18, 2))}, counts)
    linear, tree, _, noise = ranking.results
    assert (len(tree.null), tree.p) == (39, 1 / 40)
    assert len(noise.null) < 39
    assert noise.p == STOP_AFTER / len(noise.null)
    assert (linear.p_adjusted, tree.p_adjusted) == pytest.approx((0.02, 0.1))
    assert adjusted_floors(counts, 2) == pytest.approx({"logistic": 0.02, "forest": 0.1})
    assert ranking.winner is linear
    assert ranking.verdict() == ("signal", pytest.approx(0.02))


@pytest.mark.parametrize(("probe", "count"), [("logistic", 300), ("forest", 5)])
@pytest.mark.first_case
def test_results_do_not_depend_on_the_number_of_cores(probe, count, monkeypatch):
    def null(threads):
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        return rank(in_folds(), {"": features(0)}, {probe: count}).winner.null

    np.testing.assert_array_equal(null("1"), null("2"))


def test_constant_features_are_never_an_effect():
    comparison = Comparison("data", LABELS, np.arange(18), CLASSES, Scheme.leave_one_out(np.arange(18)))
    ranking = rank(comparison, {"": np.ones((18, 5))}, {"logistic": 19})
    auc = ranking.estimate(ranking.winner)
    assert (auc.value, ranking.winner.p) == (0, 1)
    assert auc.interval().high >= 0.5
    assert comparison.auc_within_folds(ranking.winner).value == 0.5
