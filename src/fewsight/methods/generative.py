"""Settings and pictures shared by the methods that predict parts of one view."""

from typing import Any, Self

import torch
from pydantic import Field, PositiveInt, model_validator

from fewsight.core.config import Config
from fewsight.nn.patches import unpatchify

# The task is hard enough as it is, and changed colours would only be noise in its targets.
SMALL_DATA_SETTINGS: dict[str, Any] = {
    "views": {"global_area": (0.5, 1.0), "jitter": 0.0, "grey": 0.0},
    "optim": {"lr": 2e-3, "betas": (0.9, 0.95), "clip": 1.0, "clip_kind": "global"},
    "backbone.pool": "mean",
}


class DecoderConfig(Config):
    decoder_width: PositiveInt = 384
    decoder_depth: int = Field(8, ge=0)
    decoder_heads: PositiveInt = 6
    standardise_targets: bool = True

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.decoder_width % self.decoder_heads:
            raise ValueError(f"decoder_width must be a multiple of decoder_heads ({self.decoder_heads})")
        return self


def masked_rows(
    patches: torch.Tensor, guesses: torch.Tensor, hidden: torch.Tensor, patch: int
) -> dict[str, torch.Tensor]:
    """Pictures of a masked task. ``patches`` and ``guesses`` are [B, N, values]; ``hidden`` is [B, N]."""
    rows = {
        "The view": patches,
        "What the encoder sees": patches.masked_fill(hidden[..., None], 0),
        "With the hidden patches predicted": torch.where(hidden[..., None], guesses, patches),
    }
    return {title: unpatchify(row, patch) for title, row in rows.items()}


def next_rows(patches: torch.Tensor, guesses: torch.Tensor, patch: int, unit: str) -> dict[str, torch.Tensor]:
    """Pictures of an autoregressive task. ``guesses`` is [B, N − 1, values], for all but the first."""
    painted = torch.cat([patches[:, :1], guesses], dim=1)
    return {
        "The view": unpatchify(patches, patch),
        f"Each {unit} predicted from those before it": unpatchify(painted, patch),
    }
