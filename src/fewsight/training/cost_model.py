"""How fast this machine multiplies matrices."""

import time

import torch

from fewsight.core.devices import has_fast_bf16, synchronise
from fewsight.nn.ops.matmul import linear

_SECONDS = 0.3
# A network reaches about this share of the bare products' speed.
_EFFICIENCY = 0.72


def measured_flops(device: torch.device) -> tuple[float, float]:
    """What a network can do each second: at the precision of training, and in float32."""
    exact = _flops(device, torch.float32)
    return _flops(device, torch.bfloat16) if has_fast_bf16(device) else exact, exact


def _flops(device: torch.device, dtype: torch.dtype) -> float:
    rows = 1024 if device.type == "cpu" else 16_384
    x, weight = (torch.full((count, 384), 0.01, dtype=dtype, device=device) for count in (rows, 1536))
    durations: list[float] = []
    while len(durations) < 3 or sum(durations[1:]) < _SECONDS:
        started = time.perf_counter()
        linear(x, weight)
        synchronise(device)
        durations.append(time.perf_counter() - started)
    return _EFFICIENCY * 2 * x.numel() * len(weight) / sorted(durations)[len(durations) // 2]
