"""Images a second on ``dino-tiny-imagenet``, for one setting of ``speed.compile``. ``on_gpu`` runs each.

    python -m benchmarks.gpu_speed DEVICE BATCH STEPS COMPILE

It needs no data: the images are noise, whose values do not change the time.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fewsight.core.devices import resolve_device
from fewsight.data.loading import load_images
from fewsight.training.loop import METRICS
from fewsight.training.recipe import UserSettings
from fewsight.training.setup import set_up_training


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
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "per_second": per_second,
        "teraflops": 2e-12 * per_second * trainer.method.macs(),
        "gibibytes": torch.cuda.max_memory_allocated(device) / 2**30 if device.type == "cuda" else 0.0,
        "ended_as": trainer.compilation,
    }


if __name__ == "__main__":
    print(json.dumps(train(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])))
