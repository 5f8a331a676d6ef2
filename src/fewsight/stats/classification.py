"""The metrics of classes. Scores are [n, C], and the predicted class is the one with the highest.

Classes that tie for it share the prediction equally. Picking one would go by the classes' names.

``scorable`` [C] marks the classes that enter a mean over classes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from fewsight.stats.estimates import Estimate
from fewsight.stats.intervals import (
    Interval,
    accuracy_interval,
    independent_count,
    paired_difference,
)
from fewsight.stats.metric import Metric

CHANCE_AUC = 0.5
_MOST_TO_RANK_AT_ONCE = 300
"""With more images, it is quicker to take one labelling at a time."""
_TIE = 1e-6
"""Logits this close differ only by rounding."""


def predicted_shares(scores: np.ndarray) -> np.ndarray:
    """Return [n, C]: 1 for each image's predicted class, divided among the classes that tie."""
    is_highest = scores >= scores.max(axis=1, keepdims=True) - _TIE
    return is_highest / is_highest.sum(axis=1, keepdims=True).clip(1)


class ClassMetric(Metric):
    """A metric of scores for classes."""

    shares_ties = True
    """Release 0.1.0 gave a tie to the first class, and the comparisons that it stored go on doing so."""

    def _predicted(self, scores: np.ndarray) -> np.ndarray:
        if self.shares_ties:
            return predicted_shares(scores)
        return (scores.argmax(axis=1)[:, None] == np.arange(scores.shape[1])).astype(np.float64)


class Accuracy(ClassMetric):
    """The share of images whose class is predicted. On a test set its intervals need no bootstrap."""

    name = "accuracy"
    bounds = (0.0, 1.0)
    shown_as = "percent"
    baseline_is = "always naming the commonest class"

    def records(self, scores: np.ndarray, y: np.ndarray) -> np.ndarray:
        return (self._predicted(scores) * (y[:, None] == np.arange(scores.shape[1]))).sum(axis=1)

    def compute(self, records: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return weights @ records / weights.sum(axis=1)

    def baseline(self, y: np.ndarray) -> float:
        return float(np.unique(y, return_counts=True)[1].max() / len(y))

    def interval(self, repeats: Sequence[np.ndarray], groups: np.ndarray) -> Interval:
        return accuracy_interval(np.mean(repeats, axis=0), groups)

    def difference(
        self,
        repeats: Sequence[np.ndarray],
        reference: Sequence[np.ndarray],
        groups: np.ndarray,
        is_tested: bool = True,
    ) -> tuple[Interval, float]:
        return paired_difference(np.mean(repeats, axis=0), np.mean(reference, axis=0), groups, is_tested)


@dataclass(eq=False)
class _MeanOverClasses(ClassMetric):
    """A metric in which each scorable class counts alike. A record starts with the true class."""

    scorable: np.ndarray

    bounds = (0.0, 1.0)
    shown_as = "percent"

    def records(self, scores: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.column_stack([y, self._predicted(scores)])

    def baseline(self, y: np.ndarray) -> float:
        return 1 / int(self.scorable.sum())

    def most_size(self, records: np.ndarray, groups: np.ndarray) -> float:
        # The smallest classes dominate the variance of a mean over classes.
        y = records[:, 0]
        sizes = np.array([independent_count(groups[y == label]) for label in np.flatnonzero(self.scorable)])
        return float(len(sizes) ** 2 / (1 / sizes).sum())

    def _totals(self, classes: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return [B, C]: the total of ``weights`` [B, n] in each of the ``classes`` [n]."""
        places = (np.arange(len(classes)), classes)
        members = sparse.csr_array((np.ones(len(classes)), places), (len(classes), len(self.scorable)))
        return weights @ members

    def _true_and_hit_totals(self, records: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return, as [B, scorable classes], the weight of each class's images and of those found."""
        y = records[:, 0].astype(np.int64)
        hits = records[np.arange(len(y)), 1 + y]
        return self._totals(y, weights)[:, self.scorable], self._totals(y, weights * hits)[:, self.scorable]


class BalancedAccuracy(_MeanOverClasses):
    """The mean of the classes' recalls."""

    name = "balanced_accuracy"

    def compute(self, records: np.ndarray, weights: np.ndarray) -> np.ndarray:
        true, hits = self._true_and_hit_totals(records, weights)
        return (hits / true).mean(axis=1)


class MacroF1(_MeanOverClasses):
    """The mean of the classes' F1 scores."""

    name = "f1"

    def compute(self, records: np.ndarray, weights: np.ndarray) -> np.ndarray:
        true, hits = self._true_and_hit_totals(records, weights)
        predicted = weights @ records[:, 1:][:, self.scorable]
        return (2 * hits / (true + predicted)).mean(axis=1)


@dataclass(eq=False)
class WeightedKappa(_MeanOverClasses):
    """Cohen's kappa, with each error weighted by the square of its distance in grades."""

    grades: np.ndarray
    """[C] each class's place in the order of grades."""

    name = "kappa"
    bounds = (-1.0, 1.0)

    def compute(self, records: np.ndarray, weights: np.ndarray) -> np.ndarray:
        y = records[:, 0].astype(np.int64)
        predicted = records[:, 1:]
        shares = weights / weights.sum(axis=1, keepdims=True)
        cost = (self.grades[:, None] - self.grades) ** 2
        by_chance = ((self._totals(y, shares) @ cost) * (shares @ predicted)).sum(axis=1)
        return 1 - shares @ (cost[y] * predicted).sum(axis=1) / by_chance

    def baseline(self, y: np.ndarray) -> float:
        return 0.0

    def estimate(self, repeats: Sequence[np.ndarray], groups: np.ndarray, seed: int) -> Estimate:
        return replace(super().estimate(repeats, groups, seed), runs_low=True)


class MacroAuc(_MeanOverClasses):
    """The mean over classes of the area under the ROC curve of that class against the rest.

    A record holds the true class, a block, and the scores. Only images of one block are ranked against each
    other, and all are in the same block unless :meth:`records_within` says otherwise.
    """

    name = "auc"

    def records(self, scores: np.ndarray, y: np.ndarray) -> np.ndarray:
        return self.records_within(scores, y, np.zeros(len(y)))

    def records_within(self, scores: np.ndarray, y: np.ndarray, blocks: np.ndarray) -> np.ndarray:
        """Return records in which an image is ranked only against those of its own of ``blocks`` [n]."""
        return np.column_stack([y, blocks, scores]).astype(np.float64)

    def compute(self, records: np.ndarray, weights: np.ndarray) -> np.ndarray:
        y = records[:, 0]
        blocks = records[:, 1]
        scores = records[:, 2:]
        wins = np.zeros((scores.shape[1], len(weights)))
        pairs = np.zeros_like(wins)
        for block in np.unique(blocks):
            rows = blocks == block
            inside = np.ascontiguousarray(weights[:, rows].T)
            for label in np.flatnonzero(self.scorable):
                is_positive = y[rows] == label
                won, total = _weighted_wins(scores[rows, label], is_positive, inside)
                wins[label] += won
                pairs[label] += total
        is_ranked = pairs[:, 0] > 0
        if not is_ranked.any():
            return np.full(len(weights), CHANCE_AUC)
        return (wins[is_ranked] / pairs[is_ranked]).mean(0)

    def of_labellings(self, scores: np.ndarray, labellings: np.ndarray) -> np.ndarray:
        """Return [P]: the unweighted AUC of ``scores`` [P, n, C] for each of ``labellings`` [P, n]."""
        total = np.zeros(len(scores))
        if labellings.shape[1] > _MOST_TO_RANK_AT_ONCE:
            for place, (own, labels) in enumerate(zip(scores, labellings, strict=True)):
                total[place] = _sum_of_aucs(own, labels, self.scorable)
            return total / self.scorable.sum()
        for label in np.flatnonzero(self.scorable):
            is_positive = labellings == label
            count = is_positive.sum(1)
            wins = (midranks(scores[..., label]) * is_positive).sum(1) - count * (count + 1) / 2
            total += wins / (count * (labellings.shape[1] - count))
        return total / self.scorable.sum()

    def baseline(self, y: np.ndarray) -> float:
        return CHANCE_AUC

    def most_size(self, records: np.ndarray, groups: np.ndarray) -> float:
        # The factor follows from the variance of Mann and Whitney's statistic at chance.
        return super().most_size(records, groups) * 3 * (1 - 1 / int(self.scorable.sum())) ** 2

    def estimate(self, repeats: Sequence[np.ndarray], groups: np.ndarray, seed: int) -> Estimate:
        # Holding an image out tilts the model against its class, so a score below chance is no finding.
        return replace(super().estimate(repeats, groups, seed), reaches=CHANCE_AUC, runs_low=True)


def _weighted_wins(
    values: np.ndarray, is_positive: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return two [B]: the weight of the pairs in which the positive ranks higher, and that of all pairs.

    A tie counts half. ``weights`` are [n, B]. One sparse product sums them between and at the positives'
    values, which is far quicker than putting all of them in order.
    """
    levels = np.unique(values[is_positive])
    # An even slot lies below a level, and the next one at it.
    slots = np.searchsorted(levels, values, "left") + np.searchsorted(levels, values, "right")
    count = 2 * len(levels) + 1
    places = np.where(is_positive, count + slots // 2, slots)
    members = sparse.csc_array(
        (np.ones(len(values)), places, np.arange(len(values) + 1)), (count + len(levels), len(values))
    )
    negatives, positives = np.split(members @ weights, [count])
    beaten = negatives.cumsum(axis=0)[1::2] - negatives[1::2] / 2
    return (positives * beaten).sum(axis=0), positives.sum(axis=0) * negatives.sum(axis=0)


def _sum_of_aucs(scores: np.ndarray, y: np.ndarray, scorable: np.ndarray) -> float:
    """Return the sum of the classes' AUCs. Only the positives' ranks are looked up, in the sorted scores."""
    ordered = np.sort(np.ascontiguousarray(scores.T), axis=1)
    total = 0.0
    for label in np.flatnonzero(scorable):
        own = scores[y == label, label]
        below = (ordered[label].searchsorted(own, "left") + ordered[label].searchsorted(own, "right")) / 2
        total += (below.sum() - len(own) ** 2 / 2) / (len(own) * (len(y) - len(own)))
    return total


def midranks(values: np.ndarray) -> np.ndarray:
    """Return ``scipy.stats.rankdata`` on the last axis, whose import takes longer than a permutation test."""
    order = np.argsort(values, axis=-1)
    ranked = np.take_along_axis(values, order, axis=-1)
    places = np.arange(values.shape[-1])
    opens_a_tie = np.diff(ranked, prepend=-np.inf) > 0
    closes_a_tie = np.diff(ranked, append=np.inf) > 0
    first = np.maximum.accumulate(np.where(opens_a_tie, places, 0), axis=-1)
    last = np.minimum.accumulate(np.where(closes_a_tie, places, len(places))[..., ::-1], axis=-1)[..., ::-1]
    ranks = np.empty(values.shape)
    np.put_along_axis(ranks, order, (first + last) / 2 + 1, axis=-1)
    return ranks
