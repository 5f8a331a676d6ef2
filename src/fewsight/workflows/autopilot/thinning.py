"""Finding the copies in a pool, and leaving them out of training when they are many."""

from typing import NamedTuple

import numpy as np

from fewsight.core.messages import notify
from fewsight.curation.near_duplicates import lookalikes
from fewsight.data.image_set import ImageSet
from fewsight.data.loading import concatenate
from fewsight.data.scaling import PixelScaling
from fewsight.data.wording import counted, examples

_SIDE = 16
_MOST_SEARCHED = 100_000
_SHARE_WORTH_THINNING, _MOST_LOOKALIKES = 0.1, 0.8


class Thinned(NamedTuple):
    pool: ImageSet
    near_duplicates: int
    left_out: int


def _twins(images: ImageSet, scaling: PixelScaling) -> np.ndarray:
    return lookalikes(scaling.to_unit(images.store(_SIDE).take(np.arange(len(images)))))


def thinned(pool: ImageSet, scaling: PixelScaling | None = None) -> Thinned:
    """Labelled images always stay. The search is by thumbnails, so it costs next to nothing."""
    scaling = scaling or PixelScaling.fit(pool)
    is_labelled = pool.codes(pool.classes) >= 0
    order = np.argsort(~is_labelled, kind="stable")
    rows = order[pool.subset(order).distinct_rows()]
    if len(rows) > _MOST_SEARCHED:
        notify(
            f"Near-duplicates are sought among the first {_MOST_SEARCHED:,} images. fewsight curate "
            f"takes them all."
        )
    twins = _twins(pool.subset(rows[:_MOST_SEARCHED]), scaling)
    found = np.flatnonzero(twins >= 0)
    if len(found):
        pairs = [f"{pool.paths[rows[place]]} ≈ {pool.paths[rows[twins[place]]]}" for place in found]
        notify(
            f"{counted(len(found), 'near-duplicate')} among the training images: {examples(pairs, 2, '; ')}."
        )
    # Where nearly all look alike, as from a fixed camera, their small differences are what is to be learnt.
    spare = found[:0] if len(found) > _MOST_LOOKALIKES * len(twins) else found
    kept = np.union1d(np.delete(rows, spare), np.flatnonzero(is_labelled))
    if len(pool) - len(kept) < _SHARE_WORTH_THINNING * len(pool) or len(kept) < 2:
        return Thinned(pool, len(found), 0)
    notify(
        f"{len(pool) - len(kept):,} of the {len(pool):,} training images are unlabelled duplicates or "
        f"near-duplicates, so they are left out, and the time goes to the others."
    )
    return Thinned(pool.subset(kept), len(found), len(pool) - len(kept))


def notify_of_lookalikes_in_test(bank: ImageSet, test: ImageSet, scaling: PixelScaling) -> None:
    if not len(test):
        return
    both = concatenate([bank.subset(np.arange(min(len(bank), _MOST_SEARCHED))), test]).with_bands(
        scaling.bands
    )
    known = len(both) - len(test)
    twins = _twins(both, scaling)[known:]
    if pairs := [
        f"{test.paths[row]} ≈ {bank.paths[twin]}" for row, twin in enumerate(twins) if 0 <= twin < known
    ]:
        notify(
            f"Possible leak: near-copies of labelled training images make up {len(pairs)} of the "
            f"{len(test)} test images ({examples(pairs, 2, '; ')}), so the scores may be too high. "
            f"Give such images one group."
        )
