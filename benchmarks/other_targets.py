"""``run --budget 2m`` on numbers, grades and several labels, beside scikit-learn's probes on DINOv2-small.

``python -m benchmarks.other_targets [SET ...]``

Both get the same five folds, which keep donors and near-duplicates together. Each ``run`` is a new process
with an empty cache. The probes read standardised features, and tune their penalty on the training folds; the
ridge regression's answer is rounded to a grade. The logistic one is fitted with and without balanced classes,
and the better score counts. Predictions are pooled over the folds, and a difference has the interval of a
paired bootstrap over groups.
"""

import csv
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fewsight
from benchmarks.harness import Ledger, data_root, timed_command, verdict
from fewsight.data.folds import folds_of, stratified_assignment
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.loading import load_images
from fewsight.data.splits import group_keys
from fewsight.data.structure import Structure
from fewsight.evaluation.held_out import HeldOut

SETS = {
    "adipocyte": ("adipocyte", "regression", ["count"]),
    "elpv": ("elpv", "ordinal", ["defect"]),
    "coffee-severity": ("coffee-leaf", "ordinal", ["severity"]),
    "miml-scenes": ("miml-scenes/miml_labels_1.csv", "multilabel", []),
    "coffee-stresses": ("coffee-leaf", "multilabel", []),
}
AIMS = {"regression": ("mean_absolute_error", 0.1), "ordinal": ("kappa", 0.03), "multilabel": ("f1", 0.02)}
"""The metric, and the gain: as a share of the probe's error for a number."""


def by_run(images: ImageDataset, train: np.ndarray, test: np.ndarray) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        for name, rows in (("labels", train), ("fold", test)):
            with Path(scratch, f"{name}.csv").open("w", newline="") as file:
                cells = ([images.file(row), images.labels[row], images.groups[row]] for row in rows)
                csv.writer(file).writerows([["path", "label", "group"], *cells])
        out = Path(scratch, "model")
        options = ["--test", Path(scratch, "fold.csv"), "--task", images.target_kind, "--budget", "2m"]
        result, seconds = timed_command(
            "run", Path(scratch, "labels.csv"), *options, "--fit", "stretch", "--out", out
        )
        answers = fewsight.predict(out, [images.file(row) for row in test]).predictions
    return {"winner": result["winner"], "seconds": seconds, "answers": [dict(row) for row in answers]}


def as_scores(images: ImageDataset, answers: list[dict[str, Any]]) -> np.ndarray:
    if images.target_kind == "regression":
        return np.array([[row["value"], row["low"], row["high"]] for row in answers])
    return (
        np.array([[name in row["label"].split(";") for name in images.target.names] for row in answers]) - 0.5
    )


def by_probe(
    images: ImageDataset, features: np.ndarray, train: np.ndarray, test: np.ndarray, class_weight: str | None
) -> np.ndarray:
    y = images.y()
    if images.target_kind == "multilabel":
        probe = make_pipeline(
            StandardScaler(),
            LogisticRegressionCV(
                Cs=np.logspace(-3, 1, 5), max_iter=1000, scoring="neg_log_loss", class_weight=class_weight
            ),
        )
        return np.column_stack(
            [probe.fit(features[train], own[train]).decision_function(features[test]) for own in y.T]
        )
    probe = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-1, 4, 11))).fit(features[train], y[train])
    values = probe.predict(features[test])[:, None]
    return values if images.target_kind == "regression" else -np.abs(values - np.arange(len(images.order)))


def measure(ledger: Ledger, name: str) -> None:
    path, task, column = SETS[name]
    images = load_images(data_root() / path, Structure.of(task=task, column=column))
    target, y, groups = images.target, images.y(), group_keys(images)
    folds = folds_of(stratified_assignment(target.strata(y), groups, 5, seed=0))
    runs = [
        ledger.measure(f"{name}/{number}", partial(by_run, images, *fold))
        for number, fold in enumerate(folds)
    ]
    features = fewsight.embed(images, "facebook/dinov2-small", precision="fp32").features
    places = np.argsort(np.concatenate([fold.test for fold in folds]))
    ours = HeldOut(
        np.concatenate([as_scores(images, each["answers"]) for each in runs])[places], y, groups, target
    )
    metric = next(each for each in target.metrics if each.name == AIMS[task][0])
    probes = [
        np.concatenate([by_probe(images, features, *fold, class_weight) for fold in folds])[places]
        for class_weight in ((None, "balanced") if task == "multilabel" else (None,))
    ]
    theirs = max((HeldOut(each, y, groups, target) for each in probes), key=lambda each: each.value(metric))

    (value, low, high), _ = ours.minus(theirs, metric)
    gain = metric.gain(value) / (theirs.value(metric) if task == "regression" else 1)
    print(
        f"{name}, {metric.name}: {ours.value(metric):.3f} against {theirs.value(metric):.3f}, {value:+.3f} "
        f"({low:+.3f} to {high:+.3f}); {verdict(gain >= AIMS[task][1])}. Seconds: "
        f"{[round(each['seconds']) for each in runs]}. Winners: {sorted({each['winner'] for each in runs})}",
        flush=True,
    )
    if task == "regression":
        print(f"Its prediction intervals hold {ours.value(target.metrics_for(ours.scores)[-1]):.1%}.")


def main() -> None:
    ledger = Ledger("other_targets")
    for name in sys.argv[1:] or SETS:
        measure(ledger, name)


if __name__ == "__main__":
    main()
