from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.metrics import balanced_accuracy_score, precision_score, recall_score

from fewsight.evaluation.held_out import HeldOut
from fewsight.evaluation.recall import balanced_accuracy, class_precisions, class_recalls, class_table
from fewsight.evaluation.rows import Scored
from fewsight.targets.classes import Classes


def predictions(labels, predicted, names="abcd", groups=None):
    target = Classes(list(names))
    scores = np.eye(len(names))[target.encode(predicted)]
    return HeldOut(
        scores, target.encode(labels), np.arange(len(labels)) if groups is None else groups, target
    )


def balanced(held_out, labels):
    return balanced_accuracy(Scored("chosen", "classifier", "data", held_out), labels)


@pytest.fixture
def uneven():
    """The model never answers c, answers d although no image has it, and has never learned z."""
    rng = np.random.default_rng(0)
    labels = rng.choice(list("abcz"), 200, p=[0.6, 0.25, 0.1, 0.05]).tolist()
    return labels, [
        each if each in "ab" and rng.random() < 0.7 else rng.choice(list("abd")) for each in labels
    ]


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_the_figures_are_those_of_scikit_learn(uneven):
    labels, predicted = uneven
    held_out = predictions(labels, predicted)
    recalls = class_recalls(held_out, labels)
    assert [row.recall for row in recalls] == pytest.approx(
        recall_score(labels, predicted, labels=list("abcz"), average=None)
    )
    precisions = class_precisions(held_out, labels)
    assert [(row.label, row.n) for row in precisions] == [(name, predicted.count(name)) for name in "abcdz"]
    expected = precision_score(labels, predicted, average=None, zero_division=np.nan)
    assert [row.precision for row in precisions] == [
        None if np.isnan(value) else pytest.approx(value) for value in expected
    ]
    first = precisions[0]
    wilson = binomtest(round(first.precision * first.n), first.n).proportion_ci(method="wilson")
    assert (first.low, first.high) == pytest.approx(tuple(wilson))
    row = balanced(held_out, labels)
    assert (row.value, row.baseline) == pytest.approx((balanced_accuracy_score(labels, predicted), 1 / 4))


def test_the_table_says_what_is_undefined(uneven):
    labels, predicted = uneven
    held_out = predictions(labels, predicted)
    table = class_table(class_recalls(held_out, labels), class_precisions(held_out, labels), "tiles")
    rows = {row[0]: row for row in table.rows}
    assert table.header[1] == "tiles"
    assert rows["c"][4:] == ["0", "undefined", "never predicted"]
    assert rows["d"][1:3] == ["0", "undefined"] and rows["d"][5] == "0.0%"


def widths(held_out, labels):
    rows = [
        class_recalls(held_out, labels, allow_for_folds=True)[0],
        class_precisions(held_out, labels)[0],
        balanced(held_out, labels),
    ]
    return np.array([row.high - row.low for row in rows])


def test_copies_in_a_group_narrow_no_interval_and_folds_widen_all(uneven):
    labels, predicted = uneven
    once = predictions(labels, predicted)
    copied = predictions(labels * 9, predicted * 9, groups=np.tile(np.arange(200), 9))
    assert widths(copied, labels * 9) == pytest.approx(widths(once, labels), rel=0.15)
    assert (widths(replace(once, is_cross_validated=True), labels) > 1.1 * widths(once, labels)).all()


def test_a_tie_is_shared_between_the_classes():
    labels = list("aaab")
    held_out = replace(predictions(labels, labels, "ab"), scores=np.array([[1, 0], [0, 0], [0, 0], [0, 0]]))
    assert [row.precision for row in class_precisions(held_out, labels)] == pytest.approx(
        [2 / 2.5, 0.5 / 1.5]
    )


def test_the_interval_of_balanced_accuracy_holds_with_a_rare_class():
    rng = np.random.default_rng(0)
    labels = ["a"] * 60 + ["b"] * 4
    covered = []
    for _ in range(60):
        is_right = rng.random(64) < [0.95] * 60 + [0.75] * 4
        predicted = np.where(is_right, labels, ["b"] * 60 + ["a"] * 4).tolist()
        row = balanced(predictions(labels, predicted, "ab"), labels)
        covered.append(row.low <= 0.85 <= row.high)
    assert np.mean(covered) >= 0.9
