"""Making batches ahead of their use, in the worker processes of PyTorch's ``DataLoader``."""

import multiprocessing
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.threads import core_count, ignoring_warnings, read_ahead

_MOST_WORKERS = 16
_BATCHES_AHEAD = 2
"""For each worker."""
_SHARE_OF_SHARED_MEMORY = 0.5


def in_workers(
    make: Callable[[np.ndarray], np.ndarray], batches: Iterable[np.ndarray], batch_bytes: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the rows of each batch with ``make(rows)``, in order. Each batch is made once, by one worker.

    Workers are forked, so that they share the index of the images and need no ``__main__`` guard. That is
    safe only on Linux. Elsewhere, and where shared memory is short, a thread makes the next batch.
    """
    workers = 0
    if sys.platform == "linux" and not multiprocessing.current_process().daemon:
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        shared_bytes = _SHARE_OF_SHARED_MEMORY * shutil.disk_usage("/dev/shm").free / neighbours
        affordable = int(shared_bytes / (_BATCHES_AHEAD * batch_bytes))
        workers = min(_MOST_WORKERS, max(1, core_count() // neighbours), affordable)
    if sys.platform == "linux" and workers:
        return _from_loader(make, batches, workers, multiprocessing.get_context("fork"))
    return read_ahead((rows, make(rows)) for rows in batches)


def _from_loader(
    make: Callable[[np.ndarray], np.ndarray], batches: Iterable[np.ndarray], workers: int, context: Any
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    import torch
    from torch.utils.data import DataLoader

    source: Any = _Batches(make)
    loader = DataLoader(
        source,
        batch_size=None,
        sampler=batches,
        num_workers=workers,
        prefetch_factor=_BATCHES_AHEAD,
        worker_init_fn=_start_worker,
        multiprocessing_context=context,
        # It would otherwise draw the workers' seeds from the caller's generator.
        generator=torch.Generator(),
    )
    # Python warns of a fork beside threads. Ours only print, which no worker does.
    with ignoring_warnings(DeprecationWarning, ".*multi-threaded"):
        made = iter(loader)
    for batch in made:
        if isinstance(batch, FewsightError):
            raise batch
        rows, pixels = batch
        yield rows.numpy(), pixels.numpy()


@dataclass(frozen=True)
class _Batches:
    """A map-style data set whose keys are the rows of whole batches."""

    make: Callable[[np.ndarray], np.ndarray]

    def __getitem__(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray] | FewsightError:
        try:
            return rows, self.make(rows)
        except FewsightError as error:
            return error  # If it were raised, PyTorch would put a traceback in its message.


def _start_worker(_: int) -> None:
    # At Ctrl-C the training finishes its step, for which it needs the batch.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # If the command is killed while a batch is on its way, multiprocessing would print a traceback here.
    sys.excepthook = lambda *_: None
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """End as soon as the command is killed, as a worker shares its locks and would keep a repeat out."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def is_worker() -> bool:
    """Tell whether this process is a worker of a ``DataLoader``, which has one core to itself."""
    loading = sys.modules.get("torch.utils.data")
    return loading is not None and loading.get_worker_info() is not None
