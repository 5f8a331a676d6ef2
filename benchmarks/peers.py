"""``run`` beside fastai and AutoGluon: two minutes each, on 5 and on 50 labels a class.

Only ``run`` can use the rest of the pool, without its labels.

``python -m benchmarks.peers [fewsight|RECIPE ...]``. AutoGluon pins older libraries, so ``PEERS_PYTHON``
names the interpreter of an environment with ``autogluon.multimodal`` and ``fastai``. With 50 labels a
class, each rival has two tries, and is given the better by the test images: fastai also at 128 px, where
more epochs fit, and AutoGluon by fine-tuning as well as by its recipe for a few labels.
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.few_labels import PER_CLASS, predictions, timed_run, use_cache_of, whole_command
from benchmarks.harness import Ledger, verdict
from benchmarks.label_draws import TEST_IMAGES_FOR_RUN, domain, mean_with_interval, write_table
from fewsight.core.csv_text import write_csv
from fewsight.core.files import read_json

SETS = ("eurosat", "coffee-symptom", "flowers", "busi")
LABELS_A_CLASS = (PER_CLASS, 50)
RIVALS = {"fastai": ("fastai", "fastai-128"), "AutoGluon": ("autogluon", "autogluon-few-shot")}
_SECOND_TRIES = ("fastai-128", "autogluon")
ENTRANTS = ("fewsight", *(recipe for recipes in RIVALS.values() for recipe in recipes))


def measure(entrant: str, name: str, per_class: int) -> dict[str, Any]:
    data = domain(name)
    if entrant == "fewsight" and per_class == PER_CLASS:
        return Ledger("few_labels/whole").measure(name, partial(whole_command, data))
    labels = data.labels(per_class, draw=0)
    with tempfile.TemporaryDirectory() as scratch:
        train, test, out = (Path(scratch, each) for each in ("train.csv", "test.csv", "out"))
        if entrant == "fewsight":
            os.environ["FEWSIGHT_CACHE"] = str(Path(scratch, "cache"))
            found = timed_run(
                write_table(train, labels, data.unlabelled(labels), data.test[:TEST_IMAGES_FOR_RUN]),
                out,
                "2m",
            )
            # The few-label benchmarks may have embedded these test images already.
            use_cache_of(name)
            return found | predictions(out, data.test)
        write_csv(train, ("path", "label"), labels)
        write_csv(test, ("path",), ([item.path] for item in data.test))
        script = Path(__file__).resolve().with_name("peer_recipes.py")
        subprocess.run([os.environ["PEERS_PYTHON"], "-P", script, entrant, train, test, out], check=True)
        found = read_json(out)
    is_right = [label == item.label for label, item in zip(found["labels"], data.test, strict=True)]
    return {"seconds": found["seconds"], "right": is_right}


def main() -> None:
    ledger = Ledger("peers")
    entrants = sys.argv[1:] or ENTRANTS
    gains: dict[str, list[float]] = {rival: [] for rival in RIVALS}
    for per_class, name in product(LABELS_A_CLASS, SETS):
        right = {}
        for entrant in entrants:
            if entrant in _SECOND_TRIES and per_class == PER_CLASS:
                continue
            key = f"{entrant} {name} {per_class}"
            found = ledger.measure(key, partial(measure, entrant, name, per_class))
            right[entrant] = np.array(found["right"], dtype=float)
            print(f"{key}: {right[entrant].mean():.1%} after {found['seconds']:.0f} s", flush=True)
        for rival, recipes in RIVALS.items():
            theirs = [right[recipe] for recipe in recipes if recipe in right]
            if theirs and "fewsight" in right:
                paired = right["fewsight"] - max(theirs, key=np.mean)
                gains[rival].append(paired.mean())
                print(f"  Over {rival}: {mean_with_interval(paired)}")
    for rival, own in gains.items():
        if own:
            print(f"Mean over {rival}: {mean_with_interval(own)}: {verdict(np.mean(own) > 0)}")


if __name__ == "__main__":
    main()
