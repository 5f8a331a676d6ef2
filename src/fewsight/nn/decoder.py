"""What the methods that predict pixels share: a transformer decoder, and standardised targets."""

import torch
from torch import nn

from fewsight.nn.flops import block_macs
from fewsight.nn.transformer import NORM_EPS, Block


class Decoder(nn.Module):
    def __init__(self, width: int, depth: int, heads: int) -> None:
        super().__init__()
        self.width = width
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.norm = nn.LayerNorm(width, eps=NORM_EPS)

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        for block in self.blocks:
            x = block(x, mask)
        return self.norm(x)

    def macs(self, tokens: int) -> float:
        return len(self.blocks) * block_macs(self.width, tokens)


def _moments(patches: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    mean = patches.mean(dim=-1, keepdim=True)
    variance = (patches - mean).square().sum(dim=-1, keepdim=True) / max(1, patches.shape[-1] - 1)
    return mean, (variance + 1e-6).sqrt()


def pixel_targets(patches: torch.Tensor, standardise: bool) -> torch.Tensor:
    """``patches`` [..., values], each standardised over its own values if asked."""
    if not standardise:
        return patches
    mean, deviation = _moments(patches)
    return (patches - mean) / deviation


def predicted_pixels(predictions: torch.Tensor, patches: torch.Tensor, standardise: bool) -> torch.Tensor:
    """For pictures: undoes :func:`pixel_targets` with the true patches' mean and deviation."""
    if not standardise:
        return predictions
    mean, deviation = _moments(patches)
    return predictions * deviation + mean
