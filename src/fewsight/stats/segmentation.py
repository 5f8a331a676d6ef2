"""The metrics of masks, with whole images as the units.

Scores are [n, C + 1, C]: each image's pixels, counted by true class and predicted class. The last row holds
the pixels whose class is not known. y [n, C] counts the pixels of each true class.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fewsight.stats.estimates import Estimate
from fewsight.stats.intervals import Z95, t_quantile
from fewsight.stats.metric import WilsonMetric

_WORTH_OF_AN_IMAGE = 15
"""The most independent trials that the pixels of one image count as."""


def count_pixels(predicted: np.ndarray, true: np.ndarray | None, classes: int) -> np.ndarray:
    """Return one image's scores, from masks of class indices. A negative true index is not known."""
    rows = classes if true is None else np.where(true < 0, classes, true).astype(np.int32)
    counts = np.bincount(
        (rows * classes + predicted.astype(np.int32)).ravel(), minlength=(classes + 1) * classes
    )
    return counts.reshape(classes + 1, classes)


class MeanIoU(WilsonMetric):
    """Intersection over union, on the pixels of all images together, averaged over the classes that occur."""

    name = "mean_iou"
    bounds = (0.0, 1.0)
    shown_as = "percent"
    baseline_is = "painting every pixel as the commonest class"

    def records(self, scores: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return [n, 2, K]: the intersection and the union of each class that enters the mean."""
        known = scores[:, :-1]
        hits = np.einsum("ncc->nc", known)
        unions = known.sum(axis=1) + known.sum(axis=2) - hits
        return np.stack([hits, unions], axis=1)[..., self._classes(y)].astype(np.float64)

    def _classes(self, y: np.ndarray) -> np.ndarray:
        return np.flatnonzero(y.sum(axis=0))

    def compute(self, records: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return ((weights @ records[:, 0]) / (weights @ records[:, 1])).mean(axis=1)

    def baseline(self, y: np.ndarray) -> float:
        totals = y.sum(axis=0)
        of_each = np.where(np.arange(len(totals)) == totals.argmax(), totals / totals.sum(), 0)
        return float(of_each[self._classes(y)].mean())

    def estimate(self, repeats: Sequence[np.ndarray], groups: np.ndarray, seed: int) -> Estimate:
        """Widen the bootstrap as Student's quantile does, for the few groups that hold a class's pixels."""
        values = self.bootstrap(repeats, groups, seed)
        ids = np.unique(groups, return_inverse=True)[1]
        unions = np.stack([np.bincount(ids, each) for each in repeats[0][:, 1].T])
        # Kish's count of each class's groups, by their pixels, in the harmonic mean.
        count = float(1 / np.mean((unions**2).sum(axis=1) / unions.sum(axis=1) ** 2))
        freedom = max(1.0, count - 1)
        stretch = np.sqrt((count + 1) / freedom) * t_quantile(freedom) / Z95
        values = values[0] + stretch * (values - values[0])
        # A single group shows nothing of how groups differ.
        most_size = 1 + _WORTH_OF_AN_IMAGE * max(0.0, count - 1) ** 2 / count
        return Estimate.of(values, most_size, self.bounds)


@dataclass(eq=False)
class ClassIoU(MeanIoU):
    """The intersection over union of one class, which must occur."""

    index: int

    def __post_init__(self) -> None:
        self.name = f"iou_{self.index}"

    def _classes(self, y: np.ndarray) -> np.ndarray:
        return np.array([self.index])
