"""Everything that needs a GPU, in turns of under ten minutes, on a machine with no network.

    python -m benchmarks.on_gpu [--device cuda] [--minutes 9] [--keep DIR] [--rehearse]

In order: the CUDA tests; ``gpu_speed`` for each setting of ``speed.compile``; and the cells of "Reducing Data
for Vision Foundation Models" from 1,000 to 8,000 images, with six local crops and with none. Repeat the
command until it says that nothing is left. A step that fails or runs out of time is tried again in the next
turn, a training from its checkpoint, and stops no other.

The cells need ``tiny-imagenet-200`` and ``cifar10`` under ``FEWSIGHT_DATA``, as folders or as ``.tar.xz``.
``--keep`` names a folder that gets a copy of the results after every step. ``--rehearse`` shrinks every step.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks import harness
from benchmarks.harness import Ledger, verdict, with_interval
from fewsight.core.recipe_files import write_recipe

SUBSETS, LOCAL_CROPS, COMPILATIONS = (1000, 2000, 4000, 8000), (6, 0), ("off", "on", "graphs")
PUBLISHED = {(1000, 6): 41.10}
TARGET_ON_AN_H100 = 10_000
SHORTEST_TRY = 20


class Step(NamedTuple):
    """A command for Python. ``read`` turns its output into the result, and ``say`` that into a line."""

    name: str
    arguments: Callable[[], list[str]]
    read: Callable[[str], Any]
    say: Callable[[Any], str]
    most_seconds: float = math.inf


class Unfinished(Exception):
    """A step has no result, for the reason given."""


def last_line(output: str) -> str:
    return output.strip().splitlines()[-1]


def data_set(name: str) -> str:
    root = Path(os.environ.get("FEWSIGHT_DATA", "")).absolute()
    for path in (root / name, root / f"{name}.tar.xz"):
        if path.exists():
            return str(path)
    raise Unfinished(f"{name} is not under FEWSIGHT_DATA")


def cell_arguments(device: str, subset: int, crops: int, is_rehearsal: bool) -> list[str]:
    study = {
        "data": data_set("tiny-imagenet-200"),
        "recipe": "dino-tiny-imagenet",
        "budget": "200epochs",
        "seeds": [[42, 0]],
        "subset": subset,
        "views": {"local_crops": crops},
        "evaluate": [{"data": data_set("cifar10"), "protocol": "linear-sgd"}],
    }
    if is_rehearsal:
        study |= {
            "budget": "2steps",
            "subset": subset // 100,
            "backbone": {"patch": 32, "width": 24, "depth": 1},
            "optim": {"batch_size": 4},
            "probe": {"sgd_epochs": 1},
        }
    folder = harness.RESULTS / "on_gpu" / f"{'rehearsal-' * is_rehearsal}{subset}-{crops}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    file = folder.with_suffix(".toml")
    file.unlink(missing_ok=True)
    write_recipe(file, study)
    return ["-m", "fewsight", "study", str(file), "--out", str(folder), "--device", device, "--json"]


def read_cell(output: str) -> dict[str, Any]:
    results = json.loads(last_line(output))["results"]
    if not results:
        raise Unfinished("the cell failed")
    return results[0]


def say_cell(published: float | None, row: dict[str, Any]) -> str:
    return f"CIFAR-10 probe {with_interval(row)}" + (f"; published {published}" if published else "")


def say_speed(found: dict[str, Any]) -> str:
    is_met = found["per_second"] >= TARGET_ON_AN_H100
    return (
        f"{found['per_second']:,.0f} images a second, {found['teraflops']:.1f} TFLOP/s, "
        f"{found['gibibytes']:.1f} GiB on {found['device']}; ended as {found['ended_as']}"
    ) + (f"; {TARGET_ON_AN_H100:,}: {verdict(is_met)}" if "H100" in found["device"] else "")


def steps(device: str, is_rehearsal: bool) -> Iterator[Step]:
    chosen = ["-k", "do_not_fit"] if is_rehearsal else []
    tests = ["-m", "pytest", "-q", "tests/training/test_devices.py", *chosen]
    yield Step("tests", lambda: tests, last_line, str, 240)
    # On a CPU, compiling alone takes minutes.
    for compilation in COMPILATIONS[:1] if is_rehearsal else COMPILATIONS:
        sizes = ["2", "4"] if is_rehearsal else ["256", "120"]
        speed = ["-m", "benchmarks.gpu_speed", device, *sizes, compilation]
        yield Step(f"compile {compilation}", speed.copy, json.loads, say_speed, 180)
    for subset in SUBSETS[:1] if is_rehearsal else SUBSETS:
        for crops in LOCAL_CROPS:
            yield Step(
                f"{subset:,} images, {crops} local crops",
                partial(cell_arguments, device, subset, crops, is_rehearsal),
                read_cell,
                partial(say_cell, PUBLISHED.get((subset, crops))),
            )


def output_of(arguments: list[str], seconds: float) -> str:
    """Run Python, and stop it with its workers when the time is up."""
    with psutil.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True) as process:
        try:
            output = process.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired:
            for each in (*process.children(recursive=True), process):
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            raise Unfinished(f"not done in {seconds:.0f} s") from None
    if process.returncode:
        raise Unfinished(f"exit status {process.returncode}\n{output[-3000:]}")
    return output


def attempt(step: Step, deadline: float, tries: int) -> Any:
    left = deadline - time.monotonic()
    if left < SHORTEST_TRY:
        raise Unfinished("no time in this turn")
    # A cold compile may need more than its share, but then leaves a cache.
    return step.read(output_of(step.arguments(), min(left, step.most_seconds * (1 + tries))))


def take_turn(all_steps: list[Step], ledger: Ledger, minutes: float, keep: Path | None = None) -> list[str]:
    """Do as many steps as there is time for, and return the names of those that are left."""
    deadline = time.monotonic() + 60 * minutes
    tries = ledger.results.setdefault("tries", {})
    left = []
    # What has failed before goes last, so that it cannot use up every turn.
    for step in sorted(
        all_steps, key=lambda step: tries.get(step.name, 0) * math.isfinite(step.most_seconds)
    ):
        had_time = deadline - time.monotonic() >= SHORTEST_TRY
        try:
            found = ledger.measure(step.name, partial(attempt, step, deadline, tries.get(step.name, 0)))
            print(f"{step.name}: {step.say(found)}", flush=True)
        except Unfinished as reason:
            print(f"{step.name}: UNFINISHED, {reason}", flush=True)
            left.append(step.name)
            tries[step.name] = tries.get(step.name, 0) + had_time
            ledger.save()
        if keep is not None:
            keep.mkdir(parents=True, exist_ok=True)
            shutil.copy(ledger.path, keep)
    return left


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--minutes", type=float, default=9)
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    ledger = Ledger(f"on_gpu-{options.device.replace(':', '')}{'-rehearsal' * options.rehearse}")
    left = take_turn(list(steps(options.device, options.rehearse)), ledger, options.minutes, options.keep)
    print(f"{len(left)} steps are left. Repeat the command." if left else "Nothing is left.")
    sys.exit(bool(left))


if __name__ == "__main__":
    main()
