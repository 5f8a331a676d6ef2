"""``run --budget 3m`` as it comes, beside ``--fit stretch``, which keeps to 224 px; and its heat maps.

``python -m benchmarks.detail [SET ...]``

Each set is halved, with near-duplicates on one side, and each half trains a model for the other. ``run`` gets
24 of the test images, and ``predict`` scores them all. EuroSAT trains on 500 images and is scored on 1,000.
A heat map hits if its peak lies within a twentieth of the image's longer side of the published mask.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from scipy import ndimage

import fewsight
from benchmarks.harness import Ledger, data_root, timed_command
from benchmarks.patch_sets import BUDGET, with_bootstrap, write_table
from fewsight.data.folds import folds_of, stratified_assignment
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.loading import load_images
from fewsight.data.splits import group_keys
from fewsight.data.structure import Structure

SETS = {"magnetic-tile": None, "coffee-leaf": "predominant_stress", "eurosat": None}
ARMS = {"default": [], "stretch": ["--fit", "stretch"]}


def hits(predictor: fewsight.Predictor, files: list[str]) -> list[list[bool]]:
    """For each image with a defect: whether the heat's peak, and the image's centre, are at its mask."""
    found = []
    for file in files:
        mask = np.array(Image.open(Path(file).with_suffix(".png")).convert("L")) > 127
        if mask.any():
            (heat,) = predictor.heatmaps(file)
            is_near = ndimage.distance_transform_edt(~mask) <= max(mask.shape) / 20
            found.append([bool(is_near.flat[heat.argmax()]), bool(is_near[*np.array(mask.shape) // 2])])
    return found


def by_run(name: str, images: ImageDataset, train: np.ndarray, test: np.ndarray, arm: str) -> dict[str, Any]:
    columns = {"label": images.labels, "group": group_keys(images)}
    with tempfile.TemporaryDirectory() as scratch:
        labels = write_table(Path(scratch, "labels.csv"), images, train, **columns)
        few = write_table(Path(scratch, "few.csv"), images, test[:: len(test) // 24], **columns)
        out = Path(scratch, "model")
        options = ["--test", few, "--task", "classification", *BUDGET, *ARMS[arm]]
        result, seconds = timed_command("run", labels, *options, "--out", out)
        files = [images.file(row) for row in test]
        answers = [str(each.label) for each in fewsight.predict(out, files).predictions]
        pointed = (
            hits(fewsight.Predictor.load(out), files) if (name, arm) == ("magnetic-tile", "default") else []
        )
    right = "".join(str(int(ours == images.labels[row])) for ours, row in zip(answers, test, strict=True))
    counts = [len(pointed), *np.reshape(pointed, (-1, 2)).sum(axis=0).astype(int).tolist()]
    return {"winner": result["winner"], "seconds": seconds, "right": right, "masks, peaks, centres": counts}


def measure(ledger: Ledger, name: str) -> None:
    images = load_images(data_root() / name, Structure.of(task="classification", column=SETS[name]))
    if name == "eurosat":
        images = images.sample(1500)
    groups = group_keys(images)
    folds = folds_of(stratified_assignment(images.y(), groups, 3 if name == "eurosat" else 2, seed=1))
    folds = [folds[0][::-1]] if name == "eurosat" else folds
    groups = np.concatenate([groups[test] for _, test in folds])
    right = {}
    for arm in ARMS:
        runs = [
            ledger.measure(f"{name}/{arm}/{number}", partial(by_run, name, images, *fold, arm))
            for number, fold in enumerate(folds)
        ]
        right[arm] = np.array([int(each) for run in runs for each in run["right"]])
        pointed = np.sum([run["masks, peaks, centres"] for run in runs], axis=0)
        print(f"{name}, {arm}: {with_bootstrap(lambda rows, own=right[arm]: own[rows].mean(), groups)}")
        print(*(f"  {run['seconds']:.0f} s: {run['winner']}" for run in runs), sep="\n")
        if pointed[0]:
            print("  Of {} masks, the peak is at {}, and the centre at {}.".format(*pointed))
    gains = right["default"] - right["stretch"]
    print(
        f"{name}, gain on {len(gains)} images: {with_bootstrap(lambda rows: gains[rows].mean(), groups, '+')}"
    )


if __name__ == "__main__":
    results = Ledger("detail")
    for each in sys.argv[1:] or SETS:
        measure(results, each)
