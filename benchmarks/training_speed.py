"""Images a second on ``dino-tiny-imagenet``, from files, in turns with lightly and timm.

Both sides run in float32 at batch 32 (the peer needs over 20 GB at the paper's 256), each turn in a new
process, with the same allocator settings, after a step of warm-up. Reading and decoding are timed. Ours
also pays for building its model and writing a checkpoint.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from benchmarks.harness import Ledger, data_root, verdict
from fewsight.core.allocator import keep_freed_memory
from fewsight.data.loading import load_images
from fewsight.workflows.recipe import Request
from fewsight.workflows.training import Training

BATCH, STEPS, TURNS, TARGET = 32, 3, 3, 1.2


def our_epoch(folder: Path) -> None:
    request = Request.read(
        recipe="dino-tiny-imagenet", budget="1epochs", batch_size=BATCH, overrides={"optim.precision": "fp32"}
    )
    with tempfile.TemporaryDirectory() as out:
        Training.of(request, load_images(folder), [], 0, torch.device("cpu")).run(Path(out), lambda: 0)


def images_per_second(side: str) -> float:
    keep_freed_memory()
    epoch = our_epoch
    if side == "lightly":
        from benchmarks import lightly_dino

        epoch = lightly_dino.build(BATCH)
    files = sorted((data_root() / "tiny-imagenet-200" / "val" / "images").iterdir())
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FEWSIGHT_CACHE"] = str(Path(scratch, "cache"))
        for name, chosen in (("warm-up", files[:BATCH]), ("timed", files[-BATCH * STEPS :])):
            (folder := Path(scratch, name)).mkdir()
            for file in chosen:
                shutil.copy(file, folder)
            started = time.perf_counter()
            epoch(folder)
        return BATCH * STEPS / (time.perf_counter() - started)


def in_new_process(side: str) -> float:
    return float(subprocess.check_output([sys.executable, "-m", "benchmarks.training_speed", side]))


def main() -> None:
    ledger, ratios = Ledger("training_speed"), []
    for turn in range(TURNS):
        ours, peer = (
            ledger.measure(f"{s} {turn}", partial(in_new_process, s)) for s in ("fewsight", "lightly")
        )
        ratios.append(ours / peer)
        print(f"fewsight {ours:.2f}, lightly {peer:.2f} images a second")
    ratio = statistics.median(ratios)
    print(f"{ratio:.2f} times ({min(ratios):.2f} to {max(ratios):.2f}): {verdict(ratio >= TARGET)}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(images_per_second(sys.argv[1]))
    else:
        main()
