"""From scratch: lightly's kNN after ten minutes, and how soon ``run --from-scratch`` reaches it.

``python -m benchmarks.against_lightly [eurosat] [flowers]``

The peer trains our ``conv`` backbone by its SimCLR recipe for small images (32-pixel views, half-strength
jitter, no blur, temperature 0.5, SGD with a cosine schedule), in mixed precision where that is faster. Its
rate and the size that it embeds at are chosen on a validation split. Its ten minutes are all training; our
time is the whole command, with an empty cache. Neither side trains on the test images: for flowers, a fifth.
"""

import math
import os
import shutil
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"

import numpy as np
import torch
from lightly.data import LightlyDataset
from lightly.loss import NTXentLoss
from lightly.models.modules import SimCLRProjectionHead
from lightly.transforms import SimCLRTransform

from benchmarks.harness import Ledger, data_root, measured_command, verdict, with_interval
from fewsight.core.devices import has_fast_bf16
from fewsight.core.memory import keep_freed_memory
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.loading import load_images
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.encoders.network import NetworkEncoder
from fewsight.encoders.preprocessing import IMAGENET, Preprocessing
from fewsight.heads.knn import knn_scores
from fewsight.nn.backbone import Backbone, BackboneConfig
from fewsight.nn.build import build_backbone
from fewsight.stats.intervals import accuracy_interval

RATES, SEARCH_SECONDS, PEER_SECONDS = (0.06, 0.3, 1.0), 25, 600
OUR_SECONDS, TIMES_SOONER = (30, 60, 120, 240), 10
CPU, BATCH = torch.device("cpu"), 128


def sides(name: str) -> tuple[ImageDataset, ImageDataset]:
    if name == "eurosat":
        return load_images(data_root() / "eurosat/train"), load_images(data_root() / "eurosat/test")
    return parted(load_images(data_root() / name))


def parted(images: ImageDataset) -> tuple[ImageDataset, ImageDataset]:
    """Four fifths and a fifth."""
    most, rest = np.split(np.random.default_rng(0).permutation(len(images)), [4 * len(images) // 5])
    return images.subset(most), images.subset(rest)


def ours(pool: Path, seconds: int, train: ImageDataset, test: ImageDataset) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out")
        _, took, peak = measured_command(
            "run", pool, "--out", out, "--from-scratch", "--budget", f"{seconds}s"
        )
        return {"knn": accuracy(NetworkEncoder.load(out, CPU), train, test), "seconds": took, "peak": peak}


def train_peer(pool: Path, rate: float, seconds: float) -> Backbone:
    keep_freed_memory()
    backbone = build_backbone(BackboneConfig(kind="conv"), 3, seed=0)
    head, criterion = SimCLRProjectionHead(backbone.width, 512, 128), NTXentLoss(temperature=0.5)
    optimiser = torch.optim.SGD(
        [*backbone.parameters(), *head.parameters()], rate, momentum=0.9, weight_decay=5e-4
    )
    views = SimCLRTransform(input_size=32, cj_strength=0.5, gaussian_blur=0.0)
    images = LightlyDataset(str(pool), transform=views)
    loader = torch.utils.data.DataLoader(
        images, BATCH, shuffle=True, drop_last=True, num_workers=2, persistent_workers=True
    )
    started, threads = time.monotonic(), torch.get_num_threads()
    # Its views take most of the time, so the loader's processes should not have to fight two threads.
    torch.set_num_threads(1)
    while True:
        for pair, _, _ in loader:
            if (done := (time.monotonic() - started) / seconds) >= 1:
                torch.set_num_threads(threads)
                return backbone
            optimiser.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * done)) / 2
            with torch.autocast("cpu", enabled=has_fast_bf16(CPU)):
                projections = head(backbone.pooled(torch.cat(pair)))
            optimiser.zero_grad()
            criterion(*projections.float().chunk(2)).backward()
            optimiser.step()


def knn(
    backbone: Backbone, size: int, bank: ImageDataset, queries: ImageDataset, whiten: float = 0
) -> dict[str, float]:
    backbone.config = backbone.config.model_copy(update={"size": size})
    scaling = PixelScaling(low=(0,) * 3, high=(1,) * 3, **IMAGENET)
    encoder = NetworkEncoder("lightly", backbone, Preprocessing((size, size), scaling), CPU).whitened(
        bank, whiten
    )
    return accuracy(encoder, bank, queries)


def accuracy(encoder: NetworkEncoder, bank: ImageDataset, queries: ImageDataset) -> dict[str, float]:
    votes = knn_scores(encoder.embed(bank), bank.y(), encoder.embed(queries), len(bank.classes))
    return accuracy_interval(votes.argmax(axis=1) == queries.y(bank.target))._asdict()


def race(name: str, pool: Path) -> None:
    ledger, (train, test) = Ledger(f"against_lightly/{name}"), sides(name)
    root = data_root() / ("eurosat/train" if name == "eurosat" else name)
    for row, path in enumerate(train.paths):
        shutil.copy(root / path, pool / f"{row}.jpg")
    halves = parted(train)

    def search(rate: float) -> float:
        return knn(train_peer(pool, rate, SEARCH_SECONDS), 32, *halves)["value"]

    def final(rate: float) -> dict[str, Any]:
        backbone = train_peer(pool, rate, PEER_SECONDS)
        size = max((32, 48, 64), key=lambda side: knn(backbone, side, *halves)["value"])
        scores = {"knn": knn(backbone, size, train, test), "whitened": knn(backbone, size, train, test, 1)}
        return {"size": size, **scores}

    rate = max(RATES, key=lambda rate: ledger.measure(f"rate {rate}", partial(search, rate)))
    peer = ledger.measure("peer", partial(final, rate))
    print(
        f"{name}: lightly, {PEER_SECONDS} s at rate {rate}, embedding at {peer['size']} px: "
        f"{with_interval(peer['knn'])}; with our whitening added {with_interval(peer['whitened'])}"
    )
    for seconds in OUR_SECONDS:
        own = ledger.measure(f"ours {seconds}", partial(ours, pool, seconds, train, test))
        print(
            f"  fewsight, {own['seconds']:.0f} s, {own['peak'] / 2**30:.1f} GiB: {with_interval(own['knn'])}"
        )
        if own["knn"]["value"] >= peer["knn"]["value"]:
            ratio = PEER_SECONDS / own["seconds"]
            print(f"  {ratio:.1f} times sooner: {verdict(ratio >= TIMES_SOONER)}", flush=True)
            return
    print(f"  never reached: {verdict(False)}", flush=True)


if __name__ == "__main__":
    for each in sys.argv[1:] or ("eurosat", "flowers"):
        with tempfile.TemporaryDirectory() as folder:
            race(each, Path(folder))
