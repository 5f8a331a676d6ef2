"""Ten minutes of ``run`` against frozen DINOv2-small, paired on the images that ``run`` held out.

``python -m benchmarks.against_frozen [cifar10] [gems300] [gems37]``. The rival has the model's own
preprocessing, under our linear probe, with no time limit. It runs in mixed precision where that is faster.
"""

import csv
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.harness import Ledger, data_root, timed_command, verdict, with_interval
from fewsight.core.csv_text import unguard, write_csv
from fewsight.data.loading import load_images
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.encoders.loading import load_encoder
from fewsight.evaluation.scorer import Scorer
from fewsight.evaluation.settings import ProbeConfig
from fewsight.evaluation.splitting import split_data
from fewsight.stats.intervals import accuracy_interval, paired_difference


def data_for(name: str, scratch: Path) -> Path:
    if name != "cifar10":
        return data_root() / name
    files = sorted((data_root() / "cifar10" / "train").glob("*/*"))
    chosen = [files[row] for row in sorted(np.random.default_rng(1).choice(len(files), 5000, replace=False))]
    write_csv(scratch / "cifar10.csv", ("path", "label"), ((str(file), file.parent.name) for file in chosen))
    return scratch / "cifar10.csv"


def ours(name: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out")
        result, seconds = timed_command("run", data_for(name, Path(scratch)), "--out", out, "--budget", "10m")
        with (out / "predictions.csv").open(encoding="utf-8") as file:
            rows = [row for row in csv.DictReader(file) if row["protocol"] == "classifier"]
    correct = {unguard(row["path"]): row["label"] == row["predicted"] for row in rows}
    return {"correct": correct, "wall_seconds": seconds, "result": result}


def rival(name: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        split = split_data(load_images(data_for(name, Path(scratch))), None, None, 0.2, seed=0)
    encoder = load_encoder("facebook/dinov2-small", scaling=PixelScaling.fit(split.pool), fit="crop")
    scorer = Scorer(split, ProbeConfig(), 0, torch.device("cpu"))
    (scored,) = scorer.score(encoder.with_precision("bf16"), ["linear"])
    correct = scored.held_out.scores.argmax(axis=1) == scored.held_out.y
    return {
        "correct": dict(zip(split.test.paths, correct.tolist(), strict=True)),
        "units": split.test.group_ids().tolist(),
    }


def main() -> None:
    for name in sys.argv[1:] or ("cifar10", "gems300", "gems37"):
        theirs = Ledger(f"against_frozen/rival-{name}").measure("rival", partial(rival, name))
        run = Ledger(f"against_frozen/{torch.get_num_threads()}-threads/{name}").measure(
            "run", partial(ours, name)
        )
        assert run["correct"].keys() == theirs["correct"].keys()
        pair = [np.array([side["correct"][path] for path in theirs["correct"]]) for side in (run, theirs)]
        units = np.array(theirs["units"])
        gain, p = paired_difference(*pair, units)
        scores = [with_interval(accuracy_interval(correct, units)._asdict()) for correct in pair]
        print(
            f"{name}: {run['result']['winner']} {scores[0]} in {run['wall_seconds']:.0f} s; "
            f"DINOv2-small {scores[1]}; difference {with_interval(gain._asdict(), '+')}, p = {p:.2f}: "
            f"{verdict(gain.value >= 0 or p >= 0.05)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
