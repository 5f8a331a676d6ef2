"""Learning from a pool: what it gains, and what it must not assume."""

import numpy as np
import pytest

from fewsight.heads.base import LabelledFeatures, UnlabelledFeatures
from fewsight.heads.neighbour_graph import graphs_of
from fewsight.heads.propagation import PropagationHead, strays
from fewsight.heads.ridge import RidgeHead
from fewsight.targets.classes import Classes

CLASSES = Classes(["a", "b", "c", "d"])
CENTRES = np.random.default_rng(0).normal(size=(5, 150)) * 0.35


def images(counts, seed, noise=1.0):
    """Return features and classes. The noise hides the classes from a few labels, not from a pool."""
    y = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(counts)), counts))
    scatter = np.random.default_rng([seed, 1]).normal(0, noise, (len(y), 150))
    return (CENTRES[y] + scatter).astype(np.float32), y


def labelled(per_class, seed=1):
    features, y = images([per_class] * 4, seed)
    return LabelledFeatures(features, y, np.arange(len(y)))


def pool_of(counts):
    features, y = images(counts, seed=2)
    return UnlabelledFeatures(features, 1000 + np.arange(len(y))), y


def recalls(head, train, pool=None):
    features, y = images([100] * 4, seed=3)
    is_right = head.fit(train, CLASSES, 0, unlabelled=pool).scores(features).argmax(axis=1) == y
    return np.array([is_right[y == each].mean() for each in range(4)])


@pytest.mark.parametrize("counts", [(150, 150, 150, 150), (400, 120, 50, 30)])
def test_a_pool_helps_whatever_its_classes_shares(counts):
    train = labelled(2)
    pool, y = pool_of(counts)
    assert recalls(PropagationHead(), train, pool).mean() > recalls(RidgeHead(), train).mean() + 0.05
    predicted = PropagationHead().fit(train, CLASSES, 0, unlabelled=pool).scores(pool.features).argmax(axis=1)
    assert np.abs(np.bincount(predicted) - np.bincount(y)).max() < 0.05 * len(y)


def test_a_pool_is_not_followed_where_the_labels_cannot_be_told_apart():
    """The pool has four clear clusters, and each class has two labels in every one of them."""
    features, clusters = images([8] * 4, seed=1, noise=0.3)
    y = np.argsort(np.argsort(clusters, kind="stable")) % 4
    train = LabelledFeatures(features, y, np.arange(32))
    pool = UnlabelledFeatures(images([100] * 4, seed=2, noise=0.3)[0], 1000 + np.arange(400))
    assert (~strays(train, pool, (), 4)).sum() > 200
    fitted = PropagationHead().fit(train, CLASSES, 0, unlabelled=pool)
    np.testing.assert_allclose(fitted.weight, RidgeHead().fit(train, CLASSES, 0).weight, atol=1e-6)


def test_a_class_without_labels_stays_out():
    features, y = images([100] * 5, seed=2, noise=0.6)
    train = LabelledFeatures(*images([5] * 4, seed=1, noise=0.6), np.arange(20))
    is_stray = strays(train, UnlabelledFeatures(features, 1000 + np.arange(500)), (), 4)
    assert is_stray[y == 4].mean() > 0.8 > 0.05 > is_stray[y < 4].mean()


def test_a_pool_that_may_not_be_learned_from_leaves_the_plain_head():
    train = labelled(3)
    pool, _ = pool_of([30] * 4)
    plain = RidgeHead().fit(train, CLASSES, 0).weight
    barred = PropagationHead().fit(train, CLASSES, 0, unlabelled=pool.apart_from(pool.groups))
    np.testing.assert_array_equal(barred.weight, plain)
    assert not np.allclose(PropagationHead().fit(train, CLASSES, 0, unlabelled=pool).weight, plain)


def test_cross_validation_bars_the_group_mates_of_held_out_images():
    train = labelled(3)
    pool, _ = pool_of([30] * 4)
    mates = UnlabelledFeatures(pool.features, np.zeros(len(pool), int))
    folds = [(np.arange(1, 12), np.array([0]))]
    with_mates, without = (
        PropagationHead().cross_validate(train, CLASSES, folds, 0, p) for p in (mates, None)
    )
    np.testing.assert_array_equal(with_mates, without)


def test_a_labelled_image_meets_the_graph_as_one_of_the_pool_does():
    pool, _ = pool_of([40] * 4)
    (graph,) = graphs_of(pool, (), 4)
    np.testing.assert_allclose(graph.walk.sum(axis=1), 1, atol=1e-5)
    cosines = (graph.smoothed_outside(graph.projection(pool.features)) * graph.smoothed).sum(axis=1)
    assert (cosines / np.linalg.norm(graph.smoothed, axis=1) ** 2).min() > 0.9
    assert graphs_of(pool.apart_from(pool.groups), (), 4)[0] is graph


@pytest.mark.parametrize("distinct", [1, 3])
def test_a_pool_of_a_few_repeated_images_gives_finite_scores(distinct):
    features = images([1] * 4, seed=5)[0][np.arange(80) % distinct]
    train = labelled(3)
    fitted = PropagationHead().fit(train, CLASSES, 0, unlabelled=UnlabelledFeatures(features, np.arange(80)))
    assert np.isfinite(fitted.scores(train.features)).all()


def test_renaming_the_classes_changes_no_answer():
    train = labelled(3)
    pool, _ = pool_of([40] * 4)
    renamed = LabelledFeatures(train.features[::-1], 3 - train.y[::-1], train.groups[::-1])
    first, second = (PropagationHead().fit(each, CLASSES, 0, unlabelled=pool) for each in (train, renamed))
    np.testing.assert_allclose(first.scores(pool.features), second.scores(pool.features)[:, ::-1], atol=1e-3)
