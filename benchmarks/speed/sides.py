"""One side of a comparison, in a process of its own, and the machine's ceiling."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, Self

import psutil
import torch

from benchmarks.speed.works import WORKS
from fewsight.core.devices import has_fast_bf16
from fewsight.core.memory import keep_freed_memory
from fewsight.nn.ops.matmul import linear


class Side:
    def __init__(self, work: str, side: str) -> None:
        command = [sys.executable, "-m", "benchmarks.speed.sides", work, side]
        self.process = psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.process.stdout.readline()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.communicate()

    def do(self, stage: str, options: dict[str, Any] | None = None, turn: int = 0) -> dict[str, Any]:
        """``bytes`` is the peak of resident pages that no file backs, without a loader's processes."""
        peak, is_done = [0], threading.Event()

        def watch() -> None:
            while not is_done.wait(0.05):
                memory = self.process.memory_info()
                peak[0] = max(peak[0], memory.rss - memory.shared)

        threading.Thread(target=watch, daemon=True).start()
        print(json.dumps([stage, options or {}, turn]), file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        is_done.set()
        return json.loads(answer) | {"bytes": peak[0]}


def serve(name: str, side: str) -> None:
    keep_freed_memory()
    work = WORKS[name]
    print("ready", flush=True)
    for request in sys.stdin:
        stage, options, turn = json.loads(request)
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["FEWSIGHT_CACHE"] = str(Path(scratch, "cache"))
            job = getattr(work, side)(Path(scratch), stage, turn, **options)
            started = time.perf_counter()
            job.run()
            seconds = time.perf_counter() - started
        print(
            json.dumps({"per_second": job.items / seconds, "flops": job.flops, "precision": job.precision}),
            flush=True,
        )


def matrix_ceiling() -> dict[str, float]:
    """The best FLOPs a second of large products, through either of PyTorch's libraries."""
    best = {"fp32": 0.0, "bf16": 0.0}
    for precision, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16))[
        : 1 + has_fast_bf16(torch.device("cpu"))
    ]:
        for rows, width in ((2048, 2048), (4096, 768)):
            x, weight = torch.randn(rows, width, dtype=dtype), torch.randn(width, width, dtype=dtype)
            for product in (torch.nn.functional.linear, linear) * 8:
                started = time.perf_counter()
                product(x, weight)
                best[precision] = max(best[precision], 2 * rows * width**2 / (time.perf_counter() - started))
    return best


if __name__ == "__main__":
    serve(*sys.argv[1:])
