"""What a training step and its memory cost at 5,000 and at 50,000 images of CIFAR-10.

SimCLR on the default small backbone, whose step is the cheapest, so that any cost of the data shows. Each
measurement is a new process with an empty cache, and the two sizes take turns. Memory is the peak of
resident pages that no file backs, from reading the folder on; it needs Linux.
"""

import json
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from benchmarks.data_scale import link_images, watch
from benchmarks.harness import Ledger, verdict
from fewsight.data.loading import load_images
from fewsight.training.pacing import trial_timeline
from fewsight.training.recipe import UserSettings
from fewsight.training.setup import set_up_training

COUNTS, TURNS, WARM_UP, STEPS = (5_000, 50_000), 3, 20, 300


def train(folder: str) -> None:
    user_settings = UserSettings.read("simclr", budget="1000steps")
    training = set_up_training(user_settings, load_images(folder), None, seed=0, device=torch.device("cpu"))
    trainer = training.trainer()
    timeline, times = trial_timeline(trainer), []
    for step in range(WARM_UP + STEPS + 1):
        times.append(time.perf_counter())
        trainer.step(timeline.at(step))
    print(json.dumps({"milliseconds": 1000 * (times[-1] - times[WARM_UP]) / STEPS}))


def measure(count: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        return watch("step_scale", link_images(count, Path(scratch, "images")), Path(scratch, "cache"))


def main() -> None:
    ledger = Ledger("step_scale")
    turns = [
        [ledger.measure(f"{count} {turn}", partial(measure, count)) for count in COUNTS]
        for turn in range(TURNS)
    ]
    for unit, most in (("milliseconds", 1.1), ("megabytes", 2)):
        ratios = [large[unit] / small[unit] for small, large in turns]
        small, large = (statistics.median(turn[size][unit] for turn in turns) for size in (0, 1))
        ratio = statistics.median(ratios)
        print(
            f"{unit}: {small:.1f} to {large:.1f}, {ratio:.2f} times "
            f"({min(ratios):.2f} to {max(ratios):.2f}): {verdict(ratio <= most)}"
        )


if __name__ == "__main__":
    train(sys.argv[1]) if sys.argv[1:] else main()
