"""Every method with its defaults and the same three minutes on EuroSAT, scoring and report included.

``--lanes 2`` runs two at a time with one thread each, which halves both the wait and what each can learn.
"""

import argparse
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from benchmarks.harness import Ledger, data_root, timed_command, with_interval
from fewsight.methods.registry import method_names, parse_method

PROTOCOLS = ("knn", "linear", "attentive")


def measure(method: str) -> dict[str, Any]:
    eurosat = data_root() / "eurosat"
    options = ["--test", eurosat / "test", "--method", method, "--budget", "3m"]
    options += ["--teacher", "facebook/dinov2-small"] * parse_method(method)[0].needs_teacher
    options += [word for protocol in PROTOCOLS for word in ("--protocol", protocol)]
    with tempfile.TemporaryDirectory() as out:
        result, seconds = timed_command("pretrain", eurosat / "train", "--out", out, *options)
    return result | {"wall_seconds": seconds}


def table_line(method: str, result: dict[str, Any]) -> str:
    judge = parse_method(method)[0].judged_by
    trained = {row["protocol"]: row for row in result["results"] if row["encoder"] == "trained"}
    gain = next(
        row for row in result["differences"] if (row["reference"], row["protocol"]) == ("start", judge)
    )
    cells = [
        f"`{method}`",
        *(with_interval(trained[protocol]) for protocol in PROTOCOLS),
        f"{judge} {with_interval(gain, '+')}",
    ]
    cells += [f"{result['seconds']:.0f} of {result['wall_seconds']:.0f}"]
    return f"| {' | '.join(cells)} |" + ("" if gain["low"] > 0 else " MISSED")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=method_names())
    parser.add_argument("--lanes", type=int, default=1)
    arguments = parser.parse_args()
    if arguments.lanes > 1:
        os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")

    def saved(method: str) -> dict[str, Any]:
        return Ledger(f"every_method/{arguments.lanes}-lanes/{method}").measure(
            method, partial(measure, method)
        )

    print("| Method | kNN | Linear | Attentive | Gain over its start | Seconds training |")
    print("|---" * 6 + "|")
    with ThreadPoolExecutor(arguments.lanes) as lanes:
        for method, result in zip(arguments.methods, lanes.map(saved, arguments.methods), strict=True):
            print(table_line(method, result), flush=True)


if __name__ == "__main__":
    main()
