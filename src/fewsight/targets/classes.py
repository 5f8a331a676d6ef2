"""One class for each image. y [n] holds class indices, and scores [n, C] are logits."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from scipy import special

from fewsight.stats.classification import Accuracy
from fewsight.stats.metric import Metric
from fewsight.targets.base import Calibration, LabelType, Target

if TYPE_CHECKING:
    from torch import Tensor

UNKNOWN = -1
"""The index of an image that has no label, or one that is not among the names."""
_PARSERS: dict[LabelType, Callable[[str], Any]] = {
    "text": str,
    "int": int,
    "float": float,
    "bool": {"True": True, "False": False}.__getitem__,
}


@dataclass(frozen=True)
class Classes(Target):
    """Classification."""

    names: Sequence[str] = ()
    label_type: LabelType = field(default="text", compare=False)

    kind = "classification"
    noun = "classes"
    metrics: ClassVar[tuple[Metric, ...]] = (Accuracy(),)
    head = "linear"
    supervised_method = "supervised"
    fused_head = "ridge"
    semi_supervised_head: ClassVar[str | None] = "propagation"
    comparison_heads: ClassVar[tuple[str, ...]] = ("logistic", "svm", "forest", "xgboost")
    labels_are_names = True
    # Of two candidates that are both all but perfect, one can be a little closer on every image.
    least_gain = 1e-3

    def __post_init__(self) -> None:
        object.__setattr__(self, "names", list(self.names))

    @classmethod
    def of(cls, labels: Sequence[Any], order: Sequence[str] = ()) -> Self:
        return cls(sorted({label for label in labels if label is not None}))

    def with_label_type(self, label_type: LabelType) -> Self:
        typed = replace(self, label_type=label_type)
        try:
            is_one_to_one = len(set(typed.as_given(self.names))) == len(self.names)
        except (KeyError, ValueError):
            # Labels from Python were joined by others, from files.
            return self
        return typed if is_one_to_one else self

    def as_given(self, labels: Sequence[Any]) -> list[Any]:
        return [None if label is None else _PARSERS[self.label_type](label) for label in labels]

    def encode(self, labels: Sequence[Any]) -> np.ndarray:
        indices = {name: index for index, name in enumerate(self.names)}
        return np.array([indices.get(label, UNKNOWN) for label in labels], dtype=np.int64)

    def losses(self, scores: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return halved Brier scores, in 0..1. They tell close candidates apart sooner than accuracy does."""
        misses = self.probabilities(scores, self.calibrate(scores, y))
        misses -= y[:, None] == np.arange(len(self.names))
        return (misses**2).sum(axis=1) / 2

    def decide(self, scores: np.ndarray, calibration: Calibration) -> dict[str, Sequence[Any]]:
        decided = self.decision_scores(scores, calibration)
        of_label = self.probabilities(scores, calibration)[np.arange(len(scores)), decided.argmax(axis=1)]
        return {"label": self.predicted_labels(decided), "probability": of_label.tolist()}

    def decision_scores(self, scores: np.ndarray, calibration: Calibration) -> np.ndarray:
        """Add what ``--min-recall`` gives a class. The probabilities go without, and stay calibrated."""
        return scores + np.array(calibration["offsets"]) if "offsets" in calibration else scores

    def calibrate(self, scores: np.ndarray, y: np.ndarray, groups: np.ndarray | None = None) -> Calibration:
        is_known = self.is_known(y)
        return {"inverse_temperature": fit_inverse_temperature(scores[is_known], y[is_known])}

    def probabilities(self, scores: np.ndarray, calibration: Calibration) -> np.ndarray:
        return special.softmax(calibration["inverse_temperature"] * scores, axis=-1)

    def graph_outputs(self, scores: "Tensor", calibration: Calibration) -> dict[str, "Tensor"]:
        decided = scores + scores.new_tensor(calibration["offsets"]) if "offsets" in calibration else scores
        return {
            "probabilities": (calibration["inverse_temperature"] * scores).softmax(dim=1),
            "label": decided.argmax(dim=1),
        }

    def to_explain(self, scores: "Tensor") -> "Tensor":
        """Return the lead of the likeliest class over all the others alike."""
        return scores.max() - scores.mean()

    def strata(self, y: np.ndarray) -> np.ndarray:
        return y

    def stratum_names(self) -> Sequence[str]:
        return self.names

    def training_loss(self, outputs: "Tensor", labels: "Tensor", smoothing: float) -> "Tensor":
        from torch.nn import functional

        return functional.cross_entropy(outputs, labels, label_smoothing=smoothing)

    def is_known(self, y: np.ndarray) -> np.ndarray:
        return y >= 0

    def predicted_labels(self, scores: np.ndarray) -> list[Any]:
        return [self.names[index] for index in scores.argmax(axis=1).tolist()]

    @property
    def can_be_learned(self) -> bool:
        return len(self.names) > 1

    @property
    def protocols(self) -> tuple[str, ...]:
        return ("knn", "linear", "linear-sgd", "linear-last4", "attentive")

    @property
    def default_protocols(self) -> tuple[str, ...]:
        return ("knn", "linear")

    def to_json(self) -> dict[str, Any]:
        typed = {} if self.label_type == "text" else {"label_type": self.label_type}
        return {"kind": self.kind, "names": list(self.names), **typed}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(stored["names"]).with_label_type(stored.get("label_type", "text"))


def fit_inverse_temperature(logits: np.ndarray, y: np.ndarray) -> float:
    """Return the factor on held-out ``logits`` [n, C] that gives the lowest cross-entropy.

    As in Platt's method the targets stop short of 0 and 1, so that a few right answers in a row
    cannot pass for certainty. With no held-out rows at all the result is near 0: no confidence.
    """
    # This is slow to import, and commands that only read data never come here.
    from scipy import optimize

    rows, classes = logits.shape
    spread = float(np.median(np.ptp(logits, axis=1))) if rows else 0.0
    if spread < 1e-9:
        return 1e-6
    doubt = 1 / (rows + 2)
    targets = np.full((rows, classes), doubt / (classes - 1))
    targets[np.arange(rows), y] = 1 - doubt

    def loss(log_factor: float) -> float:
        return -float((targets * special.log_softmax(logits * np.exp(log_factor) / spread, axis=1)).sum())

    return float(np.exp(optimize.minimize_scalar(loss, bounds=(-7, 7), method="bounded").x) / spread)
