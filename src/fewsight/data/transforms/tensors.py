"""Turning stored pixels into network input on a device, and back into pictures."""

import numpy as np
import torch

from fewsight.data.pixel_scaling import PixelScaling
from fewsight.data.transforms.geometry import like, to_device

_SMALLEST_CROPPED_AS_BYTES = 224
"""The matrix products of a crop grow with the cube of the side. From here, a CPU is far quicker without."""


def unit_images(pixels: np.ndarray, scaling: PixelScaling, device: torch.device) -> torch.Tensor:
    """Convert [B, H, W, C] from the store to [B, C, H, W] in 0..1, on the device."""
    return as_unit(sendable(pixels, scaling, device))


def croppable(
    pixels: np.ndarray, scaling: PixelScaling, device: torch.device, dtype: torch.dtype
) -> torch.Tensor:
    """Convert [B, H, W, C] to the [B, C, H, W] from which views are quickest to make: bytes, or 0..1."""
    is_large_on_cpu = device.type == "cpu" and pixels.shape[1] >= _SMALLEST_CROPPED_AS_BYTES
    if is_large_on_cpu and pixels.dtype == np.uint8 and scaling.is_identity:
        return torch.from_numpy(pixels).permute(0, 3, 1, 2)
    return as_unit(sendable(pixels, scaling, device), dtype)


def sendable(pixels: np.ndarray, scaling: PixelScaling, device: torch.device) -> torch.Tensor:
    """Send [B, H, W, C] to the device as [B, H, C, W]: as bytes if they need no scaling, to save traffic."""
    is_plain = pixels.dtype == np.uint8 and scaling.is_identity
    # NumPy transposes bytes several times faster than PyTorch does. Cropping wants each row's bands together.
    return to_device((pixels if is_plain else scaling.to_unit(pixels)).transpose(0, 1, 3, 2), device)


def as_unit(images: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Convert what :func:`sendable` gave to [B, C, H, W] in 0..1. Only bytes are converted to ``dtype``."""
    return (images.to(dtype).mul_(1 / 255) if images.dtype == torch.uint8 else images).transpose(1, 2)


def _per_band(images: torch.Tensor, values: tuple[float, ...]) -> torch.Tensor:
    return like(images, np.array(values)).view(-1, 1, 1)


def standardise(images: torch.Tensor, scaling: PixelScaling) -> torch.Tensor:
    """Subtract each band's mean, and divide by its standard deviation."""
    return (images - _per_band(images, scaling.mean)).div_(_per_band(images, scaling.std))


def unstandardise(images: torch.Tensor, scaling: PixelScaling) -> torch.Tensor:
    """Undo :func:`standardise`, and clip to 0..1."""
    return (images * _per_band(images, scaling.std) + _per_band(images, scaling.mean)).clamp_(0, 1)
