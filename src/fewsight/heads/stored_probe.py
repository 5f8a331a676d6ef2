"""A fitted probe as plain arrays, so that storing it pickles nothing.

scikit-learn and XGBoost are imported only by the probes that need them: they take seconds to load.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from fewsight.core.threads import ignoring_warnings
from fewsight.heads.batched.row_span import standardisation
from fewsight.heads.settings import LINEAR_PROBES, ProbeSettings

_SMALLEST_VOTE = 0.005


def scores_as_logits(probe: str, scores: np.ndarray) -> np.ndarray:
    """A probe's cross-validated scores on the scale of :meth:`StoredProbe.logits`."""
    if probe == "svm":
        return scores
    return np.log(scores + (np.finfo(np.float64).tiny if probe == "logistic" else _SMALLEST_VOTE))


@dataclass(frozen=True)
class StoredProbe:
    kind: Literal["linear", "forest", "xgboost"]
    arrays: dict[str, np.ndarray]

    @classmethod
    def fit(
        cls,
        probe: str,
        features: np.ndarray,
        labels: np.ndarray,
        groups: np.ndarray,
        settings: ProbeSettings,
        seed: int,
    ) -> "StoredProbe":
        """One of the probes of ``compare``, on ``labels`` that hold every class."""
        if probe in LINEAR_PROBES:
            return cls("linear", _linear_arrays(probe, features.astype(np.float64), labels, settings.c))
        if probe == "forest":
            return cls("forest", _forest_arrays(features, labels, groups, settings.trees, seed))
        from fewsight.heads.boosting import fit_booster

        booster = fit_booster(features, labels, int(labels.max()) + 1, settings, seed)
        return cls("xgboost", {"model": np.frombuffer(booster.save_raw("ubj"), dtype=np.uint8)})

    def logits(self, features: np.ndarray) -> np.ndarray:
        """[n, C]"""
        if self.kind == "linear":
            return features @ self.arrays["weight"].T + self.arrays["bias"]
        if self.kind == "forest":
            return scores_as_logits("forest", _walk_forest(self.arrays, features.astype(np.float32)))
        from fewsight.heads.boosting import booster_from_bytes, booster_probabilities

        return scores_as_logits(
            "xgboost", booster_probabilities(booster_from_bytes(self.arrays["model"]), features)
        )


def _linear_arrays(probe: str, features: np.ndarray, labels: np.ndarray, c: float) -> dict[str, np.ndarray]:
    from sklearn.linear_model import LogisticRegression
    from sklearn.svm import LinearSVC

    mean, scale = standardisation(features)
    exact = {"C": c, "tol": 1e-8, "max_iter": 10_000}
    model = LogisticRegression(**exact) if probe == "logistic" else LinearSVC(dual=False, **exact)
    # Newer releases would have alpha in place of C, and the oldest that we allow has no alpha.
    with ignoring_warnings(FutureWarning, message=".C. was deprecated"):
        model.fit((features - mean) / scale, labels)
    weight = model.coef_ / scale
    bias = model.intercept_ - weight @ mean[0]
    if len(weight) == 1:
        sides = np.array([-0.5, 0.5] if probe == "logistic" else [-1.0, 1.0])
        weight, bias = sides[:, None] * weight, sides * bias
    return {"weight": weight, "bias": bias}


def _forest_arrays(
    features: np.ndarray, labels: np.ndarray, groups: np.ndarray, count: int, seed: int
) -> dict[str, np.ndarray]:
    """All trees' nodes end to end. A leaf has a negative feature."""
    from fewsight.heads.forest import grow_forest

    trees = [tree.tree_ for tree in grow_forest(features, labels, groups, count, seed)]
    sizes = np.array([tree.node_count for tree in trees])
    roots = np.cumsum(sizes) - sizes
    children = np.concatenate([np.column_stack([tree.children_left, tree.children_right]) for tree in trees])
    return {
        "roots": roots,
        "children": children + np.repeat(roots, sizes)[:, None],
        "feature": np.concatenate([tree.feature for tree in trees]),
        "threshold": np.concatenate([tree.threshold for tree in trees]),
        "votes": np.concatenate([tree.value[:, 0] for tree in trees]),
    }


def _walk_forest(forest: dict[str, np.ndarray], features: np.ndarray) -> np.ndarray:
    votes = np.zeros((len(features), forest["votes"].shape[1]))
    for root in forest["roots"]:
        nodes = np.full(len(features), root)
        while len(rows := np.flatnonzero(forest["feature"][nodes] >= 0)):
            at = nodes[rows]
            goes_right = features[rows, forest["feature"][at]] > forest["threshold"][at]
            nodes[rows] = forest["children"][at, goes_right.astype(np.int64)]
        votes += forest["votes"][nodes]
    return votes / len(forest["roots"])
