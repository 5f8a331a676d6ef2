"""Work spread over threads. Decoders release the GIL, and threads need no ``__main__`` guard or fork."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from fewsight.core.messages import progress

T = TypeVar("T")

MOST_THREADS = 8
_ROWS_PER_TASK = 32


def map_rows(
    title: str, work: Callable[[int], T], rows: Sequence[int] | np.ndarray, most_threads: int = MOST_THREADS
) -> Iterator[T]:
    """``work(row)`` for each row, in order, with a progress bar and only a few results held at a time."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = min(cores, most_threads)
    step = max(1, min(_ROWS_PER_TASK, len(rows) // (4 * threads)))

    def task(start: int) -> list[T]:
        return [work(int(row)) for row in rows[start : start + step]]

    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[list[T]]] = deque()
    starts = deque(range(0, len(rows), step))
    try:
        with progress(title, len(rows)) as advance:
            while starts or pending:
                while starts and len(pending) < 2 * threads:
                    pending.append(pool.submit(task, starts.popleft()))
                done = pending.popleft().result()
                advance(len(done))
                yield from done
    finally:
        pool.shutdown(cancel_futures=True)
