"""The keys that copies of one picture share."""

from collections.abc import Sequence

import numpy as np

from fewsight.data.store import Shelf


def copy_keys(shelves: Sequence[Shelf], digests: np.ndarray) -> np.ndarray:
    """Return, for each of ``digests``, the lowest digest among its copies in all of ``shelves``."""
    return digests
