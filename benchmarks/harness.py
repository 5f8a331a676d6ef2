"""What the benchmarks share: the data, saved results, and timing a whole command."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fewsight.core.files import atomic_path, read_json

RESULTS = Path(__file__).parent / "results"
# The kernel's own high-water mark misses nothing, and unlike getrusage it does not count the parent's pages.
_WITH_PEAK = """
import atexit, pathlib, re
from fewsight.cli.app import main
status = pathlib.Path("/proc/self/status")
peak = lambda: re.search(r"VmHWM:\\s*(\\d+)", status.read_text())[1] if status.exists() else 0
atexit.register(lambda: print(peak()))
main()
"""


def data_root() -> Path:
    if "FEWSIGHT_DATA" not in os.environ:
        sys.exit("Point FEWSIGHT_DATA at the folder that holds the benchmark data sets.")
    return Path(os.environ["FEWSIGHT_DATA"])


class Ledger:
    """Results saved as they come, so that a benchmark carries on. Delete its file to measure again."""

    def __init__(self, name: str) -> None:
        self.path = RESULTS / f"{name}.json"
        self.results: dict[str, Any] = read_json(self.path) if self.path.exists() else {}

    def measure(self, key: str, work: Callable[[], Any]) -> Any:
        if key not in self.results:
            self.results[key] = work()
            self.save()
        return self.results[key]

    def save(self) -> None:
        with atomic_path(self.path) as scratch:
            scratch.write_text(json.dumps(self.results, indent=2), "utf-8")


def timed_command(*arguments: object) -> tuple[dict[str, Any], float]:
    """The JSON output and wall seconds of a fewsight command, in a new process with an empty cache."""
    return measured_command(*arguments)[:2]


def measured_command(*arguments: object) -> tuple[dict[str, Any], float, int]:
    """As :func:`timed_command`, and its peak of resident bytes, which needs Linux."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-c", _WITH_PEAK, *map(str, arguments), "--json"]
        started = time.perf_counter()
        done = subprocess.run(
            command, env=os.environ | {"FEWSIGHT_CACHE": cache}, stdout=subprocess.PIPE, check=True
        )
        result, peak = done.stdout.splitlines()
        return json.loads(result), time.perf_counter() - started, 1024 * int(peak)


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def with_interval(row: dict[str, Any], sign: str = "") -> str:
    """A result row in points."""
    value, low, high = (f"{100 * row[key]:{sign}.1f}" for key in ("value", "low", "high"))
    return f"{value} ({low} to {high})"
