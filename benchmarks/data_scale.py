"""How the time and memory of reading grow from 10,000 to 100,000 images.

    python -m benchmarks.data_scale

The images are CIFAR-10's JPEGs, linked into class folders; past 60,000 the files repeat under new names, and
are decoded again like any other. Each measurement is a new process with an empty cache that loads the
folder, checks it, fits the scaling, fills the 32-pixel store and reads all of it. A second process repeats
that on the filled cache. Memory is the peak of resident pages that no file backs, sampled every 10 ms; it
needs Linux.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from benchmarks.harness import Ledger, data_root
from fewsight.data.checks import check
from fewsight.data.loading import load_images
from fewsight.data.pixel_scaling import PixelScaling

COUNTS = (10_000, 100_000)


def read_everything(folder: str) -> None:
    started = time.perf_counter()
    images = load_images(folder)
    check(images)
    PixelScaling.fit(images)
    store = images.store(32)
    for start in range(0, len(store), 256):
        store.take(np.arange(start, min(start + 256, len(store))))
    print(json.dumps({"images": len(images), "seconds": time.perf_counter() - started}))


def watch(benchmark: str, folder: Path, cache: Path) -> dict[str, float]:
    command = [sys.executable, "-m", f"benchmarks.{benchmark}", str(folder)]
    child = psutil.Popen(command, env=os.environ | {"FEWSIGHT_CACHE": str(cache)}, stdout=subprocess.PIPE)
    peak = 0
    while child.poll() is None:
        memory = child.memory_info()
        peak = max(peak, memory.rss - memory.shared)
        time.sleep(0.01)
    return json.load(child.stdout) | {"megabytes": peak / 1e6}


def link_images(count: int, folder: Path) -> Path:
    originals = sorted((data_root() / "cifar10").resolve().glob("*/*/*.jpg"), key=lambda path: path.name)
    for name in {original.parent.name for original in originals}:
        (folder / name).mkdir(parents=True)
    for index in range(count):
        original = originals[index % len(originals)]
        (folder / original.parent.name / f"{index:06}.jpg").symlink_to(original)
    return folder


def measure(count: int) -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as scratch:
        folder, cache = link_images(count, Path(scratch, "images")), Path(scratch, "cache")
        return {run: watch("data_scale", folder, cache) for run in ("first", "again")}


def main() -> None:
    ledger = Ledger("data_scale")
    small, large = (ledger.measure(str(count), partial(measure, count)) for count in COUNTS)
    for run in ("first", "again"):
        for unit in ("seconds", "megabytes"):
            before, after = small[run][unit], large[run][unit]
            print(f"{run}, {unit}: {before:.2f} to {after:.2f}, {after / before:.2f} times")


if __name__ == "__main__":
    read_everything(sys.argv[1]) if sys.argv[1:] else main()
