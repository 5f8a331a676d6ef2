"""What a model makes of images, before anything is decided."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

MapTaker: TypeAlias = Callable[[int, np.ndarray], None]
"""Is given each image's row, and its map [H, W] at its own size: class indices, or distances."""


class Outputs(NamedTuple):
    """Those of n images."""

    features: np.ndarray
    """[n, ...] by which unfamiliar images are told."""
    scores: np.ndarray
