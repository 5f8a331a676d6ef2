import numpy as np
import pytest
from scipy import special

from fewsight import FewsightError
from fewsight.heads.calibration import fit_inverse_temperature
from fewsight.predictor.classifier import ARRAYS, Classifier, calibrated_linear

NAMES = ["a", "b", "c"]


def fit(features, labels, classes, units, seed):
    return Classifier.of(
        *calibrated_linear(features, labels, len(classes), units, seed), classes, features, units, seed
    )


def blobs(n, gap, seed, width=60):
    labels = np.arange(n) % 3
    features = np.random.default_rng(seed).normal(size=(n, width)) + gap * np.eye(3, width)[labels] + 1
    return features.astype(np.float32), labels


def fitted(n, gap, seed=0):
    return fit(*blobs(n, gap, seed), NAMES, np.arange(n), seed)


@pytest.mark.parametrize("gap", [0, 2, 4])
def test_confidence_matches_accuracy_on_fresh_data(gap):
    fresh, truth = blobs(1500, gap, 99)
    fits = [fitted(45, gap, seed).probabilities(fresh) for seed in range(8)]
    excess = [fit.max(1).mean() - (fit.argmax(1) == truth).mean() for fit in fits]
    assert abs(np.mean(excess)) < 0.07


def test_sharpness_recovers_a_known_temperature():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(6000, 3)) * 2
    labels = rng.multinomial(1, special.softmax(logits, axis=1)).argmax(1)
    assert fit_inverse_temperature(5 * logits, labels) == pytest.approx(0.2, rel=0.08)


def test_a_few_right_answers_do_not_pass_for_certainty():
    features, _ = blobs(6, 50, 0)
    assert fitted(6, 50).probabilities(features).max() < 0.95


@pytest.mark.parametrize("units", [np.arange(3), np.zeros(3, dtype=int)])
def test_one_image_a_class_gives_labels_without_confidence(units):
    features, labels = blobs(3, 9, 0)
    probabilities = fit(features, labels, NAMES, units, 0).probabilities(features)
    assert probabilities.argmax(1).tolist() == [0, 1, 2]
    assert probabilities.max() < 0.4


def test_strange_images_are_flagged_and_ordinary_ones_seldom():
    fresh, _ = blobs(300, 3, 99)
    classifiers = [fitted(60, 3, seed) for seed in range(6)]
    assert np.mean([classifier.unfamiliar(fresh).mean() for classifier in classifiers]) < 0.06
    for strange in (3 * fresh, -0.05 * fresh):
        assert classifiers[0].unfamiliar(strange).all()


def test_saving_keeps_the_answers_and_damage_is_named(tmp_path):
    classifier, (fresh, _) = fitted(30, 3), blobs(20, 3, 1)
    with pytest.raises(FewsightError, match="holds no classifier"):
        Classifier.load(tmp_path)
    classifier.save(tmp_path)
    loaded = Classifier.load(tmp_path)
    np.testing.assert_allclose(loaded.probabilities(fresh), classifier.probabilities(fresh), atol=1e-12)
    with pytest.raises(FewsightError, match="60 features"):
        loaded.probabilities(fresh[:, :5])
    (tmp_path / ARRAYS).write_bytes(b"cut")
    with pytest.raises(FewsightError, match="damaged"):
        Classifier.load(tmp_path)
