"""Whether a signal in one of five channels is found, and whether plates alone give findings.

``python -m benchmarks.specimens [channels] [plates]``

channels: a field is five grey EuroSAT images of 16 bits. One is of the field's class, and is forty times
dimmer; the others are drawn at random. ``run`` gets 50 labels a class, as a file for each channel, and is
set against ``run`` on that one channel's files.

plates: ``compare`` on simulated features, in which every plate has a shift of its own.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import Image

import fewsight
from benchmarks.harness import Ledger, data_root, verdict, with_interval
from tests.specimens import DESIGNS, plates

CLASSES = ("AnnualCrop", "Highway", "Industrial", "Pasture", "River")
CHANNELS, LABELS, TESTS, MOST_POINTS_LOST = 5, 50, 100, 3
SEEDS, SEEDS_WITH_AN_EFFECT, EFFECT = 400, 100, 3.0


def write_fields(folder: Path, signal: int) -> None:
    """Write the fields under ``five``, and their one telling channel under ``alone``."""
    rng = np.random.default_rng(signal)
    for split, count in (("train", LABELS), ("test", TESTS)):
        others = iter(rng.permutation(sorted((data_root() / "eurosat" / split).glob("*/*"))))
        for name in CLASSES:
            own = rng.permutation(sorted((data_root() / "eurosat" / split / name).iterdir()))[:count]
            for number, file in enumerate(own):
                for channel in range(CHANNELS):
                    grey = np.asarray(Image.open(file if channel == signal else next(others)).convert("L"))
                    values = grey.astype(np.uint16) * (4 if channel == signal else 160)
                    for kind in ("five", "alone") if channel == signal else ("five",):
                        path = folder / kind / split / name / f"field{number}_ch{channel + 1}.tif"
                        path.parent.mkdir(parents=True, exist_ok=True)
                        tifffile.imwrite(path, values)


def scores(signal: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_fields(folder, signal)
        results = {
            kind: fewsight.run(folder / kind, folder / f"run-{kind}", budget="2m")
            for kind in ("five", "alone")
        }
    return {kind: {**each.results[0].model_dump(), "winner": each.winner} for kind, each in results.items()}


def channels(ledger: Ledger) -> None:
    for signal in range(CHANNELS):
        found = ledger.measure(f"channel {signal + 1}", partial(scores, signal))
        lost = 100 * (found["alone"]["value"] - found["five"]["value"])
        print(
            f"Signal in channel {signal + 1}: {with_interval(found['five'])} by {found['five']['winner']}; "
            f"alone {with_interval(found['alone'])} by {found['alone']['winner']}: "
            f"{verdict(lost <= MOST_POINTS_LOST)}"
        )


def share_of_findings(design: str, effect: float, seeds: int, names_plates: bool = True) -> float:
    findings = 0
    for seed in range(seeds):
        features, columns = plates(np.random.default_rng(seed), DESIGNS[design], effect=effect)
        data = (features, columns if names_plates else columns["label"])
        findings += fewsight.compare(data, probe="logistic", permutations=99, seed=seed).verdict == "signal"
    return findings / seeds


def on_plates(ledger: Ledger) -> None:
    # The rate that a true 5% exceeds in one of twenty tables like this one.
    limit = 0.05 + 2.4 * (0.05 * 0.95 / SEEDS) ** 0.5
    for design in DESIGNS:
        measure = partial(share_of_findings, design)
        null = ledger.measure(f"{design}, no effect", partial(measure, 0.0, SEEDS))
        blind = ledger.measure(f"{design}, unnamed", partial(measure, 0.0, SEEDS_WITH_AN_EFFECT, False))
        real = ledger.measure(f"{design}, effect", partial(measure, EFFECT, SEEDS_WITH_AN_EFFECT))
        print(
            f"{design}: findings in {null:.1%} without an effect ({verdict(null <= limit)}), in {blind:.0%} "
            f"if the plates are not named, and in {real:.0%} with an effect"
        )


def main() -> None:
    ledger = Ledger("specimens")
    for name, part in (("channels", channels), ("plates", on_plates)):
        if name in sys.argv or len(sys.argv) == 1:
            part(ledger)


if __name__ == "__main__":
    main()
