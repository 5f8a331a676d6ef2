import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as oracle

from fewsight.stats import metrics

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
    scorable = np.array([True, False, True])
    assert metrics.macro_auc(scores[None], labels[None], scorable)[0] == pytest.approx(np.mean(plain))
    assert metrics.weighted_auc(scores, labels, weights, scorable)[0] == pytest.approx(np.mean(weighted))
    x, y = metrics.roc_curve(scores[:, 0], labels == 0)
    assert np.trapezoid(y, x) == pytest.approx(plain[0])


@given(st.integers(0, 10_000))
def test_label_metrics_equal_scikit_learns(seed):
    scores, labels, weights = case(seed)
    predicted, grades, weighted = scores.argmax(1), np.array([2, 0, 1]), {"sample_weight": weights[0]}
    table = metrics.confusions(labels, predicted, weights, 3)
    ours = [
        metrics.accuracy(table),
        metrics.balanced_accuracy(table, EVERY),
        metrics.macro_f1(table, EVERY),
        metrics.quadratic_kappa(table, grades),
    ]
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
    arguments = scores, labels, np.ones((1, 4)), EVERY[:2]
    assert (metrics.weighted_auc(*arguments)[0], metrics.weighted_auc(*arguments, blocks)[0]) == (0.75, 1)
