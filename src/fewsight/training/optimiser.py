"""The optimiser, with its learning-rate and weight-decay schedules and clipping."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveFloat
from torch import nn

from fewsight.core.config import Config
from fewsight.core.timeline import Clock, Span
from fewsight.training.muon import Muon

_REFERENCE_BATCH = 256
_Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimConfig(Config):
    """The defaults are DINO's."""

    name: Literal["adamw", "sgd", "lars", "muon"] = "adamw"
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
    muon_lr_scale: PositiveFloat = 3.3
    """For ``muon``: a factor on the rate of the matrices that get its update."""
    backbone_lr_scale: PositiveFloat = 1.0
    """A factor on the rate of the backbone's last block; heads get the full rate."""
    layer_decay: float = Field(1.0, gt=0, le=1)
    """A further factor for each block nearer the input."""
    input_lr_scale: PositiveFloat | None = None
    """The factor for the first layer alone, which must learn quickly where it was widened to new bands."""
    train_blocks: int = Field(0, ge=0)
    """Train only this many of the backbone's last blocks; 0 trains all of it."""
    freeze_backbone: Span = "0%"
    """The opening stretch in which only the heads learn."""
    warmup: Span = "10epochs"
    schedule: Literal["cosine", "wsd"] = "cosine"
    decay: Span = "10%"
    """For ``wsd``: the closing stretch over which every schedule moves to its end value."""
    weight_decay: float = Field(0.04, ge=0)
    weight_decay_end: float | None = Field(None, ge=0)
    betas: tuple[_Beta, _Beta] = (0.9, 0.999)
    """The first is also the momentum of SGD, LARS and Muon."""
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


def build_optimiser(
    config: OptimConfig, model: nn.Module, layers: Sequence[Sequence[nn.Parameter]] = ()
) -> torch.optim.Optimizer:
    """Return the optimiser, with a parameter group for each rate. Biases and norms get no weight decay.

    ``layers`` are the backbone's parameters, from the input upwards.
    """
    scales = {
        parameter: config.backbone_lr_scale * config.layer_decay**height
        for height, layer in enumerate(reversed(layers))
        for parameter in layer
    }
    if config.input_lr_scale is not None:
        scales |= {parameter: config.input_lr_scale for parameter in layers[0] if parameter.ndim == 4}
    inner = set()
    if config.name == "muon":
        inner = {parameter for layer in layers[1:] for parameter in layer if _is_wide_matrix(parameter)}
    scales |= {parameter: scales[parameter] * config.muon_lr_scale for parameter in inner}
    members: dict[tuple[float, bool, bool], list[nn.Parameter]] = {}
    for parameter in model.parameters():
        if not parameter.requires_grad:
            continue
        is_matrix = parameter.ndim > 1
        scale = scales.get(parameter, 1.0) * (1.0 if is_matrix else config.bias_lr_scale)
        members.setdefault((scale, is_matrix, parameter in inner), []).append(parameter)
    groups: list[dict[str, Any]] = [
        {"params": group, "scale": scale, "is_matrix": is_matrix, "is_inner": is_inner}
        for (scale, is_matrix, is_inner), group in members.items()
    ]
    if config.name == "muon":
        return Muon(groups, config.betas, torch.bfloat16 if config.precision == "bf16" else torch.float32)
    if config.name == "adamw":
        return torch.optim.AdamW(groups, betas=config.betas, fused=True)
    if config.name == "sgd":
        return torch.optim.SGD(groups, momentum=config.betas[0])
    from timm.optim import Lars

    # The trust ratio applies to matrices even at zero decay, and never to biases and norms.
    adapting = [group | {"always_adapt": group["is_matrix"]} for group in groups]
    return Lars(adapting, momentum=config.betas[0], trust_coeff=0.001)


def _is_wide_matrix(parameter: nn.Parameter) -> bool:
    """Tell whether it is a matrix in Muon's sense, which depthwise filters and lone tokens are not."""
    return parameter.ndim in (2, 4) and min(parameter.shape[:2]) > 1


def apply_schedules(optimiser: torch.optim.Optimizer, config: OptimConfig, clock: Clock) -> dict[str, float]:
    """Set the learning rate and weight decay of this step, and return them for the log."""
    rates = {"lr": config.lr_at(clock), "weight_decay": config.weight_decay_at(clock)}
    for group in optimiser.param_groups:
        group.update(lr=rates["lr"] * group["scale"], weight_decay=rates["weight_decay"] * group["is_matrix"])
    return rates


def clip_gradients(gradients: list[torch.Tensor], config: OptimConfig) -> torch.Tensor:
    """Clip in place, and return the norm of the whole gradient before clipping."""
    norms = torch.stack(torch._foreach_norm(gradients))
    total = norms.norm()
    if config.clip:
        measured = norms if config.clip_kind == "tensor" else total.expand_as(norms)
        torch._foreach_mul_(gradients, (config.clip / (measured + 1e-6)).clamp(max=1).unbind())
    return total
