"""Muon: momentum, made nearly orthogonal, for the backbone's inner matrices; AdamW for all else.

timm's Muon always multiplies in bfloat16, which a CPU without it emulates very slowly, and PyTorch's takes
no convolutions.
"""

from typing import Any

import torch

# Five-fold growth of small singular values in each iteration, at the price of settling only near 1.
_QUINTIC = (3.4445, -4.775, 2.0315)
_ITERATIONS = 4


def orthogonalised(matrix: torch.Tensor) -> torch.Tensor:
    """Return ``matrix`` with the same singular vectors, and all but its tiny singular values near 1."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if is_tall else matrix
    x = x / (x.norm() + 1e-7)
    a, b, c = _QUINTIC
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if is_tall else x


class Muon(torch.optim.AdamW):
    """AdamW, but for the parameter groups that are marked ``is_inner``, which get Muon's update."""

    def __init__(self, groups: list[dict[str, Any]], betas: tuple[float, float], dtype: torch.dtype) -> None:
        super().__init__(groups, betas=betas, fused=True)
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            if not group["is_inner"]:
                continue
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, weight.grad, group)
                    # AdamW passes over a weight that has no gradient.
                    weight.grad = None
        return super().step(closure)

    def _update(self, weight: torch.Tensor, gradient: torch.Tensor, group: dict[str, Any]) -> None:
        state = self.state[weight]
        if "momentum" not in state:
            state["momentum"] = torch.zeros_like(weight)
        beta = group["betas"][0]
        nesterov = gradient.lerp(state["momentum"].lerp_(gradient, 1 - beta), beta)
        # With the input channels last, a filter is already one row in memory.
        filters = nesterov.movedim(1, -1)
        update = orthogonalised(filters.flatten(1).to(self.dtype)).reshape(filters.shape).movedim(-1, 1)
        tallness = max(1.0, len(weight) / weight[0].numel()) ** 0.5
        weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=group["lr"] * tallness)
