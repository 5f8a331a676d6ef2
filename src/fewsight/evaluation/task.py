"""A labelled set to cross-validate on, and the scoring of held-out predictions for it."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fewsight.data.folds import groups_per_class
from fewsight.stats import metrics
from fewsight.stats.score_intervals import Estimate, bootstrap_weights, independent_count

CHANCE_AUC = 0.5


@dataclass(frozen=True)
class Task:
    labels: np.ndarray
    """[n] codes from 0, with every class present."""
    groups: np.ndarray
    seed: int = 0
    grades: np.ndarray | None = None
    """[C] each class's place in the order of grades, if they have one."""
    copies: np.ndarray | None = None
    """[n] keys by content, which the copies of one picture share."""

    @property
    def classes(self) -> int:
        return int(self.labels.max()) + 1

    @cached_property
    def scorable(self) -> np.ndarray:
        """[C] bool. A class that sits in one unit is never in training when it is tested."""
        return groups_per_class(self.labels, self.groups) > 1

    @cached_property
    def weights(self) -> np.ndarray:
        return bootstrap_weights(self.groups, self.seed)

    @cached_property
    def _balanced_size(self) -> float:
        """The sample size behind a mean over classes, which the smallest classes dominate."""
        sizes = np.array(
            [independent_count(self.groups[self.labels == c]) for c in np.flatnonzero(self.scorable)]
        )
        return float(len(sizes) ** 2 / (1 / sizes).sum())

    def baselines(self) -> dict[str, float]:
        """What each metric gives to the best guess that ignores the images."""
        even = 1 / int(self.scorable.sum())
        majority = float(np.bincount(self.labels).max() / len(self.labels))
        aucs = dict.fromkeys(("auc", "auc_within_folds"), CHANCE_AUC)
        return {"accuracy": majority, "balanced_accuracy": even, "f1": even, "kappa": 0.0} | aucs

    def auc(self, scores: np.ndarray, blocks: np.ndarray | None = None) -> Estimate:
        """The mean over repeats of ``scores`` [R, n, C]; with ``blocks`` [R, n], within folds."""
        values = [
            metrics.weighted_auc(
                held_out, self.labels, self.weights, self.scorable, None if blocks is None else blocks[r]
            )
            for r, held_out in enumerate(scores)
        ]
        # The factor follows from the variance of Mann and Whitney's statistic at chance.
        size = self._balanced_size * 3 * (1 - 1 / int(self.scorable.sum())) ** 2
        # Holding an image out tilts the model against its class, so a score below chance is no finding.
        return replace(Estimate.of(np.mean(values, axis=0), size), lowest_high=CHANCE_AUC, runs_low=True)

    def label_metrics(self, scores: np.ndarray) -> dict[str, Estimate]:
        """The metrics of the predicted labels, as means over the repeats of ``scores`` [R, n, C]."""
        tables = [metrics.confusions(self.labels, s.argmax(1), self.weights, self.classes) for s in scores]
        overall, balanced = independent_count(self.groups), self._balanced_size
        estimates = {
            "accuracy": Estimate.of(np.mean([metrics.accuracy(t) for t in tables], axis=0), overall),
            "balanced_accuracy": Estimate.of(
                np.mean([metrics.balanced_accuracy(t, self.scorable) for t in tables], axis=0), balanced
            ),
            "f1": Estimate.of(
                np.mean([metrics.macro_f1(t, self.scorable) for t in tables], axis=0), balanced
            ),
        }
        if self.grades is not None:
            kappa = np.mean([metrics.quadratic_kappa(t, self.grades) for t in tables], axis=0)
            estimates["kappa"] = replace(Estimate.of(kappa, balanced, minimum=-1.0), runs_low=True)
        return estimates

    def estimates(self, scores: np.ndarray) -> dict[str, Estimate]:
        return {"auc": self.auc(scores)} | self.label_metrics(scores)
