"""``run --task anomaly --budget 3m`` beside anomalib's PatchCore, and plain nearest patches of DINOv2-small.

``python -m benchmarks.anomalies [SET ...]``, after ``pip install anomalib``

All three get the same good images, one of each set of near-duplicates. ``run`` gets no test image, and
``predict`` scores those of the test set that are no near-duplicate of a training image. Of magnetic-tile,
half of the good groups are for testing. PatchCore has anomalib's defaults: Wide ResNet-50, 256 px, a coreset
of a tenth. The plain search keeps every patch of the last layer at 448 px, and scores an image by its highest
patch or by the mean of its highest hundredth, whichever has the better AUROC.
"""

import sys
import tempfile
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch.nn import functional

import fewsight
from benchmarks.harness import Ledger, data_root, timed_command
from benchmarks.patch_sets import BUDGET, dinov2_patches, standardised, with_bootstrap, write_table
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.loading import load_data
from fewsight.data.splits import group_keys
from fewsight.data.structure import Structure

SETS = {"deeppcb": "good", "magnetic-tile": "MT_Free"}
DRAWS = {5: 2, 50: 1}


def by_run(images: ImageDataset, train: np.ndarray, test: np.ndarray) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        good = write_table(Path(scratch, "good.csv"), images, train, label=images.labels)
        out = Path(scratch, "model")
        result, seconds = timed_command("run", good, "--task", "anomaly", *BUDGET, "--out", out)
        answers = fewsight.predict(out, [images.file(row) for row in test]).predictions
    scores = [round(dict(each)["score"], 4) for each in answers]
    return {"seconds": seconds, "winner": result["winner"], "says": result["threshold"], "scores": scores}


def by_patchcore(train: list[str], test: list[str]) -> list[float]:
    from anomalib.models.image.patchcore.torch_model import PatchcoreModel

    torch.manual_seed(0)
    model = PatchcoreModel(["layer2", "layer3"], "wide_resnet50_2").train()
    with torch.no_grad():
        for file in train:
            model(standardised(file, (256, 256)))
        model.subsample_embedding(0.1)
        return [round(float(model.eval()(standardised(file, (256, 256))).pred_score), 4) for file in test]


@cache
def _unit_patches(files: tuple[str, ...]) -> list[torch.Tensor]:
    return [functional.normalize(each.float(), dim=1).half() for each in dinov2_patches(files)]


def by_plain_patches(train: list[str], test: list[str]) -> list[list[float]]:
    bank = torch.cat(_unit_patches(tuple(train))).float()
    highest = [
        (1 - (each.float() @ bank.T).amax(dim=1)).topk(10).values for each in _unit_patches(tuple(test))
    ]
    return [[round(float(each[:count].mean()), 5) for each in highest] for count in (1, 10)]


def measure(ledger: Ledger, name: str) -> None:
    images = load_data(data_root() / name, Structure.of(normal=SETS[name]), takes_patch_tasks=True)
    y, groups = images.y(), group_keys(images)
    rng = np.random.default_rng(0)
    if any(images.splits):
        is_test = np.array(images.splits) == "test"
    else:
        is_test = (y == 1) | np.isin(groups, rng.permutation(np.unique(groups[y == 0]))[::2])
    pool = np.flatnonzero(~np.isin(groups, groups[is_test]))
    pool = pool[np.unique(groups[pool], return_index=True)[1]]
    test = np.flatnonzero(is_test)
    y, groups = y[test], groups[test]
    print(
        f"{name}: {len(pool)} good groups to draw from; {(y == 0).sum()} good and {y.sum()} defective to test"
    )

    def auroc(draws: np.ndarray, rows: np.ndarray) -> float:
        return float(np.mean([roc_auc_score(y[rows], each[rows]) for each in draws]))

    for count, draws in DRAWS.items():
        found: dict[str, list[Any]] = {"ours": [], "PatchCore": [], "plain": []}
        for draw in range(draws):
            train = np.random.default_rng([count, draw]).permutation(pool)[:count]
            files = [[images.file(row) for row in rows] for rows in (train, test)]
            for method, work in {
                "ours": partial(by_run, images, train, test),
                "PatchCore": partial(by_patchcore, *files),
                "plain": partial(by_plain_patches, *files),
            }.items():
                found[method].append(ledger.measure(f"{name}/{count}/{draw}/{method}", work))
        ours = np.array([run["scores"] for run in found["ours"]])
        plain = max(np.swapaxes(found["plain"], 0, 1), key=lambda own: auroc(own, np.arange(len(y))))
        print(f"  From {count}: {with_bootstrap(partial(auroc, ours), groups)}")
        for peer, theirs in {"PatchCore": np.array(found["PatchCore"]), "plain": plain}.items():
            gain = with_bootstrap(lambda rows, a=ours, b=theirs: auroc(a, rows) - auroc(b, rows), groups, "+")
            print(f"    {peer} {100 * auroc(theirs, np.arange(len(y))):.1f}; ours minus it {gain}")
        for run, flagged in zip(found["ours"], ours > 1, strict=True):
            print(f"    Flagged {flagged[y == 0].sum()} good and {flagged[y == 1].sum()} defective.", end=" ")
            print(f"{run['seconds']:.0f} s, {run['winner']}. {run['says']}")


if __name__ == "__main__":
    results = Ledger("anomalies")
    for each in sys.argv[1:] or SETS:
        measure(results, each)
