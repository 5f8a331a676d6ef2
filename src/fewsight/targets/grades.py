"""One of several ordered grades for each image. y [n] is the grade's place in the order.

The highest of the scores [n, C] is the grade to answer. That need not be the likeliest one: between two
likely grades, the answer that agrees best with a grader lies in the middle.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy import special

from fewsight.stats.ordinal import GradeError, QuadraticKappa
from fewsight.targets.base import WHOLE_VIEWS, Calibration
from fewsight.targets.classes import Classes

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Grades(Classes):
    """Ordinal classification. ``names`` holds the whole scale from the lowest grade, labelled or not."""

    labelled_grades: int = field(default=0, compare=False)

    kind = "ordinal"
    noun = "grades"
    metrics = (QuadraticKappa(), GradeError())
    head = "ordinal"
    fused_head = "ordinal-kernel"
    semi_supervised_head = None
    comparison_heads = ("ordinal",)
    training_defaults = WHOLE_VIEWS
    least_gain = 5e-4

    @classmethod
    def of(cls, labels: Sequence[Any], order: Sequence[str] = ()) -> Self:
        present = {label for label in labels if label is not None}
        return cls(order or sorted(present, key=float), labelled_grades=len(present))

    @property
    def can_be_learned(self) -> bool:
        return self.labelled_grades > 1

    def as_amounts(self, y: np.ndarray) -> np.ndarray:
        return y[:, None].astype(np.float64)

    def losses(self, scores: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return ranked probability scores, in 0..1, which count how far off the probabilities lie."""
        at_most = self.probabilities(scores, self.calibrate(scores, y)).cumsum(axis=1)
        misses = at_most - (y[:, None] <= np.arange(len(self.names)))
        return (misses[:, :-1] ** 2).mean(axis=1)

    def calibrate(self, scores: np.ndarray, y: np.ndarray, groups: np.ndarray | None = None) -> Calibration:
        is_known = self.is_known(y)
        slope, biases = _fit_adjacent_categories(_levels(scores[is_known]), y[is_known], len(self.names))
        return {"slope": slope, "biases": biases.tolist()}

    def probabilities(self, scores: np.ndarray, calibration: Calibration) -> np.ndarray:
        slopes = calibration["slope"] * np.arange(len(self.names))
        return special.softmax(_levels(scores)[..., None] * slopes + calibration["biases"], axis=-1)

    def to_explain(self, scores: "Tensor") -> "Tensor":
        """Return what rises with the grade."""
        return scores[-1] - scores[0]

    def graph_outputs(self, scores: "Tensor", calibration: Calibration) -> dict[str, "Tensor"]:
        slopes = scores.new_tensor(calibration["slope"] * np.arange(len(self.names)))
        levels = (scores[:, -1:] - scores[:, :1]) / (len(self.names) - 1)
        decided = scores + scores.new_tensor(calibration["offsets"]) if "offsets" in calibration else scores
        return {
            "probabilities": (levels * slopes + scores.new_tensor(calibration["biases"])).softmax(dim=1),
            "label": decided.argmax(dim=1),
        }

    @property
    def outputs(self) -> int:
        return 1

    @property
    def middle(self) -> float:
        """The middle of the scale. A network is trained to give a grade's distance from it."""
        return (len(self.names) - 1) / 2

    def training_labels(self, y: np.ndarray) -> np.ndarray:
        return (y - self.middle).astype(np.float32)

    def training_loss(self, outputs: "Tensor", labels: "Tensor", smoothing: float) -> "Tensor":
        return (outputs[:, 0] - labels).square().mean() / self.middle

    @property
    def protocols(self) -> tuple[str, ...]:
        return (self.head, "ordinal-kernel")

    @property
    def default_protocols(self) -> tuple[str, ...]:
        return (self.head,)


def _levels(scores: np.ndarray) -> np.ndarray:
    """Return [...]: how high each image lies on the scale, as the mean step from one score to the next."""
    return (scores[..., -1] - scores[..., 0]) / (scores.shape[-1] - 1)


def _fit_adjacent_categories(levels: np.ndarray, y: np.ndarray, grades: int) -> tuple[float, np.ndarray]:
    """Return the slope and the [grades] biases for which grade c has the logit ``c · slope · level + bias``.

    One further image is spread over all the labels, so that a few right answers cannot pass for certainty.
    """
    # This is slow to import, and commands that only read data never come here.
    from scipy import optimize

    if not len(y):
        return 0.0, np.zeros(grades)
    centre = float(levels.mean())
    spread = float(levels.std()) or 1.0
    places = np.arange(grades)
    inputs = np.outer((levels - centre) / spread, places - places.mean())
    nearness = np.exp(-np.abs(y[:, None] - places))
    doubt = 2 / (len(y) + 2)
    targets = (1 - doubt) * np.eye(grades)[y] + doubt * nearness / nearness.sum(axis=1, keepdims=True)

    def loss_and_gradient(solution: np.ndarray) -> tuple[float, np.ndarray]:
        logs = special.log_softmax(solution[0] * inputs + solution[1:], axis=1)
        errors = np.exp(logs) - targets
        return -(targets * logs).sum(), np.append((errors * inputs).sum(), errors.sum(axis=0))

    limits = [(0, None)] + [(None, None)] * grades
    found = optimize.minimize(loss_and_gradient, np.zeros(1 + grades), jac=True, bounds=limits).x
    slope = float(found[0] / spread)
    return slope, found[1:] - slope * centre * places
