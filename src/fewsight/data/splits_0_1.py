"""The rule by which release 0.1.0 split data, for the folders that it stored and for nothing else.

That release shuffled rows, and knew only identical images as copies. What such a folder has trained
and chosen rests on that split, so it keeps the split. Its test set then loses whatever is too close to
the training images.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from fewsight.core.run_folder import RunFolder
from fewsight.core.seeds import numpy_generator
from fewsight.data.dataset import Dataset

SetT = TypeVar("SetT", bound=Dataset)

_in_force: ContextVar[bool] = ContextVar("splits_of_0_1", default=False)


def in_force() -> bool:
    """Return whether the splits that are made now are for a folder of release 0.1.0."""
    return _in_force.get()


@contextmanager
def applied(is_old_folder: bool) -> Iterator[None]:
    """Make every split inside the block by the old rule, or by today's if the folder is not old."""
    token = _in_force.set(is_old_folder)
    try:
        yield
    finally:
        _in_force.reset(token)


def as_first_read(items: SetT, folder: str | Path, role: str) -> SetT:
    """Return ``items`` as the old ``folder`` knew them under ``role``, such as ``data`` or ``test``.

    Groups and splits are now found in more places. If the folder's fingerprint is that of the same images
    without them, they are set aside, so that it is still the same run.
    """
    stored = RunFolder.open(folder).request.get(role)
    nothing = [None] * len(items)
    readings = (
        replace(items, groups=groups, splits=splits)
        for groups in (items.groups, nothing)
        for splits in (items.splits, nothing)
    )
    return next((reading for reading in readings if reading.fingerprint() == stored), items)


def is_sound_for(items: Dataset) -> bool:
    """Return whether folds by the old rule keep every set of near-duplicates among ``items`` whole."""
    return np.array_equal(items.group_ids(), items.group_ids(near_duplicates=False))


def shuffled_rows(count: int, seed: int, *purpose: str | int) -> np.ndarray:
    """Return the order in which that release took ``count`` rows."""
    return numpy_generator(seed, *purpose).permutation(count)


def dealt_folds(commonest_labels: np.ndarray, order: np.ndarray, folds: int) -> np.ndarray:
    """Return the fold of each group: class by class, they were dealt round in their shuffled ``order``."""
    by_class = order[np.argsort(commonest_labels[order], kind="stable")]
    return np.argsort(by_class) % folds
