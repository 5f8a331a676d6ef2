"""Stratified hold-outs and nested subsets that keep units (groups and duplicates) whole."""

import numpy as np

from fewsight.core.seeds import numpy_generator


def hold_out(labels: np.ndarray, units: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """[n] bool: about ``fraction`` of each class. No class loses its last unit, so this may be empty."""
    counts = np.bincount(labels).tolist()
    wanted = [max(1, round(fraction * count)) for count in counts]
    taken = [0] * len(counts)
    names, ids = np.unique(units, return_inverse=True)
    contents: list[dict[int, int]] = [{} for _ in names]
    for unit, label in zip(ids.tolist(), labels.tolist(), strict=True):
        contents[unit][label] = contents[unit].get(label, 0) + 1
    held = np.zeros(len(names), dtype=bool)
    for unit in numpy_generator(seed, "hold out").permutation(len(names)).tolist():
        after = {label: taken[label] + size for label, size in contents[unit].items()}
        nearer = sum(abs(after[c] - wanted[c]) - abs(taken[c] - wanted[c]) for c in after) < 0
        if all(after[c] < counts[c] for c in after) and (nearer or not any(taken[c] for c in after)):
            held[unit] = True
            for label, total in after.items():
                taken[label] = total
    return held[ids]


def label_subset(labels: np.ndarray, fraction: float, seed: int, draw: int = 0) -> np.ndarray:
    """Sorted rows of ``fraction`` of each class, rounded down but at least one.

    For one seed and draw, a smaller fraction gives a subset of a larger one.
    """
    order = numpy_generator(seed, "label subset", draw).permutation(len(labels))
    by_class = (order[labels[order] == label] for label in np.unique(labels))
    return np.sort(np.concatenate([rows[: max(1, int(len(rows) * fraction + 1e-9))] for rows in by_class]))
