"""Which items belong together across sets that were read apart, such as DATA and ``--test``."""

from collections.abc import Sequence

import numpy as np

from fewsight.data.dataset import Dataset, joined_by
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.near_duplicates.keys import copy_keys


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
    ends = np.cumsum([len(each) for each in sets])
    return np.split(joined_by(*columns), ends[:-1])


def _shared_copy_keys(sets: Sequence[Dataset]) -> list[np.ndarray]:
    """Images are compared across the sets. Features have no pixels, and keep the keys that they came with."""
    parts = [part for each in sets if isinstance(each, ImageDataset) for part in each.parts]
    return [
        copy_keys(parts, each.content_hashes) if isinstance(each, ImageDataset) else each.copy_keys()
        for each in sets
    ]
