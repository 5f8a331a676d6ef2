"""Colour changes on [B, C, H, W] in 0..1. Amounts are [B, 1, 1, 1]: one for each image."""

import torch


def grey(images: torch.Tensor) -> torch.Tensor:
    """Return [B, 1, H, W]: the luma of three bands, or the mean of any other number."""
    if images.shape[1] != 3:
        return images.mean(dim=1, keepdim=True)
    red, green, blue = images.split(1, dim=1)
    return (0.2989 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def blend(
    images: torch.Tensor, own: torch.Tensor, of_grey: torch.Tensor, of_mean: torch.Tensor
) -> torch.Tensor:
    """Replace each image, in place, by a weighted sum of itself, its grey copy and its mean grey.

    Brightness a is (a, 0, 0), saturation (a, 1 − a, 0), contrast (a, 0, 1 − a) and greyscale (0, 1, 0).
    So one pass can give every image another of them, and no image has to be picked out and put back.
    """
    luma = grey(images)
    rest = torch.addcmul(luma.mean(dim=(2, 3), keepdim=True) * of_mean, luma, of_grey)
    return torch.addcmul(rest, images, own, out=images).clamp_(0, 1)


def hue(images: torch.Tensor, amounts: torch.Tensor) -> torch.Tensor:
    """Rotate the HSV hue by a fraction of the circle."""
    red, green, blue = images.split(1, dim=1)
    value = torch.maximum(torch.maximum(red, green), blue)
    chroma = value - torch.minimum(torch.minimum(red, green), blue)
    elsewhere = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(value == red, green - blue, elsewhere) / chroma.clamp(min=1e-12) + 6 * amounts
    # A band is full within one sixth of its own hue, and empty from two sixths away.
    offset = sixths - 2 * torch.arange(3, device=images.device).view(1, 3, 1, 1)
    distance = offset.sub_((offset / 6).round_(), alpha=6).abs_()
    return value - distance.sub_(1).clamp_(0, 1).mul_(chroma)


def solarise(images: torch.Tensor) -> torch.Tensor:
    """Invert values in the upper half."""
    return torch.minimum(images, 1 - images)
