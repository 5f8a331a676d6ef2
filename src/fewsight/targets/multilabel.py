"""Any number of labels for each image. y [n, C] is 1, 0, or NaN where unknown. Scores [n, C] are logits."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy import special

from fewsight.stats.multilabel import LabelF1, MeanAveragePrecision, scorable_labels
from fewsight.stats.platt import platt_scaling
from fewsight.targets.base import WHOLE_VIEWS, Calibration, Target
from fewsight.targets.label_sets import SEPARATOR, parse_label_set

if TYPE_CHECKING:
    from torch import Tensor

_FEWEST_IN_A_STRATUM = 5
_LEAST_LIFT = 1.5
"""A label is given only where it is this much likelier than usual, or likelier than not."""


@dataclass(frozen=True)
class Multilabel(Target):
    """Multi-label classification. A label is a text of ``label_set_text``."""

    names: Sequence[str] = ()
    common: tuple[frozenset[str], ...] = field(default=(), compare=False)
    """What a stratum is defined by: the common combinations, then the single labels from the rarest."""
    combinations: int = field(default=0, compare=False)
    """How many of ``common`` are whole combinations."""
    varies: bool = field(default=False, compare=False)

    kind = "multilabel"
    noun = "labels"
    metrics = (MeanAveragePrecision(), LabelF1())
    head = fused_head = "multilabel"
    comparison_heads = ("multilabel",)
    supervised_method = "supervised"
    training_defaults = WHOLE_VIEWS
    least_gain = 2e-4

    @classmethod
    def of(cls, labels: Sequence[Any], order: Sequence[str] = ()) -> Self:
        sets = [parse_label_set(label) for label in labels if label is not None]
        counts = Counter(name for each in sets for name in each.present)
        unknown = Counter(name for each in sets for name in each.unknown)
        whole = Counter(each.present for each in sets)
        combinations = sorted((each for each in whole if whole[each] >= _FEWEST_IN_A_STRATUM), key=sorted)
        rarest_first = sorted(counts, key=lambda name: (counts[name], name))
        singles = [frozenset([name]) for name in rarest_first if counts[name] >= _FEWEST_IN_A_STRATUM]
        varies = any(counts[name] + unknown[name] < len(sets) for name in counts)
        return cls(sorted(counts), (*combinations, *singles), len(combinations), varies)

    @property
    def can_be_learned(self) -> bool:
        return self.varies

    def encode(self, labels: Sequence[Any]) -> np.ndarray:
        rows = {None: np.full(len(self.names), np.nan)}
        for label in set(labels) - {None}:
            present, unknown = parse_label_set(label)
            rows[label] = np.array([np.nan if name in unknown else name in present for name in self.names])
        return np.array([rows[label] for label in labels], np.float64).reshape(len(labels), len(self.names))

    def strata(self, y: np.ndarray) -> np.ndarray:
        """Return each image's combination where that is common, and else its rarest common label."""
        is_present = y == 1
        strata = np.full(len(y), len(self.common))
        for number, members in reversed(list(enumerate(self.common))):
            is_member = np.isin(self.names, list(members))
            has_all = is_present[:, is_member].all(axis=1)
            has_others = is_present[:, ~is_member].any(axis=1)
            strata[has_all & ~(has_others & (number < self.combinations))] = number
        return strata

    def as_amounts(self, y: np.ndarray) -> np.ndarray:
        columns = y[:, scorable_labels(y)]
        return np.where(np.isnan(columns), np.nanmean(columns, axis=0), columns)

    def losses(self, scores: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return each image's Brier score, as the mean over all labels. An unknown one adds nothing."""
        misses = self.probabilities(scores, self.calibrate(scores, y)) - y
        return np.nansum(misses**2, axis=1) / y.shape[1]

    def calibrate(self, scores: np.ndarray, y: np.ndarray, groups: np.ndarray | None = None) -> Calibration:
        """Return each label's scaling and threshold. One that held-out images cannot check keeps its own."""
        slopes = np.ones(len(self.names))
        intercepts = np.zeros(len(self.names))
        thresholds = np.full(len(self.names), 0.5)
        for label in scorable_labels(y):
            own, truth = (values[~np.isnan(y[:, label]), label] for values in (scores, y))
            slopes[label], intercepts[label] = platt_scaling(own, truth)
            thresholds[label] = _threshold(special.expit(slopes[label] * own + intercepts[label]))
        return {
            "slopes": slopes.tolist(),
            "intercepts": intercepts.tolist(),
            "thresholds": thresholds.tolist(),
        }

    def probabilities(self, scores: np.ndarray, calibration: Calibration) -> np.ndarray:
        return special.expit(scores * calibration["slopes"] + calibration["intercepts"])

    def decision_scores(self, scores: np.ndarray, calibration: Calibration) -> np.ndarray:
        logits = scores * calibration["slopes"] + calibration["intercepts"]
        return logits - special.logit(calibration["thresholds"])

    def decide(self, scores: np.ndarray, calibration: Calibration) -> dict[str, Sequence[Any]]:
        chances = self.probabilities(scores, calibration).T.tolist()
        columns = {f"p_{name}": column for name, column in zip(self.names, chances, strict=True)}
        return {"label": self.predicted_labels(self.decision_scores(scores, calibration)), **columns}

    def predicted_labels(self, scores: np.ndarray) -> list[Any]:
        return [SEPARATOR.join(compress(self.names, row > 0)) for row in scores]

    def to_explain(self, scores: "Tensor") -> "Tensor":
        """Return the sum over the labels that are likelier than not, or else the likeliest."""
        return scores[scores >= scores.max().clamp(max=0)].sum()

    def graph_outputs(self, scores: "Tensor", calibration: Calibration) -> dict[str, "Tensor"]:
        slopes, intercepts, thresholds = (
            scores.new_tensor(calibration[key]) for key in ("slopes", "intercepts", "thresholds")
        )
        probabilities = (scores * slopes + intercepts).sigmoid()
        return {"probabilities": probabilities, "label": probabilities > thresholds}

    def training_labels(self, y: np.ndarray) -> np.ndarray:
        return y.astype(np.float32)

    def training_loss(self, outputs: "Tensor", labels: "Tensor", smoothing: float) -> "Tensor":
        from torch.nn import functional

        weights = (~labels.isnan()).float()
        return functional.binary_cross_entropy_with_logits(outputs, labels.nan_to_num(), weights)

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, "names": list(self.names)}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(stored["names"])


def _threshold(chances: np.ndarray) -> float:
    """Return the threshold with the best F1 that these calibrated probabilities lead one to expect.

    It is half of that F1 ("Thresholding Classifiers to Maximize F1 Score"), and varies far less than the best
    cut through a few labels does. Alone, it would give a label that cannot be seen to every image.
    """
    hits = np.sort(chances)[::-1].cumsum()
    best = (2 * hits / (np.arange(1, len(hits) + 1) + hits[-1])).max()
    return float(min(0.5, max(best / 2, _LEAST_LIFT * chances.mean())))
