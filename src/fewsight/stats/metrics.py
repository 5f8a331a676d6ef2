"""Classification metrics for many labellings, or many weightings of the images, at once.

Shapes: n images, C classes, P labellings, B weightings. ``scorable`` [C] marks the classes that enter
a macro mean.
"""

import numpy as np


def _midranks(values: np.ndarray) -> np.ndarray:
    """``scipy.stats.rankdata`` on the last axis. Importing that takes longer than a permutation test."""
    order = np.argsort(values, axis=-1)
    ranked = np.take_along_axis(values, order, axis=-1)
    places = np.arange(values.shape[-1])
    opens, closes = np.diff(ranked, prepend=-np.inf) > 0, np.diff(ranked, append=np.inf) > 0
    first = np.maximum.accumulate(np.where(opens, places, 0), axis=-1)
    last = np.minimum.accumulate(np.where(closes, places, len(places))[..., ::-1], axis=-1)[..., ::-1]
    ranks = np.empty(values.shape)
    np.put_along_axis(ranks, order, (first + last) / 2 + 1, axis=-1)
    return ranks


def macro_auc(scores: np.ndarray, labellings: np.ndarray, scorable: np.ndarray) -> np.ndarray:
    """[P] mean one-against-the-rest AUC of ``scores`` [P, n, C] for ``labellings`` [P, n]."""
    total = np.zeros(len(scores))
    for label in np.flatnonzero(scorable):
        positive = labellings == label
        count = positive.sum(1)
        wins = (_midranks(scores[..., label]) * positive).sum(1) - count * (count + 1) / 2
        total += wins / (count * (labellings.shape[1] - count))
    return total / scorable.sum()


def _tied_totals(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """[B, distinct values] total weight at each value, from low to high."""
    order = np.argsort(values)
    return np.add.reduceat(weights[:, order], np.flatnonzero(np.diff(values[order], prepend=-np.inf)), axis=1)


def weighted_auc(
    scores: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    scorable: np.ndarray,
    blocks: np.ndarray | None = None,
) -> np.ndarray:
    """[B] macro AUC of ``scores`` [n, C]. With ``blocks`` [n], only pairs within a block are ranked."""
    blocks = np.zeros(len(labels)) if blocks is None else blocks
    wins, pairs = np.zeros((2, scores.shape[1], len(weights)))
    for block in np.unique(blocks):
        rows = blocks == block
        for label in np.flatnonzero(scorable):
            inside, positive = weights[:, rows], labels[rows] == label
            positives = _tied_totals(scores[rows, label], inside * positive)
            negatives = _tied_totals(scores[rows, label], inside * ~positive)
            wins[label] += (positives * (negatives.cumsum(1) - negatives / 2)).sum(1)
            pairs[label] += positives.sum(1) * negatives.sum(1)
    ranked = pairs[:, 0] > 0
    return (wins[ranked] / pairs[ranked]).mean(0) if ranked.any() else np.full(len(weights), 0.5)


def roc_curve(scores: np.ndarray, positive: np.ndarray) -> np.ndarray:
    """[2, points] false and true positive rates."""
    totals = _tied_totals(-scores, np.stack([~positive, positive]).astype(float))
    return np.pad(totals.cumsum(1) / totals.sum(1, keepdims=True), ((0, 0), (1, 0)))


def confusions(labels: np.ndarray, predicted: np.ndarray, weights: np.ndarray, classes: int) -> np.ndarray:
    """[B, true class, predicted class] shares of the total weight."""
    cells = labels * classes + predicted
    table = np.zeros((len(weights), classes * classes))
    table[:, np.unique(cells)] = _tied_totals(cells, weights)
    return (table / table.sum(1, keepdims=True)).reshape(-1, classes, classes)


def accuracy(confusion: np.ndarray) -> np.ndarray:
    return np.trace(confusion, axis1=1, axis2=2)


def balanced_accuracy(confusion: np.ndarray, scorable: np.ndarray) -> np.ndarray:
    return (np.diagonal(confusion, axis1=1, axis2=2) / confusion.sum(2))[:, scorable].mean(1)


def macro_f1(confusion: np.ndarray, scorable: np.ndarray) -> np.ndarray:
    hits = np.diagonal(confusion, axis1=1, axis2=2)
    return (2 * hits / (confusion.sum(1) + confusion.sum(2)))[:, scorable].mean(1)


def quadratic_kappa(confusion: np.ndarray, grades: np.ndarray) -> np.ndarray:
    """Cohen's kappa, with each error weighted by the square of its distance in ``grades`` [C]."""
    cost = (grades[:, None] - grades) ** 2
    by_chance = np.einsum("bt,bp,tp->b", confusion.sum(2), confusion.sum(1), cost)
    return 1 - (confusion * cost).sum((1, 2)) / by_chance
