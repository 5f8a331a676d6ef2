"""Semantic Graph Consistency: views of an image must agree on a graph of its patches.

Each patch token receives from its K nearest; a GNN and a pooling turn that graph into one vector,
which goes through a second copy of the method's own head and loss. Loss = α · method + β · graph.

Choices where the paper is silent: the teacher holds moving averages of the GNN and head; the GNN
keeps the token width, with ReLU between layers; no gradient flows through the choice of neighbours.
"""

from collections.abc import Iterable
from typing import Any, Literal, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import nn

from fewsight.core.config import Config
from fewsight.core.timeline import Clock
from fewsight.methods.graph_layers import LAYERS, Metric, TopKPool, adjacency
from fewsight.methods.joint import JointEmbedding, Regulariser
from fewsight.nn.ema import ema_update, make_teacher
from fewsight.nn.flops import head_macs


class SgcConfig(Config):
    alpha: float = Field(1.0, ge=0)
    beta: float = Field(0.3, ge=0)
    neighbours: PositiveInt = 20
    metric: Metric = "euclidean"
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


class GraphSummary(nn.Module):
    def __init__(self, config: SgcConfig, width: int) -> None:
        super().__init__()
        self.config, self.width = config, width
        self.layers: Any = nn.ModuleList(LAYERS[config.layer](width) for _ in range(config.depth))
        self.topk = TopKPool(width, config.topk_ratio) if config.pool == "topk" else None

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """[V, B, N, D] to [V, B, D]."""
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
        mixing = tokens**2 * self.width
        full = self.layers[:-1] if self.config.layer == "gcn" and self.topk is None else self.layers
        # The edges need no gradient, so mixing along them costs one backward product, not two.
        passes, mixing_passes = (3, 2) if trained else (1, 1)
        graph = mixing if self.layers else 0
        return graph + passes * tokens * head_macs(full) + mixing_passes * len(full) * mixing


class Sgc(Regulariser):
    name = "sgc"
    version = 1

    def __init__(self, config: SgcConfig, method: JointEmbedding[Any]) -> None:
        super().__init__()
        self.config, self.method_weight = config, config.alpha
        self.graph = GraphSummary(config, method.student.token_width)
        self.teacher_graph = None if method.teacher is None else make_teacher(self.graph)
        self.criterion = method.make_criterion(method.student.token_width, config.outputs or None)

    def forward(
        self, student: list[torch.Tensor], teacher: torch.Tensor | None, clock: Clock
    ) -> torch.Tensor:
        targets = None if self.teacher_graph is None else self.teacher_graph(teacher)
        summaries = torch.cat([self.graph(tokens) for tokens in student])
        return self.config.beta * self.criterion(summaries, targets, clock)

    def frozen(self, clock: Clock) -> Iterable[nn.Parameter]:
        return self.criterion.frozen(clock)

    def after_step(self, momentum: float) -> None:
        if self.teacher_graph is not None:
            ema_update(self.teacher_graph, self.graph, momentum)
        self.criterion.after_step(momentum)

    def macs(self, tokens: list[int]) -> float:
        macs = sum(self.graph.macs(count, trained=True) for count in tokens) + self.criterion.macs(
            len(tokens)
        )
        return macs + (0 if self.teacher_graph is None else 2 * self.graph.macs(tokens[0], trained=False))
