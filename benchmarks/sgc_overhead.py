"""What SGC adds to a step of ``dino-tiny-imagenet``, in alternating steps at batch 32."""

import statistics
import time
from functools import partial

import torch

from benchmarks.harness import Ledger, data_root
from fewsight.data.loading import load_images
from fewsight.training.pacing import trial_timeline
from fewsight.training.recipe import UserSettings
from fewsight.training.setup import set_up_training
from fewsight.training.step import Trainer

BATCH, TURNS, TARGET = 32, 5, 0.15


def build(method: str) -> Trainer:
    user_settings = UserSettings.read(method, "dino-tiny-imagenet", batch_size=BATCH)
    images = load_images(data_root() / "tiny-imagenet-200" / "val" / "images")
    trainer = set_up_training(user_settings, images, None, seed=0, device=torch.device("cpu")).trainer()
    trainer.step(trial_timeline(trainer).at(0))
    return trainer


def seconds_each(trainers: list[Trainer], turn: int) -> list[float]:
    seconds = []
    for trainer in trainers:
        # Past the first epoch, so that the last layers are trained too.
        clock, started = trial_timeline(trainer).at(1000 + turn), time.perf_counter()
        trainer.step(clock)
        seconds.append(time.perf_counter() - started)
    return seconds


def main() -> None:
    ledger, trainers = Ledger("sgc_overhead"), [build("dino"), build("dino+sgc")]
    pairs = [ledger.measure(str(turn), partial(seconds_each, trainers, turn)) for turn in range(TURNS)]
    added = [with_sgc / plain - 1 for plain, with_sgc in pairs]
    median, flops = statistics.median(added), trainers[1].method.macs() / trainers[0].method.macs() - 1
    verdict = "met" if median <= TARGET else "MISSED"
    spread = f"{min(added):.1%} to {max(added):.1%}"
    print(f"SGC adds {median:.1%} ({spread}) in time and {flops:.1%} in FLOPs: {verdict}")


if __name__ == "__main__":
    main()
