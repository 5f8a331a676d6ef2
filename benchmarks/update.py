"""What ``run --update`` with a quarter more images costs, and how it scores beside a new run on them all.

``python -m benchmarks.update [DOMAIN ...]``

Each of the three runs is a whole command with an empty cache. The update and the new run are then scored by
``evaluate --model`` on the domain's test images.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import fewsight
from benchmarks.few_labels import use_cache_of
from benchmarks.harness import Ledger, timed_command, verdict, with_interval
from benchmarks.label_draws import domain
from fewsight.core.csv_text import write_csv

CASES = {"coffee-symptom": (320, "10m"), "flowers": (320, "2m"), "eurosat": (800, "2m")}
"""The first run's labels, and its budget."""
MOST_SHARE_OF_TIME, TEST_IMAGES = 0.5, 300


def measure(name: str) -> dict[str, Any]:
    count, budget = CASES[name]
    data = domain(name)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        tables = {
            "first": data.pool[:count],
            "more": data.pool[: count * 5 // 4],
            "test": data.test[:TEST_IMAGES],
        }
        for table, items in tables.items():
            write_csv(scratch / f"{table}.csv", ("path", "label"), items)
        commands = {
            "first": (scratch / "first.csv", "--budget", budget),
            "update": (scratch / "more.csv", "--update", scratch / "first"),
            "afresh": (scratch / "more.csv", "--budget", budget),
        }
        found: dict[str, Any] = {}
        for run, arguments in commands.items():
            result, seconds = timed_command("run", *arguments, "--fit", "stretch", "--out", scratch / run)
            found[run] = {"seconds": seconds, "winner": result["winner"], "method": result["method"]}
        use_cache_of(name)
        scores = fewsight.evaluate(scratch / "test.csv", model=[scratch / "update", scratch / "afresh"])
    return found | scores.model_dump(include={"results", "differences"})


def main() -> None:
    for name in sys.argv[1:] or CASES:
        found = Ledger("update").measure(name, partial(measure, name))
        print(name)
        for run in ("first", "update", "afresh"):
            print(f"  {run}: {found[run]['seconds']:.0f} s, {found[run]['method']}: {found[run]['winner']}")
        share = found["update"]["seconds"] / found["first"]["seconds"]
        print(f"  {share:.0%} of the first run's time: {verdict(share < MOST_SHARE_OF_TIME)}")
        update, afresh = found["results"]
        (difference,) = found["differences"]
        print(
            f"  On {update['n']} images (a guess scores {100 * update['baseline']:.1f}): "
            f"{with_interval(update)} against {with_interval(afresh)}, {with_interval(difference, '+')}: "
            f"{verdict(difference['high'] >= 0)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
