"""An ordered map over threads, which holds few results at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")


def map_in_threads(
    work: Callable[[A], B],
    items: Iterable[A],
    threads: int,
    ahead: int,
    initializer: Callable[[], None] | None = None,
) -> Iterator[B]:
    """``Executor.map`` would take every item at once. This takes ``ahead`` beyond the one that it awaits."""
    pool = ThreadPoolExecutor(threads, initializer=initializer)
    pending: deque[Future[B]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    finally:
        pool.shutdown(cancel_futures=True)
