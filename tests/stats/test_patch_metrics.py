"""The metrics of masks and anomalies against scikit-learn, and the threshold against its promise."""

import numpy as np
import pytest
from sklearn.metrics import jaccard_score, roc_auc_score

from fewsight.stats.anomalies import Auroc, DefectsFound, FalseAlarms
from fewsight.stats.conformal import upper_limit
from fewsight.stats.segmentation import ClassIoU, MeanIoU, count_pixels


def interval_of(metric, scores, y, groups=None):
    return metric.interval([metric.records(scores, y)], np.arange(len(y)) if groups is None else groups)


def scored_masks(seed):
    rng = np.random.default_rng(seed)
    true = rng.integers(-1, 3, (8, 9, 7))
    predicted = np.where(
        rng.random(true.shape) < rng.random((8, 1, 1)), true.clip(0), rng.integers(4, size=true.shape)
    )
    scores = np.stack([count_pixels(*pair, 4) for pair in zip(predicted, true, strict=True)])
    return true, predicted, scores, scores[:, :-1].sum(axis=2)


@pytest.mark.parametrize("seed", range(3))
def test_iou_is_scikit_learns_on_the_painted_pixels_and_the_classes_that_occur(seed):
    true, predicted, scores, y = scored_masks(seed)
    theirs = jaccard_score(true[true >= 0], predicted[true >= 0], labels=range(3), average=None)
    assert interval_of(MeanIoU(), scores, y)[0] == pytest.approx(theirs.mean())
    assert [interval_of(ClassIoU(index), scores, y)[0] for index in range(3)] == pytest.approx(theirs)
    commonest = np.full((true >= 0).sum(), np.bincount(true[true >= 0]).argmax())
    assert MeanIoU().baseline(y) == pytest.approx(jaccard_score(true[true >= 0], commonest, average="macro"))


def test_neither_more_pixels_nor_copies_in_a_group_narrow_the_interval():
    *_, scores, y = scored_masks(0)
    usual = interval_of(MeanIoU(), scores, y)
    assert interval_of(MeanIoU(), 1000 * scores, 1000 * y) == pytest.approx(usual)
    copied = interval_of(MeanIoU(), scores.repeat(5, axis=0), y.repeat(5, axis=0), np.arange(8).repeat(5))
    assert copied == pytest.approx(usual)


def test_two_perfect_scores_on_a_few_images_are_not_known_to_be_equal():
    y = np.arange(12) % 2
    records = [Auroc().records(y[:, None] + 0.5, y)]
    (value, low, high), p = Auroc().difference(records, records, np.arange(12))
    assert low < -0.1 < value < 0.1 < high and p == pytest.approx(1)


def test_the_metrics_of_anomalies():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=60)
    scores = (0.9 + 0.2 * y + rng.normal(0, 0.15, 60)).round(1)[:, None]
    assert interval_of(Auroc(), scores, y)[0] == pytest.approx(roc_auc_score(y, scores))
    assert interval_of(FalseAlarms(0.05), scores, y)[0] == pytest.approx((scores[y == 0] > 1).mean())
    assert interval_of(DefectsFound(0.05), scores, y)[0] == pytest.approx((scores[y == 1] > 1).mean())


@pytest.mark.parametrize(
    ("count", "rate", "rank"), [(19, 0.05, 19), (50, 0.05, 49), (99, 0.1, 90), (39, 0.05, 38)]
)
def test_the_threshold_is_the_conformal_rank(count, rate, rank):
    scores = np.random.default_rng(0).permutation(count) + 1.0
    assert upper_limit(scores, np.arange(count), rate).size == rank


@pytest.mark.parametrize(("count", "copies"), [(1, 1), (2, 1), (5, 1), (5, 10)])
def test_too_few_images_give_a_threshold_that_errs_towards_few_alarms(count, copies):
    rng = np.random.default_rng(0)
    draws = np.exp(rng.normal(0, 0.1, (300, count))).repeat(copies, axis=1)
    limits = [upper_limit(each, np.arange(count).repeat(copies), 0.05) for each in draws]
    assert max(each.independent_errors for each in limits) == pytest.approx(count)
    assert np.mean(np.exp(rng.normal(0, 0.1, (200, 1))) > [each.size for each in limits]) < 0.05
