"""How often the intervals of corrected areas hold the truth, and how wide they are beside the paper's.

``python -m benchmarks.areas``. It needs no data. A setting is a made-up map and a way to sample it, and its
coverage is that of its worst class, or of its accuracy. Samples that allow no estimate are not counted.
Among so many settings some fall short by chance, so one that comes near is measured afresh on more samples.
"""

from functools import partial
from itertools import product
from typing import Any

import numpy as np

from benchmarks.harness import Ledger, verdict
from fewsight.core.seeds import numpy_generator
from fewsight.stats.areas import FEWEST_POINTS, stratified_share
from fewsight.stats.intervals import Z95

CLASSES = (2, 3, 5, 8)
RAREST = (0.005, 0.05, None)
"""The true share of the first class. With ``None``, all are equally common."""
ACCURACIES = (0.6, 0.8, 0.95, 0.99)
ERRORS = ("by area", "even")
DESIGNS = ("simple", "equal strata", "mixed strata")
POINTS = (50, 200, 1000)
SAMPLES = 1000
MORE_SAMPLES = 10_000
WANTED, NEAR = 0.93, 0.94


def population(classes: int, rarest: float | None, accuracy: float, errors: str) -> np.ndarray:
    """The shares of the ground, by the map's class and then the true one."""
    truth = np.full(classes, 1 / classes)
    if rarest:
        others = 2.0 ** np.arange(classes - 1)
        truth = np.array([rarest, *(1 - rarest) * others / others.sum()])
    if errors == "even":
        confusion = (1 - np.eye(classes)) / (classes - 1)
        return (accuracy * np.eye(classes) + (1 - accuracy) * confusion) * truth
    # Errors go where the area is, so much of a rare class hides in the large strata.
    wrong = np.outer(truth, truth) * (1 - np.eye(classes))
    wrong *= min((1 - accuracy) / wrong.sum(), (0.6 * truth / wrong.sum(axis=0)).min())
    return wrong + np.diag(truth - wrong.sum(axis=0))


def measure(*setting: Any, samples: int = SAMPLES) -> dict[str, Any] | None:
    *of_map, design, points = setting
    generator = numpy_generator(0, str(setting), *[samples] * (samples != SAMPLES))
    shares = population(*of_map)
    weights = shares.sum(axis=1)
    if design == "simple":
        sizes = generator.multinomial(points, weights, 100 * samples)
        sizes = sizes[sizes.min(axis=1) >= FEWEST_POINTS][:samples]
        if len(sizes) < samples:
            return None
    else:
        equal = np.full(len(weights), 1 / len(weights))
        allocation = equal if design == "equal strata" else (equal + weights) / 2
        sizes = np.tile(np.round(points * allocation).astype(int), (samples, 1))
    counts = generator.multinomial(sizes, shares / weights[:, None])
    hits = np.concatenate([counts.swapaxes(1, 2), counts.diagonal(axis1=1, axis2=2)[:, None]], axis=1)
    truth = np.append(shares.sum(axis=0), shares.trace())
    sizes = sizes[:, None]
    value, low, high = stratified_share(weights, hits, sizes)
    reach = Z95 * np.sqrt((weights**2 * hits / sizes * (1 - hits / sizes) / (sizes - 1)).sum(axis=-1))
    return {
        "coverage": ((low <= truth) & (truth <= high)).mean(axis=0).tolist(),
        "the paper's coverage": (np.abs(value - truth) <= reach).mean(axis=0).tolist(),
        "width": ((high - low).mean(axis=0) / np.maximum(2 * reach.mean(axis=0), 1e-12)).tolist(),
    }


def main() -> None:
    ledger = Ledger("areas")
    found = {}
    for classes in CLASSES:
        settings = list(product([classes], RAREST, ACCURACIES, ERRORS, DESIGNS, POINTS))
        results = ledger.measure(f"{classes} classes", partial(_measure_all, settings))
        found |= {setting: result for setting, result in zip(settings, results, strict=True) if result}
    near = [setting for setting, result in found.items() if min(result["coverage"]) < NEAR]
    for setting in near:
        found[setting] = ledger.measure(str(setting), partial(measure, *setting, samples=MORE_SAMPLES))
    print(f"{len(found)} settings of {SAMPLES:,} samples, and {len(near)} of them afresh on {MORE_SAMPLES:,}")
    for key in ("coverage", "the paper's coverage"):
        worst = np.array([min(result[key]) for result in found.values()])
        print(
            f"  {key}: {worst.min():.1%} to {worst.max():.1%}, median {np.median(worst):.1%}; under "
            f"{WANTED:.0%} in {(worst < WANTED).sum()}"
        )
    widths, papers = (
        np.concatenate([result[key] for result in found.values()])
        for key in ("width", "the paper's coverage")
    )
    for title, own in (("all", widths), ("where the paper's hold", widths[papers >= WANTED])):
        median, most = np.quantile(own, [0.5, 0.95])
        print(f"  Width over the paper's, {title}: median {median:.2f}, 95th percentile {most:.2f}")
    setting = min(found, key=lambda setting: min(found[setting]["coverage"]))
    print(f"  Worst: {setting}: {verdict(min(found[setting]['coverage']) >= WANTED)}")


def _measure_all(settings: list[tuple[Any, ...]]) -> list[dict[str, Any] | None]:
    return [measure(*setting) for setting in settings]


if __name__ == "__main__":
    main()
