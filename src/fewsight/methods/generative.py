"""Holds what the generative methods share: settings, a decoder, targets and pictures."""

from typing import Any, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import nn

from fewsight.core.config import Config
from fewsight.nn.patches import unpatchify
from fewsight.nn.transformer import NORM_EPS, Block, block_macs

# The task is hard enough as it is, and changed colours would only be noise in its targets.
SMALL_DATA_SETTINGS: dict[str, Any] = {
    "views": {"global_area": (0.5, 1.0), "jitter": 0.0, "grey": 0.0},
    "optim": {"lr": 2e-3, "betas": (0.9, 0.95), "clip": 1.0, "clip_kind": "global"},
    "backbone.pool": "mean",
}


class DecoderConfig(Config):
    """The settings of a :class:`Decoder` and its targets."""

    decoder_width: PositiveInt = 384
    decoder_depth: int = Field(8, ge=0)
    decoder_heads: PositiveInt = 6
    standardise_targets: bool = True

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.decoder_width % self.decoder_heads:
            raise ValueError(f"decoder_width must be a multiple of decoder_heads ({self.decoder_heads})")
        return self


def masked_pictures(
    patches: torch.Tensor, guesses: torch.Tensor, hidden: torch.Tensor, patch: int
) -> dict[str, torch.Tensor]:
    """Illustrate a masked task. ``patches`` and ``guesses`` are [B, N, values]; ``hidden`` is [B, N]."""
    rows = {
        "The view": patches,
        "What the encoder sees": patches.masked_fill(hidden[..., None], 0),
        "With the hidden patches predicted": torch.where(hidden[..., None], guesses, patches),
    }
    return {title: unpatchify(row, patch) for title, row in rows.items()}


def next_part_pictures(
    patches: torch.Tensor, guesses: torch.Tensor, patch: int, unit: str
) -> dict[str, torch.Tensor]:
    """Illustrate an autoregressive task. ``guesses`` is [B, N − 1, values], for all but the first."""
    painted = torch.cat([patches[:, :1], guesses], dim=1)
    return {
        "The view": unpatchify(patches, patch),
        f"Each {unit} predicted from those before it": unpatchify(painted, patch),
    }


class Decoder(nn.Module):
    """A stack of transformer blocks that is thrown away after training."""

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
        """Return the multiply-adds of a forward pass on this many tokens."""
        return len(self.blocks) * block_macs(self.width, tokens)


def _moments(patches: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    mean = patches.mean(dim=-1, keepdim=True)
    variance = (patches - mean).square().sum(dim=-1, keepdim=True) / max(1, patches.shape[-1] - 1)
    return mean, (variance + 1e-6).sqrt()


def pixel_targets(patches: torch.Tensor, standardise: bool) -> torch.Tensor:
    """Return ``patches`` [..., values], each standardised over its own values if asked."""
    if not standardise:
        return patches
    mean, deviation = _moments(patches)
    return (patches - mean) / deviation


def predicted_pixels(predictions: torch.Tensor, patches: torch.Tensor, standardise: bool) -> torch.Tensor:
    """For pictures, undo :func:`pixel_targets` with the true patches' mean and deviation."""
    if not standardise:
        return predictions
    mean, deviation = _moments(patches)
    return predictions * deviation + mean
