"""Semantic Graph Consistency: views of an image must agree on a graph of its patches.

Each patch token receives from its K nearest; a GNN and a pooling turn that graph into one vector,
which goes through a second copy of the method's own head and loss. Loss = α · method + β · graph.

Choices where the paper is silent: the teacher holds moving averages of the GNN and head; the GNN
keeps the token width, with ReLU between layers; no gradient flows through the choice of neighbours.
"""

from collections.abc import Callable
from typing import Any, Literal, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import nn
from torch.nn import functional

from fewsight.core.config import Config
from fewsight.core.timeline import Clock
from fewsight.methods.base import Criterion
from fewsight.nn.ema import ema_update, make_teacher
from fewsight.nn.flops import head_macs

Distance = Literal["euclidean", "cosine"]


class SgcConfig(Config):
    """The table ``sgc`` of a recipe."""

    alpha: float = Field(1.0, ge=0)
    beta: float = Field(0.3, ge=0)
    neighbours: PositiveInt = 20
    metric: Distance = "euclidean"
    layer: Literal["gcn", "sage", "gin"] = "gcn"
    depth: int = Field(2, ge=0)
    """0, with mean pooling, is the paper's ablation: the mean patch token and no graph."""
    pool: Literal["mean", "topk"] = "mean"
    topk_ratio: float = Field(0.5, gt=0, le=1)
    outputs: int = Field(0, ge=0)
    """The size of the head's last layer; 0 takes the method's own."""

    @model_validator(mode="after")
    def _something_to_learn(self) -> Self:
        if not self.alpha and not self.beta:
            raise ValueError("alpha and beta cannot both be 0")
        return self

    @property
    def has_effect(self) -> bool:
        """Whether it changes the loss. At α = 1 and β = 0 it would only cost time."""
        return (self.alpha, self.beta) != (1, 0)


@torch.no_grad()
def nearest_tokens(tokens: torch.Tensor, k: int, metric: Distance) -> torch.Tensor:
    """Return [B, N, k]: each token's nearest others, nearest first. k is cut to N − 1."""
    with torch.autocast(tokens.device.type, enabled=False):
        tokens = functional.normalize(tokens.float(), dim=-1) if metric == "cosine" else tokens.float()
        # |a − b|² = |a|² − 2(a·b − |b|²/2), and |a|² is the same along a row.
        closeness = tokens @ tokens.mT
        closeness -= 0.5 * closeness.diagonal(dim1=1, dim2=2)[:, None]
        closeness.diagonal(dim1=1, dim2=2).fill_(-torch.inf)
        return closeness.topk(min(k, tokens.shape[1] - 1)).indices


def adjacency(tokens: torch.Tensor, k: int, metric: Distance) -> torch.Tensor:
    """Return [B, N, N], with a 1 where the row's node receives from the column's."""
    count, nodes, _ = tokens.shape
    return tokens.new_zeros(count, nodes, nodes).scatter_(2, nearest_tokens(tokens, k, metric), 1)


class GraphLayer(nn.Module):
    """One round of message passing on a graph for each image, as dense batched tensors."""

    def forward(self, x: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        """Update nodes ``x`` [B, N, D] along ``edges`` [B, N, N], as :func:`adjacency` gives them."""
        raise NotImplementedError

    def mean_output(self, x: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        """Return [B, D]: the mean of the output over nodes."""
        return self(x, edges).mean(dim=1)


class GcnLayer(GraphLayer):
    """GCN. All nodes have the same in-degree, so its normalisation is the mean of a node and neighbours."""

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
    """GraphSAGE, with the mean of the neighbours."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.own = nn.Linear(width, width, bias=False)
        self.neighbours = nn.Linear(width, width)

    def forward(self, x: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        return self.own(x) + self.neighbours(edges @ x / edges[0, 0].sum().clamp(min=1))


class GinLayer(GraphLayer):
    """GIN: an MLP on the sum of a node and its neighbours."""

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


GRAPH_LAYERS = {"gcn": GcnLayer, "sage": SageLayer, "gin": GinLayer}


class GraphSummary(nn.Module):
    """A GNN and a pooling, which turn the graph of an image's patches into one vector."""

    def __init__(self, config: SgcConfig, width: int) -> None:
        super().__init__()
        self.config = config
        self.width = width
        self.layers: Any = nn.ModuleList(GRAPH_LAYERS[config.layer](width) for _ in range(config.depth))
        self.topk = TopKPool(width, config.topk_ratio) if config.pool == "topk" else None

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """Turn tokens [V, B, N, D] into vectors [V, B, D]."""
        return self._summarise(tokens.flatten(0, 1)).unflatten(0, tokens.shape[:2])

    def _summarise(self, x: torch.Tensor) -> torch.Tensor:
        if not self.layers:
            return x.mean(dim=1) if self.topk is None else self.topk(x)
        edges = adjacency(x, self.config.neighbours, self.config.metric)
        for layer in self.layers[:-1]:
            x = layer(x, edges).relu()
        last = self.layers[-1]
        return last.mean_output(x, edges) if self.topk is None else self.topk(last(x, edges))

    def macs(self, tokens: int, trained: bool) -> float:
        """Return the multiply-adds for one view: forward, and if it is ``trained`` also backward."""
        mixing = tokens**2 * self.width
        full = self.layers[:-1] if self.config.layer == "gcn" and self.topk is None else self.layers
        # The edges need no gradient, so mixing along them costs one backward product, not two.
        passes, mixing_passes = (3, 2) if trained else (1, 1)
        graph = mixing if self.layers else 0
        return graph + passes * tokens * head_macs(full) + mixing_passes * len(full) * mixing


class Sgc(nn.Module):
    """The graph loss, which any joint-embedding method can be given."""

    name = "sgc"
    version = 1
    """Raise it whenever the same settings come to give other results."""

    def __init__(
        self,
        config: SgcConfig,
        width: int,
        has_teacher: bool,
        make_criterion: Callable[[int, int | None], Criterion],
    ) -> None:
        super().__init__()
        self.config = config
        self.graph = GraphSummary(config, width)
        self.teacher_graph = make_teacher(self.graph) if has_teacher else None
        self.criterion = make_criterion(width, config.outputs or None)

    def forward(
        self, student: list[torch.Tensor], teacher: torch.Tensor | None, clock: Clock
    ) -> torch.Tensor:
        """Return the loss of tokens: the student's [V, B, N, D] for each view size, and any teacher's."""
        targets = None if self.teacher_graph is None else self.teacher_graph(teacher)
        summaries = torch.cat([self.graph(tokens) for tokens in student])
        return self.config.beta * self.criterion(summaries, targets, clock)

    def after_step(self, momentum: float) -> None:
        """Make the EMA update of the teacher's GNN and head."""
        if self.teacher_graph is not None:
            ema_update(self.teacher_graph, self.graph, momentum)
        self.criterion.after_step(momentum)

    def macs(self, tokens: list[int]) -> float:
        """Return the multiply-adds for an image whose views have these numbers of tokens."""
        macs = sum(self.graph.macs(count, trained=True) for count in tokens)
        macs += self.criterion.macs(len(tokens))
        if self.teacher_graph is not None:
            macs += 2 * self.graph.macs(tokens[0], trained=False)
        return macs
