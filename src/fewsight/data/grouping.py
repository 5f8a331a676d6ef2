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
    columns: list[np.ndarray | list[str | None]] = [np.concatenate([part.content_hashes for part in sets])]
    if near_duplicates:
        columns.append(np.concatenate(_shared_copy_keys(sets)))
    if groups:
        columns.append([group for part in sets for group in part.groups])
    ends = np.cumsum([len(part) for part in sets])
    return np.split(joined_by(*columns), ends[:-1])


def _shared_copy_keys(sets: Sequence[Dataset]) -> list[np.ndarray]:
    """Images are compared across the sets. Features have no pixels, and keep the keys that they came with."""
    shelves = [shelf for part in sets if isinstance(part, ImageDataset) for shelf in part.shelves]
    return [
        copy_keys(shelves, part.content_hashes) if isinstance(part, ImageDataset) else part.copy_keys()
        for part in sets
    ]
