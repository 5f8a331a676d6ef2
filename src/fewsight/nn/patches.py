"""Cuts images into a grid of patches, joins them again, and encodes and orders their positions."""

import math
from functools import lru_cache

import torch
from torch.nn import functional


def patchify(images: torch.Tensor, patch: int) -> torch.Tensor:
    """Cut images [B, C, H, W] into patches [B, N, C · patch²], in raster order."""
    tiles = images.unfold(2, patch, patch).unfold(3, patch, patch)
    return tiles.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)


def unpatchify(patches: torch.Tensor, patch: int) -> torch.Tensor:
    """Undo :func:`patchify`, for square images."""
    side = math.isqrt(patches.shape[1]) * patch
    return functional.fold(patches.mT, side, patch, stride=patch)


def sincos_positions(grid: int, width: int) -> torch.Tensor:
    """Return fixed positions [grid², width]: half of the channels encode the column and half the row."""
    angles = torch.arange(grid)[:, None] * 10000 ** -(torch.arange(width // 4) / (width // 4))
    line = torch.cat([angles.sin(), angles.cos()], dim=1)
    return torch.cat([line.repeat(grid, 1), line.repeat_interleave(grid, dim=0)], dim=1)


@lru_cache(maxsize=16)
def position_resampler(grid: int, rows: int, columns: int, device: torch.device) -> torch.Tensor:
    """Return [rows · columns, grid²]: DINO's bicubic resizing of positions, by the factor (new + 0.1) / old.

    As a matrix, its gradient is deterministic and available on every device.
    """
    with torch.inference_mode(False):
        impulses = torch.eye(grid**2).view(1, grid**2, grid, grid)
        factors = ((rows + 0.1) / grid, (columns + 0.1) / grid)
        responses = functional.interpolate(impulses, scale_factor=factors, mode="bicubic")[0]
        return responses.flatten(1).T.to(device)


def block_ids(rows: int, columns: int, block: int) -> torch.Tensor:
    """Return [rows · columns]: each patch's block of ``block`` patches a side, both in raster order."""
    across = math.ceil(columns / block)
    return (torch.arange(rows)[:, None] // block * across + torch.arange(columns) // block).flatten()


def causal_mask(order: torch.Tensor) -> torch.Tensor:
    """Return [N, N], true where the key (column) comes no later in ``order`` [N] than the query (row)."""
    return order[None, :] <= order[:, None]


@lru_cache(maxsize=16)
def block_causal_mask(rows: int, columns: int, block: int, device: torch.device) -> torch.Tensor:
    """Return the causal mask of blocks. It is kept on the device, as sending it would make the host wait."""
    with torch.inference_mode(False):
        return causal_mask(block_ids(rows, columns, block)).to(device)
