"""Work spread over threads. Decoders release the GIL, and threads need no ``__main__`` guard or fork."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import TypeVar

import numpy as np

from fewsight.core.messages import progress
from fewsight.core.threads import core_count, map_in_threads
from fewsight.data.io.workers import is_worker

T = TypeVar("T")

_MOST_THREADS = 8
_ROWS_PER_TASK = 8
_ROWS_PER_REPORT = 32
_SECONDS_TO_WARM_UP = 0.05
_SECONDS_WORTH_A_THREAD = 0.001


def map_rows(
    title: str | None, work: Callable[[int], T], rows: Sequence[int] | np.ndarray, threaded: bool = True
) -> Iterator[T]:
    """Yield ``work(row)`` for each row, in order, holding few results at once. A title shows progress.

    Threads start once the rows prove slow. On tiny images they lose more to the GIL than they gain.
    """
    threaded = threaded and not is_worker()
    with progress(title, len(rows)) if title else nullcontext(lambda _: None) as advance:
        started = time.perf_counter()
        for done, row in enumerate(rows):
            is_slow = time.perf_counter() - started > _SECONDS_TO_WARM_UP + done * _SECONDS_WORTH_A_THREAD
            if threaded and is_slow:
                advance(done % _ROWS_PER_REPORT)
                for results in _in_threads(work, rows[done:]):
                    yield from results
                    advance(len(results))
                return
            yield work(int(row))
            if (done + 1) % _ROWS_PER_REPORT == 0:
                advance(_ROWS_PER_REPORT)


def _in_threads(work: Callable[[int], T], rows: Sequence[int] | np.ndarray) -> Iterator[list[T]]:
    threads = min(core_count(), _MOST_THREADS)
    step = max(1, min(_ROWS_PER_TASK, len(rows) // (4 * threads)))

    def task(start: int) -> list[T]:
        return [work(int(row)) for row in rows[start : start + step]]

    return map_in_threads(task, range(0, len(rows), step), threads, ahead=2 * threads)
