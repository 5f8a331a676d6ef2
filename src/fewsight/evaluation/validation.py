"""How candidates stand on labels that they did not learn from, and when one is shown to beat another."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from fewsight.data.folds import folds_of, stratified_assignment
from fewsight.heads.calibration import fit_inverse_temperature
from fewsight.heads.linear import fit_linear
from fewsight.stats.intervals import Interval, accuracy_interval, paired_difference

_FOLDS, _LEVEL = 5, 0.05
_LEAST_GAIN = 1e-3
"""In Brier score. Of two rivals that are both all but perfect, one can be closer on every image."""


class Lead(NamedTuple):
    accuracy: Interval
    p: float
    """Two-sided, for the difference in Brier scores."""
    is_shown: bool


@dataclass(frozen=True)
class HeldOut:
    logits: np.ndarray
    """[m, C], each row from a model that never saw that image's label or group."""
    truth: np.ndarray
    groups: np.ndarray

    @cached_property
    def correct(self) -> np.ndarray:
        return self.logits.argmax(axis=1) == self.truth

    @cached_property
    def inverse_temperature(self) -> float:
        return fit_inverse_temperature(self.logits, self.truth)

    @cached_property
    def errors(self) -> np.ndarray:
        """[m] halved Brier scores, in 0..1. They tell close rivals apart with fewer images than accuracy."""
        misses = special.softmax(self.inverse_temperature * self.logits, axis=1)
        misses[np.arange(len(misses)), self.truth] -= 1
        return (misses**2).sum(axis=1) / 2

    @property
    def accuracy(self) -> Interval:
        return accuracy_interval(self.correct, self.groups)

    def lead_over(self, other: "HeldOut") -> Lead:
        """Shown: significantly better probabilities on the same images, and no fewer right answers."""
        gain = paired_difference(self.correct, other.correct, self.groups)[0]
        closer, p = paired_difference(other.errors, self.errors, self.groups)
        return Lead(gain, p, p < _LEVEL and closer.value > _LEAST_GAIN and gain.value >= 0)


def cross_validated(
    predict: Callable[[np.ndarray, np.ndarray], np.ndarray],
    labels: np.ndarray,
    groups: np.ndarray,
    classes: int,
    seed: int,
) -> HeldOut:
    """``predict(training rows, held-out rows)`` gives the logits of the held-out rows."""
    logits = np.zeros((len(labels), classes))
    for train, held in folds_of(stratified_assignment(labels, groups, _FOLDS, seed)):
        if len(train):
            logits[held] = predict(train, held)
    return HeldOut(logits, labels, groups)


def cross_validated_probe(
    features: np.ndarray,
    labels: np.ndarray,
    groups: np.ndarray,
    classes: int,
    seed: int,
    thinned: Callable[[np.ndarray], np.ndarray] = lambda rows: rows,
) -> HeldOut:
    """Score a logistic probe, which in each fold learns from ``thinned(training rows)``."""

    def predict(train: np.ndarray, held: np.ndarray) -> np.ndarray:
        train = thinned(train)
        # Tuning the penalty within each fold would mostly fit noise.
        model = fit_linear(features[train], labels[train], classes, groups[train], seed, 1 / len(train))
        return model.logits(features[held])

    return cross_validated(predict, labels, groups, classes, seed)
