"""The batched probes against a plain scikit-learn loop."""

import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from fewsight.data.folds import Fold, folds_of, stratified_assignment
from fewsight.encoders.reference_distances import with_reference_distances
from fewsight.evaluation import cross_validation
from fewsight.evaluation.cross_validation import CrossValidation, Representation
from fewsight.evaluation.task import Task
from fewsight.heads.settings import LINEAR_PROBES, PROBES, ProbeSettings
from fewsight.heads.stored_probe import StoredProbe, scores_as_logits

QUICK = ProbeSettings(trees=15, rounds=5)


def sample(counts, width, gap=1.0, seed=0):
    rng, labels = np.random.default_rng(seed), np.repeat(np.arange(len(counts)), counts)
    features = rng.normal(size=(len(labels), width)) + gap * rng.normal(size=(len(counts), width))[labels]
    return features, labels


def histogram_rows(count):
    rng = np.random.default_rng(0)
    return np.hstack([rng.random((count, 8)), *rng.dirichlet(np.ones(32), (2, count))])


def validation(probe, features, labels, units=None, classical=False, settings=QUICK):
    task = Task(labels, np.arange(len(labels)) if units is None else units)
    return CrossValidation(probe, Representation(features, classical), task, settings)


def loop(probe, features, labels, folds, classical=False, c=1.0):
    scores = np.full((len(labels), labels.max() + 1), np.nan)
    for train, test in folds:
        inputs = with_reference_distances(features[train], labels[train], features) if classical else features
        exact = {"C": c, "tol": 1e-9, "max_iter": 10_000}
        model = LogisticRegression(**exact) if probe == "logistic" else LinearSVC(dual=False, **exact)
        fitted = make_pipeline(StandardScaler(), model).fit(inputs[train].astype(float), labels[train])
        held = (
            fitted.predict_proba(inputs[test])
            if probe == "logistic"
            else fitted.decision_function(inputs[test])
        )
        scores[np.ix_(test, fitted.classes_)] = held if held.ndim == 2 else np.column_stack([-held, held])
    return scores


def awkward():
    features, labels = sample((6, 5, 4), 40, 0.3)
    features[:, :3] = [0.1, 0, 1e6]
    features[:, 3] *= 1e-7
    features[7] = features[0]
    return features + 20 * features[:, 5:6] * (np.arange(40) > 20), labels


CASES = {
    "wide": sample((9, 4, 3), 200, 0.2),
    "two classes": sample((8, 6), 50, 0.3),
    "tall": sample((20, 15, 10, 5), 4),
    "separable": sample((15, 15), 2, 9),
    "awkward": awkward(),
    "a class missing from a fold": sample((6, 6, 1), 20),
}


@pytest.mark.parametrize("probe", LINEAR_PROBES)
@pytest.mark.parametrize("case", CASES)
def test_linear_scores_equal_the_loop(probe, case, monkeypatch):
    monkeypatch.setattr(cross_validation, "_NUMBERS_AT_ONCE", 1)
    monkeypatch.setattr(cross_validation, "_FEWEST_AT_ONCE", 2)
    features, labels = CASES[case]
    folds, rng = folds_of(np.arange(len(labels)) % 5), np.random.default_rng(0)
    labellings = np.stack([labels, rng.permutation(labels), rng.permutation(labels)])
    for ours, labelling in zip(
        validation(probe, features, labels).linear_scores(folds, labellings), labellings, strict=True
    ):
        expected = loop(probe, features, labelling, folds)
        known = ~np.isnan(expected)
        np.testing.assert_allclose(ours[known], expected[known], atol=1e-3)
        assert (ours.argmax(1) == np.nanargmax(expected, axis=1)).all()


@pytest.mark.parametrize("probe", LINEAR_PROBES)
@pytest.mark.parametrize("c", [1e-4, 1, 100])
def test_leave_one_out_equals_the_loop_at_any_strength(probe, c):
    features, labels = sample((4, 3, 3), 14, 0.4)
    folds = folds_of(np.arange(len(labels)))
    ours = validation(probe, features, labels, settings=ProbeSettings(c=c)).scores(folds)
    np.testing.assert_allclose(ours, loop(probe, features, labels, folds, c=c), atol=1e-3)


@pytest.mark.parametrize("probe", LINEAR_PROBES)
def test_classical_references_are_refitted_for_each_fold_and_labelling(probe):
    features, labels = histogram_rows(15), np.arange(15) % 3
    folds, labellings = folds_of(np.arange(15) % 4), np.stack([labels, np.sort(labels)])
    ours = validation(probe, features, labels, classical=True).linear_scores(folds, labellings)
    expected = [loop(probe, features, labelling, folds, classical=True) for labelling in labellings]
    np.testing.assert_allclose(ours, expected, atol=1e-3)


@pytest.mark.parametrize("probe", PROBES)
@pytest.mark.parametrize("classical", [False, True])
def test_a_groups_own_labels_never_reach_its_scores(probe, classical):
    features, units = histogram_rows(18), np.arange(18) // 2
    labels = units % 3
    relabelled = np.where(units == 0, 1, labels)
    before, after = (
        validation(probe, features, y, units, classical).scores(folds_of(units)) for y in (labels, relabelled)
    )
    if probe == "forest" and not classical:
        # Its trees share one random stream, so other trees' labels reshuffle the splits. A leak would
        # show as a group being recognised by its twin images.
        twins = validation(probe, features[units], labels, units).scores(folds_of(units))
        assert twins[np.arange(18), labels].mean() < 0.45
    else:
        np.testing.assert_allclose(before[:2], after[:2], atol=1e-9)
        assert not np.allclose(before[2:], after[2:])


@pytest.mark.parametrize("rows", [2, 3, 4])
def test_svm_scores_are_not_reversed_on_a_few_rows(rows):
    features, labels = sample((rows, rows), 30, 3)
    assert (
        validation("svm", features, labels).scores(folds_of(np.arange(2 * rows))).argmax(1) == labels
    ).all()


def test_the_shared_forest_votes_like_one_refitted_for_each_fold():
    features, labels = sample((5, 4, 3), 9, 0.8)
    folds = folds_of(np.arange(12))
    ours = validation("forest", features, labels, settings=ProbeSettings(trees=300)).scores(folds)
    for train, test in folds[::6]:
        forest = RandomForestClassifier(300, random_state=0).fit(features[train], labels[train])
        np.testing.assert_allclose(ours[test], forest.predict_proba(features[test]), atol=0.13)


@pytest.mark.parametrize("probe", PROBES)
@pytest.mark.parametrize("counts", [(12, 12), (10, 8, 6)])
def test_the_stored_probe_is_the_one_that_was_cross_validated(probe, counts):
    features, labels = sample(counts, 10, 0.7)
    train, test = Fold(np.arange(1, 24, 2), np.arange(0, 24, 2))
    held_out = scores_as_logits(probe, validation(probe, features, labels).scores([Fold(train, test)])[test])
    logits = StoredProbe.fit(probe, features[train], labels[train], train, QUICK, 0).logits(features[test])
    np.testing.assert_allclose(logits - logits[:, :1], held_out - held_out[:, :1], atol=2e-3)


def test_stratified_folds_keep_units_whole_and_classes_even():
    units = np.random.default_rng(0).permutation(np.arange(20).repeat(np.arange(20) % 3 + 1))
    labels = (units >= 15).astype(int)
    assignment = stratified_assignment(labels, units, 5, seed=0)
    for train, test in folds_of(assignment):
        assert not set(units[train]) & set(units[test])
        assert np.bincount(np.unique(units[test]) >= 15).tolist() == [3, 1]
    assert not np.array_equal(assignment, stratified_assignment(labels, units, 5, seed=0, repeat=1))
