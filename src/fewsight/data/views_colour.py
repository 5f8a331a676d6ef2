"""Colour changes on [B, C, H, W] in 0..1. Amounts are [B, 1, 1, 1]: one for each image."""

import torch


def grey(images: torch.Tensor) -> torch.Tensor:
    """[B, 1, H, W]: the luma of three bands, or the mean of any other number."""
    if images.shape[1] != 3:
        return images.mean(dim=1, keepdim=True)
    red, green, blue = images.split(1, dim=1)
    return (0.2989 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def brightness(images: torch.Tensor, amounts: torch.Tensor) -> torch.Tensor:
    return (images * amounts).clamp_(0, 1)


def _away_from(neutral: torch.Tensor, images: torch.Tensor, amounts: torch.Tensor) -> torch.Tensor:
    return (images * amounts).add_(neutral * (1 - amounts)).clamp_(0, 1)


def contrast(images: torch.Tensor, amounts: torch.Tensor) -> torch.Tensor:
    return _away_from(grey(images).mean(dim=(2, 3), keepdim=True), images, amounts)


def saturation(images: torch.Tensor, amounts: torch.Tensor) -> torch.Tensor:
    return _away_from(grey(images), images, amounts)


def hue(images: torch.Tensor, amounts: torch.Tensor) -> torch.Tensor:
    """Rotate the HSV hue by a fraction of the circle."""
    red, green, blue = images.split(1, dim=1)
    value = images.amax(dim=1, keepdim=True)
    chroma = value - images.amin(dim=1, keepdim=True)
    elsewhere = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(value == red, green - blue, elsewhere) / chroma.clamp(min=1e-12) + 6 * amounts
    # A band is full within one sixth of its own hue, and empty from two sixths away.
    offset = sixths - 2 * torch.arange(3, device=images.device).view(1, 3, 1, 1)
    distance = offset.sub_((offset / 6).round_(), alpha=6).abs_()
    return value - distance.sub_(1).clamp_(0, 1).mul_(chroma)


def solarise(images: torch.Tensor) -> torch.Tensor:
    """Invert values in the upper half."""
    return torch.minimum(images, 1 - images)
