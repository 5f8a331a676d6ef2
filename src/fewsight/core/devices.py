"""Chooses a device, and hides what differs from one kind of device to another."""

import re
from collections.abc import Callable
from typing import TypeVar

import torch

from fewsight.core.distributed import local_rank
from fewsight.core.errors import FewsightError
from fewsight.core.memory import is_device_out_of_memory
from fewsight.core.messages import launch_size, notify

T = TypeVar("T")


def resolve_device(name: str = "auto") -> torch.device:
    """Return the device of this name. ``auto`` takes a CUDA that works, then Apple MPS, then the CPU."""
    name = name.lower()
    if name == "auto":
        name = _best_kind()
    kind, colon, index = name.partition(":")
    if kind not in ("cpu", "cuda", "mps") or (colon and not index.isdecimal()):
        raise FewsightError(f"Unknown device '{name}'. Choose auto, cpu, cuda, cuda:N or mps.")
    if int(index or 0) >= _count(kind):
        raise FewsightError(f"PyTorch finds no device '{name}' on this machine. Use --device cpu or auto.")
    if kind == "cuda":
        if not colon and launch_size() > 1:
            index = str(local_rank() % _count(kind))
            name = f"cuda:{index}"
        fault = _cuda_fault(int(index or 0))
        if fault:
            raise FewsightError(f"The device '{name}' cannot be used. {fault} Or use --device cpu.")
    return torch.device(name)


def _count(kind: str) -> int:
    if kind == "cuda":
        return torch.cuda.device_count()
    return int(kind == "cpu" or torch.backends.mps.is_available())


def _best_kind() -> str:
    if _count("cuda"):
        fault = _cuda_fault(local_rank() % _count("cuda"))
        if not fault:
            return "cuda"
        notify(f"This machine's GPU is not used. {fault}", kind="GPU not used")
    return "mps" if _count("mps") else "cpu"


def _cuda_fault(index: int) -> str | None:
    """Say why PyTorch cannot use a GPU that it counts, and what to do. It counts them without trying them."""
    if not torch.cuda.is_available():
        return (
            f"Its driver does not start CUDA {torch.version.cuda}, which this PyTorch was built for. Update "
            "the driver, or install a PyTorch for the CUDA version that nvidia-smi shows."
        )
    built_for = [int(number) for number in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    try:
        major, minor = torch.cuda.get_device_capability(index)
    except RuntimeError:
        # CUDA will raise this again at its first use, in its own words.
        return None
    if 10 * major + minor < min(built_for, default=0):
        return (
            f"Its compute capability, {major}.{minor}, is older than any that this PyTorch was built for. "
            "Install a PyTorch for an earlier CUDA."
        )
    return None


def on_device_or_cpu(work: Callable[[torch.device], T], device: torch.device, what: str) -> T:
    """Return ``work(device)``, or start it again on the CPU if the device runs out of memory."""
    try:
        return work(device)
    except RuntimeError as error:
        if device.type == "cpu" or not is_device_out_of_memory(error):
            raise
    notify(f"The GPU ran out of memory, so {what} is on the CPU.", kind="work moved from the GPU to the CPU")
    return work(torch.device("cpu"))


def has_fast_bf16(device: torch.device) -> bool:
    """Return whether the hardware multiplies bfloat16 itself. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def has_fast_fp16(device: torch.device) -> bool:
    """Return whether float16 is the quickest type: on Apple's GPUs, and on tensor cores without bfloat16."""
    if device.type == "cuda" and torch.cuda.is_available():
        return not has_fast_bf16(device) and torch.cuda.get_device_capability(device) >= (7, 0)
    return device.type == "mps"


def free_memory(device: torch.device) -> int | None:
    """Return the bytes that a CUDA device can still give to this process, or ``None`` for another kind."""
    if device.type != "cuda" or not torch.cuda.is_initialized():
        return None
    held_in_reserve = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + held_in_reserve


def synchronise(device: torch.device) -> None:
    """Wait for queued work, so that a clock reading means something."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
