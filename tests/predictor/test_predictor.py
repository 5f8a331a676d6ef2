import json
from dataclasses import replace

import numpy as np
import pytest
from scipy import special
from sklearn.neighbors import NearestNeighbors

from fewsight import FewsightError
from fewsight.core.run_folder import CLASSIFIER_ARRAYS_FILE, CLASSIFIER_FILE, ENCODER_FILE, claim
from fewsight.data.stored_features import read_features
from fewsight.encoders.given import GivenFeatures
from fewsight.evaluation.held_out import held_out_for_calibration
from fewsight.heads.base import LabelledFeatures
from fewsight.heads.registry import make_head
from fewsight.predictor.decision import DecisionRule, OutOfDistribution
from fewsight.predictor.predictor import Predictor
from fewsight.targets.classes import Classes, fit_inverse_temperature

TARGET = Classes(["a", "b", "c"])


def fit(features, y, groups, seed):
    train = LabelledFeatures(features, y, groups)
    head = make_head("linear").fit(train, TARGET, seed)
    rule = DecisionRule.fit(held_out_for_calibration(head, train, TARGET, seed), features, groups, seed)
    return Predictor(GivenFeatures("features", features.shape[1]), head, rule, TARGET)


def probabilities(predictor, features):
    return TARGET.probabilities(predictor.head.scores(features), predictor.rule.calibration)


def blobs(n, gap, seed, width=60):
    y = np.arange(n) % 3
    features = np.random.default_rng(seed).normal(size=(n, width)) + gap * np.eye(3, width)[y] + 1
    return features.astype(np.float32), y


def fitted(n, gap, seed=0):
    return fit(*blobs(n, gap, seed), np.arange(n), seed)


def as_dataset(features, folder):
    np.savez(folder / "features.npz", features=features)
    return read_features(folder / "features.npz")


def store(predictor, folder):
    with claim(folder, "run", {}):
        predictor.save(folder)
    return folder


def without_ledger(folder):
    """Lets a test damage a file without the check of hashes being the one to notice."""
    (folder / "fewsight.hashes").unlink()
    return folder


@pytest.mark.parametrize("gap", [0, 2, 4])
def test_confidence_matches_accuracy_on_fresh_data(gap):
    fresh, truth = blobs(1500, gap, 99)
    fits = [probabilities(fitted(45, gap, seed), fresh) for seed in range(8)]
    excess = [fit.max(1).mean() - (fit.argmax(1) == truth).mean() for fit in fits]
    assert abs(np.mean(excess)) < 0.07


def test_calibration_recovers_a_known_temperature():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(6000, 3)) * 2
    y = rng.multinomial(1, special.softmax(logits, axis=1)).argmax(1)
    assert fit_inverse_temperature(5 * logits, y) == pytest.approx(0.2, rel=0.08)


def test_a_few_right_answers_do_not_pass_for_certainty():
    features, _ = blobs(6, 50, 0)
    assert probabilities(fitted(6, 50), features).max() < 0.95


@pytest.mark.parametrize("groups", [np.arange(3), np.zeros(3, dtype=int)])
def test_one_image_a_class_gives_labels_without_confidence(groups):
    features, y = blobs(3, 9, 0)
    found = probabilities(fit(features, y, groups, 0), features)
    assert found.argmax(1).tolist() == [0, 1, 2]
    assert found.max() < 0.4


def test_strange_images_are_flagged_and_ordinary_ones_seldom():
    fresh, _ = blobs(300, 3, 99)
    tests = [OutOfDistribution.fit(blobs(60, 3, seed)[0], np.arange(60), seed) for seed in range(6)]
    assert np.mean([test.flags(fresh).mean() for test in tests]) < 0.06
    for strange in (3 * fresh, -0.05 * fresh):
        assert tests[0].flags(strange).all()


def test_grids_of_patches_are_flagged_by_their_means():
    rng = np.random.default_rng(0)
    grids = 1 + rng.normal(size=(40, 2, 3, 8))
    test = OutOfDistribution.fit(grids, np.arange(40), seed=0)
    means = grids.mean(axis=(1, 2))
    farthest = [
        NearestNeighbors(n_neighbors=1, metric=metric).fit(means).kneighbors()[0].max()
        for metric in ("euclidean", "cosine")
    ]
    np.testing.assert_allclose(test.limits, farthest, rtol=1e-4)
    assert not test.flags(grids).any()
    assert test.flags(4 + rng.normal(size=(5, 2, 3, 8))).all()


def test_saving_keeps_the_answers_and_the_caution(tmp_path):
    predictor = replace(fitted(30, 3), caution="Take care.")
    fresh = as_dataset(blobs(20, 3, 1)[0] * np.linspace(1, 2, 20)[:, None], tmp_path)
    loaded = Predictor.load(store(predictor, tmp_path / "model"))
    columns = loaded.answer(fresh).columns
    assert list(columns) == ["label", "probability", "unfamiliar"]
    assert columns == predictor.answer(fresh).columns
    assert set(columns["unfamiliar"]) == {False, True}
    assert loaded.caution == "Take care."
    with pytest.raises(FewsightError, match="60 features"):
        loaded.predict(as_dataset(fresh.features[:, :5], tmp_path))


def test_a_missing_changed_or_damaged_model_is_named(tmp_path):
    with claim(tmp_path, "run", {}), pytest.raises(FewsightError, match="holds no classifier"):
        Predictor.load(tmp_path)
    store(fitted(9, 3), tmp_path)
    (tmp_path / CLASSIFIER_ARRAYS_FILE).write_bytes(b"cut")
    with pytest.raises(FewsightError, match="not the file that fewsight wrote"):
        Predictor.load(tmp_path)
    with pytest.raises(FewsightError, match=r"classifier in .* is damaged"):
        Predictor.load(without_ledger(tmp_path))


@pytest.mark.parametrize(
    ("part", "name", "change"),
    [
        ("target", CLASSIFIER_FILE, {"target": {"kind": "novel"}}),
        ("head", CLASSIFIER_FILE, {"head": "novel"}),
        ("encoder", ENCODER_FILE, {"kind": "novel"}),
    ],
)
def test_an_unknown_kind_is_named(tmp_path, part, name, change):
    file = without_ledger(store(fitted(9, 3), tmp_path)) / name
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(FewsightError, match=f"{part}.* kind 'novel'"):
        Predictor.load(tmp_path)
