"""DINO, from "Emerging Properties in Self-Supervised Vision Transformers".

A student learns to predict, from every view, the sharpened and balanced output that its own moving
average gives on the other global views. Sinkhorn balancing is from "DINOv2: Learning Robust Visual
Features without Supervision".

Departure: schedules reach their end values at the last step, not one step after it.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeVar

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import nn

from fewsight.core.config import Config
from fewsight.core.timeline import Clock, Span
from fewsight.data.transforms.views import Probability, ViewsConfig
from fewsight.methods.base import Criterion, Scalars
from fewsight.methods.joint import JointEmbedding
from fewsight.nn.backbone import BackboneConfig
from fewsight.nn.ema import ema_update, make_teacher, momentum_for
from fewsight.nn.flops import head_macs
from fewsight.nn.global_batch import all_reduce_sum, is_distributed, log_softmax_over_batch
from fewsight.nn.projectors import DinoHead

_UNIFORM_ENTROPY = 0.998
_ONE_PROTOTYPE = 1.2
# Smaller shares change nothing, but as denormal numbers they would slow everything after them.
_LEAST_LOG_SHARE = -50.0


class DinoConfig(Config):
    """The table ``dino`` of a recipe."""

    prototypes: int = Field(65536, ge=2)
    hidden: tuple[PositiveInt, ...] = (2048, 2048)
    bottleneck: PositiveInt = 256
    head_batch_norm: bool = False
    train_gain: bool = False
    balance: Literal["centring", "sinkhorn", "none"] = "centring"
    centre_momentum: Probability = 0.9
    student_temperature: PositiveFloat = 0.1
    teacher_temperature: PositiveFloat = 0.04
    teacher_temperature_start: PositiveFloat = 0.04
    teacher_temperature_warmup: Span = "0%"
    momentum: Probability = 0.996
    momentum_end: Probability = 1.0
    freeze_last_layer: Span = "1epochs"


def dino_loss(student: torch.Tensor, targets: torch.Tensor, temperature: float) -> torch.Tensor:
    """Return the loss of ``student`` logits [V, B, K] on ``targets`` [2, B, K] for its first two views.

    It equals the mean, over images and pairs (i, j) with j ≠ i, of
    ``-(targets[i] * log_softmax(student[j] / temperature)).sum(-1)``.
    """
    return _ViewsLoss.apply(student, targets, temperature)


class _ViewsLoss(torch.autograd.Function):
    """The DINO loss with its gradient written out, in a third of autograd's passes over the logits."""

    @staticmethod
    def forward(
        context: Any, student: torch.Tensor, targets: torch.Tensor, temperature: float
    ) -> torch.Tensor:
        log_p = (student / temperature).log_softmax(dim=-1)
        both = targets.sum(dim=0)
        context.pairs = len(targets) * (len(student) - 1) * student.shape[1]
        context.temperature = temperature
        context.save_for_backward(log_p, targets, both)
        # Every target is paired with every view, and then each with its own view is taken out.
        return ((targets * log_p[: len(targets)]).sum() - (both * log_p.sum(dim=0)).sum()) / context.pairs

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        log_p, targets, both = context.saved_tensors
        count = len(targets)
        # For each view: its probabilities once for each target that it has, less the sum of those targets.
        errors = log_p.clamp(min=_LEAST_LOG_SHARE).exp_()
        errors[:count].mul_(count - 1).add_(targets)
        errors[count:].mul_(count)
        return errors.sub_(both).mul_(gradients[0] / (context.pairs * context.temperature)), None, None


def sinkhorn(scores: torch.Tensor, iterations: int = 3) -> torch.Tensor:
    """Return exp(``scores``) [n, K], scaled so that rows sum to 1 and columns roughly to n/K."""
    # In logarithms, a prototype that no sample is near cannot give 0/0. After one round none is that far.
    plan = log_softmax_over_batch(scores).log_softmax(dim=1).clamp_(min=_LEAST_LOG_SHARE).exp_()
    for _ in range(iterations - 1):
        plan /= all_reduce_sum(plan.sum(dim=0))
        plan /= plan.sum(dim=1, keepdim=True)
    return plan


class TeacherTargets(nn.Module):
    """Turns teacher logits into probabilities, and tallies them. Only ``after_step`` moves the centre."""

    centre: torch.Tensor
    logit_sum: torch.Tensor
    target_sum: torch.Tensor
    entropy_sum: torch.Tensor

    def __init__(self, config: DinoConfig, prototypes: int) -> None:
        super().__init__()
        self.config = config
        self.register_buffer("centre", torch.zeros(prototypes))
        self.register_buffer("logit_sum", torch.zeros(prototypes), persistent=False)
        self.register_buffer("target_sum", torch.zeros(prototypes), persistent=False)
        self.register_buffer("entropy_sum", torch.zeros(()), persistent=False)

    @torch.no_grad()
    def forward(self, logits: torch.Tensor, temperature: float) -> torch.Tensor:
        flat = logits.flatten(0, -2)
        if self.config.balance == "sinkhorn":
            targets = sinkhorn(flat / temperature)
        else:
            targets = ((flat - self.centre) / temperature).softmax(dim=-1)
        self.logit_sum += flat.sum(dim=0)
        self.target_sum += targets.sum(dim=0)
        self.entropy_sum -= (targets * targets.clamp(min=1e-12).log()).sum()
        return targets.view_as(logits)

    def after_step(self) -> Scalars:
        """Move the centre, and return the metrics of the step's targets."""
        tallies = (self.logit_sum, self.target_sum, self.entropy_sum)
        if is_distributed():
            for tally in tallies:
                tally.copy_(all_reduce_sum(tally))
        count = self.target_sum.sum().round().clamp(min=1)
        if self.config.balance == "centring":
            self.centre.lerp_(self.logit_sum / count, 1 - self.config.centre_momentum)
        usage = self.target_sum / count
        metrics = {
            "teacher_entropy": self.entropy_sum / count / math.log(len(usage)),
            "prototypes_in_use": (-(usage * usage.clamp(min=1e-12).log()).sum()).exp(),
        }
        for tally in tallies:
            tally.zero_()
        return metrics


class SelfDistillation(Criterion):
    """DINO's head, its EMA copy for the teacher, and the loss between them."""

    def __init__(self, config: DinoConfig, width: int, prototypes: int) -> None:
        super().__init__()
        self.config = config
        widths = (width, *config.hidden, config.bottleneck)
        self.head = DinoHead(widths, prototypes, config.head_batch_norm, config.train_gain)
        self.teacher_head = make_teacher(self.head)
        self.targets = TeacherTargets(config, prototypes)

    def forward(self, student: torch.Tensor, teacher: torch.Tensor | None, clock: Clock) -> torch.Tensor:
        config = self.config
        temperature = clock.ramp(
            config.teacher_temperature_start, config.teacher_temperature, config.teacher_temperature_warmup
        )
        targets = self.targets(self.teacher_head(teacher), temperature)
        return dino_loss(self.head(student), targets, config.student_temperature)

    def frozen(self, clock: Clock) -> Iterable[nn.Parameter]:
        return self.head.last_layer.parameters() if clock.within(self.config.freeze_last_layer) else ()

    def after_step(self, momentum: float) -> Scalars:
        ema_update(self.teacher_head, self.head, momentum)
        return self.targets.after_step()

    def macs(self, views: int) -> float:
        return (3 * views + 2) * head_macs(self.head)


DinoConfigT = TypeVar("DinoConfigT", bound=DinoConfig)


class Dino(JointEmbedding[DinoConfigT]):
    """Predicts an EMA teacher's distribution over prototypes, from the other views."""

    name = "dino"
    version = 1
    is_built_in = True
    config_type = DinoConfig

    @classmethod
    def small_data_settings(cls, images: int, steps: int) -> dict[str, Any]:
        return {
            cls.name: {
                "prototypes": 256 if images < 1000 else 2048 if images < 50_000 else 4096,
                "student_temperature": 0.07,
                "teacher_temperature": 0.02,
                "teacher_temperature_start": 0.02,
                "hidden": (512,),
                "bottleneck": 128,
                "head_batch_norm": True,
                "balance": "sinkhorn",
                "momentum": momentum_for(steps),
                "freeze_last_layer": "1%",
            }
        }

    @classmethod
    def refusal(cls, config: DinoConfigT, backbone: BackboneConfig, views: ViewsConfig) -> str | None:
        has_native_locals = views.local_crops and not views.upsample_local
        if backbone.kind == "vit" and has_native_locals and views.local_size % backbone.patch:
            return f"views.local_size must be a multiple of backbone.patch ({backbone.patch})"
        return None

    def make_criterion(self, width: int, outputs: int | None = None) -> SelfDistillation:
        return SelfDistillation(self.config, width, outputs or self.config.prototypes)

    def momentum_range(self) -> tuple[float, float]:
        return self.config.momentum, self.config.momentum_end

    def couples_batch(self) -> str | None:
        return "Sinkhorn" if self.config.balance == "sinkhorn" else super().couples_batch()

    def collapse_signs(self, metrics: Mapping[str, float]) -> list[str]:
        found = super().collapse_signs(metrics)
        if metrics["teacher_entropy"] > _UNIFORM_ENTROPY:
            found.append(
                "the teacher's output is uniform, so the loss sits at ln K. "
                f"Lower {self.name}.teacher_temperature, or optim.lr"
            )
        if metrics["prototypes_in_use"] < _ONE_PROTOTYPE:
            found.append(
                "the teacher sends every image to one prototype. "
                f"Set {self.name}.balance=sinkhorn, or lower {self.name}.centre_momentum"
            )
        return found
