"""The processes that ``torchrun`` or Slurm started for one command.

The first leads: it alone decides, scores, prints and writes. The others wait for its word, and join in each
step. So whatever goes wrong between steps leaves them in step with it.
"""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from fewsight.core.errors import FewsightError
from fewsight.core.messages import team_rank, team_size

# Followers wait for as long as the leader takes to read and score.
_PATIENCE = timedelta(days=7)


@dataclass
class _State:
    is_assembled: bool = False
    is_out_of_step: bool = False


_state = _State()


def rank() -> int:
    return distributed.get_rank() if size() > 1 else 0


def size() -> int:
    """1 outside :func:`assembled`."""
    return distributed.get_world_size() if _state.is_assembled else 1


def is_out_of_step() -> bool:
    return _state.is_out_of_step


@contextmanager
def in_step() -> Iterator[None]:
    """For work that all do together. After an error the others are still in it, and can be told nothing."""
    try:
        yield
    except BaseException:
        _state.is_out_of_step = size() > 1
        raise


@contextmanager
def assembled(device: torch.device) -> Iterator[bool]:
    """Join the other processes, if there are any. Yields whether this is the outermost such block.

    Where the caller has a process group of its own, each process works alone.
    """
    if team_size() == 1 or distributed.is_initialized():
        yield False
        return
    if device.type == "mps":
        raise FewsightError("Several processes cannot share an Apple GPU. Use one process, or --device cpu.")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    has_nccl = device.type == "cuda" and distributed.is_nccl_available()
    distributed.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo", timeout=_PATIENCE)
    # Ctrl-C reaches every process, and the leader needs the others to finish its step.
    previous = signal.signal(signal.SIGINT, signal.SIG_IGN) if team_rank() else None
    _state.is_assembled = True
    try:
        yield True
    finally:
        _state.is_assembled = _state.is_out_of_step = False
        distributed.destroy_process_group()
        if previous is not None:
            signal.signal(signal.SIGINT, previous)


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0")) if team_size() > 1 else 0


def tell(*message: Any) -> None:
    """From the leader to the others. In any other process it does nothing."""
    if size() > 1 and rank() == 0 and not is_out_of_step():
        distributed.broadcast_object_list([message], device=torch.device("cpu"))


def listen() -> tuple[Any, ...]:
    box: list[Any] = [None]
    distributed.broadcast_object_list(box, device=torch.device("cpu"))
    return box[0]


def collected(part: Any) -> list[Any]:
    """Every process's ``part``, in order."""
    parts = [part] * size()
    if size() > 1:
        distributed.all_gather_object(parts, part)
    return parts


def own_rows(count: int) -> slice:
    return slice(count * rank() // size(), count * (rank() + 1) // size())
