"""The metrics of anomalies. Scores are [n, 1], and an image is flagged above 1. y [n] is 1 for a defect."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fewsight.stats.classification import CHANCE_AUC, MacroAuc
from fewsight.stats.intervals import Interval, accuracy_interval, independent_count
from fewsight.stats.metric import Metric, WilsonMetric


class Auroc(WilsonMetric, MacroAuc):
    """The chance that a defective image scores higher than a good one."""

    name = "auroc"
    baseline_is = "ranking the images at random"

    def __init__(self) -> None:
        super().__init__(scorable=np.array([False, True]))

    def records(self, scores: np.ndarray, y: np.ndarray) -> np.ndarray:
        return super().records(np.column_stack([-scores, scores]), y)

    def baseline(self, y: np.ndarray) -> float:
        return CHANCE_AUC

    def images_in(self, y: np.ndarray) -> int:
        return len(y) if len(np.unique(y)) > 1 else 0

    def most_size(self, records: np.ndarray, groups: np.ndarray) -> float:
        # The rarer side decides the variance.
        return 2 / sum(1 / independent_count(groups[records[:, 0] == side]) for side in (0, 1))


@dataclass(eq=False)
class _FlaggedShare(Metric):
    """The share of one side's images that are flagged."""

    rate: float
    """The false-alarm rate that was asked for."""

    side = 0
    bounds = (0.0, 1.0)
    shown_as = "percent"
    baseline_is = "flagging images at random"

    def records(self, scores: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.column_stack([(y == self.side) & (scores[:, 0] > 1), y == self.side]).astype(np.float64)

    def compute(self, records: np.ndarray, weights: np.ndarray) -> np.ndarray:
        flagged, total = (weights @ records).T
        return flagged / total

    def baseline(self, y: np.ndarray) -> float:
        return self.rate

    def images_in(self, y: np.ndarray) -> int:
        return int((y == self.side).sum())

    def most_size(self, records: np.ndarray, groups: np.ndarray) -> float:
        return independent_count(groups[records[:, 1] > 0])

    def interval(self, repeats: Sequence[np.ndarray], groups: np.ndarray) -> Interval:
        flagged, is_on_side = np.mean(repeats, axis=0).T
        return accuracy_interval(flagged[is_on_side > 0], groups[is_on_side > 0])


class FalseAlarms(_FlaggedShare):
    """The share of good images that are flagged."""

    name = "false_alarm_rate"
    higher_is_better = False


class DefectsFound(_FlaggedShare):
    """The share of defective images that are flagged."""

    name = "detection_rate"
    side = 1
