"""Stratified hold-outs and nested subsets that keep units (groups and duplicates) whole."""

import numpy as np

from fewsight.core.seeds import numpy_generator


def _members(units: np.ndarray) -> list[np.ndarray]:
    order = np.argsort(units, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(units[order])) + 1)


def hold_out(labels: np.ndarray, units: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """[n] bool: about ``fraction`` of each class. No class loses its last unit, so this may be empty."""
    counts = np.bincount(labels)
    wanted = np.maximum(1, np.round(fraction * counts))
    taken = np.zeros_like(counts)
    held = np.zeros(len(labels), dtype=bool)
    members = _members(units)
    for unit in numpy_generator(seed, "hold out").permutation(len(members)):
        rows = members[unit]
        classes, sizes = np.unique(labels[rows], return_counts=True)
        before, after = taken[classes], taken[classes] + sizes
        nearer = np.abs(after - wanted[classes]).sum() < np.abs(before - wanted[classes]).sum()
        if (after < counts[classes]).all() and (nearer or not before.any()):
            taken[classes] = after
            held[rows] = True
    return held


def label_subset(labels: np.ndarray, fraction: float, seed: int, draw: int = 0) -> np.ndarray:
    """Sorted rows of ``fraction`` of each class, rounded down but at least one.

    For one seed and draw, a smaller fraction gives a subset of a larger one.
    """
    order = numpy_generator(seed, "label subset", draw).permutation(len(labels))
    by_class = (order[labels[order] == label] for label in np.unique(labels))
    return np.sort(np.concatenate([rows[: max(1, int(len(rows) * fraction + 1e-9))] for rows in by_class]))
