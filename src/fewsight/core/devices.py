"""Choosing a device, and seeding PyTorch without touching the caller's random state."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fewsight.core.errors import FewsightError
from fewsight.core.messages import team_size
from fewsight.core.seeds import derive_seed
from fewsight.core.team import local_rank


def resolve_device(name: str = "auto") -> torch.device:
    """``auto`` takes CUDA, then Apple MPS, then the CPU."""
    present = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if name == "auto":
        name = next(kind for kind, count in present.items() if count)
    if name == "cuda" and team_size() > 1:
        name = f"cuda:{local_rank() if present['cuda'] > 1 else 0}"
    kind, colon, index = name.lower().partition(":")
    if kind not in present or (colon and not index.isdecimal()):
        raise FewsightError(f"Unknown device '{name}'. Choose auto, cpu, cuda, cuda:N or mps.")
    if int(index or 0) >= present[kind]:
        raise FewsightError(f"PyTorch finds no device '{name}' on this machine. Use --device cpu or auto.")
    return torch.device(name.lower())


def has_fast_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies bfloat16 itself. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def synchronise(device: torch.device) -> None:
    """Wait for queued work, so that a clock reading means something."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


@contextmanager
def seeded(seed: int, *purpose: str | int) -> Iterator[None]:
    """Seed PyTorch's CPU generator for a block, and put it back afterwards.

    Every random draw of ours is made on the CPU, so a seed gives the same draws on any device.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, *purpose))
        yield
