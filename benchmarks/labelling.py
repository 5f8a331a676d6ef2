"""What ``label`` asks, beside random choice, margin sampling and TypiClust; its accuracy; and its review.

``python -m benchmarks.labelling [choice|accuracy|review ...]``

The true labels answer. Each of six draws takes a new three tenths of a set's groups for testing, and leaves
the rest as the pool: as it is, or with a long tail, in which the classes keep from all to a tenth. Every
method gets the same features, screens of 20, and the same classifiers: the page's, and a plain logistic
probe. The others choose from the whole pool, and ours from the four fifths that are not kept for checks.
Checks are not counted among the labels of any method, as all would need them.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import StandardScaler

from benchmarks.harness import Ledger
from benchmarks.label_draws import domain, mean_with_interval
from fewsight.core.feature_blocks import FeatureBlock
from fewsight.curation.features import labelling_encoder
from fewsight.curation.labelling.choosing import SCREEN, choose
from fewsight.curation.labelling.model import Examples, LabelModel
from fewsight.curation.labelling.pool import LabellingPool
from fewsight.curation.labelling.progress import are_checks_due, progress_of
from fewsight.curation.labelling.review import disputed_labels
from fewsight.curation.labelling.space import LabelSpace
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.loading import load_images
from fewsight.data.splits import group_keys, hold_out
from fewsight.heads.blocks import column_factors, mean_and_spread, usual_weighting
from fewsight.heads.neighbour_graph import unit

SETS = ("eurosat", "cifar10", "flowers", "coffee-symptom", "kth-tips")
DRAWS = range(6)
SHAPES = ("as it is", "long tail")
LABELS_A_CLASS = (2, 5, 10)
RANDOM_LABELS_A_CLASS = (2, 5, 10, 15, 20, 25, 30, 40)
MOST_ANSWERS = 600


@cache
def embedded(name: str) -> tuple[ImageDataset, np.ndarray, tuple[FeatureBlock, ...]]:
    items = [*domain(name).pool, *domain(name).test]
    images = load_images(([item.path for item in items], [item.label for item in items]))
    encoder = labelling_encoder(images, None, None, 0, "cpu", None, None)
    return images, np.array(encoder.features(images)), encoder.blocks


@dataclass
class Trial:
    """One draw of a pool and a test set."""

    y: np.ndarray
    pool: LabellingPool
    test: np.ndarray
    space: LabelSpace
    scaled: np.ndarray
    """The whole features, standardised on the pool and at length 1."""
    shares: np.ndarray
    """How much of each class the pool keeps."""
    draw: int

    @classmethod
    def of(cls, name: str, shape: str, draw: int) -> "Trial":
        images, features, blocks = embedded(name)
        y = images.y()
        rng = np.random.default_rng([2029, draw])
        is_test = hold_out(y, group_keys(images), 0.3, draw)
        shares = rng.permutation(np.geomspace(1, 0.1 if shape == "long tail" else 1, y.max() + 1))
        pool = LabellingPool.of(images, np.flatnonzero(~is_test & (rng.random(len(y)) < shares[y])))
        # The page's order is the same for every user. Here each draw has its own, and its own checks.
        names = rng.permutation(len(y))
        groups = names[np.unique(pool.groups, return_inverse=True)[1]]
        rows = pool.rows[np.argsort(names[pool.pictures[pool.rows]], kind="stable")]
        pool = LabellingPool(rows, groups, pool.pictures)
        nothing = np.zeros(len(y), bool)
        space = LabelSpace.of(features, blocks, pool, pool.roles(nothing, nothing, nothing))
        space.place(np.flatnonzero(is_test), features[is_test])
        mean, spread = mean_and_spread(features[rows])
        scaled = unit((features - mean) * column_factors(spread, usual_weighting(blocks, len(mean))))
        return cls(y, pool, np.flatnonzero(is_test), space, scaled.astype(np.float32), shares, draw)

    @property
    def classes(self) -> int:
        return int(self.y.max()) + 1

    def mask(self, rows: np.ndarray) -> np.ndarray:
        return np.isin(np.arange(len(self.y)), rows)

    def examples(self, rows: np.ndarray) -> Examples:
        return Examples(rows, np.eye(self.classes, dtype=bool)[self.y[rows]], False)

    def model(self, rows: np.ndarray) -> LabelModel | None:
        return LabelModel.fit(self.space, self.examples(rows))

    def accuracies(self, rows: np.ndarray) -> list[float]:
        """Those of the page's model and of the probe, on the test set."""
        model = self.model(rows)
        if model is None:
            return [float(np.mean(self.y[self.test] == self.y[rows[0]]))] * 2
        probe = LogisticRegression(C=100, max_iter=300).fit(self.scaled[rows], self.y[rows])
        answers = (model.answers(self.test).argmax(axis=1), probe.predict(self.scaled[self.test]))
        return [float(np.mean(each == self.y[self.test])) for each in answers]


def ours(trial: Trial, asked: np.ndarray, count: int) -> np.ndarray:
    nothing = trial.mask(asked[:0])
    roles = trial.pool.roles(trial.mask(asked), nothing, nothing)
    return choose(trial.space, trial.model(asked), asked, roles.to_choose, count)


def at_random(trial: Trial, asked: np.ndarray, count: int) -> np.ndarray:
    return trial.pool.rows[~np.isin(trial.pool.rows, asked)][:count]


def by_margin(trial: Trial, asked: np.ndarray, count: int) -> np.ndarray:
    """The smallest margins of the page's model, after a first screen at random."""
    left = at_random(trial, asked, len(trial.y))
    model = trial.model(asked)
    return left[:count] if model is None else left[np.argsort(model.margins(model.scores(left)))[:count]]


def typiclust(trial: Trial, asked: np.ndarray, count: int) -> np.ndarray:
    """The densest image of each of the largest clusters with the fewest labels.

    "Active Learning on a Budget: Opposite Strategies Suit High and Low Budgets" has the method.
    """
    rows = trial.pool.rows
    clusters = KMeans(len(asked) + count, n_init=3, random_state=trial.draw).fit_predict(trial.scaled[rows])
    sizes = np.bincount(clusters)
    is_asked = np.isin(rows, asked)
    order = np.lexsort((-sizes, np.bincount(clusters, is_asked), sizes <= 5))
    picks: list[int] = []
    for cluster in np.tile(order, count):
        members = np.flatnonzero((clusters == cluster) & ~is_asked)
        if len(members) and len(picks) < count:
            points = trial.scaled[rows[members]]
            distances = np.sort(np.sqrt((2 - 2 * points @ points.T).clip(0)), axis=1)
            picks.append(members[distances[:, 1 : 1 + min(20, len(members) // 2)].sum(axis=1).argmin()])
            is_asked[picks[-1]] = True
    return rows[picks]


METHODS: dict[str, Callable[[Trial, np.ndarray, int], np.ndarray]] = {
    "label": ours,
    "random": at_random,
    "margin": by_margin,
    "TypiClust": typiclust,
}


def learning_curves(name: str, shape: str, draw: int) -> dict[str, list[list[float]]]:
    trial = Trial.of(name, shape, draw)
    curves = {}
    for method, pick in METHODS.items():
        asked = np.zeros(0, np.int64)
        curves[method] = []
        for budget in RANDOM_LABELS_A_CLASS if method == "random" else LABELS_A_CLASS:
            # Each method is told the budget, so that TypiClust has as many clusters as labels.
            while (count := min(SCREEN, min(budget * trial.classes, len(trial.pool.rows)) - len(asked))) > 0:
                asked = np.concatenate([asked, pick(trial, asked, count)])
            curves[method].append(trial.accuracies(asked))
    return curves


def labels_to_match(random_curve: np.ndarray, accuracy: float) -> str:
    """How many times ten labels a class random choice needs, by its mean curve."""
    if random_curve.max() < accuracy:
        return f"over {RANDOM_LABELS_A_CLASS[-1] / 10:.0f}"
    return f"{np.interp(accuracy, np.maximum.accumulate(random_curve), RANDOM_LABELS_A_CLASS) / 10:.1f}"


def choice(ledger: Ledger) -> None:
    found = {
        key: ledger.measure(f"choice/{key}", partial(learning_curves, *key))
        for key in product(SETS, SHAPES, DRAWS)
    }
    parts = [(SETS, SHAPES), *((SETS, (shape,)) for shape in SHAPES), *(((name,), SHAPES) for name in SETS)]
    for (head, title), (names, shapes) in product(enumerate(("The page's model", "A probe")), parts):
        # For each method: [draws, budgets].
        curves = {
            method: np.mean(
                [[found[*key, draw][method] for draw in DRAWS] for key in product(names, shapes)], 0
            )[..., head]
            for method in METHODS
        }
        times = labels_to_match(curves["random"].mean(axis=0), curves["label"][:, -1].mean())
        print(f"{title}, {' + '.join(names)}, {' + '.join(shapes)}. Random needs {times} times the labels.")
        for index, budget in enumerate(LABELS_A_CLASS):
            own = curves["label"][:, index]
            leads = (
                f"{method} {mean_with_interval(own - curves[method][:, index])}"
                for method in list(METHODS)[1:]
            )
            print(f"  {budget:2} a class: {100 * own.mean():.1f}, less", ", ".join(leads))


def screens_of(trial: Trial) -> Iterator[dict[str, Any]]:
    """What the page shows after each screen, beside the accuracy on new images of the pool's kind."""
    training = checks = np.zeros(0, np.int64)
    while len(training) + len(checks) < MOST_ANSWERS:
        is_check = trial.mask(checks)
        roles = trial.pool.roles(trial.mask(training) | is_check, is_check, trial.mask(checks[:0]))
        model = trial.model(training)
        progress = progress_of(
            model, trial.examples(training), trial.examples(checks), trial.pool.groups[checks], roles
        )
        if model is not None and progress.accuracy is not None:
            is_right = model.answers(trial.test).argmax(axis=1) == trial.y[trial.test]
            truth = float(np.average(is_right, weights=trial.shares[trial.y[trial.test]]))
            yield progress.accuracy.model_dump() | {
                "checks": len(checks),
                "truth": truth,
                "stop": progress.can_stop,
            }
        if len(roles.to_check) and are_checks_due(len(training), len(training), len(checks)):
            checks = np.concatenate([checks, roles.to_check[:SCREEN]])
        elif len(roles.to_choose):
            training = np.concatenate(
                [training, choose(trial.space, model, training, roles.to_choose, SCREEN)]
            )
        else:
            return


def accuracy(ledger: Ledger) -> None:
    found = {
        key: ledger.measure(f"accuracy/{key}", lambda key=key: list(screens_of(Trial.of(*key))))
        for key in product(SETS, SHAPES, DRAWS)
    }
    for names in (SETS, *((name,) for name in SETS)):
        sessions = [screens for key, screens in found.items() if key[0] in names]
        ended = [
            (stop, screens[-1])
            for screens in sessions
            if (stop := next((s for s in screens if s["stop"]), None))
        ]
        print(f"{' + '.join(names)}: told to stop in {len(ended)} of {len(sessions)}.")
        moments = {
            "every screen": [s for screens in sessions for s in screens],
            "the stop": [s for s, _ in ended],
        }
        for moment, shown in moments.items():
            covered = sum(each["low"] <= each["truth"] <= each["high"] for each in shown)
            bias = 100 * np.mean([each["value"] - each["truth"] for each in shown] or [np.nan])
            print(f"  At {moment}: {covered} of {len(shown)} intervals cover; bias {bias:+.1f} points.")
        if ended:
            labels, checks, truth = np.median(
                [[s["labels"], s["checks"], s["truth"]] for s, _ in ended], axis=0
            )
            gain = np.mean([last["truth"] - stop["truth"] for stop, last in ended])
            print(f"  Medians there: {labels:.0f} labels, {checks:.0f} checks, {100 * truth:.1f}%.", end=" ")
            print(f"Going on to {MOST_ANSWERS} answers gains {100 * gain:.1f} points.")


def flipped_found(name: str, draw: int) -> dict[str, float]:
    """The share of the flipped labels that each method has in its first tenth."""
    from cleanlab.rank import get_label_quality_scores

    images, features, blocks = embedded(name)
    rng = np.random.default_rng([2030, draw])
    y = images.y().copy()
    classes = y.max() + 1
    flipped = rng.permutation(len(y))[: len(y) // 10]
    y[flipped] = (y[flipped] + rng.integers(1, classes, len(flipped))) % classes
    pool = LabellingPool.of(images, np.arange(len(y)))
    nothing = np.zeros(len(y), bool)
    space = LabelSpace.of(features, blocks, pool, pool.roles(~nothing, nothing, nothing))
    examples = Examples(pool.rows, np.eye(classes, dtype=bool)[y[pool.rows]], False)
    rankings = {"label": disputed_labels(LabelModel.fit(space, examples), examples)[0]}
    scaled = StandardScaler().fit_transform(features)
    for penalty in (1, 0.01, 0.001):
        chances = cross_val_predict(
            LogisticRegression(C=penalty, max_iter=200), scaled, y, method="predict_proba"
        )
        rankings[f"cleanlab, C={penalty}"] = np.argsort(get_label_quality_scores(y, chances))
    return {method: float(np.isin(flipped, rows[: len(flipped)]).mean()) for method, rows in rankings.items()}


def review(ledger: Ledger) -> None:
    found = {
        key: ledger.measure(f"review/{key}", partial(flipped_found, *key)) for key in product(SETS, DRAWS)
    }
    for names in (SETS, *((name,) for name in SETS)):
        # [sets, draws, methods], of which ours is the first.
        shares = np.array([[list(found[name, draw].values()) for draw in DRAWS] for name in names])
        best = np.mean([each[:, 1 + each[:, 1:].mean(axis=0).argmax()] for each in shares], axis=0)
        own, usual = shares[..., :2].mean(axis=0).T
        print(
            f"{' + '.join(names)}: {100 * own.mean():.1f}; cleanlab {100 * usual.mean():.1f}, and "
            f"{100 * best.mean():.1f} with each set's best penalty: {mean_with_interval(own - best)}"
        )


if __name__ == "__main__":
    parts = {"choice": choice, "accuracy": accuracy, "review": review}
    for part in sys.argv[1:] or parts:
        parts[part](Ledger(f"labelling_{part}"))
