"""Holds what the joint-embedding methods share: they make views of one image agree."""

from collections.abc import Iterable, Mapping
from itertools import groupby

import torch
from torch import nn
from torch.nn import functional

from fewsight.core.config import ConfigT
from fewsight.core.timeline import Clock
from fewsight.methods.base import Batch, Criterion, Losses, Method, Scalars, Setup
from fewsight.methods.sgc import Sgc, SgcConfig, nearest_tokens
from fewsight.nn.backbone import Backbone, Encoded
from fewsight.nn.ema import ema_update, make_teacher
from fewsight.nn.global_batch import all_reduce_sum

_NO_SPREAD = 1e-5


def encode(backbone: Backbone, views: list[torch.Tensor], with_tokens: bool) -> list[Encoded]:
    """Encode the views of each size in one pass, with views as the first axis. Unwanted tokens are empty."""
    passes = []
    for _, same_size in groupby(views, key=lambda view: view.shape[-1]):
        images = torch.stack(list(same_size))
        if with_tokens:
            pooled, tokens = backbone(images.flatten(0, 1))
        else:
            pooled = backbone.pooled(images.flatten(0, 1))
            tokens = pooled[:, None][:, :0]
        passes.append(Encoded(pooled.unflatten(0, images.shape[:2]), tokens.unflatten(0, images.shape[:2])))
    return passes


class JointEmbedding(Method[ConfigT]):
    """A method that makes two global views agree. A subclass gives the criterion, and perhaps a teacher."""

    name = "joint_embedding"
    version = 1
    is_built_in = True

    feature_sum: torch.Tensor
    feature_count: torch.Tensor

    def __init__(self, config: ConfigT, setup: Setup) -> None:
        super().__init__(config, setup)
        size = setup.backbone.config.size
        self.views = setup.views.global_views(size, 2) + setup.views.local_views(size)
        self.teacher = make_teacher(self.student) if self.momentum_range() else None
        self.criterion = self.make_criterion(self.student.width)
        # The name is part of the keys in stored checkpoints.
        self.regulariser: Sgc | None = None
        self.register_buffer("feature_sum", torch.zeros(self.student.width), persistent=False)
        self.register_buffer("feature_count", torch.zeros(()), persistent=False)

    def make_criterion(self, width: int, outputs: int | None = None) -> Criterion:
        """Return the heads and loss for vectors of this width. ``outputs`` resizes the head's last layer."""
        raise NotImplementedError

    def momentum_range(self) -> tuple[float, float] | None:
        """Return the EMA teacher's momentum at the first and last step, or ``None`` to have no teacher."""
        return None

    def add_sgc(self, config: SgcConfig) -> None:
        """Add Semantic Graph Consistency to the loss."""
        has_teacher = self.teacher is not None
        self.regulariser = Sgc(config, self.student.token_width, has_teacher, self.make_criterion)

    def reads_tokens(self) -> bool:
        """Return whether any loss needs the patch tokens of the global views."""
        return self.regulariser is not None

    def encode_student(self, batch: Batch) -> list[Encoded]:
        """Return the student's output for each view size, the global one first."""
        return encode(self.student, batch.views, self.reads_tokens())

    def extra_losses(self, student: Encoded, teacher: Encoded | None, batch: Batch, clock: Clock) -> Losses:
        """Return losses beyond the criterion's. ``student`` starts with the two global views."""
        return {}

    def forward(self, batch: Batch, clock: Clock) -> Losses:
        student = self.encode_student(batch)
        pooled = torch.cat([encoded.pooled for encoded in student])
        teacher = None
        with torch.no_grad():
            if self.teacher is not None:
                (teacher,) = encode(self.teacher, batch.views[:2], self.reads_tokens())
            self.feature_sum += functional.normalize(pooled[0].float(), dim=1).sum(dim=0)
            self.feature_count += len(batch)
        losses = {"views": self.criterion(pooled, teacher.pooled if teacher else None, clock)}
        losses |= self.extra_losses(student[0], teacher, batch, clock)
        if self.regulariser is None:
            return losses
        tokens = [encoded.tokens for encoded in student]
        graph_loss = self.regulariser(tokens, teacher.tokens if teacher else None, clock)
        weighted = {name: self.regulariser.config.alpha * loss for name, loss in losses.items()}
        return weighted | {Sgc.name: graph_loss}

    def frozen(self, clock: Clock) -> Iterable[nn.Parameter]:
        parameters = list(self.criterion.frozen(clock))
        if self.regulariser is not None:
            parameters += self.regulariser.criterion.frozen(clock)
        return parameters

    def after_step(self, clock: Clock) -> Scalars:
        # The mean of unit vectors has length 1 only if they are all the same.
        mean_feature = all_reduce_sum(self.feature_sum) / all_reduce_sum(self.feature_count)
        metrics = {"feature_spread": 1 - mean_feature.square().sum()}
        self.feature_sum.zero_()
        self.feature_count.zero_()
        momentum = clock.anneal(*(self.momentum_range() or (1.0, 1.0)))
        if self.teacher is not None:
            ema_update(self.teacher, self.student, momentum)
            metrics["momentum"] = torch.tensor(momentum, dtype=torch.float64)
        if self.regulariser is not None:
            self.regulariser.after_step(momentum)
        return metrics | self.criterion.after_step(momentum)

    def collapse_signs(self, metrics: Mapping[str, float]) -> list[str]:
        if metrics["feature_spread"] < _NO_SPREAD:
            return ["every image gets the same features. Lower optim.lr, and check that the images differ"]
        return []

    def encoder(self) -> Backbone:
        return self.student if self.teacher is None else self.teacher

    def patch_graph(self, images: torch.Tensor, most_edges: int) -> torch.Tensor | None:
        if self.regulariser is None or not self.regulariser.config.depth:
            return None
        config = self.regulariser.config
        tokens = self.encoder()(images).tokens
        return nearest_tokens(tokens, min(most_edges, config.neighbours), config.metric)

    def macs(self) -> float:
        sizes = [view.output_size for view in self.views]
        pooled_only = not self.reads_tokens()
        macs = 2 * self.student.training_macs(sizes[0], pooled_only=pooled_only)
        for size in sizes[2:]:
            macs += self.student.training_macs(size, pooled_only=self.regulariser is None)
        if self.teacher is not None:
            macs += 2 * self.teacher.macs(sizes[0], pooled_only=pooled_only)
        if self.regulariser is not None:
            macs += self.regulariser.macs([self.student.token_count(size) for size in sizes])
        return macs + self.criterion.macs(len(sizes))
