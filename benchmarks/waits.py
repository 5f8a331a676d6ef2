"""How long users wait: budgets, the growth of time with the data, and the start of ``predict``.

python -m benchmarks.waits budget:SET:BUDGET:CORES ... | growth[:CASE] | start:PYTHON

Each is a whole command in a new process, with an empty cache. ``start`` compares with the fewsight of
another Python, such as one that has release 0.1.0. Logs, with the time of each line, go beside the results.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import RESULTS, Ledger, data_root, verdict, with_interval
from fewsight.core.budget import Budget
from fewsight.core.csv_text import write_csv

HOME = RESULTS / "waits"
TURNS = 5


def watched(name: str, *arguments: object, cores: int = 0, python: str = sys.executable) -> dict[str, Any]:
    """Run a command, and return its result, seconds, peak memory, first word and longest silence."""
    HOME.mkdir(parents=True, exist_ok=True)
    pinned = ["taskset", "-c", f"0-{cores - 1}"] if cores else []
    command = [*pinned, python, "-m", "fewsight", *map(str, arguments), "--json"]
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile("w+") as output:
        started = time.perf_counter()
        environment = os.environ | {"FEWSIGHT_CACHE": cache}
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=subprocess.PIPE, text=True)
        lines = [(time.perf_counter() - started, line) for line in process.stderr]
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        log = "".join(f"{at:6.1f} {line}" for at, line in lines)
        (HOME / f"{name}.log").write_text(log, "utf-8")
        if status:
            sys.exit(log)
        output.seek(0)
        result = json.load(output)
    times = [0, *(at for at, _ in lines), seconds]
    return {
        "result": result,
        "seconds": seconds,
        "gib": usage.ru_maxrss / 2**20,
        "first_word": times[1],
        "silence": float(np.diff(times).max()),
    }


def described(found: dict[str, Any]) -> str:
    return (
        f"{found['seconds']:.1f} s, {found['gib']:.2f} GiB, first word at {found['first_word']:.1f} s, "
        f"longest silence {found['silence']:.0f} s"
    )


def budget(ledger: Ledger, name: str, amount: str, cores: str) -> None:
    key = f"budget-{name}-{amount}-{cores}"

    def measure() -> dict[str, Any]:
        shutil.rmtree(HOME / key, ignore_errors=True)
        options = ("--out", HOME / key, "--budget", amount)
        return watched(key, "run", data_root() / name, *options, cores=int(cores))

    found = ledger.measure(key, measure)
    result = found["result"]
    share = found["seconds"] / Budget.parse(amount).amount
    print(
        f"{key}: {described(found)}; {share:.0%} of the budget ({verdict(share <= 1.1)}); {result['winner']} "
        f"in {result['precision']}, {with_interval(result['results'][0])}"
    )


def features(scratch: Path, rows: int, classes: int) -> Path:
    generator = np.random.default_rng(0)
    y = np.arange(rows) % classes
    values = generator.normal(size=(rows, 384)) + generator.normal(0, 0.15, (classes, 384))[y]
    np.savez(scratch / "features.npz", features=values.astype(np.float32), labels=[f"c{each}" for each in y])
    return scratch / "features.npz"


def images(scratch: Path, rows: int, classes: int) -> Path:
    """Return a table of CIFAR-10's images, whose classes are divided at random to make more."""
    files = sorted((data_root() / "cifar10" / "train").glob("*/*"))
    drawn = [files[row] for row in np.random.default_rng(0).permutation(len(files))[:rows]]
    labels = [f"{file.parent.name} {row % (classes // 10)}" for row, file in enumerate(drawn)]
    write_csv(scratch / "images.csv", ("path", "label"), zip(drawn, labels, strict=True))
    return scratch / "images.csv"


def small_run(name: str, *options: str, python: str = sys.executable) -> Path:
    """Return a model that was fitted on 300 images."""
    if not (HOME / name / "report.html").exists():
        with tempfile.TemporaryDirectory() as scratch:
            data = images(Path(scratch), 300, 10)
            watched(name, "run", data, "--out", HOME / name, *options, python=python)
    return HOME / name


FROM_SCRATCH = ("--from-scratch", "--budget", "100steps")
GROWTH = {
    "compare-rows": ("compare", (400, 5), (4000, 5)),
    "compare-classes": ("compare", (2000, 10), (2000, 100)),
    "compare-both": ("compare", (500, 100), (5000, 1000)),
    "curate-rows": ("curate", (10_000, 5), (100_000, 5)),
    "predict-rows": ("predict", (2000, 10), (20_000, 10)),
    "run-rows": ("run", (1000, 10), (10_000, 10)),
    "run-classes": ("run", (2000, 10), (2000, 100)),
}


def grown(case: str, rows: int, classes: int) -> dict[str, Any]:
    command = GROWTH[case][0]
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        data = (images if command in ("run", "predict") else features)(scratch, rows, classes)
        arguments: list[object] = [data]
        if command == "curate":
            arguments += ["--size", rows // 10, "--out", scratch / "subset.csv"]
        elif command == "predict":
            arguments.insert(0, small_run("conv", *FROM_SCRATCH))
        elif command == "run":
            arguments += ["--from-scratch", "--budget", "1steps", "--out", scratch / "out"]
        return watched(f"{case}-{rows}-{classes}", command, *arguments) | {"result": None}


def growth(ledger: Ledger, *cases: str) -> None:
    for case in cases or GROWTH:
        sizes = GROWTH[case][1:]
        small, large = (ledger.measure(f"{case} {size}", partial(grown, case, *size)) for size in sizes)
        ratio = large["seconds"] / small["seconds"]
        print(f"{case}: {ratio:.1f} times ({verdict(ratio <= 12)})")
        print(f"  {sizes[0]}: {described(small)}\n  {sizes[1]}: {described(large)}", flush=True)


def start(ledger: Ledger, other_python: str) -> None:
    image = min((data_root() / "cifar10" / "test").glob("*/*"))
    resnet = ("--encoder", "timm/resnet18.a1_in1k", "--budget", "1steps")
    for name, options in (("conv", FROM_SCRATCH), ("resnet18", resnet)):
        models = {
            sys.executable: small_run(name, *options),
            other_python: small_run(f"{name}-other", *options, python=other_python),
        }

        def in_turns(models: dict[str, Path] = models) -> list[list[dict[str, Any]]]:
            return [
                [watched("start", "predict", model, image, python=each) for each, model in models.items()]
                for _ in range(TURNS)
            ]

        sides = list(zip(*ledger.measure(f"start-{name}", in_turns), strict=True))
        ours, other = (statistics.median(turn["seconds"] for turn in side) for side in sides)
        print(
            f"start, {name}: {ours:.1f} s against {other:.1f} s ({verdict(ours <= other / 2)}); "
            f"{sides[0][0]['gib']:.2f} against {sides[1][0]['gib']:.2f} GiB"
        )


def main() -> None:
    parts = {"budget": budget, "growth": growth, "start": start}
    for word in sys.argv[1:]:
        part, *arguments = word.split(":")
        parts[part](Ledger("waits"), *arguments)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
