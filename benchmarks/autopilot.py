"""What ``run`` reaches on EuroSAT: whole commands with an empty cache, scored on the test split last.

``python -m benchmarks.autopilot [JOB:SEED ...]``. The pool is ``eurosat/train`` with ten labels a class,
drawn by the seed, or with none for ``scratch``. Results are kept apart by the number of threads,
which ``OMP_NUM_THREADS`` can lower.
"""

import shutil
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import fewsight
from benchmarks.harness import RESULTS, Ledger, data_root, timed_command, verdict, with_interval
from fewsight.core.csv_text import write_csv

JOBS = {
    "scratch": (("--from-scratch", "--budget", "5m"), {"knn": 0.92}, (0, 1, 2)),
    "scratch-few-labels": (("--from-scratch", "--budget", "10m"), {"classifier": 0.86}, (0, 1, 2)),
    "small": (("--max-params", "1M", "--budget", "10m"), {"knn": 0.93, "classifier": 0.82}, (0, 1, 2)),
    "all-labels": (("--budget", "10m"), {"classifier": 0.985}, (0,)),
}


def write_pool(table: Path, seed: int, labels_a_class: int = 10) -> Path:
    rng, rows = np.random.default_rng(seed), []
    for folder in sorted((data_root() / "eurosat" / "train").iterdir()):
        files = sorted(folder.iterdir())
        chosen = set(rng.choice(len(files), labels_a_class, replace=False).tolist())
        rows += [(str(file), folder.name * (index in chosen)) for index, file in enumerate(files)]
    write_csv(table, ("path", "label"), rows)
    return table


def knn_with_every_label(folder: Path) -> dict[str, Any]:
    """The encoder, and its untrained twin."""
    eurosat = data_root() / "eurosat"
    rows = fewsight.evaluate(eurosat / "train", folder, test=eurosat / "test", protocol="knn").results
    return {"knn": rows[0].model_dump(), "untrained": rows[1].model_dump()}


def measure(job: str, seed: int) -> dict[str, Any]:
    eurosat, (options, targets, _) = data_root() / "eurosat", JOBS[job]
    with tempfile.TemporaryDirectory() as scratch:
        pool = write_pool(Path(scratch, "pool.csv"), seed, 0 if job == "scratch" else 10)
        data = eurosat / "train" if job == "all-labels" else pool
        test = () if job == "scratch" else ("--test", eurosat / "test")
        out = Path(scratch, "out")
        result, seconds = timed_command("run", data, *test, "--out", out, "--seed", seed, *options)
        (RESULTS / "autopilot").mkdir(parents=True, exist_ok=True)
        shutil.copy(out / "report.html", RESULTS / "autopilot" / f"{job}-{seed}.html")
        scores = {"classifier": result["results"][0]} if "classifier" in targets else {}
        scores |= knn_with_every_label(out) if "knn" in targets else {}
    return {"scores": scores, "wall_seconds": seconds, "result": result}


def main() -> None:
    asked = [(word.partition(":")[0], int(word.partition(":")[2] or 0)) for word in sys.argv[1:]]
    asked = asked or [(job, seed) for job, (_, _, seeds) in JOBS.items() for seed in seeds]
    found: dict[str, list[dict[str, Any]]] = {}
    for job, seed in asked:
        ledger = Ledger(f"autopilot/{torch.get_num_threads()}-threads/{job}-{seed}")
        measured = ledger.measure("run", partial(measure, job, seed))
        scores = ", ".join(f"{name} {with_interval(row)}" for name, row in measured["scores"].items())
        winner = f"{measured['result']['winner']} ({measured['result']['parameters']:,} parameters)"
        print(f"{job}, seed {seed}: {scores}; {winner}; {measured['wall_seconds']:.0f} s", flush=True)
        found.setdefault(job, []).append(measured["scores"])
    for job, runs in found.items():
        for name, target in JOBS[job][1].items():
            mean = statistics.mean(scores[name]["value"] for scores in runs)
            print(f"{job}, {name}: {mean:.1%} over {len(runs)} seeds: {verdict(mean >= target)}")


if __name__ == "__main__":
    main()
