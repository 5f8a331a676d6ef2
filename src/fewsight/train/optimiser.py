"""The optimiser, with its learning-rate and weight-decay schedules and clipping."""

import math
from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveFloat
from torch import nn

from fewsight.core.config import Config
from fewsight.core.timeline import Clock, Span

_REFERENCE_BATCH = 256
_Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimConfig(Config):
    """The defaults are DINO's."""

    name: Literal["adamw", "sgd", "lars"] = "adamw"
    batch_size: int = Field(256, ge=2)
    accumulate: int = Field(0, ge=0)
    """The pieces that a batch goes through the network in; 0 chooses, where the gradient stays exact."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    lr: PositiveFloat = 5e-4
    lr_scaling: Literal["linear", "sqrt", "none"] = "linear"
    """How the peak rate follows batch_size / 256."""
    lr_start: float = Field(0.0, ge=0)
    lr_end: float = Field(1e-6, ge=0)
    bias_lr_scale: PositiveFloat = 1.0
    """A factor on the rate of biases and norms."""
    warmup: Span = "10epochs"
    schedule: Literal["cosine", "wsd"] = "cosine"
    decay: Span = "10%"
    """For ``wsd``: the closing stretch over which every schedule moves to its end value."""
    weight_decay: float = Field(0.04, ge=0)
    weight_decay_end: float | None = Field(None, ge=0)
    betas: tuple[_Beta, _Beta] = (0.9, 0.999)
    """The first is also the momentum of SGD and LARS."""
    clip: float = Field(3.0, ge=0)
    """The largest gradient norm; 0 does not clip."""
    clip_kind: Literal["tensor", "global"] = "tensor"
    replanned: tuple[tuple[int, int], ...] = ()
    """Written by a run with a time budget, so that it can be repeated exactly."""

    @property
    def peak_lr(self) -> float:
        ratio = self.batch_size / _REFERENCE_BATCH
        return self.lr * {"linear": ratio, "sqrt": math.sqrt(ratio), "none": 1.0}[self.lr_scaling]

    def lr_at(self, clock: Clock) -> float:
        warmup = clock.timeline.length(self.warmup)
        if clock.position < warmup:
            return self.lr_start + (self.peak_lr - self.lr_start) * clock.position / warmup
        return clock.anneal(self.peak_lr, min(self.lr_end, self.peak_lr), after=warmup)

    def weight_decay_at(self, clock: Clock) -> float:
        end = self.weight_decay if self.weight_decay_end is None else self.weight_decay_end
        return clock.anneal(self.weight_decay, end)


def build_optimiser(config: OptimConfig, model: nn.Module) -> torch.optim.Optimizer:
    """Two groups: matrices, and the biases and norms that get no decay."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": [p for p in trained if p.ndim > 1]}, {"params": [p for p in trained if p.ndim <= 1]}]
    if config.name == "adamw":
        return torch.optim.AdamW(groups, betas=config.betas, fused=True)
    if config.name == "sgd":
        return torch.optim.SGD(groups, momentum=config.betas[0])
    from timm.optim import Lars

    # The trust ratio applies to matrices even at zero decay, and never to biases and norms.
    return Lars([groups[0] | {"always_adapt": True}, groups[1]], momentum=config.betas[0], trust_coeff=0.001)


def apply_schedules(optimiser: torch.optim.Optimizer, config: OptimConfig, clock: Clock) -> dict[str, float]:
    rates = {"lr": config.lr_at(clock), "weight_decay": config.weight_decay_at(clock)}
    matrices, vectors = optimiser.param_groups
    matrices.update(rates)
    vectors.update(lr=rates["lr"] * config.bias_lr_scale, weight_decay=0.0)
    return rates


def clip_gradients(gradients: list[torch.Tensor], config: OptimConfig) -> torch.Tensor:
    """Clip in place, and return the norm of the whole gradient before clipping."""
    norms = torch.stack(torch._foreach_norm(gradients))
    total = norms.norm()
    if config.clip:
        measured = norms if config.clip_kind == "tensor" else total.expand_as(norms)
        torch._foreach_mul_(gradients, (config.clip / (measured + 1e-6)).clamp(max=1).unbind())
    return total
