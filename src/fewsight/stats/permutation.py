"""Permutation tests: shuffled labels that respect units, p-values, and corrections for multiplicity."""

import numpy as np

from fewsight.core.seeds import numpy_generator

TIE = 1e-9
"""Statistics this close are equal, and a tie counts against the observed one."""
_FEWEST_UNITS_TO_SWAP_IN = 6
"""With fewer, swapping the labels inside each unit gives too few arrangements for a p under 0.05."""


def shuffled_labels(
    labels: np.ndarray,
    groups: np.ndarray,
    count: int,
    seed: int,
    strata: np.ndarray | None = None,
    copies: np.ndarray | None = None,
) -> np.ndarray:
    """Return [count, n] labellings that are as likely as the real one if the images say nothing about it.

    Units with a single label swap labels with one another, whole, and within ``strata`` [n] if given.
    A unit with several labels keeps them, and moves them between blocks of its own images.

    Args:
        copies: [n] ids that the copies of one picture share.
    """
    _, first, ids = np.unique(groups, return_index=True, return_inverse=True)
    mixed = np.bincount(ids, weights=labels != labels[first][ids])[ids] > 0
    strata = np.zeros_like(ids) if strata is None else np.unique(strata, return_inverse=True)[1]
    # Each slot is a pure unit's first image or any image of a mixed unit; slots trade within a pool.
    slots, slot_of = np.unique(np.where(mixed, np.arange(len(ids)), first[ids]), return_inverse=True)
    pools = np.where(mixed, -1 - ids, strata)[slots]
    order = np.argsort(
        pools[None] + numpy_generator(seed, "permutations").random((count, len(slots))), axis=1
    )
    shuffles = labels[slots][order[:, np.argsort(np.argsort(pools, kind="stable"))]][:, slot_of]

    # The images of one label in a unit, such as a patient's left eye, resemble each other for reasons of
    # their own. Shuffling them one by one would take that resemblance for evidence.
    blocks = labels if len(first) >= _FEWEST_UNITS_TO_SWAP_IN else copies
    if blocks is not None and mixed.any():
        shuffles[:, mixed] = _moved_between_blocks(labels[mixed], ids[mixed], blocks[mixed], count, seed)
    return shuffles


def _moved_between_blocks(
    labels: np.ndarray, groups: np.ndarray, blocks: np.ndarray, count: int, seed: int
) -> np.ndarray:
    """In each unit, line the blocks up at random, and lay the labels along them, one after another.

    Blocks of one size simply swap labels. Otherwise a label runs over into the next block, so that each unit
    keeps its count of every label.
    """
    generator = numpy_generator(seed, "permutations within units")

    def random_line_up(members: np.ndarray) -> np.ndarray:
        _, first, ids = np.unique([groups, members], axis=1, return_index=True, return_inverse=True)
        draws = generator.random((2, count, len(groups)))
        return np.lexsort(
            (draws[0], draws[1][:, first[ids.ravel()]], np.broadcast_to(groups, draws[0].shape))
        )

    moved = np.empty((count, len(labels)), labels.dtype)
    np.put_along_axis(moved, random_line_up(blocks), labels[random_line_up(labels)], axis=1)
    return moved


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
