"""Crops, flips, turns and blur on [B, C, H, W], with other parameters for each image.

Resizing and blurring are separable, so each is two batched matrix products. That gives Pillow's
antialiased bicubic filter exactly, which ``grid_sample`` cannot.
"""

from functools import lru_cache

import numpy as np
import torch


def like(images: torch.Tensor, values: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(values.astype(np.float32)).to(images.device, non_blocking=True)


def _cubic_weights(start: torch.Tensor, length: torch.Tensor, side: int, size: int) -> torch.Tensor:
    """[B, size, side]: resamples pixels ``start`` to ``start + length`` to ``size`` pixels."""
    start, length = start[:, None, None], length[:, None, None]
    sources = torch.arange(side, device=start.device) + 0.5 - start
    targets = (torch.arange(size, device=start.device)[:, None] + 0.5) * (length / size)
    distance = (sources - targets).abs_().div_((length / size).clamp(min=1)).clamp_(max=2)
    # Keys' kernel with a = -0.5, in truncated powers, which needs no branch.
    far, near = 2 - distance, (1 - distance).clamp_(min=0)
    weights = far.square().mul_(far - 1).sub_(near.square().mul_(4 * near - 2))
    weights *= (sources > 0) & (sources < length)
    return weights.div_(weights.sum(dim=-1, keepdim=True))


def _separable(images: torch.Tensor, down: torch.Tensor, across: torch.Tensor) -> torch.Tensor:
    count, bands, height, _ = images.shape
    narrowed = torch.bmm(images.reshape(count, bands * height, -1), across.mT)
    return down[:, None] @ narrowed.view(count, bands, height, -1)


def resized_crop(images: torch.Tensor, boxes: np.ndarray, size: int, flip: np.ndarray) -> torch.Tensor:
    """``boxes`` is [B, 4] top, left, height, width; ``flip`` is [B] bool, for left to right."""
    top, left, height, width = like(images, boxes).unbind(dim=1)
    down = _cubic_weights(top, height, images.shape[-2], size)
    across = _cubic_weights(left, width, images.shape[-1], size)
    flipped = np.flatnonzero(flip)
    across[flipped] = across[flipped].flip(1)
    return _separable(images, down, across).clamp_(0, 1)


def resize(images: torch.Tensor, size: int) -> torch.Tensor:
    side = images.shape[-1]
    if side == size:
        return images
    weights = _cubic_weights(images.new_zeros(1), images.new_full((1,), side), side, size)[0]
    return (weights @ images @ weights.T).clamp_(0, 1)


def quarter_turn(images: torch.Tensor, turns: np.ndarray) -> torch.Tensor:
    """Turns each square image anticlockwise, in place."""
    for count in (1, 2, 3):
        rows = np.flatnonzero(turns == count)
        images[rows] = images[rows].rot90(count, dims=(2, 3))
    return images


@lru_cache(maxsize=8)
def _shifts(side: int, radius: int, device: torch.device) -> torch.Tensor:
    """[2·radius + 1, side · side]: the matrices that shift a line, reflecting at its ends."""
    sources = np.lib.stride_tricks.sliding_window_view(np.pad(np.arange(side), radius, "reflect"), side)
    return torch.eye(side)[sources.copy()].flatten(1).to(device)


def blur(images: torch.Tensor, sigmas: np.ndarray, radius: int) -> torch.Tensor:
    """Gaussian blur of square images; ``sigmas`` is [B], in pixels."""
    side = images.shape[-1]
    kernels = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigmas[:, None]) ** 2)
    # Tails this small change nothing, but as denormal numbers they would slow the products down.
    kernels[kernels < 1e-9] = 0
    kernels /= kernels.sum(axis=1, keepdims=True)
    weights = (like(images, kernels) @ _shifts(side, radius, images.device)).view(-1, side, side)
    return _separable(images, weights, weights)
