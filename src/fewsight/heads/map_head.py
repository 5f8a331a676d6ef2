"""A head whose rows are places in images, and not images."""

from functools import cached_property
from typing import TYPE_CHECKING

from fewsight.heads.base import Head

if TYPE_CHECKING:
    import torch


class MapHead(Head):
    """Its module takes the maps of a ``PatchEncoder``, and gives maps of scores [n, K, h, w]."""

    def network_on(self, device: "torch.device") -> "torch.nn.Module":
        """Return its module on a device, which is made only once."""
        if device not in self._networks:
            self._networks[device] = self.as_module().to(device).eval()
        return self._networks[device]

    @cached_property
    def _networks(self) -> dict["torch.device", "torch.nn.Module"]:
        return {}
