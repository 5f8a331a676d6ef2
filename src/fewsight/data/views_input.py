"""Stored pixels to network input, on the device, and back to pictures."""

import numpy as np
import torch

from fewsight.data.scaling import PixelScaling
from fewsight.data.views_geometry import like


def unit_images(pixels: np.ndarray, scaling: PixelScaling, device: torch.device) -> torch.Tensor:
    """[B, S, S, C] from the store to [B, C, S, S] in 0..1."""
    if pixels.dtype == np.uint8 and scaling.is_identity:
        # Bytes are a quarter of the size to send to the device.
        return torch.from_numpy(pixels).to(device).permute(0, 3, 1, 2).contiguous().float().div_(255)
    return torch.from_numpy(scaling.to_unit(pixels)).to(device).permute(0, 3, 1, 2).contiguous()


def _per_band(images: torch.Tensor, values: tuple[float, ...]) -> torch.Tensor:
    return like(images, np.array(values)).view(-1, 1, 1)


def standardise(images: torch.Tensor, scaling: PixelScaling) -> torch.Tensor:
    return (images - _per_band(images, scaling.mean)).div_(_per_band(images, scaling.std))


def unstandardise(images: torch.Tensor, scaling: PixelScaling) -> torch.Tensor:
    return (images * _per_band(images, scaling.std) + _per_band(images, scaling.mean)).clamp_(0, 1)
