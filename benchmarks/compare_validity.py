"""False alarms, power and interval coverage of ``compare``, on simulated sets of 21 + 9 + 7 groups.

Run as ``python -m benchmarks.compare_validity [alarms] [power] [coverage]``. No data are needed.

Features are Gaussian with a decaying spectrum, like an encoder's. The truth behind an interval is
what scikit-learn's probe, fitted on the whole simulated set, scores on 3,000 fresh images.
"""

import sys
import warnings
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
from numpy.random import Generator
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.harness import Ledger
from fewsight.data.folds import Scheme
from fewsight.evaluation.ranking import Comparison, Entrant, Ranking
from fewsight.heads.registry import make_head
from fewsight.targets.classes import Classes

NULL_SETS, POWER_SETS, COVERAGE_SETS = 500, 100, 200
PERMUTATIONS = 99
FRESH = 3000


@dataclass(frozen=True)
class World:
    effect: float
    width: int = 64
    counts: tuple[int, ...] = (21, 9, 7)
    group_size: int = 1
    """Groups have one to this many images, which share most of their noise and their label."""
    folds: int | None = None

    def labelled(self, rng: Generator, scale: int = 1) -> tuple[np.ndarray, np.ndarray]:
        labels = np.repeat(np.arange(len(self.counts)), np.multiply(self.counts, scale))
        groups = np.repeat(np.arange(len(labels)), rng.integers(1, self.group_size + 1, len(labels)))
        return labels[groups], groups

    def features(self, rng: Generator, labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
        noise = rng.standard_normal((len(labels), self.width), dtype=np.float32)
        if self.group_size > 1:
            noise = 0.5 * noise + 0.87 * rng.standard_normal((groups[-1] + 1, self.width), np.float32)[groups]
        noise[np.arange(len(labels)), 2 * labels + 1] += self.effect
        return noise @ mixing(self.width)

    def fresh(self, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
        labels, groups = self.labelled(rng, 2 * FRESH // (sum(self.counts) * (1 + self.group_size)))
        return self.features(rng, labels, groups), labels

    def rank(
        self,
        encoders: dict[str, np.ndarray],
        labels: np.ndarray,
        groups: np.ndarray,
        seed: int,
        shuffles: int,
    ) -> Ranking:
        scheme = Scheme.leave_one_out(groups)
        if self.folds:
            scheme = Scheme.stratified(labels, groups, self.folds, 3, seed)
        grades = np.arange(len(self.counts))
        comparison = Comparison(
            "simulated", labels, groups, Classes(grades.astype(str)), scheme, seed, grades
        )
        head = make_head("logistic")
        return comparison.rank(
            [Entrant(name, head, features, shuffles) for name, features in encoders.items()]
        )


@cache
def mixing(width: int) -> np.ndarray:
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(width, width)))[0]
    return (rotation / np.sqrt(np.arange(1, width + 1))[:, None]).astype(np.float32)


def truth(
    features: np.ndarray, labels: np.ndarray, fresh: np.ndarray, fresh_labels: np.ndarray
) -> dict[str, float]:
    model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=500)).fit(features, labels)
    probabilities = model.predict_proba(fresh)
    predicted, classes = probabilities.argmax(1), range(probabilities.shape[1])
    return {
        "auc": np.mean([metrics.roc_auc_score(fresh_labels == c, probabilities[:, c]) for c in classes]),
        "accuracy": np.mean(predicted == fresh_labels),
        "balanced_accuracy": metrics.balanced_accuracy_score(fresh_labels, predicted),
        "f1": metrics.f1_score(fresh_labels, predicted, average="macro"),
        "kappa": metrics.cohen_kappa_score(fresh_labels, predicted, weights="quadratic"),
    }


def false_alarms(world: World) -> dict[str, object]:
    """Three useless encoders of different widths."""
    single, best, raw, corrected = [], [], [], []
    for seed in range(NULL_SETS):
        rng = np.random.default_rng([1, seed])
        labels, groups = world.labelled(rng)
        encoders = {str(w): replace(world, width=w).features(rng, labels, groups) for w in (8, 64, 128)}
        ranking = world.rank(encoders, labels, groups, seed, PERMUTATIONS)
        single.append([result.p < 0.05 for result in ranking.results])
        best.append(min(result.p_adjusted for result in ranking.results) < 0.05)
        raw.append(ranking.estimate(ranking.winner).value)
        corrected.append(ranking.corrected().value)
    return {
        "each encoder": np.mean(single, axis=0).tolist(),
        "best of three, uncorrected": np.any(single, axis=1).mean(),
        "best of three, corrected": np.mean(best),
        "winner's AUC": np.mean(raw),
        "winner's corrected AUC": np.mean(corrected),
    }


def effect_for(world: World, auc: float) -> float:
    low, high = 0.0, 8.0
    for _ in range(8):
        trial, rng = replace(world, effect=(low + high) / 2), np.random.default_rng(2)
        fresh, sets = trial.fresh(rng), [trial.labelled(rng) for _ in range(20)]
        reached = np.mean([truth(trial.features(rng, y, groups), y, *fresh)["auc"] for y, groups in sets])
        low, high = (trial.effect, high) if reached < auc else (low, trial.effect)
    return (low + high) / 2


def power(world: World) -> dict[str, object]:
    world = replace(world, effect=effect_for(world, 0.85))
    fresh, found, aucs = world.fresh(np.random.default_rng(3)), [], []
    for seed in range(POWER_SETS):
        rng = np.random.default_rng([4, seed])
        labels, groups = world.labelled(rng)
        features = world.features(rng, labels, groups)
        found.append(world.rank({"": features}, labels, groups, seed, PERMUTATIONS).winner.p < 0.05)
        aucs.append(truth(features, labels, *fresh)["auc"])
    return {"AUC on fresh data": np.mean(aucs), "found": np.mean(found)}


def coverage(world: World) -> dict[str, object]:
    """Two encoders, the second with three quarters of the effect: coverage and mean width."""
    worlds = {"strong": world, "weak": replace(world, effect=0.75 * world.effect)}
    fresh = {name: each.fresh(np.random.default_rng(5)) for name, each in worlds.items()}
    records: dict[str, list] = {}
    for seed in range(COVERAGE_SETS):
        rng = np.random.default_rng([6, seed])
        labels, groups = world.labelled(rng)
        features = {name: each.features(rng, labels, groups) for name, each in worlds.items()}
        ranking = world.rank(features, labels, groups, seed, shuffles=0)
        comparison = ranking.comparison
        strong, weak = ranking.results
        true = {name: truth(features[name], labels, *fresh[name]) for name in worlds}
        checks = {
            name: (ranking.estimate(strong, name).interval(), true["strong"][name])
            for name in comparison.metrics
        }
        checks["auc_within_folds"] = comparison.auc_within_folds(strong).interval(), true["strong"]["auc"]
        checks["winner's auc"] = ranking.corrected().interval(), true[ranking.winner.encoder]["auc"]
        for name in ("auc", "accuracy"):
            difference = ranking.estimate(strong, name).minus(ranking.estimate(weak, name))
            checks[f"{name} difference"] = difference, true["strong"][name] - true["weak"][name]
        for name, ((_, low, high), target) in checks.items():
            records.setdefault(name, []).append((low <= target <= high, high - low, target))
    return {
        name: dict(zip(("covered", "width", "truth"), np.mean(rows, axis=0), strict=True))
        for name, rows in records.items()
    }


GROUPS = {"counts": (10, 5, 5), "group_size": 4}
STUDIES = {
    "alarms": (
        false_alarms,
        {"images": World(0), "groups": World(0, **GROUPS), "groups in 5 folds": World(0, **GROUPS, folds=5)},
    ),
    "power": (power, {"768 features": World(0, width=768), "16 features": World(0, width=16)}),
    "coverage": (
        coverage,
        {
            "no effect": World(0),
            "weak": World(1.3),
            "clear": World(2.2),
            "nearly perfect": World(4),
            "768 features": World(2.2, width=768),
            "two classes": World(1.8, counts=(20, 17)),
            "groups": World(2.2, **GROUPS),
            "150 images in 5 folds": World(1.8, counts=(80, 40, 30), folds=5),
        },
    ),
}


def main() -> None:
    warnings.simplefilter("ignore")
    ledger = Ledger("compare_validity")
    for study in sys.argv[1:] or STUDIES:
        measure, worlds = STUDIES[study]
        for name, world in worlds.items():
            print(f"{study}, {name}:")
            for key, value in ledger.measure(f"{study}/{name}", partial(measure, world)).items():
                shown = (
                    {k: round(float(v), 3) for k, v in value.items()}
                    if isinstance(value, dict)
                    else np.round(value, 3)
                )
                print(f"  {key}: {shown}", flush=True)


if __name__ == "__main__":
    main()
