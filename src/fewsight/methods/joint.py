"""Methods that make views of one image agree: a backbone, perhaps a teacher, and a criterion."""

from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import ClassVar

import torch
from torch import nn
from torch.nn import functional

from fewsight.core.config import ConfigT
from fewsight.core.timeline import Clock
from fewsight.methods.base import Batch, Losses, Method, Scalars, Setup
from fewsight.nn.backbone import Backbone, Encoded
from fewsight.nn.ema import ema_update, make_teacher
from fewsight.nn.flops import backbone_macs, head_macs, trained_backbone_macs
from fewsight.nn.global_batch import all_reduce_sum

_NO_SPREAD = 1e-5


class Criterion(nn.Module):
    """A method's heads and loss on pooled vectors. A regulariser gets one of its own."""

    def forward(self, student: torch.Tensor, teacher: torch.Tensor | None, clock: Clock) -> torch.Tensor:
        """``student`` is [V, B, D], global views first; ``teacher`` is [2, B, D], if the method has one."""
        raise NotImplementedError

    def frozen(self, clock: Clock) -> Iterable[nn.Parameter]:
        return ()

    def after_step(self, momentum: float) -> Scalars:
        return {}

    def macs(self, views: int) -> float:
        """By default, each view goes through every layer once, forward and backward."""
        return 3 * views * head_macs(self)


class Regulariser(nn.Module):
    """An extra loss on patch tokens. It owns its parameters."""

    name: str
    version: ClassVar[int]
    """Raise it whenever the same settings come to give other results."""
    method_weight: float
    """What the method's own losses are multiplied by."""

    def forward(
        self, student: list[torch.Tensor], teacher: torch.Tensor | None, clock: Clock
    ) -> torch.Tensor:
        """``student`` holds [V, B, N, D] for each view size; ``teacher`` is [2, B, N, D], if there is one."""
        raise NotImplementedError

    def frozen(self, clock: Clock) -> Iterable[nn.Parameter]:
        return ()

    def after_step(self, momentum: float) -> None:
        pass

    def macs(self, tokens: list[int]) -> float:
        raise NotImplementedError


def encode(backbone: Backbone, views: list[torch.Tensor], with_tokens: bool) -> list[Encoded]:
    """One pass for each view size, with views as the first axis. Tokens are empty unless wanted."""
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
        self.regulariser: Regulariser | None = None
        self.register_buffer("feature_sum", torch.zeros(self.student.width), persistent=False)
        self.register_buffer("feature_count", torch.zeros(()), persistent=False)

    def make_criterion(self, width: int, outputs: int | None = None) -> Criterion:
        """``outputs`` replaces the size of the head's last layer."""
        raise NotImplementedError

    def momentum_range(self) -> tuple[float, float] | None:
        """The teacher's momentum at the first and last step, or ``None`` for a method without one."""
        return None

    def reads_tokens(self) -> bool:
        return self.regulariser is not None

    def encode_student(self, batch: Batch) -> list[Encoded]:
        return encode(self.student, batch.views, self.reads_tokens())

    def extra_losses(self, student: Encoded, teacher: Encoded | None, batch: Batch, clock: Clock) -> Losses:
        """Losses beyond the criterion's. ``student`` starts with the two global views."""
        return {}

    def forward(self, batch: Batch, clock: Clock) -> Losses:
        student, teacher = self.encode_student(batch), None
        pooled = torch.cat([encoded.pooled for encoded in student])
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
        extra = self.regulariser(tokens, teacher.tokens if teacher else None, clock)
        weighted = {name: self.regulariser.method_weight * loss for name, loss in losses.items()}
        return weighted | {self.regulariser.name: extra}

    def frozen(self, clock: Clock) -> Iterable[nn.Parameter]:
        return [*self.criterion.frozen(clock), *(self.regulariser.frozen(clock) if self.regulariser else ())]

    def after_step(self, clock: Clock) -> Scalars:
        metrics = {
            "feature_spread": 1
            - (all_reduce_sum(self.feature_sum) / all_reduce_sum(self.feature_count)).square().sum()
        }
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

    def macs(self) -> float:
        sizes, pooled_only = [view.output_size for view in self.views], not self.reads_tokens()
        macs = 2 * trained_backbone_macs(self.student, sizes[0], pooled_only=pooled_only)
        for size in sizes[2:]:
            macs += trained_backbone_macs(self.student, size, pooled_only=self.regulariser is None)
        if self.teacher is not None:
            macs += 2 * backbone_macs(self.teacher, sizes[0], pooled_only=pooled_only)
        if self.regulariser is not None:
            macs += self.regulariser.macs([self.student.config.token_grid(size) ** 2 for size in sizes])
        return macs + self.criterion.macs(len(sizes))
