"""The tree heads of ``compare``: a random forest and XGBoost.

scikit-learn and XGBoost take longer to import than the linear heads take to run, and XGBoost may lack a
system library. So each is imported only when its head is used.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.seeds import derive_seed, numpy_generator
from fewsight.data.folds import Fold
from fewsight.heads.base import (
    Arrays,
    Head,
    LabelledFeatures,
    UnlabelledFeatures,
    logits_as_votes,
    out_of_fold_scores,
    votes_as_logits,
)
from fewsight.targets.base import Target

if TYPE_CHECKING:
    from sklearn.tree import DecisionTreeClassifier

_FOREST_ARRAYS = ("roots", "children", "feature", "threshold", "votes")
_FEWEST_FOR_HISTOGRAMS = 500


@dataclass(frozen=True, eq=False, kw_only=True)
class ForestHead(Head):
    """A random forest of scikit-learn's trees, bagged over groups.

    The bagging is done here because ``RandomForestClassifier`` draws images and not groups, and on a few
    dozen rows spends most of its time outside the trees.
    """

    trees: int = 100
    nodes: Arrays = field(default_factory=dict, repr=False)
    """All trees' nodes end to end. A leaf has a negative ``feature``."""

    kind = "forest"
    ignores_scale = True

    def fit(
        self,
        train: LabelledFeatures,
        target: Target,
        seed: int,
        validation: LabelledFeatures | None = None,
        unlabelled: UnlabelledFeatures | None = None,
    ) -> Self:
        forest = self._grow(train, seed)
        trees = [tree.tree_ for tree in forest]
        sizes = np.array([tree.node_count for tree in trees])
        roots = np.cumsum(sizes) - sizes
        children = [np.column_stack([tree.children_left, tree.children_right]) for tree in trees]
        votes = np.zeros((sizes.sum(), len(target.names)))
        votes[:, forest[0].classes_] = np.concatenate([tree.value[:, 0] for tree in trees])
        nodes = {
            "roots": roots,
            "children": np.concatenate(children) + np.repeat(roots, sizes)[:, None],
            "feature": np.concatenate([tree.feature for tree in trees]),
            "threshold": np.concatenate([tree.threshold for tree in trees]),
            "votes": votes,
        }
        return replace(self, nodes=nodes)

    def scores(self, features: np.ndarray) -> np.ndarray:
        features = np.asarray(features, dtype=np.float32)
        roots, children, feature, threshold, leaf_votes = (self.nodes[name] for name in _FOREST_ARRAYS)
        votes = np.zeros((len(features), leaf_votes.shape[1]))
        for root in roots:
            reached = np.full(len(features), root)
            while (feature[reached] >= 0).any():
                rows = np.flatnonzero(feature[reached] >= 0)
                at = reached[rows]
                goes_right = features[rows, feature[at]] > threshold[at]
                reached[rows] = children[at, goes_right.astype(np.int64)]
            votes += leaf_votes[reached]
        return votes_as_logits(votes / len(roots))

    def arrays(self) -> dict[str, np.ndarray]:
        return dict(self.nodes)

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        return cls(trees=len(arrays["roots"]), nodes={name: arrays[name] for name in _FOREST_ARRAYS})

    def native_scores(self, scores: np.ndarray) -> np.ndarray:
        return logits_as_votes(scores)

    def cross_validate(
        self,
        data: LabelledFeatures,
        target: Target,
        folds: Sequence[Fold],
        seed: int,
        unlabelled: UnlabelledFeatures | None = None,
    ) -> np.ndarray:
        classes = len(target.names)
        uses_every_row = all(len(fold.train) + len(fold.test) == len(data) for fold in folds)
        if uses_every_row and len(folds) == len(np.unique(data.groups)):
            return votes_as_logits(self._leave_one_out_votes(data, classes, seed))

        def predict(train: np.ndarray, test: np.ndarray) -> np.ndarray:
            # The trees are at hand, and walk themselves more quickly than their arrays can be walked.
            forest = self._grow(data.subset(train), seed)
            features = np.asarray(data.features[test], dtype=np.float32)
            votes = np.zeros((len(test), classes))
            votes[:, forest[0].classes_] = sum(tree.tree_.predict(features) for tree in forest)
            return votes_as_logits(votes / self.trees)

        return out_of_fold_scores(predict, folds, len(data))

    def _grow(self, train: LabelledFeatures, seed: int) -> list["DecisionTreeClassifier"]:
        features = np.asarray(train.features, dtype=np.float32)
        names, ids = np.unique(train.groups, return_inverse=True)
        bags = _bags(len(names), len(names), seed)
        state = _random_state(seed)
        return [_grow_tree(features, train.y, next(bags)[ids], state) for _ in range(self.trees)]

    def _leave_one_out_votes(self, data: LabelledFeatures, classes: int, seed: int) -> np.ndarray:
        """Return [n, C] votes on each group by a forest's worth of trees that never saw it.

        A sample of g - 1 draws from g groups that happens to miss one is exactly a bootstrap sample of the
        others. So each tree serves every fold whose group it missed, and about three forests' worth of
        trees stand for g forests.
        """
        features = np.asarray(data.features, dtype=np.float32)
        names, ids = np.unique(data.groups, return_inverse=True)
        bags = _bags(len(names), len(names) - 1, seed)
        state = _random_state(seed)
        votes = np.zeros((len(data), classes))
        wanted = np.full(len(names), self.trees)
        while wanted.any():
            bag = next(bags)
            is_served = (bag == 0) & (wanted > 0)
            if is_served.any():
                tree = _grow_tree(features, data.y, bag[ids], state)
                rows = np.flatnonzero(is_served[ids])
                votes[np.ix_(rows, tree.classes_)] += tree.tree_.predict(features[rows])
                wanted -= is_served
        return votes / self.trees


def _bags(count: int, size: int, seed: int) -> Iterator[np.ndarray]:
    """Yield endless bootstrap samples: how often each of ``count`` groups is drawn in ``size`` draws."""
    generator = numpy_generator(seed, "forest bags")
    while True:
        yield np.bincount(generator.integers(count, size=size), minlength=count)


def _random_state(seed: int) -> np.random.RandomState:
    return np.random.RandomState(numpy_generator(seed, "forest splits").integers(2**32))


def _grow_tree(
    features: np.ndarray, y: np.ndarray, weights: np.ndarray, state: np.random.RandomState
) -> "DecisionTreeClassifier":
    from sklearn import config_context
    from sklearn.tree import DecisionTreeClassifier

    with config_context(skip_parameter_validation=True, assume_finite=True):
        tree = DecisionTreeClassifier(max_features="sqrt", random_state=state)
        return tree.fit(features, y, sample_weight=weights.astype(np.float64), check_input=False)


@dataclass(frozen=True, eq=False, kw_only=True)
class XgboostHead(Head):
    """Gradient-boosted trees. Each fit has one thread, as fits are small and many, and run side by side."""

    rounds: int = 30
    features_per_tree: int = 128
    booster: Any = field(default=None, repr=False)
    columns: np.ndarray | None = field(default=None, repr=False)
    """[C] the booster's column for each class. In release 0.1.0 it was the class's own."""

    kind = "xgboost"
    ignores_scale = True

    def fit(
        self,
        train: LabelledFeatures,
        target: Target,
        seed: int,
        validation: LabelledFeatures | None = None,
        unlabelled: UnlabelledFeatures | None = None,
    ) -> Self:
        xgboost = _xgboost()
        parameters = {
            "objective": "multi:softprob",
            "num_class": len(target.names),
            "tree_method": "exact" if len(train) < _FEWEST_FOR_HISTOGRAMS else "hist",
            "colsample_bytree": min(1.0, self.features_per_tree / train.features.shape[1]),
            "seed": derive_seed(seed, "xgboost") % 2**31,
            "nthread": 1,
        }
        columns = train.class_ranks(len(target.names))
        matrix = xgboost.DMatrix(train.features, columns[train.y], nthread=1)
        return replace(self, booster=xgboost.train(parameters, matrix, self.rounds), columns=columns)

    def scores(self, features: np.ndarray) -> np.ndarray:
        probabilities = self.booster.predict(_xgboost().DMatrix(features, nthread=1))
        if self.columns is not None:
            probabilities = probabilities[:, self.columns]
        return votes_as_logits(probabilities.astype(np.float64))

    def arrays(self) -> dict[str, np.ndarray]:
        model = {"model": np.frombuffer(self.booster.save_raw("ubj"), dtype=np.uint8)}
        return model if self.columns is None else model | {"columns": self.columns}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        booster = _xgboost().Booster(model_file=bytearray(arrays["model"].tobytes()))
        return cls(booster=booster, columns=arrays.get("columns"))

    def native_scores(self, scores: np.ndarray) -> np.ndarray:
        return logits_as_votes(scores)


def _xgboost() -> ModuleType:
    try:
        import xgboost
    # XGBoost reports a missing OpenMP library with an error of its own, which is a ValueError.
    except (ImportError, OSError, ValueError) as error:
        reason = " ".join(str(error).split())[:200]
        fix = "Run `brew install libomp`" if sys.platform == "darwin" else "Install XGBoost again"
        raise FewsightError(f"XGBoost cannot be loaded ({reason}). {fix}, or use --probe forest.") from error
    return xgboost
