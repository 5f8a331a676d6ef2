"""The verdict on a batch, for a model of features that lie in clouds."""

import numpy as np
import pytest

import fewsight
from fewsight.core.feature_blocks import FeatureBlock
from fewsight.data.feature_dataset import features_in_memory
from fewsight.data.image_table import ImageTable
from fewsight.encoders.fusion import FusedEncoder
from fewsight.encoders.given import GivenFeatures
from fewsight.predictor.drift import Reference, ReferenceImages
from fewsight.targets.classes import Classes

pytestmark = pytest.mark.usefixtures("blank_figures")
WIDTH = 16


def clouds(rng, kinds, apart=4):
    return apart * np.eye(WIDTH)[kinds] + rng.normal(size=(len(kinds), WIDTH))


def model_of(data, folder):
    fewsight.compare(data, probe="logistic", permutations=0, out=folder, settings={"folds": 5, "repeats": 1})
    return fewsight.Predictor.load(folder)


@pytest.fixture(scope="module")
def training():
    kinds = np.arange(240) % 3
    return clouds(np.random.default_rng(0), kinds), kinds


@pytest.fixture(scope="module")
def model(training, tmp_path_factory):
    return model_of(training, tmp_path_factory.mktemp("model"))


def test_ordinary_batches_seldom_alarm(model):
    rng = np.random.default_rng(1)
    drifts = [model.predict(clouds(rng, rng.integers(3, size=60))).drift for _ in range(40)]
    assert sum(drift.changed for drift in drifts) <= 2 and sum(drift.shares_changed for drift in drifts) <= 2


def test_a_new_kind_is_found_sized_and_named(model):
    kinds = np.r_[np.arange(66) % 3, [3] * 33]
    result = model.predict(clouds(np.random.default_rng(2), kinds))
    drift = result.drift
    assert drift.changed and drift.p < 0.01 and drift.low < 1 / 3 < drift.high
    assert len(drift.most_novel) == 10 and np.mean([int(row) >= 66 for row in drift.most_novel]) >= 0.8
    assert "has changed" in result.summary and drift.most_novel[0] in result.summary


@pytest.mark.parametrize("apart", [4, 1.8])
def test_other_shares_of_the_classes_are_no_new_kind_even_where_many_answers_are_wrong(apart, tmp_path):
    rng = np.random.default_rng(3)
    kinds = np.arange(150) % 3
    model = model_of((clouds(rng, kinds, apart), kinds), tmp_path)
    drifts = [model.predict(clouds(rng, np.full(100, batch % 3), apart)).drift for batch in range(12)]
    assert all(drift.shares_changed for drift in drifts) and sum(drift.changed for drift in drifts) <= 1
    assert "“0” is" in drifts[0].summary and drifts[0].shares[0].now > 2 * drifts[0].shares[1].now


@pytest.mark.sweep
def test_a_huge_batch_does_not_alarm_over_a_small_change(tmp_path):
    rng = np.random.default_rng(4)
    kinds = np.arange(1500) % 3
    model = model_of((clouds(rng, kinds, apart=8), kinds), tmp_path)
    drift = model.predict(clouds(rng, np.where(np.arange(5000) % 20, np.arange(5000) % 3, 3), apart=8)).drift
    assert drift.p < 0.02 and not drift.changed and "only slightly" in drift.summary
    assert drift.images == 1000


def test_a_faint_trace_on_every_image_raises_no_alarm(tmp_path):
    rng = np.random.default_rng(10)
    kinds = np.arange(600) % 3

    # The images vary in few directions, and the trace lies in another.
    mixing = rng.normal(size=(WIDTH, 200))
    model = model_of((clouds(rng, kinds) @ mixing, kinds), tmp_path)
    trace = rng.normal(size=200)
    faint, plain = (model.predict(clouds(rng, kinds) @ mixing + size * trace).drift for size in (0.15, 2))
    assert not faint.changed and plain.changed and faint.distance < 0.05 < plain.distance


def test_many_images_of_a_few_subjects_count_as_a_few(model):
    rng = np.random.default_rng(5)
    grouped, alone = [], []
    for _ in range(20):
        subjects = clouds(rng, np.arange(12) % 3).repeat(8, axis=0)
        images = subjects + 0.1 * rng.normal(size=subjects.shape)
        grouped.append(model.predict({"features": images, "specimen": np.arange(96) // 8}).drift)
        alone.append(model.predict(images).drift)
    assert all(drift.changed for drift in alone)
    assert sum(drift.changed for drift in grouped) <= 2 and grouped[0].images == 12


def test_training_images_in_the_batch_neither_hide_a_change_nor_are_one(model, training):
    features, _ = training
    drift = model.predict(np.r_[features, clouds(np.random.default_rng(6), np.full(20, 3))]).drift
    assert drift.changed and drift.images == 20 and drift.size > 0.7
    result = model.predict(features)
    assert result.drift is None and any("not tested for drift" in notice for notice in result.notices)


def test_a_picture_that_fills_the_batch_is_named(model):
    ordinary = clouds(np.random.default_rng(9), np.arange(40) % 3)
    assert model.predict(np.r_[ordinary, np.zeros((40, WIDTH))]).summary.startswith(
        "40 of the 80 images are one"
    )
    assert "one and the same" in model.predict(np.zeros((40, WIDTH))).notices[-2]


@pytest.mark.parametrize("rare", [2, 6])
def test_a_change_that_pushes_every_image_into_a_rare_class_is_found(rare, tmp_path):
    rng = np.random.default_rng(11)
    kinds = np.r_[np.arange(80) % 2, [2] * rare]
    model = model_of((clouds(rng, kinds, apart=2), kinds), tmp_path)
    result = model.predict(clouds(rng, np.arange(600) % 2, apart=2) + 30 * np.eye(WIDTH)[2])
    assert {row.label for row in result.predictions} == {2}
    assert result.drift.changed and result.drift.size > 0.8


def test_a_small_batch_gets_no_verdict(model):
    assert model.predict(clouds(np.random.default_rng(7), np.full(19, 3))).drift is None


def reference_of(encoder, images):
    scores = np.zeros((len(images), 2))
    part = ReferenceImages(images, images.features, np.arange(len(images)), scores)
    return Reference.fit(encoder, Classes(["a", "b"]), part)


def test_the_reference_avoids_what_a_network_was_trained_on():
    images = features_in_memory(np.random.default_rng(8).normal(size=(100, 8)))
    trained = GivenFeatures("trained", 8)
    trained.image_table = ImageTable.of({"labelled": images.subset(np.arange(60))})
    assert sorted(reference_of(trained, images).features[:, 0]) == sorted(images.features[60:, 0])

    trained.width = 3
    fusion = FusedEncoder([GivenFeatures("frozen", 5), trained])
    reference = reference_of(fusion, images)
    assert len(reference.features) == 100
    assert [FeatureBlock(*block).weight > 0 for block in reference.blocks] == [True, False]
