"""What ``run`` makes of a few labels, and no other images: 5 and 20 a class of ``flowers``.

``python -m benchmarks.own_labels [LABELS_A_CLASS ...]``. The test images are the fifth that
``fewsight run flowers`` holds out, so the scores can stand beside that command's.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import fewsight
from benchmarks.harness import Ledger, data_root, with_interval
from fewsight.core.csv_text import write_csv
from fewsight.data.loading import load_data
from fewsight.evaluation.splitting import split_data

# A count is planned without the clock, and this one as two minutes. So few images train no network.
BUDGET = "12000images"
ENCODER = "facebook/dinov2-small"


def write_table(table: Path, labels_a_class: int) -> Path:
    """Write the test images and a draw of the others. A larger draw holds the smaller ones."""
    flowers = data_root().resolve() / "flowers"
    split = split_data(load_data(flowers), None, None, 0.2, seed=0)
    rows = [(flowers / path, Path(path).parent.name, "test") for path in split.test.paths]
    shuffled = np.random.default_rng(0).permutation(sorted(split.train.paths))
    for name in split.target.names:
        members = [path for path in shuffled if Path(path).parent.name == name]
        rows += [(flowers / path, name, "train") for path in members[:labels_a_class]]
    write_csv(table, ("path", "label", "split"), rows)
    return table


def measure(labels_a_class: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        table = write_table(Path(scratch, "flowers.csv"), labels_a_class)
        result = fewsight.run(table, Path(scratch, "out"), budget=BUDGET, encoder=ENCODER)
    return result.model_dump(mode="json")


def main() -> None:
    for labels_a_class in map(int, sys.argv[1:] or (5, 20)):
        result = Ledger("own_labels").measure(str(labels_a_class), partial(measure, labels_a_class))
        print(f"{labels_a_class} labels a class: {result['winner']}")
        for row in result["results"]:
            print(f"  {row['encoder']}, {row['protocol']}: {with_interval(row)}", flush=True)


if __name__ == "__main__":
    main()
