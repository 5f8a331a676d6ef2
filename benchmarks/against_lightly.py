"""From scratch on EuroSAT: lightly's kNN after ten minutes, and ours after three.

The peer trains our backbone by its SimCLR recipe for small images (32-pixel views, half-strength jitter, no
blur, temperature 0.5, SGD with a cosine schedule), in mixed precision where that is faster. Its rate and
the size that it embeds at are chosen on a validation split. Its ten minutes are all training; our time is
the whole command.
"""

import math
import os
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

from benchmarks.autopilot import knn_with_every_label, write_pool
from benchmarks.harness import Ledger, data_root, timed_command, verdict, with_interval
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

RATES, SEARCH_SECONDS, PEER_SECONDS, OUR_SECONDS = (0.06, 0.3, 1.0), 25, 600, 180
CPU, BATCH = torch.device("cpu"), 128


def ours() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        out, pool = Path(scratch, "out"), write_pool(Path(scratch, "pool.csv"), 0, labels_a_class=0)
        _, seconds = timed_command("run", pool, "--out", out, "--from-scratch", "--budget", f"{OUR_SECONDS}s")
        config = NetworkEncoder.load(out, CPU).backbone.config
        return knn_with_every_label(out) | {"wall_seconds": seconds, "backbone": config.model_dump()}


def train_peer(config: BackboneConfig, rate: float, seconds: float) -> Backbone:
    keep_freed_memory()
    backbone = build_backbone(config, 3, seed=0)
    head, criterion = SimCLRProjectionHead(backbone.width, 512, 128), NTXentLoss(temperature=0.5)
    optimiser = torch.optim.SGD(
        [*backbone.parameters(), *head.parameters()], rate, momentum=0.9, weight_decay=5e-4
    )
    views = SimCLRTransform(input_size=32, cj_strength=0.5, gaussian_blur=0.0)
    images = LightlyDataset(str(data_root() / "eurosat" / "train"), transform=views)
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
    votes = knn_scores(encoder.embed(bank), bank.y(), encoder.embed(queries), len(bank.classes))
    return accuracy_interval(votes.argmax(axis=1) == queries.y(bank.target))._asdict()


def main() -> None:
    ledger = Ledger("against_lightly")
    own = ledger.measure("ours", ours)
    config = BackboneConfig(**own["backbone"])
    train, test = (load_images(data_root() / "eurosat" / part) for part in ("train", "test"))
    halves = [
        train.subset(rows) for rows in np.split(np.random.default_rng(0).permutation(len(train)), [8000])
    ]

    def search(rate: float) -> float:
        return knn(train_peer(config, rate, SEARCH_SECONDS), 32, *halves)["value"]

    def final(rate: float) -> dict[str, Any]:
        backbone = train_peer(config, rate, PEER_SECONDS)
        size = max((32, 48, 64), key=lambda side: knn(backbone, side, *halves)["value"])
        return {
            "size": size,
            "knn": knn(backbone, size, train, test),
            "whitened": knn(backbone, size, train, test, 1),
        }

    rate = max(RATES, key=lambda rate: ledger.measure(f"rate {rate}", partial(search, rate)))
    peer = ledger.measure("peer", partial(final, rate))
    is_met = own["knn"]["value"] >= peer["knn"]["value"] and own["wall_seconds"] <= PEER_SECONDS / 3
    print(
        f"lightly, {PEER_SECONDS} s at rate {rate}, embedding at {peer['size']} px: "
        f"{with_interval(peer['knn'])}"
    )
    print(f"  with our whitening added: {with_interval(peer['whitened'])}")
    print(f"fewsight, {own['wall_seconds']:.0f} s: {with_interval(own['knn'])}: {verdict(is_met)}")


if __name__ == "__main__":
    main()
