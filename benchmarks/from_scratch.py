"""What ten minutes of ``run --from-scratch`` learn from a few Tiny-ImageNet images without labels.

``python -m benchmarks.from_scratch [IMAGES:SEED ...]``

The encoder and its untrained twin are scored on all of CIFAR-10, by a logistic probe. So is the same network
with ``backbone.features=192``, by that probe and by the SGD probe of "Reducing Data for Vision Foundation
Models".
"""

import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import fewsight
from benchmarks.harness import Ledger, data_root, measured_command, verdict, with_interval
from fewsight.core.csv_text import write_csv
from fewsight.data.loading import load_images
from fewsight.encoders.network import NetworkEncoder
from fewsight.nn.build import build_backbone

TARGETS, SEEDS, THESIS_WIDTH = {1000: 0.71, 8000: 0.75}, (0, 1), 192


def probe(features: np.ndarray, columns: dict[str, Any], protocol: str) -> dict[str, Any]:
    return fewsight.evaluate((features, columns), protocol=protocol).results[0].model_dump()


def measure(images: int, seed: int) -> dict[str, Any]:
    files = sorted((data_root() / "tiny-imagenet-200" / "train").glob("*/images/*"))
    chosen = np.random.default_rng(seed).permutation(len(files))[:images]
    with tempfile.TemporaryDirectory() as scratch:
        table, out = Path(scratch, "pool.csv"), Path(scratch, "out")
        write_csv(table, ["path"], [[str(files[row])] for row in chosen])
        result, seconds, peak = measured_command(
            "run", table, "--from-scratch", "--budget", "10m", "--seed", seed, "--out", out
        )
        trained = NetworkEncoder.load(out, torch.device("cpu"))
        pool = load_images(table)
        untrained = trained.untrained(pool, seed, "untrained")
        narrow = build_backbone(
            trained.backbone.config.model_copy(update={"features": THESIS_WIDTH}), 3, seed
        )
        narrow.trunk().load_state_dict(trained.backbone.trunk().state_dict())
        narrowed = trained.with_backbone(narrow).with_fitted_statistics(pool)
    cifar = load_images(data_root() / "cifar10")
    columns = {"label": list(cifar.labels), "split": list(cifar.splits)}
    narrow_features = narrowed.embed(cifar)
    scores = {
        "all features": probe(trained.embed(cifar), columns, "linear"),
        "192 features": probe(narrow_features, columns, "linear"),
        "192 features, SGD": probe(narrow_features, columns, "linear-sgd"),
        "untrained": probe(untrained.embed(cifar), columns, "linear"),
    }
    sizes = {"width": trained.width, "parameters": result["parameters"]}
    return {"scores": scores, "seconds": seconds, "peak": peak, **sizes}


def main() -> None:
    asked = [tuple(map(int, word.split(":"))) for word in sys.argv[1:]]
    ledger, found = Ledger("from_scratch"), {images: [] for images in TARGETS}
    for images, seed in asked or [(images, seed) for seed in SEEDS for images in TARGETS]:
        run = ledger.measure(f"{images}:{seed}", partial(measure, images, seed))
        scores = "; ".join(f"{name} {with_interval(row)}" for name, row in run["scores"].items())
        print(
            f"{images:,} images, seed {seed}: {scores}. {run['width']} features, {run['parameters']:,} "
            f"parameters, {run['seconds']:.0f} s, {run['peak'] / 2**30:.1f} GiB",
            flush=True,
        )
        found[images].append(run["scores"]["all features"]["value"])
    for images, values in found.items():
        if values:
            mean = statistics.mean(values)
            print(
                f"{images:,} images: {mean:.1%} over {len(values)} seeds: {verdict(mean >= TARGETS[images])}"
            )


if __name__ == "__main__":
    main()
