"""Working with threads: how many to use, an ordered map, and safe changes to process-wide state."""

import contextvars
import os
import re
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

A = TypeVar("A")
B = TypeVar("B")

_thread_limits_lock = threading.RLock()


def map_in_threads(
    work: Callable[[A], B],
    items: Iterable[A],
    threads: int,
    ahead: int,
    initializer: Callable[[], None] | None = None,
) -> Iterator[B]:
    """Map in order, taking only ``ahead`` items beyond the awaited one. ``Executor.map`` takes them all."""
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


def read_ahead(items: Iterator[A]) -> Iterator[A]:
    """Yield ``items``, none of which is ``None``, while another thread makes the next one."""
    context = contextvars.copy_context()

    def make_next() -> A | None:
        return context.run(lambda: next(items, None))

    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(make_next)
        while (item := coming.result()) is not None:
            coming = pool.submit(make_next)
            yield item


@contextmanager
def ignoring_warnings(
    category: type[Warning] = Warning, message: str = "", module: str = ""
) -> Iterator[None]:
    """Ignore some warnings within a block. The arguments are those of ``warnings.filterwarnings``.

    ``warnings.catch_warnings`` puts back the whole list of filters, so two threads that overlap leave one's
    filter in it for good. This takes out only the filter that it put in.
    """
    entry = ("ignore", re.compile(message, re.IGNORECASE), category, re.compile(module), 0)
    filters: Any = warnings.filters
    filters.insert(0, entry)
    try:
        yield
    finally:
        # The caller's program may have reset its filters meanwhile.
        with suppress(ValueError):
            filters.remove(entry)


@cache
def loaded_libraries(user_api: str) -> ThreadpoolController:
    """Return the libraries of ``blas`` or ``openmp`` as at the first call, as finding them is slow."""
    return ThreadpoolController().select(user_api=user_api)


@contextmanager
def limited_threads(count: int, libraries: ThreadpoolController | None = None) -> Iterator[None]:
    """Limit the threads of some ``libraries`` within a block, or else those of BLAS and OpenMP.

    BLAS has one limit for the whole process, so such blocks take turns. If they overlapped, the last to end
    would put back the other's limit.
    """
    with _thread_limits_lock, (libraries or ThreadpoolController()).limit(limits=count):
        yield


def core_count() -> int:
    """Count the cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def worker_count() -> int:
    """Return :func:`core_count`, or ``OMP_NUM_THREADS`` if that is fewer."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(core_count(), int(limit)) if limit.isdecimal() and int(limit) else core_count()
