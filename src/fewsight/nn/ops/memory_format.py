"""Lays images and filters out in memory for convolutions.

Channels-last is the quicker layout on CPUs and CUDA. On Apple's MPS, some PyTorch releases that we support
give batch norm wrong gradients in that layout (pytorch/pytorch#175189), so there it is never used.
"""

import torch
from torch import nn


def for_convolution(images: torch.Tensor) -> torch.Tensor:
    """Return ``images`` [B, C, H, W] in the layout that suits their device."""
    if images.is_mps:
        return channels_first(images)
    return images.contiguous(memory_format=torch.channels_last)


def channels_first(tensor: torch.Tensor) -> torch.Tensor:
    """Copy ``tensor`` into the plain layout. With one channel, ``contiguous()`` would change nothing."""
    return tensor.clone(memory_format=torch.contiguous_format)


def lay_out_filters(network: nn.Module) -> None:
    """Put filters on MPS in the plain layout. A convolution's output follows that of its filters too."""
    for parameter in network.parameters():
        if parameter.is_mps and parameter.ndim == 4:
            parameter.data = channels_first(parameter.data)
