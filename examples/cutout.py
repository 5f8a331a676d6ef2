"""A view that greys out a square.

fewsight pretrain photos --set plugins=cutout.py --set views.cutout.probability=0.5 --out cutout
"""

import numpy as np
import torch
from pydantic import Field

from fewsight.extend import ViewChange, register


@register
class Cutout(ViewChange):
    name = "cutout"

    side: float = Field(0.3, gt=0, le=1)
    """As a share of the view's side."""

    def draw(self, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return {"corner": rng.uniform(0, 1 - self.side, (count, 2))}

    def apply(self, images: torch.Tensor, drawn: dict[str, torch.Tensor]) -> torch.Tensor:
        size = images.shape[-1]
        offsets = (torch.arange(size, device=images.device) + 0.5) / size - drawn["corner"][..., None]
        rows, columns = ((offsets >= 0) & (offsets < self.side)).unbind(dim=1)
        return images.masked_fill(rows[:, None, :, None] & columns[:, None, None, :], 0.5)
