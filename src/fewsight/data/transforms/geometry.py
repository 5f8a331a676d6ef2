"""Crops, flips, turns and blur on [B, C, H, W], with other parameters for each image.

Resizing and blurring are separable, so each is two batched matrix products. That gives Pillow's
antialiased bicubic filter exactly, which ``grid_sample`` cannot. Images that are still bytes are cropped one
at a time, by PyTorch's port of that filter.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
from torch.nn import functional

_MOST_TABLED_VALUES = 2**23
_SMALLEST_CONVOLVED = 96
"""From this side, a CPU blurs three times as quickly by a convolution."""


def to_device(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """Send an array to a device, without making the host wait for work that is already queued."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def like(images: torch.Tensor, values: np.ndarray) -> torch.Tensor:
    """Send ``values`` as float32 to the device of ``images``."""
    return to_device(values.astype(np.float32), images.device)


def on_some(
    images: torch.Tensor,
    is_chosen: np.ndarray,
    change: Callable[[torch.Tensor, np.ndarray | slice], torch.Tensor],
) -> torch.Tensor:
    """Return ``images`` with ``change(some, their rows)`` in place of the chosen ones."""
    if is_chosen.all():
        return change(images, slice(None))
    rows = np.flatnonzero(is_chosen)
    if not len(rows):
        return images
    index = to_device(rows, images.device)
    return images.index_copy_(0, index, change(images.index_select(0, index), rows))


def _cubic_weights(start: torch.Tensor, length: torch.Tensor, side: int, size: int) -> torch.Tensor:
    """Return [B, size, side] weights that resample pixels ``start`` to ``start + length`` to ``size``."""
    start, length = start[:, None, None], length[:, None, None]
    sources = torch.arange(side, device=start.device) + 0.5 - start
    targets = (torch.arange(size, device=start.device)[:, None] + 0.5) * (length / size)
    distance = (sources - targets).abs_().div_((length / size).clamp(min=1)).clamp_(max=2)
    # Keys' kernel with a = -0.5, in truncated powers, which needs no branch.
    far = 2 - distance
    near = (1 - distance).clamp_(min=0)
    weights = far.square().mul_(far - 1).sub_(near.square().mul_(4 * near - 2))
    weights *= (sources > 0) & (sources < length)
    return weights.div_(weights.sum(dim=-1, keepdim=True))


@lru_cache(maxsize=8)
def _weight_table(side: int, size: int, device: torch.device) -> torch.Tensor:
    """Return [2 · side · 2·side, size]: a source pixel's weights, by direction, length and offset."""
    with torch.inference_mode(False):
        weights = _cubic_weights(torch.zeros(side), torch.arange(1.0, side + 1), side, size).mT
        padded = functional.pad(torch.stack([weights, weights.flip(2)]), (0, 0, side, 0))
        return padded.flatten(0, 2).to(device)


def _crop_weights(
    start: np.ndarray, length: np.ndarray, flip: np.ndarray, side: int, size: int, device: torch.device
) -> torch.Tensor:
    """Return [B, side, size] weights. Small crops look theirs up, as those of their length, shifted."""
    if 4 * side**2 * size <= _MOST_TABLED_VALUES:
        rows = ((flip * side + length - 1) * 2 * side + side - start)[:, None] + np.arange(side)
        return functional.embedding(to_device(rows, device), _weight_table(side, size, device))
    starts, lengths = to_device(np.stack([start, length]).astype(np.float32), device)
    weights = _cubic_weights(starts, lengths, side, size)
    return on_some(weights, flip, lambda some, _: some.flip(1)).mT


def _separable(images: torch.Tensor, down: torch.Tensor, across: torch.Tensor) -> torch.Tensor:
    """Apply the [B, before, after] matrices ``down`` and ``across``. Row-major images are quickest."""
    count, bands, height, _ = images.shape
    narrowed = torch.bmm(images.transpose(1, 2).reshape(count, height * bands, -1), across.to(images.dtype))
    result = torch.bmm(down.mT.to(images.dtype), narrowed.view(count, height, -1))
    return (
        result.unflatten(2, (bands, -1))
        .transpose(1, 2)
        .to(torch.float32, memory_format=torch.contiguous_format)
        .contiguous()
    )


def resized_crop(images: torch.Tensor, boxes: np.ndarray, size: int, flip: np.ndarray) -> torch.Tensor:
    """Cut out ``boxes`` [B, 4] (top, left, height, width), resize them, and mirror where ``flip`` says."""
    if images.dtype == torch.uint8:
        return _resized_crop_of_bytes(images, boxes, size, flip)
    top, left, height, width = boxes.T
    down = _crop_weights(top, height, np.zeros_like(flip), images.shape[-2], size, images.device)
    across = _crop_weights(left, width, flip, images.shape[-1], size, images.device)
    return _separable(images, down, across).clamp_(0, 1)


def _resized_crop_of_bytes(
    images: torch.Tensor, boxes: np.ndarray, size: int, flip: np.ndarray
) -> torch.Tensor:
    crops = np.empty((len(images), images.shape[1], size, size), np.float32)
    for row, (top, left, height, width) in enumerate(boxes.tolist()):
        cut = images[row : row + 1, :, top : top + height, left : left + width]
        values = functional.interpolate(cut, (size, size), mode="bicubic", antialias=True)[0].numpy()
        np.divide(values[..., ::-1] if flip[row] else values, np.float32(255), out=crops[row])
    return torch.from_numpy(crops)


def resize(images: torch.Tensor, size: int) -> torch.Tensor:
    """Resize square images to ``size``."""
    side = images.shape[-1]
    if side == size:
        return images
    weights = _cubic_weights(images.new_zeros(1), images.new_full((1,), side), side, size)[0]
    return (weights @ images @ weights.T).clamp_(0, 1)


def quarter_turn(images: torch.Tensor, turns: np.ndarray) -> torch.Tensor:
    """Turn each square image anticlockwise, by its number of quarters."""
    for count in (1, 2, 3):
        images = on_some(images, turns == count, lambda some, _, k=count: some.rot90(k, dims=(2, 3)))  # type: ignore[misc]
    return images


@lru_cache(maxsize=8)
def _shifts(side: int, radius: int, device: torch.device) -> torch.Tensor:
    """Return [2·radius + 1, side · side]: the matrices that shift a line, reflecting at its ends."""
    sources = np.lib.stride_tricks.sliding_window_view(np.pad(np.arange(side), radius, "reflect"), side)
    return torch.eye(side)[sources.copy()].flatten(1).to(device)


def blur(images: torch.Tensor, sigmas: np.ndarray, radius: int) -> torch.Tensor:
    """Blur square images with Gaussians. ``sigmas`` is [B], in pixels."""
    side = images.shape[-1]
    kernels = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigmas[:, None]) ** 2)
    # Tails this small change nothing, but as denormal numbers they would slow the products down.
    kernels[kernels < 1e-9] = 0
    kernels /= kernels.sum(axis=1, keepdims=True)
    if images.device.type == "cpu" and side >= _SMALLEST_CONVOLVED and radius < side:
        return _convolved(images, like(images, kernels))
    weights = (like(images, kernels) @ _shifts(side, radius, images.device)).view(-1, side, side)
    return _separable(images, weights.mT, weights.mT)


def _convolved(images: torch.Tensor, kernels: torch.Tensor) -> torch.Tensor:
    """Convolve each image along both axes with its row of ``kernels``, reflecting at its edges."""
    weights = kernels.repeat_interleave(images.shape[1], dim=0)[:, None, None]
    planes = functional.pad(images.flatten(0, 1)[None], (kernels.shape[1] // 2,) * 4, mode="reflect")
    planes = functional.conv2d(planes, weights, groups=len(weights))
    return functional.conv2d(planes, weights.mT, groups=len(weights)).reshape(images.shape)
