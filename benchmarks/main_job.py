"""Five minutes of DINO on EuroSAT, through ``pretrain`` and ``run``: whole commands with an empty cache."""

import sys
import tempfile
from functools import partial
from typing import Any

from benchmarks.harness import Ledger, data_root, timed_command, verdict, with_interval

TARGET_KNN, TARGET_GAIN, MOST_SECONDS = 0.75, 0.10, 345


def measure(*command: str) -> dict[str, Any]:
    eurosat = data_root() / "eurosat"
    with tempfile.TemporaryDirectory() as out:
        options = ("--test", eurosat / "test", "--budget", "5m", "--out", out)
        result, seconds = timed_command(*command, eurosat / "train", *options)
    return result | {"wall_seconds": seconds}


def main() -> None:
    commands = {"pretrain": ("pretrain", "--method", "dino"), "run": ("run",)}
    for command in map(commands.__getitem__, sys.argv[1:] or commands):
        result = Ledger(f"main_job/{command[0]}").measure(command[0], partial(measure, *command))
        knn = {row["encoder"]: row["value"] for row in result["results"] if row["protocol"] == "knn"}
        ours, start = ("chosen", "untrained") if command[0] == "run" else ("trained", "start")
        gain = knn[ours] - max(knn[start], knn["pixels"])
        is_met = knn[ours] >= TARGET_KNN and gain >= TARGET_GAIN and result["wall_seconds"] < MOST_SECONDS
        print(f"{command[0]}: {result['wall_seconds']:.0f} s, {result['steps']} steps: {verdict(is_met)}")
        for row in result["results"]:
            print(f"  {row['encoder']}, {row['protocol']}: {with_interval(row)}")


if __name__ == "__main__":
    main()
