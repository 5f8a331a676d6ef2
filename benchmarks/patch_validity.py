"""Whether the intervals of masks and anomalies cover the truth, and the threshold keeps to its rate.

``python -m benchmarks.patch_validity``. No data are needed.

A fixed model is scored on 500 small test sets, and its truth is its score on 100,000 images. The images of a
group share half of their variance. A rare class is in half of the masks, in regions of very unequal size.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import special

from benchmarks.harness import Ledger
from fewsight.stats.anomalies import Auroc
from fewsight.stats.conformal import upper_limit
from fewsight.stats.metric import Metric
from fewsight.stats.segmentation import ClassIoU, MeanIoU

SHAPES = ((5, 1), (10, 1), (40, 1), (200, 1), (40, 4))
"""Images, and how many of them are in each group."""
TRIALS = 500


def noise(rng: np.random.Generator, count: int, size: int) -> np.ndarray:
    return (rng.normal(size=count // size).repeat(size) + rng.normal(size=count)) / 2**0.5


def masks(rng: np.random.Generator, count: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The scores and y of a background, an object and a rare class."""
    rare = np.exp(6.5 + 1.2 * noise(rng, count, size)) * (np.arange(count) % 2 == 0)
    found, spilt = special.expit(1.3 + noise(rng, count, size)), np.exp(4 + noise(rng, count, size))
    edge = np.exp(6 + 0.7 * noise(rng, count, size))
    scores = np.zeros((count, 4, 3))
    scores[:, 0, :2] = np.column_stack([70_000 - edge, edge])
    scores[:, 1] = np.column_stack([edge, 30_000 - edge, spilt])
    scores[:, 2, 1:] = np.column_stack([rare * (1 - found), rare * found])
    return scores, scores[:, :3].sum(axis=2)


def defects(lead: float, rng: np.random.Generator, count: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    y = (np.arange(count) // size % 3 == 0).astype(np.int64)
    return (noise(rng, count, size) * (1 + y) + lead * y)[:, None], y


def coverage(
    metric: Metric, draw: Callable[..., tuple[np.ndarray, np.ndarray]], count: int, size: int
) -> float:
    rng = np.random.default_rng(0)
    truth = metric.compute(metric.records(*draw(rng, 100_000, size)), np.ones((1, 100_000)))[0]
    intervals = (
        metric.interval([metric.records(*draw(rng, count, size))], np.arange(count) // size)
        for _ in range(TRIALS)
    )
    return float(np.mean([low <= truth <= high for _, low, high in intervals]))


def false_alarms(count: int, size: int) -> float:
    """The mean share of new good images above a threshold for 5%. Their scores are log-normal."""
    rng = np.random.default_rng(0)
    limits = [
        upper_limit(np.exp(0.15 * noise(rng, count, size)), np.arange(count) // size, 0.05).size
        for _ in range(4 * TRIALS)
    ]
    return float(special.ndtr(-np.log(limits) / 0.15).mean())


if __name__ == "__main__":
    ledger = Ledger("patch_validity")
    works = {
        "mean IoU": partial(coverage, MeanIoU(), masks),
        "rare IoU": partial(coverage, ClassIoU(2), masks),
        "AUROC near 0.8": partial(coverage, Auroc(), partial(defects, 1.9)),
        "AUROC near 0.97": partial(coverage, Auroc(), partial(defects, 4.2)),
        "false alarms": false_alarms,
    }
    for name, work in works.items():
        rates = [ledger.measure(f"{name}/{shape}", partial(work, *shape)) for shape in SHAPES]
        print(
            name, *(f"{shape}: {100 * rate:.1f}" for shape, rate in zip(SHAPES, rates, strict=True)), sep="  "
        )
