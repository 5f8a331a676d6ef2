"""Leaving the unlabelled copies in a pool out of training, when they are many."""

from typing import NamedTuple

import numpy as np

from fewsight.core.messages import counted, notify
from fewsight.data.image_dataset import ImageDataset

_SHARE_WORTH_THINNING = 0.1


class Thinned(NamedTuple):
    pool: ImageDataset
    near_duplicates: int
    left_out: int


def thinned(pool: ImageDataset) -> Thinned:
    """Keep every labelled image, and the largest copy of each picture that has no label."""
    is_labelled = pool.codes(pool.classes) >= 0
    copies = pool.copies()
    order = np.lexsort((pool.content_hashes, -pool.sizes.prod(axis=1), ~is_labelled))
    originals = order[np.unique(copies[order], return_index=True)[1]]

    distinct = pool.distinct_rows()
    near_duplicates = distinct[
        pool.content_hashes[distinct] != pool.content_hashes[originals[copies[distinct]]]
    ]
    # The split has already told of the labelled ones.
    unlabelled = near_duplicates[~is_labelled[near_duplicates]]
    if len(unlabelled):
        notify(
            f"{counted(len(unlabelled), 'unlabelled near-duplicate')} among the training images",
            kind="unlabelled near-duplicates among the training images",
            examples=[f"{pool.paths[row]} ≈ {pool.paths[originals[copies[row]]]}" for row in unlabelled],
        )

    kept = np.union1d(originals, np.flatnonzero(is_labelled))
    left_out = len(pool) - len(kept)
    if left_out < _SHARE_WORTH_THINNING * len(pool) or len(kept) < 2:
        return Thinned(pool, len(near_duplicates), 0)
    notify(
        f"{left_out:,} of the {len(pool):,} training images are unlabelled duplicates or near-duplicates, "
        "so they are left out, and the time goes to the others.",
        kind="unlabelled copies left out of training",
        count=left_out,
    )
    return Thinned(pool.subset(kept), len(near_duplicates), left_out)
