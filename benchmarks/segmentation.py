"""``run --budget 3m`` on ten masks, beside a linear probe on DINOv2-small's patches and a U-Net.

``python -m benchmarks.segmentation [SET ...]``

All three get the same ten training images, and are scored on the published test set at full size. ``run``
gets four of the test images, and ``predict`` paints them all. The probe is scikit-learn's logistic regression
on the last layer at 448 px, with each patch labelled by its middle pixel and the logits enlarged bilinearly.
It is fitted with and without balanced classes, and the better score counts. The U-Net has a pretrained
ResNet-18 as its encoder, and trains for the whole three minutes on random crops, by cross-entropy and Dice.
"""

import math
import sys
import tempfile
import time
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.nn import functional

import fewsight
from benchmarks.harness import Ledger, data_root, timed_command
from benchmarks.patch_sets import BUDGET, dinov2_patches, standardised, with_bootstrap, write_table
from fewsight.core.devices import has_fast_bf16
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.loading import load_data
from fewsight.data.splits import group_keys

SETS = {"coffee-seg": [], "camvid": ["--void", "11"]}
DRAWS = 2
_SECONDS = 180
_CROP = 192


def overlaps(images: ImageDataset, rows: np.ndarray, masks: Iterable[np.ndarray]) -> list[list[list[int]]]:
    """For each image, the intersection and the union of each class, over the painted pixels."""
    found = []
    for row, ours in zip(rows, masks, strict=True):
        true = images.labels[row].read()
        pairs = [((ours == each) & (true >= 0), true == each) for each in range(len(images.target.names))]
        found.append([[int((a & b).sum()), int((a | b).sum())] for a, b in pairs])
    return found


def by_run(name: str, images: ImageDataset, train: np.ndarray, test: np.ndarray) -> dict[str, Any]:
    files = [data_root() / name / mask.source for mask in images.labels]
    values = np.array(images.target.legend.values).reshape(len(images.target.names), -1)
    with tempfile.TemporaryDirectory() as scratch:
        painted = write_table(Path(scratch, "painted.csv"), images, train, mask=files)
        few = write_table(Path(scratch, "few.csv"), images, test[:: len(test) // 4][:4], mask=files)
        out = Path(scratch, "model")
        result, seconds = timed_command("run", painted, "--test", few, *SETS[name], *BUDGET, "--out", out)
        masks = fewsight.Predictor.load(out).masks([images.file(row) for row in test])
    indices = ((np.atleast_3d(mask)[:, :, None] == values).all(axis=3).argmax(axis=2) for mask in masks)
    return {"seconds": seconds, "winner": result["winner"], "overlaps": overlaps(images, test, indices)}


@cache
def _patches(files: tuple[str, ...]) -> list[torch.Tensor]:
    return dinov2_patches(files)


def by_probe(
    images: ImageDataset, train: np.ndarray, test: np.ndarray, class_weight: str | None
) -> list[Any]:
    features, tested = (_patches(tuple(map(images.file, rows))) for rows in (train, test))
    masks = [torch.tensor(images.labels[row].read()).float()[None, None] for row in train]
    y = torch.cat([functional.interpolate(each, (32, 32), mode="nearest-exact").flatten() for each in masks])
    probe = LogisticRegression(C=0.01, max_iter=300, class_weight=class_weight)
    probe.fit(torch.cat(features).float()[y >= 0].numpy(), y[y >= 0].long().numpy())

    def painted(row: int, patches: torch.Tensor) -> np.ndarray:
        logits = torch.tensor(probe.decision_function(patches.float().numpy())).T.reshape(1, -1, 32, 32)
        return probe.classes_[
            functional.interpolate(logits, images.sizes[row].tolist(), mode="bilinear")[0].argmax(0)
        ]

    return overlaps(images, test, map(painted, test, tested))


class UNet(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.encoder = timm.create_model("resnet18.a1_in1k", pretrained=True, features_only=True)
        widths = [(512 + 256, 256), (256 + 128, 128), (128 + 64, 64), (64 + 64, 32), (32 + 3, 16)]
        self.decoder = nn.ModuleList(
            nn.Sequential(*self._convolution(given, made), *self._convolution(made, made))
            for given, made in widths
        )
        self.head = nn.Conv2d(16, classes, 1)

    @staticmethod
    def _convolution(given: int, made: int) -> list[nn.Module]:
        return [nn.Conv2d(given, made, 3, padding=1, bias=False), nn.BatchNorm2d(made), nn.ReLU()]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=has_fast_bf16(images.device)):
            *skips, x = images, *self.encoder(images.contiguous(memory_format=torch.channels_last))
            for block, skip in zip(self.decoder, reversed(skips), strict=True):
                x = block(torch.cat([functional.interpolate(x, skip.shape[2:]), skip.to(x.dtype)], dim=1))
            return self.head(x).float()


def by_unet(images: ImageDataset, train: np.ndarray, test: np.ndarray) -> dict[str, Any]:
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    classes = len(images.target.names)
    size = tuple((images.sizes[0] * min(1, 384 / images.sizes[0].min())).astype(int).tolist())
    pictures = [standardised(images.file(row), size)[0] for row in train]
    masks = [torch.tensor(images.labels[row].read()).float()[None, None] for row in train]
    masks = [functional.interpolate(each, size, mode="nearest-exact")[0] for each in masks]

    def crop() -> torch.Tensor:
        at, (top, left) = rng.integers(len(train)), rng.integers(np.array(size) - _CROP + 1)
        both = torch.cat([pictures[at] * rng.uniform(0.8, 1.2), masks[at]])[
            :, top : top + _CROP, left : left + _CROP
        ]
        return both.flip(2) if rng.random() < 0.5 else both

    network = UNet(classes).to(memory_format=torch.channels_last)
    optimiser = torch.optim.AdamW(network.parameters(), fused=True)
    started, steps = time.perf_counter(), 0
    while (done := (time.perf_counter() - started) / _SECONDS) < 1:
        optimiser.param_groups[0]["lr"] = 1e-3 * min(20 * done, (1 + math.cos(math.pi * done)) / 2)
        batch = torch.stack([crop() for _ in range(4)])
        logits, y = network(batch[:, :3]), batch[:, 3].long()
        true = functional.one_hot(y + 1, classes + 1)[..., 1:].permute(0, 3, 1, 2)
        shares = logits.softmax(dim=1) * (y >= 0)[:, None]
        dice = (2 * (shares * true).sum((0, 2, 3)) + 1) / ((shares + true).sum((0, 2, 3)) + 1)
        optimiser.zero_grad()
        (functional.cross_entropy(logits, y, ignore_index=-1) + 1 - dice.mean()).backward()
        optimiser.step()
        steps += 1

    @torch.no_grad()
    def painted(row: int) -> np.ndarray:
        logits = network.eval()(standardised(images.file(row), size))
        return (
            functional.interpolate(logits, images.sizes[row].tolist(), mode="bilinear")[0].argmax(0).numpy()
        )

    return {"steps": steps, "overlaps": overlaps(images, test, map(painted, test))}


def mean_iou(draws: np.ndarray, rows: np.ndarray | slice = slice(None)) -> float:
    totals = draws[:, rows].sum(axis=1)
    return float((totals[..., 0] / totals[..., 1].clip(min=1)).mean())


def measure(ledger: Ledger, name: str) -> None:
    images = load_data(data_root() / name, takes_patch_tasks=True)
    pool, test = (np.flatnonzero(np.array(images.splits) == each) for each in ("train", "test"))
    found: dict[str, list[Any]] = {"ours": [], "probe": [], "balanced probe": [], "U-Net": []}
    for draw in range(DRAWS):
        train = np.random.default_rng([10, draw]).permutation(pool)[:10]
        for method, work in {
            "ours": partial(by_run, name, images, train, test),
            "probe": lambda rows=train: {"overlaps": by_probe(images, rows, test, None)},
            "balanced probe": lambda rows=train: {"overlaps": by_probe(images, rows, test, "balanced")},
            "U-Net": partial(by_unet, images, train, test),
        }.items():
            found[method].append(ledger.measure(f"{name}/{draw}/{method}", work))
    ours, *peers = (np.array([run["overlaps"] for run in runs]) for runs in found.values())
    groups = group_keys(images)[test]
    print(f"{name}, {len(test)} test images: {with_bootstrap(partial(mean_iou, ours), groups)}")
    print(*(f"  {run['seconds']:.0f} s: {run['winner']}" for run in found["ours"]), sep="\n")
    for peer, theirs in zip(list(found)[1:], peers, strict=True):
        gain = with_bootstrap(lambda rows, b=theirs: mean_iou(ours, rows) - mean_iou(b, rows), groups, "+")
        print(f"  {peer} {100 * mean_iou(theirs):.1f}; ours minus it {gain}")


if __name__ == "__main__":
    results = Ledger("segmentation")
    for each in sys.argv[1:] or SETS:
        measure(results, each)
