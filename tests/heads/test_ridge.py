"""Ridge regression, its left-out scores and the weighing of blocks, against scikit-learn and naive loops."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge

from fewsight.core.feature_blocks import FeatureBlock
from fewsight.heads.base import LabelledFeatures
from fewsight.heads.blocks import column_factors
from fewsight.heads.ridge import PENALTY, RidgeHead, left_out_scores, ridge, trust_in
from fewsight.targets.classes import Classes

CLASSES = Classes(["a", "b", "c"])
BLOCKS = (FeatureBlock(40, 2.0), FeatureBlock(40, 2.0, is_semantic=False))


@pytest.mark.parametrize("columns", [5, 50])
def test_it_is_scikit_learns_ridge(columns):
    rng = np.random.default_rng(0)
    features, targets = rng.normal(3, 1, (20, columns)), rng.normal(size=(20, 3))
    expected = Ridge(alpha=0.7).fit(features, targets).predict(features + 1)
    np.testing.assert_allclose(ridge(features, targets, 0.7)(features + 1), expected, atol=1e-8)


@pytest.mark.parametrize("has_bias", [True, False])
def test_left_out_scores_are_those_of_refitting_without_each_group(has_bias):
    rng = np.random.default_rng(1)
    features, targets, groups = rng.normal(1, 1, (15, 8)), rng.normal(size=(15, 3)), rng.integers(0, 9, 15)
    expected = np.zeros_like(targets)
    for group in set(groups):
        held = groups == group
        model = Ridge(alpha=PENALTY, fit_intercept=has_bias).fit(features[~held], targets[~held])
        expected[held] = model.predict(features[held])
    np.testing.assert_allclose(left_out_scores(features, targets, groups, has_bias), expected, atol=1e-8)


@pytest.mark.parametrize("seed", range(5))
def test_each_block_gets_its_weight_whatever_its_width_and_scale(seed):
    rng = np.random.default_rng(seed)
    blocks = [FeatureBlock(int(width), float(rng.uniform(0.1, 3))) for width in rng.integers(1, 30, 3)]
    spread = np.concatenate([rng.random(block.width) * 10.0 ** rng.integers(-3, 3) for block in blocks])
    variances = np.split((spread * column_factors(spread, blocks)) ** 2, np.cumsum([b.width for b in blocks]))
    weights = np.array([block.weight for block in blocks])
    np.testing.assert_allclose([each.sum() for each in variances[:3]], weights / weights.sum())


def one_telling_block(count, telling, seed):
    """Return features of which one block shows the class, and the other strong clusters of no meaning."""
    rng = np.random.default_rng(seed)
    y = np.arange(count) % 3
    centres = np.random.default_rng(7).normal(size=(2, 30, 40))
    blocks = [centres[0, rng.integers(0, 30, count)], 0.45 * centres[1, y] + rng.normal(size=(count, 40))]
    features = np.hstack(blocks if telling else blocks[::-1]).astype(np.float32)
    return LabelledFeatures(features, y, np.arange(count))


@pytest.mark.parametrize("telling", [0, 1])
def test_the_weights_follow_the_block_that_tells_the_classes(telling):
    gains = []
    for seed in range(5):
        train, test = one_telling_block(30, telling, seed), one_telling_block(300, telling, 9)
        weighed, plain = (
            (RidgeHead(blocks=blocks).fit(train, CLASSES, 0).scores(test.features).argmax(1) == test.y).mean()
            for blocks in (BLOCKS, ())
        )
        gains.append(weighed - plain)
    assert np.mean(gains) > 0.03


def test_copies_of_an_image_vouch_for_no_weighting():
    rng = np.random.default_rng(0)
    groups = np.arange(60) // 4
    y = groups % 3
    memorable = rng.normal(size=(15, 50))[groups] / 7
    telling = (np.eye(3)[y] + rng.normal(0, 0.3, (15, 3))[groups]) / 2
    assert trust_in([memorable, telling], LabelledFeatures(telling, y, groups), 3)[1] > 0.9
    assert trust_in([memorable, telling], LabelledFeatures(telling, y, np.arange(60)), 3)[0] > 0.5


def test_a_block_that_never_varies_changes_no_answer():
    train = one_telling_block(30, 1, 0)
    features = train.features.copy()
    features[:, :40] = 3.7
    fitted = RidgeHead(blocks=BLOCKS).fit(LabelledFeatures(features, train.y, train.groups), CLASSES, 0)
    np.testing.assert_allclose(fitted.scores(train.features), fitted.scores(features), atol=1e-5)
    assert (fitted.scores(features).argmax(axis=1) == train.y).all()
