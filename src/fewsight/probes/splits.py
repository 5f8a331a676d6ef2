"""Stratified hold-outs and nested subsets, drawn by the seed and the images' content."""

import numpy as np

from fewsight.data.ranking import seeded_order


def hold_out(
    labels: np.ndarray, units: np.ndarray, fraction: float, seed: int, eligible: np.ndarray | None = None
) -> np.ndarray:
    """Return [n] bool for about ``fraction`` of each class, in whole units.

    No class loses its last unit, so nothing may be held out.

    Args:
        units: [n] as from :func:`unit_keys`.
        eligible: [n] bool. A unit is held out only if all of its rows are eligible.
    """
    counts = np.bincount(labels).tolist()
    wanted = [max(1, round(fraction * count)) for count in counts]
    taken = [0] * len(counts)
    keys, ids = np.unique(units, return_inverse=True)
    contents: list[dict[int, int]] = [{} for _ in keys]
    for unit, label in zip(ids.tolist(), labels.tolist(), strict=True):
        contents[unit][label] = contents[unit].get(label, 0) + 1
    order = seeded_order(keys, seed, "hold out")
    if eligible is not None:
        order = order[~np.isin(order, ids[~eligible])]
    held = np.zeros(len(keys), dtype=bool)
    for unit in order.tolist():
        after = {label: taken[label] + size for label, size in contents[unit].items()}
        nearer = sum(abs(after[c] - wanted[c]) - abs(taken[c] - wanted[c]) for c in after) < 0
        if all(after[c] < counts[c] for c in after) and (nearer or not any(taken[c] for c in after)):
            held[unit] = True
            for label, total in after.items():
                taken[label] = total
    return held[ids]


def label_subset(
    labels: np.ndarray, digests: np.ndarray, fraction: float, seed: int, draw: int = 0
) -> np.ndarray:
    """Return the sorted rows of ``fraction`` of each class, rounded down but at least one.

    For one seed and draw, a smaller fraction gives a subset of a larger one.
    """
    order = seeded_order(digests, seed, "label subset", draw)
    by_class = (order[labels[order] == label] for label in np.unique(labels))
    return np.sort(np.concatenate([rows[: max(1, int(len(rows) * fraction + 1e-9))] for rows in by_class]))


def even_subset(labels: np.ndarray, digests: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Return ``size`` sorted rows, one of each class in turn. A smaller size gives a subset of a larger."""
    order = seeded_order(digests, seed, "even subset")
    turns = np.zeros(len(order), dtype=np.int64)
    for label in np.unique(labels):
        is_member = labels[order] == label
        turns[is_member] = np.arange(is_member.sum())
    return np.sort(order[np.argsort(turns, kind="stable")[:size]])
