"""With ``optim.lr=1e-12``, no method may show a gain over its start, on EuroSAT or CIFAR-10.

Every method trains for a few steps on a sample of each set, with its default backbone and views. SimCLR also
runs whitened, from a whitened start that was trained on the other set, and within ``run``.
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import fewsight
from benchmarks.harness import Ledger, data_root, verdict
from fewsight.methods.registry import method_names, parse_method

SETS = ("eurosat", "cifar10")
IMAGES_OF_A_CLASS = {"train": 20, "test": 20}
# Enough for batch norm to forget most of the statistics that it began with.
BUDGET = "15steps"
SETTINGS = {"optim.lr": 1e-12, "optim.batch_size": 16, "probe.attentive_epochs": 3}
FURTHER_CASES = ("whitened", "init", "run")


def sample(name: str, part: str) -> tuple[list[Path], list[str]]:
    folders = sorted((data_root() / name / part).iterdir())
    files = [file for folder in folders for file in sorted(folder.iterdir())[: IMAGES_OF_A_CLASS[part]]]
    return files, [file.parent.name for file in files]


def result_of(case: str, name: str, folder: Path) -> fewsight.TrainingResult:
    options: dict[str, Any] = {"test": sample(name, "test"), "budget": BUDGET, "settings": SETTINGS}
    files, labels = sample(name, "train")
    if case == "run":
        few_labels = [None if row % 2 else label for row, label in enumerate(labels)]
        return fewsight.run((files, few_labels), folder / "out", from_scratch=True, **options)
    method = "simclr" if case in FURTHER_CASES else case
    if case == "whitened":
        options["settings"] = SETTINGS | {"whiten": 1}
    if case == "init":
        (other,) = set(SETS) - {name}
        start = {"method": method, "budget": BUDGET, "settings": {"whiten": 1}}
        options["init"] = fewsight.pretrain(sample(other, "train")[0], folder / "start", **start).out
    if parse_method(method)[0].needs_teacher:
        options["teacher"] = "classical"
    return fewsight.pretrain((files, labels), folder / "out", method=method, **options)


def measure(case: str, name: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        result = result_of(case, name, Path(folder))
    scores = {(row.encoder, row.protocol): row.value for row in result.results}
    trained, start = "trained", "start"
    if case == "run":
        # Where a baseline wins, the trained network is scored under its own name.
        trained, start = "chosen" if result.steps else "self-supervised network", "untrained"
    gains = {
        protocol: value - scores[start, protocol]
        for (encoder, protocol), value in scores.items()
        if encoder == trained and (start, protocol) in scores
    }
    is_shown = any(
        row.direction == "better"
        for row in result.differences
        if (row.encoder, row.reference) == (trained, start)
    )
    return {
        "summary": result.summary,
        "gains": gains,
        "claims_a_gain": is_shown or "Training helped" in result.summary,
    }


def main() -> None:
    ledger = Ledger("no_learning")
    results = []
    for case in (*method_names(), *FURTHER_CASES):
        for name in SETS:
            results.append(ledger.measure(f"{case} on {name}", partial(measure, case, name)))
            gains = ", ".join(f"{key} {100 * gain:+.1f}" for key, gain in results[-1]["gains"].items())
            print(f"{case} on {name}: {gains}", flush=True)
    claims = sum(result["claims_a_gain"] for result in results)
    print(f"{claims} of {len(results)} claim a gain: {verdict(not claims)}")


if __name__ == "__main__":
    main()
