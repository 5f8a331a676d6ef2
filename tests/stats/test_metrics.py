import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as oracle

from fewsight.stats.classification import Accuracy, BalancedAccuracy, MacroAuc, MacroF1, WeightedKappa

EVERY = np.ones(3, dtype=bool)


def case(seed):
    """Coarse scores, so that ties abound."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.append(np.arange(6) % 3, rng.integers(3, size=9)))
    return rng.integers(4, size=(15, 3)).astype(float), labels, rng.exponential(size=(1, 15))


@given(st.integers(0, 10_000))
def test_aucs_equal_scikit_learns(seed):
    scores, labels, weights = case(seed)
    plain, weighted = (
        [oracle.roc_auc_score(labels == c, scores[:, c], sample_weight=w) for c in (0, 2)]
        for w in (None, weights[0])
    )
    auc = MacroAuc(scorable=np.array([True, False, True]))
    assert auc.of_labellings(scores[None], labels[None])[0] == pytest.approx(np.mean(plain))
    assert auc.compute(auc.records(scores, labels), weights)[0] == pytest.approx(np.mean(weighted))


@given(st.integers(0, 10_000))
def test_label_metrics_equal_scikit_learns(seed):
    scores, labels, weights = case(seed)
    grades = np.array([2, 0, 1])
    metrics = [Accuracy(), BalancedAccuracy(EVERY), MacroF1(EVERY), WeightedKappa(EVERY, grades)]
    ours = [metric.compute(metric.records(scores, labels), weights) for metric in metrics]
    # An image with tied classes counts once for each of them, at its share of the weight.
    rows, predicted = np.nonzero(scores == scores.max(1, keepdims=True))
    labels = labels[rows]
    weighted = {"sample_weight": (weights[0] / np.bincount(rows))[rows]}
    theirs = [
        oracle.accuracy_score(labels, predicted, **weighted),
        oracle.balanced_accuracy_score(labels, predicted, **weighted),
        oracle.f1_score(labels, predicted, average="macro", **weighted),
        oracle.cohen_kappa_score(grades[labels], grades[predicted], weights="quadratic", **weighted),
    ]
    np.testing.assert_allclose(np.ravel(ours), theirs, atol=1e-12)


def test_auc_within_blocks_ignores_shifts_between_them():
    labels, blocks = np.array([0, 1, 0, 1]), np.array([0, 0, 1, 1])
    scores = np.eye(2)[labels] + 5 * blocks[:, None]
    auc = MacroAuc(EVERY[:2])
    assert auc.value(auc.records(scores, labels)) == 0.75
    assert auc.value(auc.records_within(scores, labels, blocks)) == 1
