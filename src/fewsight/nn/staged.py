"""Holds what fewsight's own convolutional nets share: they give the map of each of their stages."""

from typing import Any

import torch

from fewsight.nn.backbone import Backbone

_COARSEST_SHOWN = 6


class StagedNet(Backbone):
    """A backbone whose ``net`` turns images into a list of maps, each coarser than the one before."""

    net: Any

    def feature_maps(self, images: torch.Tensor, first: int | None = None) -> list[torch.Tensor]:
        return self.net(images)[:first]

    def last_pooled(self, images: torch.Tensor, blocks: int) -> torch.Tensor:
        return torch.cat([stage.mean(dim=(2, 3)) for stage in self.net(images)[-blocks:]], dim=1)

    def saliency(self, images: torch.Tensor) -> torch.Tensor:
        """Return the response of the last stage that is still fine enough to look at."""
        maps = self.net(images)
        fine = [stage for stage in maps if stage.shape[-1] >= _COARSEST_SHOWN] or maps[:1]
        return fine[-1].norm(dim=1).flatten(1)
