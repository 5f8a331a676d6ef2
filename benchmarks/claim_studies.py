"""The claim study of each paper, as a whole command. Its folder stays under ``results/studies``.

``python -m benchmarks.claim_studies [NAME ...]``
"""

import sys
import time
from functools import partial

import fewsight
from benchmarks.harness import RESULTS, Ledger, data_root, verdict
from fewsight.core.recipe_files import built_in_recipes


def measure(name: str) -> dict[str, float]:
    started = time.perf_counter()
    result = fewsight.study(name, RESULTS / "studies" / name)
    failed = sum(cell.status != "done" for cell in result.cells)
    return {
        "seconds": time.perf_counter() - started,
        "cells": len(result.cells),
        "ran": result.ran,
        "failed": failed,
    }


def main() -> None:
    data_root()
    for name in sys.argv[1:] or [name for name in built_in_recipes("studies") if name.endswith("-claim")]:
        found = Ledger(f"studies/{name}").measure("run", partial(measure, name))
        is_met = found["seconds"] <= 3600 and not found["failed"]
        print(
            f"{name}: {found['ran']} distinct cells in {found['seconds'] / 60:.1f} min: {verdict(is_met)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
