"""Whether an image is unlike the good ones. y [n] is 1 for a defect, and scores [n, 1] are distances."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, notify
from fewsight.stats.anomalies import Auroc, DefectsFound, FalseAlarms
from fewsight.stats.conformal import upper_limit
from fewsight.stats.metric import Metric
from fewsight.targets.base import Calibration, Target

if TYPE_CHECKING:
    from torch import Tensor

NORMAL = "normal"
"""The label of every good image. Any other label is a kind of defect."""
ANOMALY = "anomaly"
USUAL_FALSE_ALARMS = 0.05


def checked_false_alarms(rate: float | str | None) -> float:
    """Return the value of ``--false-alarms``, which may be written as ``2%``."""
    if rate is None:
        return USUAL_FALSE_ALARMS
    text = str(rate).strip().replace(",", ".")
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = math.nan
    if not 0 < share <= 0.5:
        raise FewsightError(
            f"--false-alarms '{rate}' should be a share above 0 and up to a half, like 0.02 or 2%. No "
            "threshold can promise never to flag a good image."
        )
    return share


@dataclass(frozen=True)
class Anomalies(Target):
    """Anomaly detection, which learns from good images alone."""

    false_alarms: float = USUAL_FALSE_ALARMS

    kind = "anomaly"
    noun = "good images"
    metrics = (Auroc(),)
    head = "nearest patches"
    reads_patches = True
    names = (NORMAL, ANOMALY)

    def encode(self, labels: Sequence[Any]) -> np.ndarray:
        return np.array([-1 if label is None else int(label != NORMAL) for label in labels], dtype=np.int64)

    def is_known(self, y: np.ndarray) -> np.ndarray:
        return y >= 0

    def strata(self, y: np.ndarray) -> np.ndarray:
        return y

    def losses(self, scores: np.ndarray, y: np.ndarray) -> np.ndarray:
        return ((scores[:, 0] > 1) != y).astype(np.float64)

    def metrics_for(self, scores: np.ndarray) -> tuple[Metric, ...]:
        return (*self.metrics, FalseAlarms(self.false_alarms), DefectsFound(self.false_alarms))

    def calibrate(self, scores: np.ndarray, y: np.ndarray, groups: np.ndarray | None = None) -> Calibration:
        """Return the threshold, from the top of the good images' scores. No defect has a say in it."""
        groups = np.arange(len(y)) if groups is None else groups
        limit = upper_limit(scores[y == 0, 0], groups[y == 0], self.false_alarms)
        return {"threshold": limit.size, "independent_images": limit.independent_errors}

    @property
    def fewest_for_a_promise(self) -> int:
        """How many independent good images it takes: the highest of n is passed by one new image in n + 1."""
        return math.ceil(1 / self.false_alarms - 1 - 1e-9)

    def can_promise(self, calibration: Calibration) -> bool:
        """Tell whether the threshold rests on enough images for the rate that was asked for."""
        return calibration["independent_images"] >= 1 / self.false_alarms - 1 - 1e-9

    def limit_in_words(self, calibration: Calibration) -> str:
        """Say what the threshold cannot promise, or nothing."""
        if self.can_promise(calibration):
            return ""
        images = counted(max(1, int(calibration["independent_images"])), "independent good image")
        return (
            f"With {images}, fewsight cannot promise a false-alarm rate of {100 * self.false_alarms:g}%: "
            f"that takes {self.fewest_for_a_promise:,}. So the threshold errs towards few alarms, and may "
            "miss defects. Add good images of other parts."
        )

    def notify_of_limits(self, calibration: Calibration) -> None:
        if words := self.limit_in_words(calibration):
            notify(words, kind="too few good images to promise the false-alarm rate")

    def decision_scores(self, scores: np.ndarray, calibration: Calibration) -> np.ndarray:
        """Return the scores on the scale on which the threshold is 1."""
        return scores / calibration["threshold"]

    def decide(self, scores: np.ndarray, calibration: Calibration) -> dict[str, Sequence[Any]]:
        decided = self.decision_scores(scores, calibration)
        return {"label": self.predicted_labels(decided), "score": decided[:, 0].tolist()}

    def predicted_labels(self, scores: np.ndarray) -> list[Any]:
        return [ANOMALY if score > 1 else NORMAL for score in scores[:, 0].tolist()]

    def graph_outputs(self, scores: "Tensor", calibration: Calibration) -> dict[str, "Tensor"]:
        decided = scores[:, 0] / calibration["threshold"]
        return {"label": (decided > 1).long(), "score": decided}

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, "false_alarms": self.false_alarms}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(stored["false_alarms"])
