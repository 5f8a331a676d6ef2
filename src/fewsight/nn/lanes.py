"""Two batches at once on a CPU, each with half of PyTorch's threads.

Threads that share one batch wait for each other after every operation, and for Python between them.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch
from threadpoolctl import ThreadpoolController

A = TypeVar("A")
B = TypeVar("B")

_LANES = 2


def in_lanes(work: Callable[[A], B], batches: Iterable[A]) -> Iterator[B]:
    """``map(work, batches)``, for ``work`` that changes nothing shared and sets its own gradient mode."""
    threads = torch.get_num_threads()
    # Elsewhere, OpenMP's limit may hold for the whole process and not for one thread.
    if sys.platform != "linux" or threads % _LANES:
        yield from map(work, batches)
        return
    openmp = ThreadpoolController().select(user_api="openmp")

    def narrow() -> None:
        # PyTorch sets a new thread's limit at its first call, and its own setter reaches other threads.
        torch.get_num_threads()
        openmp.limit(limits=threads // _LANES)

    lanes = ThreadPoolExecutor(_LANES, initializer=narrow)
    pending: deque[Future[B]] = deque()
    try:
        for batch in batches:
            pending.append(lanes.submit(work, batch))
            if len(pending) > _LANES:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    finally:
        lanes.shutdown(cancel_futures=True)
