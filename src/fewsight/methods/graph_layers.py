"""Message passing on one k-nearest-neighbour graph per image, as dense batched tensors."""

from typing import Literal

import torch
from torch import nn
from torch.nn import functional

Metric = Literal["euclidean", "cosine"]


@torch.no_grad()
def nearest_tokens(tokens: torch.Tensor, k: int, metric: Metric) -> torch.Tensor:
    """[B, N, k]: each token's nearest others, nearest first. k is cut to N − 1."""
    with torch.autocast(tokens.device.type, enabled=False):
        tokens = functional.normalize(tokens.float(), dim=-1) if metric == "cosine" else tokens.float()
        # |a − b|² = |a|² − 2(a·b − |b|²/2), and |a|² is the same along a row.
        closeness = tokens @ tokens.mT
        closeness -= 0.5 * closeness.diagonal(dim1=1, dim2=2)[:, None]
        closeness.diagonal(dim1=1, dim2=2).fill_(-torch.inf)
        return closeness.topk(min(k, tokens.shape[1] - 1)).indices


def adjacency(tokens: torch.Tensor, k: int, metric: Metric) -> torch.Tensor:
    """[B, N, N] with a 1 where the row's node receives from the column's."""
    count, nodes, _ = tokens.shape
    return tokens.new_zeros(count, nodes, nodes).scatter_(2, nearest_tokens(tokens, k, metric), 1)


class GraphLayer(nn.Module):
    def forward(self, x: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def mean_output(self, x: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        """[B, D]: the mean of the output over nodes."""
        return self(x, edges).mean(dim=1)


class GcnLayer(GraphLayer):
    """Every node has the same in-degree, so GCN's normalisation is a mean over a node and its neighbours."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        share = 1 / (edges[0, 0].sum() + 1)
        return self.linear(torch.baddbmm(x, edges, x) * share)

    def mean_output(self, x: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        # The layer is linear, so it can run on one weighted mean in place of N nodes.
        weights = edges.sum(dim=1, keepdim=True) + 1
        return self.linear(weights / weights.sum(dim=2, keepdim=True) @ x).squeeze(1)


class SageLayer(GraphLayer):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.own = nn.Linear(width, width, bias=False)
        self.neighbours = nn.Linear(width, width)

    def forward(self, x: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        return self.own(x) + self.neighbours(edges @ x / edges[0, 0].sum().clamp(min=1))


class GinLayer(GraphLayer):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))

    def forward(self, x: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        return self.mlp(torch.baddbmm(x, edges, x))


class TopKPool(nn.Module):
    """The mean of the best-scoring nodes, each gated by its score so that the scorer gets a gradient."""

    def __init__(self, width: int, ratio: float) -> None:
        super().__init__()
        self.ratio = ratio
        self.scorer = nn.Linear(width, 1, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        scores, nodes = self.scorer(x).sigmoid().topk(max(1, round(self.ratio * x.shape[1])), dim=1)
        return (x.take_along_dim(nodes, dim=1) * scores).mean(dim=1)


LAYERS = {"gcn": GcnLayer, "sage": SageLayer, "gin": GinLayer}
