"""Does a curated subset train a better encoder than a random one, at equal exposures?

The pool is ``eurosat-long-tailed`` of ``fewsight.workflows.study.stand_ins``.
Encoders are scored by kNN on ``eurosat/test``, with every training label.
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import fewsight
from benchmarks.harness import Ledger, data_root
from fewsight.data.loading import load_images
from fewsight.stats.intervals import mean_interval
from fewsight.workflows.run.inputs import thinned
from fewsight.workflows.study.stand_ins import made_folder

SIZE, BUDGET, SEEDS = 1000, "60kimages", (0, 1, 2)


def trained(images: Any, seed: int) -> dict[str, float]:
    eurosat = data_root() / "eurosat"
    with tempfile.TemporaryDirectory() as out:
        fewsight.pretrain(
            images, out, method="simclr", budget=BUDGET, seed=seed, test=eurosat / "test", protocol="knn"
        )
        rows = fewsight.evaluate(
            eurosat / "train", out, test=eurosat / "test", protocol="knn", seed=seed
        ).results
    return {"knn": rows[0].value, "untrained": rows[1].value}


def subset_arm(pool: Path, method: str, seed: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        table = Path(scratch, "subset.csv")
        subset = fewsight.curate(pool, SIZE, table, method=method, encoder="default", seed=seed).subsets[0]
        return trained(table, seed) | {
            "vendi": subset.vendi.value,
            "class entropy": subset.class_entropy.value,
        }


def whole_arm(pool: Path, is_thinned: bool, seed: int) -> dict[str, float]:
    """What ``run`` does to a pool without labels."""
    images = load_images(pool)
    bare = load_images([images.file(row) for row in range(len(images))])
    kept = thinned(bare).pool.content_hashes if is_thinned else images.content_hashes
    return trained(images.subset(np.flatnonzero(np.isin(images.content_hashes, kept))), seed) | {
        "images": len(kept)
    }


def main() -> None:
    ledger, pool = Ledger("curation_value"), made_folder("eurosat-long-tailed", data_root())
    for names, work, options in (
        (("curated", "random"), subset_arm, ("balanced", "random")),
        (("thinned", "whole pool"), whole_arm, (True, False)),
    ):
        ours, theirs = (
            [ledger.measure(f"{name} {seed}", partial(work, pool, option, seed)) for seed in SEEDS]
            for name, option in zip(names, options, strict=True)
        )
        for key in ours[0]:
            first, second = (np.array([run[key] for run in runs]) for runs in (ours, theirs))
            gap = "{:+.4g} ({:+.4g} to {:+.4g})".format(*mean_interval(first - second))
            print(f"{key}: {names[0]} {first.mean():.4g}, {names[1]} {second.mean():.4g}; {gap}", flush=True)


if __name__ == "__main__":
    main()
