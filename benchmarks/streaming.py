"""Streaming JPEG shards with no decoded copy: its speed beside lightly's loader, and its memory.

``python -m benchmarks.streaming [speed] [memory]``

The images are mosaics of Tiny-ImageNet's, so that each is different and has a photograph's detail.

``speed``   2,048 JPEGs of 500 x 375 become batches of 224-px views, ready for a network, in five alternating
            turns. lightly reads them as files, with the number of workers that suits it best. Neither
            side's first batches are timed. The one pass in which fewsight first checks the images is apart.
``memory``  Whole commands on 20,000 and 200,000 JPEGs of 224 px, with an empty cache that may hold no decoded
            images but the 32-px thumbnails of the search for near-duplicates. It needs Linux.
"""

import io
import itertools
import json
import os
import statistics
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"

import numpy as np
import psutil
import pyarrow as pa
import torch
from PIL import Image
from pyarrow import parquet

from benchmarks.harness import Ledger, data_root, verdict
from fewsight.core.memory import keep_freed_memory
from fewsight.data.io.store import allow_any_order
from fewsight.data.loading import load_images
from fewsight.training.batches import BatchFeed
from fewsight.training.recipe import UserSettings
from fewsight.training.setup import set_up_training

BATCH, WARM_UP, TIMED, TURNS, CPU = 32, 4, 24, 5, torch.device("cpu")
RECIPES = ("mae-imagenet", "simclr-imagenet", "dino-imagenet")
COUNTS, IN_A_SHARD = (20_000, 200_000), 2000
_SMALL_NET = {"backbone.size": 224, "backbone.patch": 32, "backbone.width": 64, "backbone.depth": 2}


def mosaics(count: int, height: int, width: int) -> Iterator[bytes]:
    files = sorted((data_root() / "tiny-imagenet-200/train").rglob("*.JPEG"))
    tiles = np.stack([np.asarray(Image.open(file).convert("RGB")) for file in files])
    rows, columns = -(-height // 64), -(-width // 64)
    rng = np.random.default_rng(0)
    for _ in range(count):
        grid = tiles[rng.integers(len(tiles), size=(rows, columns))]
        pixels = grid.swapaxes(1, 2).reshape(64 * rows, 64 * columns, 3)[:height, :width]
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=85)
        yield file.getvalue()


def write_shards(folder: Path, images: Iterator[bytes], in_a_shard: int) -> Path:
    folder.mkdir()
    for number, some in itertools.groupby(enumerate(images), lambda pair: pair[0] // in_a_shard):
        with tarfile.open(folder / f"shard-{number:06}.tar", "w") as archive:
            for row, content in some:
                member = tarfile.TarInfo(f"{row:08}.jpg")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return folder


def images_a_second(batches: Iterator[Any]) -> float:
    for _ in range(WARM_UP):
        next(batches)
    started = time.perf_counter()
    for _ in range(TIMED):
        next(batches)
    return TIMED * BATCH / (time.perf_counter() - started)


def ours(data: Path, recipe: str) -> float:
    settings = UserSettings.read(recipe=recipe, batch_size=BATCH)
    training = set_up_training(settings, load_images(data), None, seed=0, device=CPU)
    store = training.images.store(training.recipe.views.source_size)
    assert store.streamed_parts
    allow_any_order(store.streamed_parts)
    feed = BatchFeed(store, np.zeros(len(store), int), training.scaling, BATCH, 0, CPU)
    method = training.recipe.meta_method(3, 1)
    return images_a_second(feed.batch(method, step) for step in itertools.count())


def lightly_loader(files: Path, recipe: str, workers: int) -> float:
    from lightly import transforms
    from lightly.data import LightlyDataset

    views = UserSettings.read(recipe=recipe).settings
    transform = {
        "mae-imagenet": transforms.MAETransform,
        "simclr-imagenet": transforms.SimCLRTransform,
        "dino-imagenet": lambda: transforms.DINOTransform(n_local_views=views["views.local_crops"]),
    }[recipe]()
    dataset = LightlyDataset(str(files), transform=transform)
    return images_a_second(iter(torch.utils.data.DataLoader(dataset, BATCH, True, num_workers=workers)))


def speed() -> None:
    ledger = Ledger("streaming_speed")
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"FEWSIGHT_CACHE": f"{scratch}/cache", "FEWSIGHT_CACHE_LIMIT": "0"}
        images = list(mosaics(2048, 375, 500))
        tars = write_shards(Path(scratch, "tars"), iter(images), 512)
        (files := Path(scratch, "files")).mkdir()
        for row, content in enumerate(images):
            (files / f"{row:08}.jpg").write_bytes(content)
        table = pa.table({"image": [{"bytes": content, "path": None} for content in images]})
        parquet.write_table(table, hub := Path(scratch, "train.parquet"), row_group_size=100)

        started = time.perf_counter()
        load_images(tars)
        print(f"The first pass: {len(images) / (time.perf_counter() - started):.0f} images a second")
        # Room for Parquet's encoded copy, and not for the decoded images.
        cases = [(recipe, tars, "0") for recipe in RECIPES] + [
            (RECIPES[0], hub, each) for each in ("0", "200MB")
        ]
        for recipe, data, limit in cases:
            load_images(data)
            os.environ["FEWSIGHT_CACHE_LIMIT"] = limit
            tries = {
                n: ledger.measure(f"{recipe} {n}", partial(lightly_loader, files, recipe, n)) for n in (2, 4)
            }
            theirs = partial(lightly_loader, files, recipe, max(tries, key=tries.__getitem__))
            name = f"{recipe}, {data.name}, limit {limit}"
            turns = [
                ledger.measure(f"{name} {turn}", lambda: [ours(data, recipe), theirs()])  # noqa: B023
                for turn in range(TURNS)
            ]
            ratios = [own / peer for own, peer in turns]
            own, peer = map(statistics.median, zip(*turns, strict=True))
            print(
                f"{name}: {own:.0f} against {peer:.0f} a second, {statistics.median(ratios):.2f} times "
                f"({min(ratios):.2f} to {max(ratios):.2f}): {verdict(statistics.median(ratios) >= 1)}",
                flush=True,
            )


def peaks(*arguments: object) -> dict[str, float]:
    """Return a command's seconds, and the peaks of all its processes' memory, with shared pages once."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "fewsight", *map(str, arguments), "--json"]
    found = {"anonymous": 0.0, "resident": 0.0}
    with tempfile.TemporaryFile() as out:
        child = psutil.Popen(command, stdout=out)
        while child.poll() is None:
            with suppress(psutil.Error, OSError, KeyError):
                texts = [
                    Path(f"/proc/{each.pid}/smaps_rollup").read_text() for each in (child, *child.children())
                ]
                sizes = [dict(line.split()[:2] for line in text.splitlines()[1:]) for text in texts]
                for name, key in (("anonymous", "Pss_Anon:"), ("resident", "Pss:")):
                    found[name] = max(found[name], sum(int(each[key]) for each in sizes) / 2**20)
            time.sleep(0.2)
        out.seek(0)
        json.load(out)
    return found | {"seconds": time.perf_counter() - started}


def memory_at(count: int) -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as scratch:
        data = write_shards(Path(scratch, "shards"), mosaics(count, 224, 224), IN_A_SHARD)
        os.environ |= {"FEWSIGHT_CACHE": f"{scratch}/cache", "FEWSIGHT_CACHE_LIMIT": "0"}
        settings = [word for key, value in _SMALL_NET.items() for word in ("--set", f"{key}={value}")]
        options = ("--method", "simclr", "--budget", "100steps", "--batch-size", 64, *settings)
        found = {"pretrain": peaks("pretrain", data, "--out", Path(scratch, "run"), *options)}
        os.environ["FEWSIGHT_CACHE_LIMIT"] = "1GB"
        out = Path(scratch, "features.parquet")
        return found | {"embed": peaks("embed", data, "--encoder", Path(scratch, "run"), "--out", out)}


def memory() -> None:
    ledger = Ledger("streaming_memory")
    small, large = (ledger.measure(str(count), partial(memory_at, count)) for count in COUNTS)
    for command, unit in itertools.product(small, ("anonymous", "resident", "seconds")):
        before, after = small[command][unit], large[command][unit]
        print(f"{command}, {unit}: {before:.2f} to {after:.2f}, {after / before:.2f} times")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("speed", "memory"):
        {"speed": speed, "memory": memory}[part]()
