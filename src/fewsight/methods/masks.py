"""Which patches to hide."""

import math

import numpy as np
import torch

_ASPECT = 0.3
_ATTEMPTS = 10


def hidden_count(patches: int, ratio: float) -> int:
    """At least one patch is hidden, and at least one is not."""
    return min(max(1, round(ratio * patches)), patches - 1)


def block_mask(rng: np.random.Generator, grid: int, ratio: float, smallest: int | None = None) -> np.ndarray:
    """[grid²] bool: rectangles that hide up to ``ratio`` of the patches, as in BEiT and iBOT."""
    mask = np.zeros((grid, grid), dtype=bool)
    left, failures = hidden_count(grid**2, ratio), 0
    smallest = smallest or max(1, (grid // 3) ** 2)
    while left and failures < _ATTEMPTS:
        of_area, of_aspect, of_top, of_left = rng.random(4).tolist()
        area, aspect = smallest + (left - smallest) * of_area, _ASPECT ** (2 * of_aspect - 1)
        height, width = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        failures += 1
        if height < grid and width < grid:
            top, start = int(of_top * (grid - height + 1)), int(of_left * (grid - width + 1))
            block = mask[top : top + height, start : start + width]
            if 1 <= (added := block.size - int(np.count_nonzero(block))) <= left:
                block[...] = True
                left, failures = left - added, 0
    if not mask.any():
        mask[tuple(rng.integers(grid, size=2))] = True
    return mask.ravel()


def at_true(values: torch.Tensor, mask: torch.Tensor, count: int) -> torch.Tensor:
    """``values[mask]``. Knowing the ``count`` of true places spares the host a wait for the GPU."""
    flat = mask.flatten()
    places = flat.nonzero() if flat.is_mps else flat.nonzero_static(size=count)
    return values.flatten(0, mask.ndim - 1).index_select(0, places[:, 0])
