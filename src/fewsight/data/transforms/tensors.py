"""Stored pixels to network input, on the device, and back to pictures."""

import numpy as np
import torch

from fewsight.data.pixel_scaling import PixelScaling
from fewsight.data.transforms.geometry import like, to_device


def unit_images(pixels: np.ndarray, scaling: PixelScaling, device: torch.device) -> torch.Tensor:
    """[B, S, S, C] from the store to [B, C, S, S] in 0..1."""
    return as_unit(sendable(pixels, scaling, device))


def sendable(pixels: np.ndarray, scaling: PixelScaling, device: torch.device) -> torch.Tensor:
    """[B, S, C, S]: as bytes where they need no scaling, because those are a quarter of the size."""
    is_plain = pixels.dtype == np.uint8 and scaling.is_identity
    # NumPy transposes bytes several times faster than PyTorch does. Cropping wants each row's bands together.
    return to_device((pixels if is_plain else scaling.to_unit(pixels)).transpose(0, 1, 3, 2), device)


def as_unit(images: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """From :func:`sendable` to [B, C, S, S] in 0..1. Only bytes take ``dtype``; deeper values need more."""
    return (images.to(dtype).mul_(1 / 255) if images.dtype == torch.uint8 else images).transpose(1, 2)


def _per_band(images: torch.Tensor, values: tuple[float, ...]) -> torch.Tensor:
    return like(images, np.array(values)).view(-1, 1, 1)


def standardise(images: torch.Tensor, scaling: PixelScaling) -> torch.Tensor:
    return (images - _per_band(images, scaling.mean)).div_(_per_band(images, scaling.std))


def unstandardise(images: torch.Tensor, scaling: PixelScaling) -> torch.Tensor:
    return (images * _per_band(images, scaling.std) + _per_band(images, scaling.mean)).clamp_(0, 1)
