"""Draws the patches to hide, and selects them."""

import math

import numpy as np
import torch

_ASPECT = 0.3
_ATTEMPTS = 10


def hidden_count(patches: int, ratio: float) -> int:
    """Return how many patches to hide: at least one, and never all."""
    return min(max(1, round(ratio * patches)), patches - 1)


def block_mask(rng: np.random.Generator, grid: int, ratio: float, smallest: int | None = None) -> np.ndarray:
    """Return [grid²] bool: rectangles that hide up to ``ratio`` of the patches, as in BEiT and iBOT."""
    mask = np.zeros((grid, grid), dtype=bool)
    remaining = hidden_count(grid**2, ratio)
    failures = 0
    smallest = smallest or max(1, (grid // 3) ** 2)
    while remaining and failures < _ATTEMPTS:
        of_area, of_aspect, of_top, of_left = rng.random(4).tolist()
        area = smallest + (remaining - smallest) * of_area
        aspect = _ASPECT ** (2 * of_aspect - 1)
        height = round(math.sqrt(area * aspect))
        width = round(math.sqrt(area / aspect))
        failures += 1
        if height < grid and width < grid:
            top = int(of_top * (grid - height + 1))
            left = int(of_left * (grid - width + 1))
            block = mask[top : top + height, left : left + width]
            added = block.size - int(np.count_nonzero(block))
            if 1 <= added <= remaining:
                block[...] = True
                remaining -= added
                failures = 0
    if not mask.any():
        mask[tuple(rng.integers(grid, size=2))] = True
    return mask.ravel()


def at_true(values: torch.Tensor, mask: torch.Tensor, count: int) -> torch.Tensor:
    """Return ``values[mask]``. Knowing the ``count`` of true places spares the host a wait for the GPU."""
    flat = mask.flatten()
    places = flat.nonzero() if flat.is_mps else flat.nonzero_static(size=count)
    return values.flatten(0, mask.ndim - 1).index_select(0, places[:, 0])
