"""Keeps an EMA teacher: the exponential moving average of a student's weights."""

import copy
from typing import TypeVar

import torch
from torch import nn

from fewsight.nn.transformer import Block

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def make_teacher(student: ModuleT) -> ModuleT:
    """Return a frozen copy without drop path. It is float32, as in 16 bits a slow average would not move."""
    teacher = copy.deepcopy(student).float().requires_grad_(False)
    for module in teacher.modules():
        if isinstance(module, Block):
            module.drop_path = 0.0
    return teacher


@torch.no_grad()
def ema_update(teacher: nn.Module, student: nn.Module, momentum: float) -> None:
    """Set teacher ← momentum · teacher + (1 − momentum) · student. Each keeps its own batch statistics."""
    targets = [parameter.float() for parameter in student.parameters()]
    weights: list[torch.Tensor] = list(teacher.parameters())
    if targets:
        torch._foreach_lerp_(weights, targets, 1 - momentum)


def momentum_for(steps: int) -> float:
    """Return a momentum that averages about a hundredth of a run. A slower teacher never leaves its start."""
    return round(min(0.996, max(0.5, 1 - 100 / steps)), 4)
