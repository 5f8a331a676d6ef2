"""Stratified hold-outs and nested subsets, and the groups that no split may part.

Every split follows one seeded order, in which an image's rank is a hash of the seed and its content. So
reordering or renaming changes no split, and new images fall in between the old ones without moving them.
"""

from collections.abc import Sequence

import numpy as np

from fewsight.core.seeds import derive_seed
from fewsight.data import splits_0_1
from fewsight.data.dataset import Dataset, joined_by
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.io.keyed_store import mixed
from fewsight.data.near_duplicates.search import copy_keys

FEWEST_GROUPS_FOR_CHECKS = 5
"""One group in so many is reserved."""


def seeded_order(keys: np.ndarray, seed: int, *purpose: str | int) -> np.ndarray:
    """Return the positions of the integer ``keys`` [n], sorted by a hash of the seed and each key."""
    if splits_0_1.in_force():
        return splits_0_1.shuffled_rows(len(keys), seed, *purpose)
    salt = np.uint64(derive_seed(seed, *purpose))
    hashes = mixed(mixed(keys.astype(np.uint64)) ^ salt)
    return np.argsort(hashes, kind="stable")


def group_keys(items: Dataset, groups: np.ndarray | None = None) -> np.ndarray:
    """Return [n] int64 names for the items' groups, by content: the lowest content hash in each.

    Args:
        groups: The group of each item, if other images than these may join them.
    """
    if splits_0_1.in_force():
        return items.group_ids(near_duplicates=False) if groups is None else groups
    names, ids = np.unique(items.group_ids() if groups is None else groups, return_inverse=True)
    lowest = np.full(len(names), np.iinfo(np.uint64).max, dtype=np.uint64)
    np.minimum.at(lowest, ids, items.content_hashes)
    return lowest[ids].view(np.int64)


def hold_out(
    labels: np.ndarray, groups: np.ndarray, fraction: float, seed: int, eligible: np.ndarray | None = None
) -> np.ndarray:
    """Return [n] bool for about ``fraction`` of each class, in whole groups.

    No class loses its last group, so nothing may be held out.

    Args:
        groups: [n], as from :func:`group_keys`.
        eligible: [n] bool. A group is held out only if all of its rows are eligible.
    """
    counts = np.bincount(labels).tolist()
    wanted = [max(1, round(fraction * count)) for count in counts]
    taken = [0] * len(counts)
    keys, ids = np.unique(groups, return_inverse=True)
    contents: list[dict[int, int]] = [{} for _ in keys]
    for group, label in zip(ids.tolist(), labels.tolist(), strict=True):
        contents[group][label] = contents[group].get(label, 0) + 1
    order = seeded_order(keys, seed, "hold out")
    if eligible is not None:
        order = order[~np.isin(order, ids[~eligible])]
    held = np.zeros(len(keys), dtype=bool)
    for group in order.tolist():
        after = {label: taken[label] + size for label, size in contents[group].items()}
        comes_nearer = sum(abs(after[c] - wanted[c]) - abs(taken[c] - wanted[c]) for c in after) < 0
        is_first_of_its_classes = not any(taken[c] for c in after)
        leaves_some_of_each = all(after[c] < counts[c] for c in after)
        if leaves_some_of_each and (comes_nearer or is_first_of_its_classes):
            held[group] = True
            for label, total in after.items():
                taken[label] = total
    return held[ids]


def drawn_for_checks(groups: np.ndarray) -> np.ndarray:
    """Return [n] bool for a random fifth of the groups. No seed changes them, so all commands agree."""
    keys = np.unique(groups)
    return np.isin(groups, keys[seeded_order(keys, 0, "checks")[: len(keys) // FEWEST_GROUPS_FOR_CHECKS]])


def reserved_for_checks(
    groups: np.ndarray, is_drawn: np.ndarray, is_labelled: np.ndarray, is_check: np.ndarray
) -> np.ndarray:
    """Return [n] bool for the groups from which ``label`` takes its checks.

    A group that has a check stays reserved, and one with any other label is not.
    """
    is_reserved = is_drawn | np.isin(groups, groups[is_check])
    return is_reserved & ~np.isin(groups, groups[is_labelled & ~is_check])


def label_subset(
    labels: np.ndarray, content_hashes: np.ndarray, fraction: float, seed: int, draw: int = 0
) -> np.ndarray:
    """Return the sorted rows of ``fraction`` of each class, rounded down but at least one.

    For one seed and draw, a smaller fraction gives a subset of a larger one.
    """
    order = seeded_order(content_hashes, seed, "label subset", draw)
    by_class = (order[labels[order] == label] for label in np.unique(labels))
    return np.sort(np.concatenate([rows[: max(1, int(len(rows) * fraction + 1e-9))] for rows in by_class]))


def even_subset(labels: np.ndarray, content_hashes: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Return ``size`` sorted rows, one of each class in turn. A smaller size gives a subset of a larger."""
    order = seeded_order(content_hashes, seed, "even subset")
    turns = np.zeros(len(order), dtype=np.int64)
    for label in np.unique(labels):
        is_member = labels[order] == label
        turns[is_member] = np.arange(is_member.sum())
    return np.sort(order[np.argsort(turns, kind="stable")[:size]])


def groups_across(
    sets: Sequence[Dataset], *, groups: bool = True, near_duplicates: bool = True
) -> list[np.ndarray]:
    """Return :meth:`Dataset.group_ids` for each of ``sets``, with ids that hold across all of them.

    Args:
        groups: Whether items of one group are joined. Without them, only copies are.
        near_duplicates: Whether near-duplicates are joined. Identical images always are.
    """
    columns: list[np.ndarray | list[str | None]] = [np.concatenate([each.content_hashes for each in sets])]
    if near_duplicates:
        columns.append(np.concatenate(_shared_copy_keys(sets)))
    if groups:
        columns.append([group for each in sets for group in each.groups])
    if groups and any(each.splits_by_batch for each in sets):
        columns.append([batch for each in sets for batch in each.whole_batches])
    ends = np.cumsum([len(each) for each in sets])
    return np.split(joined_by(*columns), ends[:-1])


def _shared_copy_keys(sets: Sequence[Dataset]) -> list[np.ndarray]:
    """Seek copies across the sets of images. Features have no pixels, and keep the keys that they have."""
    parts = [part for each in sets if isinstance(each, ImageDataset) for part in each.parts]
    return [
        copy_keys(parts, each.content_hashes) if isinstance(each, ImageDataset) else each.copy_keys()
        for each in sets
    ]
