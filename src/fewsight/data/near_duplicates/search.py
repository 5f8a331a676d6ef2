"""The search from end to end: index the images, verify the candidates, and decide."""

import numpy as np

from fewsight.data.near_duplicates.candidates import Index
from fewsight.data.near_duplicates.decision import Families, find_families, with_pairs
from fewsight.data.near_duplicates.roboflow import pairs_by_name
from fewsight.data.near_duplicates.thumbnails import Thumbnails
from fewsight.data.near_duplicates.verification import verify


def search(thumbnails: Thumbnails) -> Families:
    """Find the copies of one picture among ``thumbnails``."""
    count = len(thumbnails)
    if count < 2:
        return Families(np.arange(count), np.zeros(count, bool))
    index = Index(thumbnails)
    matches = verify(thumbnails, index.candidates(np.arange(count)))
    families = find_families(matches, count)

    # Very close copies are each other's nearest neighbours, and hide the more distant ones.
    sizes = np.bincount(families.ids)[families.ids]
    if (sizes > 2).any():
        candidates = index.candidates(np.where(sizes > 2, families.ids, -1))
        families = find_families(np.concatenate([matches, verify(thumbnails, candidates)]), count)
    return with_pairs(families, pairs_by_name(thumbnails))
