"""Five minutes of DINO on EuroSAT, through ``pretrain`` and ``run``: whole commands with an empty cache."""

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
    ledger = Ledger("main_job")
    for command in (("pretrain", "--method", "dino"), ("run",)):
        result = ledger.measure(command[0], partial(measure, *command))
        knn = {row["encoder"]: row["value"] for row in result["results"] if row["protocol"] == "knn"}
        gain = knn["trained"] - max(knn["start"], knn["pixels"])
        is_met = (
            knn["trained"] >= TARGET_KNN and gain >= TARGET_GAIN and result["wall_seconds"] < MOST_SECONDS
        )
        print(f"{command[0]}: {result['wall_seconds']:.0f} s, {result['steps']} steps: {verdict(is_met)}")
        for row in result["results"]:
            print(f"  {row['encoder']}, {row['protocol']}: {with_interval(row)}")


if __name__ == "__main__":
    main()
