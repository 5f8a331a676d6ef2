"""Runs two batches at once on a CPU, each with half of PyTorch's threads.

Threads that share one batch wait for each other after every operation, and for Python between them.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch
from threadpoolctl import ThreadpoolController

from fewsight.core.threads import map_in_threads

A = TypeVar("A")
B = TypeVar("B")

_BATCHES_AT_ONCE = 2


def in_lanes(work: Callable[[A], B], batches: Iterable[A]) -> Iterator[B]:
    """Return ``map(work, batches)``. ``work`` must change nothing shared, and set its own gradient mode."""
    threads = torch.get_num_threads()
    # Elsewhere, OpenMP's limit may hold for the whole process and not for one thread.
    if sys.platform != "linux" or threads % _BATCHES_AT_ONCE:
        return map(work, batches)
    openmp = ThreadpoolController().select(user_api="openmp")

    def limit_threads() -> None:
        # PyTorch sets a new thread's limit at its first call, and its own setter reaches other threads.
        torch.get_num_threads()
        openmp.limit(limits=threads // _BATCHES_AT_ONCE)

    return map_in_threads(work, batches, _BATCHES_AT_ONCE, ahead=_BATCHES_AT_ONCE, initializer=limit_threads)
