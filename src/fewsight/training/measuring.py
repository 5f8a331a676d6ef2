"""Counts the FLOPs of a real step, and watches its memory."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from fewsight.training.pacing import trial_timeline
from fewsight.training.step import Trainer

_SECONDS_BETWEEN_SAMPLES = 0.01
# The choice of kernel holds for the whole process, so counts that overlapped would not restore it.
_attention_kernel_lock = threading.Lock()


def counted_flops(trainer: Trainer) -> float:
    """Return PyTorch's count for each image of a step. Attention is plain, as it misses the fused kernel."""
    batch = trainer.feed.batch(trainer.method, 0)
    with _attention_kernel_lock, sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        trainer.backward(batch, trial_timeline(trainer).at(0))
    return counter.get_total_flops() / len(batch)


@contextmanager
def peak_memory(device: torch.device) -> Iterator[Callable[[], int]]:
    """Yield a function that gives the most bytes held so far: by tensors on CUDA, or else by the process."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        yield lambda: torch.cuda.max_memory_allocated(device)
        return
    process = psutil.Process()
    finished = threading.Event()
    peak = process.memory_info().rss

    def watch() -> None:
        nonlocal peak
        while not finished.wait(_SECONDS_BETWEEN_SAMPLES):
            peak = max(peak, process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield lambda: peak
    finally:
        finished.set()
