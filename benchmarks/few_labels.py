"""What ``run`` gains over a plain probe on DINOv2-small, from five labels a class and a pool.

``python -m benchmarks.few_labels [whole|draws|defaults|eurosat] [DOMAIN ...]``

``whole``     One command a domain with an empty cache, ``--budget 2m`` and 50 test images, then ``predict``.
``draws``     Six draws of labels, through ``run`` on the features that ``whole`` left in its cache. There is
              no test split, so each also sets the score that ``run`` reports against the true one.
``defaults``  On the same features: a long-tailed pool, and settings that are picked on the other domains.
``eurosat``   40 labels and 9,960 unlabelled tiles, for ten minutes; three draws.

The probe is scikit-learn's logistic regression on the standardised class token at 224 px, in the precision
of the run beside it. ``whole`` comes first, as the others use its models.
"""

import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fewsight
from benchmarks.harness import RESULTS, Ledger, verdict
from benchmarks.label_draws import (
    DOMAINS,
    TEST_IMAGES_FOR_RUN,
    Domain,
    Item,
    domain,
    mean_with_interval,
    write_table,
)
from fewsight.data.loading import load_images
from fewsight.encoders.fusion import FusedEncoder
from fewsight.encoders.loading import load_encoder
from fewsight.encoders.preprocessing import EIGHT_BIT_COLOUR
from fewsight.heads.base import LabelledFeatures, UnlabelledFeatures
from fewsight.heads.propagation import PropagationHead
from fewsight.targets.classes import Classes

PER_CLASS = 5
DRAWS = range(6)
TARGET_GAIN, LEAST_GAIN, TARGET_LONG_TAIL, TARGET_EUROSAT = 0.06, -0.01, 0.04, 0.94
WORK = RESULTS / "few_labels"
_SETTINGS = {
    "fewsight.heads.propagation._ROUNDS": (6, 2),
    "fewsight.heads.neighbour_graph._SMOOTHING": (0.6, 0.0),
    "fewsight.heads.blocks._EMPHASES": ((1 / 4, 1, 4), (1,)),
}
"""The default comes first."""


def use_cache_of(name: str) -> Path:
    os.environ["FEWSIGHT_CACHE"] = str(WORK / name / "cache")
    return WORK / name


def timed_run(table: Path, out: Path, budget: str) -> dict[str, Any]:
    shutil.rmtree(os.environ["FEWSIGHT_CACHE"], ignore_errors=True)
    shutil.rmtree(out, ignore_errors=True)
    command = [sys.executable, "-m", "fewsight", "run", table, "--out", out, "--budget", budget, "--json"]
    started = time.perf_counter()
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    seconds = time.perf_counter() - started
    return {"seconds": seconds, "winner": result["winner"], "head": result["results"][0]["note"]}


def predictions(model: Path, test: Sequence[Item]) -> dict[str, list[Any]]:
    rows = fewsight.predict(model, [item.path for item in test]).predictions
    is_right = [row.label == item.label for row, item in zip(rows, test, strict=True)]
    return {"right": is_right, "probability": [row.probability for row in rows]}


def fusion_of(name: str) -> FusedEncoder:
    """The encoder of the domain's whole command, with the weights that ``run`` gave its layers."""
    parts = fewsight.Predictor.load(WORK / name / "whole").encoder.parts
    return FusedEncoder(parts, [part.backbone.config.kind != "vit" for part in parts])


def features_of(encoder: Any, items: Sequence[Item]) -> np.ndarray:
    return encoder.features(load_images([item.path for item in items]))


def probe(name: str, labels: Sequence[Item], test: Sequence[Item]) -> list[bool]:
    fusion = fusion_of(name)
    encoder = fusion.pooled_part(0)
    if (encoder.name, encoder.preprocessing.size) != ("facebook/dinov2-small", (224, 224)):
        encoder = load_encoder("facebook/dinov2-small", scaling=EIGHT_BIT_COLOUR).with_precision(
            fusion.precision
        )
    model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000))
    model.fit(features_of(encoder, labels), [item.label for item in labels])
    return (model.predict(features_of(encoder, test)) == np.array([item.label for item in test])).tolist()


def whole_command(data: Domain) -> dict[str, Any]:
    folder = use_cache_of(data.name)
    labels = data.labels(PER_CLASS, draw=0)
    folder.mkdir(parents=True, exist_ok=True)
    table = write_table(
        folder / "whole.csv", labels, data.unlabelled(labels), data.test[:TEST_IMAGES_FOR_RUN]
    )
    found = timed_run(table, folder / "whole", "2m")
    return found | predictions(folder / "whole", data.test) | {"probe": probe(data.name, labels, data.test)}


def whole(names: Sequence[str]) -> None:
    gains = []
    for name in names:
        found = Ledger("few_labels/whole").measure(name, lambda name=name: whole_command(domain(name)))
        paired = np.subtract(found["right"], found["probe"], dtype=float)
        gains.append(paired.mean())
        print(
            f"{name}: {np.mean(found['right']):.1%} against {np.mean(found['probe']):.1%} on {len(paired)}, "
            f"{mean_with_interval(paired)}; {found['seconds']:.0f} s; {found['winner']}; {found['head']}",
            flush=True,
        )
    print(f"Mean gain {100 * np.mean(gains):+.1f}, least {100 * min(gains):+.1f}")


def one_draw(data: Domain, draw: int) -> dict[str, Any]:
    use_cache_of(data.name)
    labels = data.labels(PER_CLASS, draw)
    with tempfile.TemporaryDirectory() as scratch:
        table = write_table(Path(scratch, "labels.csv"), labels, data.unlabelled(labels))
        result = fewsight.run(
            table, Path(scratch, "out"), budget="2m", precision=fusion_of(data.name).precision
        )
        found = predictions(Path(result.out), data.test)
    # The labels hold each class alike, and so does the score that they give.
    by_class = np.array([item.label for item in data.test])
    balanced = np.mean([np.mean(np.array(found["right"])[by_class == each]) for each in set(by_class)])
    return {
        "accuracy": np.mean(found["right"]),
        "balanced": balanced,
        "probability": np.mean(found["probability"]),
        "probe": np.mean(probe(data.name, labels, data.test)),
        "reported": result.results[0].model_dump(include={"value", "low", "high"}),
        "winner": result.winner,
    }


def draws(names: Sequence[str]) -> None:
    ledger = Ledger("few_labels/draws")
    found = {
        name: [ledger.measure(f"{name} {draw}", partial(one_draw, domain(name), draw)) for draw in DRAWS]
        for name in names
    }
    gains = np.array([[row["accuracy"] - row["probe"] for row in rows] for rows in found.values()])
    for (name, rows), own in zip(found.items(), gains, strict=True):
        ours, theirs = (np.mean([row[key] for row in rows]) for key in ("accuracy", "probe"))
        print(f"{name}: {ours:.1%} against {theirs:.1%}, {mean_with_interval(own)}")
    is_met = gains.mean() >= TARGET_GAIN and gains.mean(axis=1).min() >= LEAST_GAIN
    print(f"Mean gain {mean_with_interval(gains.mean(axis=0))}: {verdict(is_met)}")
    rows = [row for own in found.values() for row in own]
    for truth in ("balanced", "accuracy"):
        bias = mean_with_interval([row["reported"]["value"] - row[truth] for row in rows])
        held = sum(row["reported"]["low"] <= row[truth] <= row["reported"]["high"] for row in rows)
        print(f"Reported minus true ({truth}): {bias}; the interval holds it in {held} of {len(rows)}")
    print("Probability minus accuracy:", mean_with_interval([r["probability"] - r["accuracy"] for r in rows]))


def head_gains(name: str) -> dict[str, list[float]]:
    """Return the gain in each draw: with a long tail, and as it is under each combination of settings."""
    data = domain(name)
    use_cache_of(name)
    fusion = fusion_of(name)
    features = dict(zip(data.pool, features_of(fusion, data.pool), strict=True))
    test = features_of(fusion, data.test)
    target = Classes.of([item.label for item in data.pool])
    truth = target.encode([item.label for item in data.test])

    def accuracy(labels: list[Item], others: list[Item]) -> float:
        y = target.encode([item.label for item in labels])
        train = LabelledFeatures(np.stack([features[item] for item in labels]), y, np.arange(len(y)))
        pool = UnlabelledFeatures(np.stack([features[item] for item in others]), -1 - np.arange(len(others)))
        head = PropagationHead(blocks=fusion.blocks).fit(train, target, 0, unlabelled=pool)
        return float((head.scores(test).argmax(axis=1) == truth).mean())

    gains: dict[str, list[float]] = {}
    for draw in DRAWS:
        labels = data.labels(PER_CLASS, draw)
        plain = np.mean(probe(name, labels, data.test))
        gains.setdefault("long tail", []).append(accuracy(labels, data.unlabelled(labels, draw)) - plain)
        for values in itertools.product(*_SETTINGS.values()):
            with ExitStack() as patches:
                for setting, value in zip(_SETTINGS, values, strict=True):
                    patches.enter_context(patch(setting, value))
                gains.setdefault(str(values), []).append(accuracy(labels, data.unlabelled(labels)) - plain)
    return gains


def defaults(names: Sequence[str]) -> None:
    found = [Ledger("few_labels/defaults").measure(name, partial(head_gains, name)) for name in names]
    tails = np.array([gains.pop("long tail") for gains in map(dict.copy, found)])
    for name, own in zip(names, tails, strict=True):
        print(f"{name}, long tail: {mean_with_interval(own)}")
    print(f"Long tail: {mean_with_interval(tails.mean(axis=0))}: {verdict(tails.mean() >= TARGET_LONG_TAIL)}")
    settings = [key for key in found[0] if key != "long tail"]
    grid = np.array([[gains[key] for key in settings] for gains in found])
    for key, gains in zip(settings, grid.mean(axis=0), strict=True):
        print(f"Rounds, smoothing, emphases {key}: {mean_with_interval(gains)}")
    picks = [np.delete(grid, row, axis=0).mean(axis=(0, 2)).argmax() for row in range(len(names))]
    left_out = grid[np.arange(len(names)), picks].mean(axis=0)
    print(f"Picked on the other domains: {mean_with_interval(left_out)}; the default in {picks.count(0)}")


def eurosat_command(draw: int) -> dict[str, Any]:
    data = domain("eurosat", most_in_pool=10_000)
    folder = use_cache_of("eurosat-40")
    folder.mkdir(parents=True, exist_ok=True)
    labels = data.labels(4, draw)
    table = write_table(
        folder / f"{draw}.csv", labels, data.unlabelled(labels), data.test[:TEST_IMAGES_FOR_RUN]
    )
    found = timed_run(table, folder / str(draw), "10m")
    # The frozen parts have embedded these test images for the other benchmarks.
    use_cache_of("eurosat")
    return found | predictions(folder / str(draw), data.test) | {"probe": probe("eurosat", labels, data.test)}


def eurosat(chosen: Sequence[str]) -> None:
    scores = []
    for draw in chosen:
        found = Ledger("few_labels/eurosat").measure(draw, partial(eurosat_command, int(draw)))
        scores.append(np.mean(found["right"]))
        print(
            f"Draw {draw}: {mean_with_interval(found['right'], '')}, probe {np.mean(found['probe']):.1%}; "
            f"{found['seconds']:.0f} s; {found['winner']}; {found['head']}",
            flush=True,
        )
    print(f"Mean {np.mean(scores):.1%}: {verdict(np.mean(scores) >= TARGET_EUROSAT)}")


def main() -> None:
    jobs = {"whole": whole, "draws": draws, "defaults": defaults, "eurosat": eurosat}
    for job in sys.argv[1:2] or jobs:
        jobs[job](sys.argv[2:] or (("0", "1", "2") if job == "eurosat" else DOMAINS))


if __name__ == "__main__":
    main()
