"""The heads of ``compare`` against a plain scikit-learn loop."""

from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from fewsight.data.folds import Fold, folds_of, stratified_assignment
from fewsight.heads.base import LabelledFeatures
from fewsight.heads.batched import heads as batched
from fewsight.heads.registry import make_head
from fewsight.heads.transforms import distances_to, head_for, reference_histograms
from fewsight.targets.classes import Classes

LINEAR_PROBES = ("logistic", "svm")
PROBES = Classes.comparison_heads


def sample(counts, width, gap=1.0, seed=0):
    rng, labels = np.random.default_rng(seed), np.repeat(np.arange(len(counts)), counts)
    features = rng.normal(size=(len(labels), width)) + gap * rng.normal(size=(len(counts), width))[labels]
    return features, labels


def histogram_rows(count):
    rng = np.random.default_rng(0)
    return np.hstack([rng.random((count, 8)), *rng.dirichlet(np.ones(32), (2, count))])


def classes_of(labels):
    return Classes([str(label) for label in range(labels.max() + 1)])


def quick_head(probe, classical=False, **settings):
    encoder = SimpleNamespace(blocks=(), needs_centring=classical, needs_references=classical)
    return head_for(encoder, make_head(probe, {"trees": 15, "rounds": 5} | settings))


def held_out(head, features, labels, folds, groups=None):
    data = LabelledFeatures(features, labels, np.arange(len(labels)) if groups is None else groups)
    return head.native_scores(head.cross_validate(data, classes_of(labels), folds, seed=0))


def held_out_together(head, features, labellings, folds):
    scores = head.cross_validate_labellings(features, labellings, classes_of(labellings), folds)
    return head.native_scores(scores)


def loop(probe, features, labels, folds, classical=False, c=1.0):
    scores = np.full((len(labels), labels.max() + 1), np.nan)
    for train, test in folds:
        inputs = features
        if classical:
            inputs = distances_to(reference_histograms(features[train], labels[train], 3), features)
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
    monkeypatch.setattr(batched, "_NUMBERS_AT_ONCE", 1)
    monkeypatch.setattr(batched, "_FEWEST_AT_ONCE", 2)
    features, labels = CASES[case]
    folds, rng = folds_of(np.arange(len(labels)) % 5), np.random.default_rng(0)
    labellings = np.stack([labels, rng.permutation(labels), rng.permutation(labels)])
    for ours, labelling in zip(
        held_out_together(quick_head(probe), features, labellings, folds), labellings, strict=True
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
    ours = held_out(quick_head(probe, c=c), features, labels, folds)
    np.testing.assert_allclose(ours, loop(probe, features, labels, folds, c=c), atol=1e-3)


@pytest.mark.parametrize("probe", LINEAR_PROBES)
def test_classical_references_are_refitted_for_each_fold_and_labelling(probe):
    features, labels = histogram_rows(15), np.arange(15) % 3
    folds, labellings = folds_of(np.arange(15) % 4), np.stack([labels, np.sort(labels)])
    ours = held_out_together(quick_head(probe, classical=True), features, labellings, folds)
    expected = [loop(probe, features, labelling, folds, classical=True) for labelling in labellings]
    np.testing.assert_allclose(ours, expected, atol=1e-3)


@pytest.mark.parametrize("probe", PROBES)
@pytest.mark.parametrize("classical", [False, True])
def test_a_groups_own_labels_never_reach_its_scores(probe, classical):
    features, groups = histogram_rows(18), np.arange(18) // 2
    labels = groups % 3
    relabelled = np.where(groups == 0, 1, labels)
    before, after = (
        held_out(quick_head(probe, classical), features, y, folds_of(groups), groups)
        for y in (labels, relabelled)
    )
    if probe == "forest" and not classical:
        # Its trees share one random stream, so other trees' labels reshuffle the splits. A leak would
        # show as a group being recognised by its twin images.
        twins = held_out(quick_head(probe), features[groups], labels, folds_of(groups), groups)
        assert twins[np.arange(18), labels].mean() < 0.45
    else:
        np.testing.assert_allclose(before[:2], after[:2], atol=1e-9)
        assert not np.allclose(before[2:], after[2:])


@pytest.mark.parametrize("rows", [2, 3, 4])
def test_svm_scores_are_not_reversed_on_a_few_rows(rows):
    features, labels = sample((rows, rows), 30, 3)
    scores = held_out(quick_head("svm"), features, labels, folds_of(np.arange(2 * rows)))
    assert (scores.argmax(1) == labels).all()


def test_the_shared_forest_votes_like_one_refitted_for_each_fold():
    features, labels = sample((5, 4, 3), 9, 0.8)
    folds = folds_of(np.arange(12))
    ours = held_out(quick_head("forest", trees=300), features, labels, folds)
    for train, test in folds[::6]:
        forest = RandomForestClassifier(300, random_state=0).fit(features[train], labels[train])
        np.testing.assert_allclose(ours[test], forest.predict_proba(features[test]), atol=0.13)


@pytest.mark.parametrize("probe", PROBES)
@pytest.mark.parametrize("counts", [(12, 12), (10, 8, 6)])
def test_the_fitted_head_is_the_one_that_was_cross_validated(probe, counts):
    features, labels = sample(counts, 10, 0.7)
    train, test = Fold(np.arange(1, 24, 2), np.arange(0, 24, 2))
    head = quick_head(probe)
    data = LabelledFeatures(features, labels, np.arange(24))
    validated = head.cross_validate(data, classes_of(labels), [Fold(train, test)], seed=0)[test]
    logits = head.fit(data.subset(train), classes_of(labels), seed=0).scores(features[test])
    np.testing.assert_allclose(logits - logits[:, :1], validated - validated[:, :1], atol=2e-3)


def test_stratified_folds_keep_groups_whole_and_classes_even():
    groups = np.random.default_rng(0).permutation(np.arange(20).repeat(np.arange(20) % 3 + 1))
    labels = (groups >= 15).astype(int)
    assignment = stratified_assignment(labels, groups, 5, seed=0)
    for train, test in folds_of(assignment):
        assert not set(groups[train]) & set(groups[test])
        assert np.bincount(np.unique(groups[test]) >= 15).tolist() == [3, 1]
    assert not np.array_equal(assignment, stratified_assignment(labels, groups, 5, seed=0, repeat=1))
