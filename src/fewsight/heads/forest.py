"""Random forests of scikit-learn's trees, bagged over units.

The bagging is done here because ``RandomForestClassifier`` draws images and not units, and on a few
dozen rows spends most of its time outside the trees.
"""

from collections.abc import Iterator

import numpy as np
from sklearn import config_context
from sklearn.tree import DecisionTreeClassifier

from fewsight.core.seeds import numpy_generator


def _bags(count: int, size: int, seed: int) -> Iterator[np.ndarray]:
    """Endless bootstrap samples: how often each of ``count`` units is drawn in ``size`` draws."""
    generator = numpy_generator(seed, "forest bags")
    while True:
        yield np.bincount(generator.integers(count, size=size), minlength=count)


def _grow(
    features: np.ndarray, labels: np.ndarray, weights: np.ndarray, state: np.random.RandomState
) -> DecisionTreeClassifier:
    with config_context(skip_parameter_validation=True, assume_finite=True):
        tree = DecisionTreeClassifier(max_features="sqrt", random_state=state)
        return tree.fit(features, labels, sample_weight=weights.astype(np.float64), check_input=False)


def _random_state(seed: int) -> np.random.RandomState:
    return np.random.RandomState(numpy_generator(seed, "forest splits").integers(2**32))


def grow_forest(
    features: np.ndarray, labels: np.ndarray, groups: np.ndarray, trees: int, seed: int
) -> list[DecisionTreeClassifier]:
    features, state = np.asarray(features, dtype=np.float32), _random_state(seed)
    names, ids = np.unique(groups, return_inverse=True)
    bags = _bags(len(names), len(names), seed)
    return [_grow(features, labels, next(bags)[ids], state) for _ in range(trees)]


def forest_votes(forest: list[DecisionTreeClassifier], features: np.ndarray, classes: int) -> np.ndarray:
    """[n, C] shares of the vote."""
    features = np.asarray(features, dtype=np.float32)
    votes = np.zeros((len(features), classes))
    votes[:, forest[0].classes_] = sum(tree.tree_.predict(features) for tree in forest)
    return votes / len(forest)


def leave_one_out_votes(
    features: np.ndarray, labels: np.ndarray, groups: np.ndarray, trees: int, seed: int
) -> np.ndarray:
    """[n, C] votes on each unit by ``trees`` trees that never saw it.

    A sample of u - 1 draws from u units that happens to miss one is exactly a bootstrap sample of the
    others. So each tree serves every fold whose unit it missed, and about three forests' worth of
    trees stand for u forests.
    """
    features, state = np.asarray(features, dtype=np.float32), _random_state(seed)
    names, ids = np.unique(groups, return_inverse=True)
    votes = np.zeros((len(labels), labels.max() + 1))
    wanted = np.full(len(names), trees)
    bags = _bags(len(names), len(names) - 1, seed)
    while wanted.any():
        bag = next(bags)
        served = (bag == 0) & (wanted > 0)
        if served.any():
            tree, rows = _grow(features, labels, bag[ids], state), np.flatnonzero(served[ids])
            votes[np.ix_(rows, tree.classes_)] += tree.tree_.predict(features[rows])
            wanted -= served
    return votes / trees
