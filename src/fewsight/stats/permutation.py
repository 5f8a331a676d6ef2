"""Permutation tests: shuffled labels that respect groups, p-values, and corrections for multiplicity."""

import numpy as np

from fewsight.core.seeds import numpy_generator

TIE = 1e-9
"""Statistics this close are equal, and a tie counts against the observed one."""
_FEWEST_GROUPS_TO_SWAP_IN = 6
"""With fewer, swapping the labels inside each group gives too few arrangements for a p under 0.05."""


def shuffled_labels(
    labels: np.ndarray,
    groups: np.ndarray,
    count: int,
    seed: int,
    strata: np.ndarray | None = None,
    copies: np.ndarray | None = None,
) -> np.ndarray:
    """Return [count, n] labellings that are as likely as the real one if the images say nothing about it.

    Groups with a single label swap labels with one another, whole, and within ``strata`` [n] if given.
    A group with several labels keeps them, and moves them between blocks of its own images.

    Args:
        copies: [n] ids that the copies of one picture share.
    """
    _, first, ids = np.unique(groups, return_index=True, return_inverse=True)
    is_mixed = np.bincount(ids, weights=labels != labels[first][ids])[ids] > 0
    strata = np.zeros_like(ids) if strata is None else np.unique(strata, return_inverse=True)[1]

    # A slot holds one label: that of a whole group, or of one image of a group with several labels.
    slots, slot_of_image = np.unique(np.where(is_mixed, np.arange(len(ids)), first[ids]), return_inverse=True)
    # Slots swap labels within a pool, which is a stratum or a mixed group.
    pools = np.where(is_mixed, -1 - ids, strata)[slots]
    draws = numpy_generator(seed, "permutations").random((count, len(slots)))
    shuffled_by_pool = np.argsort(pools + draws, axis=1)
    places = np.argsort(np.argsort(pools, kind="stable"))
    shuffles = labels[slots][shuffled_by_pool[:, places]][:, slot_of_image]

    # The images of one label in a group, such as a patient's left eye, resemble each other for reasons of
    # their own. Shuffling them one by one would take that resemblance for evidence.
    blocks = labels if len(first) >= _FEWEST_GROUPS_TO_SWAP_IN else copies
    if blocks is not None and is_mixed.any():
        rows = np.flatnonzero(is_mixed)
        shuffles[:, rows] = _moved_between_blocks(labels[rows], ids[rows], blocks[rows], count, seed)
    return shuffles


def _moved_between_blocks(
    labels: np.ndarray, groups: np.ndarray, blocks: np.ndarray, count: int, seed: int
) -> np.ndarray:
    """In each group, line the blocks up at random, and lay the labels along them, one after another.

    Blocks of one size simply swap labels. Otherwise a label runs over into the next block, so that each group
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
    """Return the share of labellings that do as well. The real one counts too, so this is never 0."""
    return float((1 + (null >= observed - TIE).sum()) / (1 + len(null)))


def stopping_point(observed: float, null: np.ndarray, exceedances: int) -> int | None:
    """Return how many permutations it took to match the observed statistic so many times, if they have.

    Stopping there and reporting exceedances / permutations is a valid p-value (Besag and Clifford,
    "Sequential Monte Carlo p-values").
    """
    hits = np.flatnonzero(null >= observed - TIE)
    return int(hits[exceedances - 1]) + 1 if len(hits) >= exceedances else None


def step_down_max(observed: np.ndarray, null: np.ndarray) -> np.ndarray:
    """Return [K]: Westfall and Young's adjusted p-values from ``null`` [K, P] under shared permutations.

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
    """Return the p-values with Holm's correction for their number."""
    order = np.argsort(p, kind="stable")
    stepped = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1))
    return np.minimum(stepped, 1)[np.argsort(order)]
