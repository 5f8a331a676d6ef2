"""Images a second on ``dino-tiny-imagenet`` on a GPU, for each setting of ``speed.compile``.

    python -m benchmarks.gpu_speed [DEVICE [BATCH [STEPS]]]

It needs only the repository: the images are noise, whose values do not change the time. Each setting gets
a process and 100 seconds, compiling included, so this and ``pytest tests/training/test_devices.py`` fit in
eight minutes.
"""

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.harness import Ledger, verdict
from fewsight.core.devices import resolve_device
from fewsight.data.loading import load_images
from fewsight.training.loop import METRICS
from fewsight.training.recipe import UserSettings
from fewsight.training.setup import set_up_training

SECONDS_EACH, TARGET_ON_AN_H100 = 100, 10_000


def train(device_name: str, batch_size: int, steps: int, compilation: str) -> dict[str, Any]:
    device = resolve_device(device_name)
    images = load_images(
        np.random.default_rng(0).integers(256, size=(16 * batch_size, 64, 64, 3), dtype=np.uint8)
    )
    user_settings = UserSettings.read(
        None, "dino-tiny-imagenet", f"{steps}steps", batch_size, {"speed.compile": compilation}
    )
    with tempfile.TemporaryDirectory() as out:
        trainer = set_up_training(user_settings, images, None, seed=0, device=device).run(Path(out)).trainer
        lines = [json.loads(line) for line in Path(out, METRICS).read_text("utf-8").splitlines()]
    middle, last = lines[len(lines) // 2 - 1], lines[-1]
    per_second = batch_size * (last["step"] - middle["step"]) / (last["seconds"] - middle["seconds"])
    return {
        "per_second": per_second,
        "teraflops": 2e-12 * per_second * trainer.method.macs(),
        "gibibytes": torch.cuda.max_memory_allocated(device) / 2**30 if device.type == "cuda" else 0.0,
        "ended_as": trainer.compilation,
    }


def in_new_process(*arguments: str) -> dict[str, Any] | None:
    try:
        command = [sys.executable, "-m", "benchmarks.gpu_speed", *arguments]
        return json.loads(subprocess.check_output(command, timeout=SECONDS_EACH))
    except subprocess.TimeoutExpired:
        return None


def main(device: str = "cuda", batch_size: str = "256", steps: str = "120") -> None:
    name = torch.cuda.get_device_name(resolve_device(device)) if device.startswith("cuda") else device
    ledger, best = Ledger("gpu_speed"), 0.0
    for compilation in ("off", "on", "graphs"):
        found = ledger.measure(
            f"{name} {batch_size} {compilation}",
            partial(in_new_process, device, batch_size, steps, compilation),
        )
        if found is None:
            print(f"{name}, compile {compilation}: not done in {SECONDS_EACH} s")
            continue
        best = max(best, found["per_second"])
        print(
            f"{name}, compile {compilation} (ended as {found['ended_as']}): "
            f"{found['per_second']:,.0f} images a second, {found['teraflops']:.1f} TFLOP/s, "
            f"{found['gibibytes']:.1f} GiB"
        )
    if "H100" in name:
        print(f"{TARGET_ON_AN_H100:,} images a second: {verdict(best >= TARGET_ON_AN_H100)}")


if __name__ == "__main__":
    if len(sys.argv) == 5:
        print(json.dumps(train(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])))
    else:
        main(*sys.argv[1:])
