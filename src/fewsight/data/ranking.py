"""The seeded order behind every split. It follows what the images show, and not their rows or names.

An image's rank is a hash of the seed and its content. So reordering or renaming changes no split, and
new images fall in between the old ones without moving them.
"""

import numpy as np

from fewsight.core.seeds import derive_seed
from fewsight.data import splits_0_1
from fewsight.data.catalogue import Catalogue


def seeded_order(keys: np.ndarray, seed: int, *purpose: str | int) -> np.ndarray:
    """Return the positions of the integer ``keys`` [n], sorted by a hash of the seed and each key."""
    if splits_0_1.in_force():
        return splits_0_1.shuffled_rows(len(keys), seed, *purpose)
    salt = np.uint64(derive_seed(seed, *purpose))
    hashes = _mixed(_mixed(keys.astype(np.uint64)) ^ salt)
    return np.argsort(hashes, kind="stable")


def unit_keys(items: Catalogue, units: np.ndarray | None = None) -> np.ndarray:
    """Return [n] int64 names for the items' units, by content: the lowest digest in each unit.

    Args:
        units: The unit of each item, if other images than these may join them.
    """
    if splits_0_1.in_force():
        return items.units(near_duplicates=False) if units is None else units
    names, ids = np.unique(items.units() if units is None else units, return_inverse=True)
    lowest = np.full(len(names), np.iinfo(np.uint64).max, dtype=np.uint64)
    np.minimum.at(lowest, ids, items.digests)
    return lowest[ids].view(np.int64)


def _mixed(values: np.ndarray) -> np.ndarray:
    """Apply SplitMix64's finaliser, a bijection in which every input bit affects every output bit."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
