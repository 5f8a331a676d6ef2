"""A network of colour pictures, applied to each channel of an image by itself."""

import numpy as np
import torch
from torch import Tensor, nn


class OnEachChannel(nn.Module):
    """Maps standardised images [B, C, H, W] to the features of all their channels, in a given order."""

    def __init__(
        self, network: nn.Module, factors: np.ndarray, offsets: np.ndarray, order: np.ndarray
    ) -> None:
        """Take the ``factors`` and ``offsets`` [C, 3] from a channel to the network's colours."""
        super().__init__()
        self.network = network
        self.factors = nn.Buffer(torch.tensor(factors, dtype=torch.float32)[..., None, None])
        self.offsets = nn.Buffer(torch.tensor(offsets, dtype=torch.float32)[..., None, None])
        self.order = nn.Buffer(torch.tensor(order))

    def forward(self, images: Tensor) -> Tensor:
        pictures = (images.unsqueeze(2) * self.factors + self.offsets).flatten(0, 1)
        return self.network(pictures).reshape(-1, len(self.order)).index_select(1, self.order)
