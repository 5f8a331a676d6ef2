"""Defines the projection heads of the joint-embedding methods."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional

from fewsight.nn.transformer import initialise_linears


def mlp(
    widths: Sequence[int], batch_norm: bool, activation: Callable[[], nn.Module] = nn.ReLU
) -> nn.Sequential:
    """Return linear layers of these widths, with batch norm, if asked, and the activation between them."""
    layers: list[nn.Module] = []
    for before, after in pairwise(widths[:-1]):
        layers.append(nn.Linear(before, after, bias=not batch_norm))
        if batch_norm:
            layers.append(nn.BatchNorm1d(after))
        layers.append(activation())
    return nn.Sequential(*layers, nn.Linear(widths[-2], widths[-1]))


class Prototypes(nn.Module):
    """Cosines with K learned directions, each times a gain that starts at 1."""

    def __init__(self, width: int, count: int, train_gain: bool) -> None:
        super().__init__()
        self.directions = nn.Parameter(torch.empty(count, width).uniform_(-(width**-0.5), width**-0.5))
        self.gain = nn.Parameter(torch.ones(count, 1), requires_grad=train_gain)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weight = torch._weight_norm(self.directions, self.gain, 0)
        return functional.linear(functional.normalize(x, dim=-1), weight)


class DinoHead(nn.Module):
    """An MLP down to a bottleneck, and then the cosines with the prototypes."""

    def __init__(self, widths: Sequence[int], prototypes: int, batch_norm: bool, train_gain: bool) -> None:
        super().__init__()
        self.mlp = mlp(widths, batch_norm, nn.GELU)
        initialise_linears(self.mlp)
        self.last_layer = Prototypes(widths[-1], prototypes, train_gain)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Turn features [..., D] into float32 logits [..., K]."""
        return self.last_layer(self.mlp(x.flatten(0, -2))).float().unflatten(0, x.shape[:-1])
