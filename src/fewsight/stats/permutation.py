"""Permutation tests: shuffled labels that respect units, p-values, and corrections for multiplicity."""

import numpy as np

from fewsight.core.seeds import numpy_generator

TIE = 1e-9
"""Statistics this close are equal, and a tie counts against the observed one."""


def shuffled_labels(
    labels: np.ndarray, units: np.ndarray, count: int, seed: int, strata: np.ndarray | None = None
) -> np.ndarray:
    """[count, n] labellings that are as likely as the real one if the images say nothing about it.

    Units with a single label swap labels with one another, whole, and within ``strata`` [n] if given.
    A unit with several labels keeps them, shuffled among its own images.
    """
    _, first, ids = np.unique(units, return_index=True, return_inverse=True)
    mixed = np.bincount(ids, weights=labels != labels[first][ids])[ids] > 0
    strata = np.zeros_like(ids) if strata is None else np.unique(strata, return_inverse=True)[1]
    # Each slot is a pure unit's first image or any image of a mixed unit; slots trade within a pool.
    slots, slot_of = np.unique(np.where(mixed, np.arange(len(ids)), first[ids]), return_inverse=True)
    pools = np.where(mixed, -1 - ids, strata)[slots]
    order = np.argsort(
        pools[None] + numpy_generator(seed, "permutations").random((count, len(slots))), axis=1
    )
    return labels[slots][order[:, np.argsort(np.argsort(pools, kind="stable"))]][:, slot_of]


def p_value(observed: float, null: np.ndarray) -> float:
    """The real labelling counts as one of the permutations, so this is never 0."""
    return float((1 + (null >= observed - TIE).sum()) / (1 + len(null)))


def stopping_point(observed: float, null: np.ndarray, exceedances: int) -> int | None:
    """How many permutations it took to match the observed statistic so many times, if they have.

    Stopping there and reporting exceedances / permutations is a valid p-value (Besag and Clifford,
    "Sequential Monte Carlo p-values").
    """
    hits = np.flatnonzero(null >= observed - TIE)
    return int(hits[exceedances - 1]) + 1 if len(hits) >= exceedances else None


def step_down_max(observed: np.ndarray, null: np.ndarray) -> np.ndarray:
    """[K] Westfall and Young's adjusted p-values from ``null`` [K, P] under shared permutations.

    Each test is compared with the best of the tests no stronger than it, shuffle by shuffle. That
    holds the chance of any false finding at the stated level, and costs little when tests are alike.
    """
    table = np.column_stack([observed, null])
    # The real labelling enters the mean and spread like any other, which keeps the test exact.
    standard = (table - table.mean(1, keepdims=True)) / np.maximum(table.std(1, keepdims=True), 1e-6)
    order = np.argsort(-standard[:, 0], kind="stable")
    best_of_weaker = np.maximum.accumulate(standard[order][::-1], axis=0)[::-1]
    stepped = (best_of_weaker >= standard[order, :1] - TIE).mean(1)
    return np.maximum.accumulate(stepped)[np.argsort(order)]


def holm(p: np.ndarray) -> np.ndarray:
    order = np.argsort(p, kind="stable")
    stepped = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1))
    return np.minimum(stepped, 1)[np.argsort(order)]
