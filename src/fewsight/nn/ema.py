"""A teacher: the moving average of a student."""

import copy
from contextvars import ContextVar
from typing import TypeVar

import torch
from torch import nn

from fewsight.nn.transformer import Block

ModuleT = TypeVar("ModuleT", bound=nn.Module)

step_is_good: ContextVar[torch.Tensor | None] = ContextVar("step_is_good", default=None)
"""Set where the host does not wait to learn whether a step was finite. Teachers move only if it is 1."""


def make_teacher(student: ModuleT) -> ModuleT:
    """A frozen copy without drop path, in float32: in 16 bits a slow average would round to no change."""
    teacher = copy.deepcopy(student).float().requires_grad_(False)
    for module in teacher.modules():
        if isinstance(module, Block):
            module.drop_path = 0.0
    return teacher


@torch.no_grad()
def follow(teacher: nn.Module, student: nn.Module, momentum: float) -> None:
    """teacher ← momentum · teacher + (1 − momentum) · student. Each keeps its own batch statistics."""
    targets = [parameter.float() for parameter in student.parameters()]
    weights: list[torch.Tensor] = list(teacher.parameters())
    if targets and (is_good := step_is_good.get()) is not None:
        moves = torch._foreach_sub(targets, weights)
        torch._foreach_mul_(moves, is_good * (1 - momentum))
        torch._foreach_add_(weights, moves)
    elif targets:
        torch._foreach_lerp_(weights, targets, 1 - momentum)


def quick_momentum(steps: int) -> float:
    """A teacher that averages over about a hundredth of the run; a slower one never leaves its start."""
    return round(min(0.996, max(0.5, 1 - 100 / steps)), 4)
