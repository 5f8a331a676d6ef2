"""Nothing between held-out scores and a table takes a metric for a percentage where higher is better."""

import numpy as np
import pytest
from scipy import stats

import fewsight
from fewsight.evaluation.held_out import HeldOut, choose
from fewsight.evaluation.rows import Scored, paired_differences, result_rows
from fewsight.reporting.tables import difference_table, score_table
from fewsight.stats.classification import Accuracy
from fewsight.stats.estimates import corrected_for_selection
from fewsight.stats.metric import Metric
from fewsight.targets.base import Target
from fewsight.targets.classes import Classes
from tests.pictures import write_vtab_task
from tests.tiny import settings_for


class AbsoluteError(Metric):
    name = "absolute_error"
    bounds = (0, np.inf)
    higher_is_better = False

    def records(self, scores, y):
        return np.abs(scores[:, 0] - y)

    def compute(self, records, weights):
        return weights @ records / weights.sum(axis=1)

    def baseline(self, y):
        return np.abs(y - np.median(y)).mean()


class Misses(AbsoluteError):
    """A second metric of classes, in misses for each thousand images."""

    name = "misses"

    def records(self, scores, y):
        return 1000.0 * (scores.argmax(axis=1) != y)

    def baseline(self, y):
        return 1000 * (1 - Accuracy().baseline(y))


class Grams(Target):
    kind = "grams"
    metrics = (AbsoluteError(),)

    @classmethod
    def recognises(cls, labels):
        return False

    def encode(self, labels):
        return np.array(labels)

    def losses(self, scores, y):
        return (scores[:, 0] - y) ** 2

    def decide(self, scores, calibration):
        return {"value": scores[:, 0].tolist()}


def weighings(spread, seed, **options):
    y = np.linspace(200, 800, 80)
    scores = y[:, None] + np.random.default_rng(seed).normal(0, spread, (80, 1))
    return Scored(f"off by {spread}", "ridge", "data", HeldOut(scores, y, np.arange(80), Grams(), **options))


@pytest.mark.parametrize(
    "options", [{}, {"is_cross_validated": True}, {"further_scores": [np.linspace(205, 805, 80)[:, None]]}]
)
def test_an_unbounded_error_is_neither_clipped_nor_a_percentage(options):
    fine = weighings(6, seed=0, **options)
    coarse = weighings(40, seed=1, is_cross_validated=fine.held_out.is_cross_validated)
    (row,) = result_rows(fine)
    assert 1 < row.low < row.value < row.high < 10
    assert row.beats_baseline
    (difference,) = paired_differences(fine, coarse)
    assert difference.low < difference.value < difference.high < -10
    assert difference.direction == "better"

    header, (cells,) = score_table([row])
    assert cells[header.index("absolute error (lower is better)")] == f"{row.value:.2f}"
    header, (difference_cells,) = difference_table([difference])
    assert f"{difference.value:.1f}" in difference_cells
    assert "%" not in "".join(cells + difference_cells)
    assert "points" not in "".join(header)


def test_the_lowest_error_is_chosen_and_luck_is_taken_out_upwards():
    assert choose([weighings(40, seed=0).held_out, weighings(6, seed=1).held_out], incumbent=0) == 1
    equals = [weighings(6, seed).held_out.estimate() for seed in range(8)]
    luckiest = int(np.argmin([each.value for each in equals]))
    corrected = corrected_for_selection(equals, equals, luckiest)
    assert corrected.value > equals[luckiest].value
    assert corrected.interval().low == equals[luckiest].interval().low


def test_the_bootstrap_of_a_mean_agrees_with_students_test_over_groups():
    ours, theirs = np.random.default_rng(0).normal([[20.0], [22]], 4, (2, 15))
    groups = np.arange(15).repeat(3)
    interval = AbsoluteError().interval([ours.repeat(3)], groups)
    assert interval[1:] == pytest.approx(tuple(stats.ttest_1samp(ours, 0).confidence_interval()), abs=0.3)
    difference, p = AbsoluteError().difference([ours.repeat(3)], [theirs.repeat(3)], groups)
    expected = stats.ttest_rel(ours, theirs)
    assert difference[1:] == pytest.approx(tuple(expected.confidence_interval()), abs=0.15)
    assert p == pytest.approx(expected.pvalue, rel=0.2)


@pytest.mark.parametrize(("count", "size"), [(12, 6), (40, 1)])
def test_bootstrap_intervals_cover_the_truth(count, size):
    rng = np.random.default_rng(0)
    groups = np.arange(count).repeat(size)
    intervals = [AbsoluteError().interval([rng.gamma(4, 5, count)[groups]], groups) for _ in range(150)]
    assert np.mean([low <= 20 <= high for _, low, high in intervals]) >= 0.9


def test_a_second_metric_gets_its_own_suite_means(tmp_path, monkeypatch):
    monkeypatch.setattr(Classes, "metrics", (Accuracy(), Misses()))
    for name in ("dtd", "eurosat"):
        write_vtab_task(tmp_path / name)
    result = fewsight.evaluate(tmp_path, "gaussian", protocol="knn")
    accuracy, misses = (
        row for row in result.results if row.encoder == "gaussian" and row.dataset.startswith("vtab-1k mean")
    )
    assert (accuracy.metric, misses.metric) == ("accuracy", "misses")
    assert misses.value == pytest.approx(1000 * (1 - accuracy.value))
    assert misses.high > misses.value > 100
    assert (misses.higher_is_better, misses.shown_as) == (False, "number")
    means = [row.metric for row in result.differences if row.dataset == accuracy.dataset]
    assert means == ["accuracy", "misses"]


@pytest.mark.sweep
def test_a_second_metric_does_not_replace_the_headline(class_folders, tmp_path, monkeypatch):
    def pretrain(name):
        return fewsight.pretrain(
            class_folders, tmp_path / name, budget="2steps", settings=settings_for("dino")
        )

    alone = pretrain("alone")
    monkeypatch.setattr(Classes, "metrics", (Accuracy(), Misses()))
    with_second = pretrain("with second")
    assert [row.metric for row in with_second.results] == ["accuracy", "misses"] * len(alone.results)
    assert with_second.summary == alone.summary
    assert "accuracy" in alone.summary
