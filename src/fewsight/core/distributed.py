"""Joins the processes that ``torchrun`` or Slurm started for one command into a process group.

The first, rank 0, leads: it alone decides, scores, prints and writes. The others follow it in each step.
"""

import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from fewsight.core.errors import FewsightError
from fewsight.core.messages import launch_rank, launch_size, notify
from fewsight.core.slurm import ALONE

T = TypeVar("T")

# Followers wait for as long as the leader takes to read and score.
_TIMEOUT = timedelta(days=7)
# Within a step they wait only for the slowest to compile. NCCL may not notice that a process has died.
_TIMEOUT_WITHIN_A_STEP = timedelta(minutes=30)


@dataclass
class _GroupState:
    is_joined: bool = False
    is_out_of_step: bool = False
    nccl_group: Any = None


_state = _GroupState()


def rank() -> int:
    """Return this process's place in the group, which is 0 for the leader."""
    return dist.get_rank() if size() > 1 else 0


def size() -> int:
    """Return the number of processes, which is 1 outside :func:`process_group`."""
    return dist.get_world_size() if _state.is_joined else 1


def is_out_of_step() -> bool:
    """Return whether an error has left the other processes inside :func:`collective_work`."""
    return _state.is_out_of_step


@contextmanager
def collective_work() -> Iterator[None]:
    """Mark work that all do together. After an error the others are still in it, and can be told nothing."""
    try:
        yield
    except BaseException:
        _state.is_out_of_step = size() > 1
        raise


@contextmanager
def process_group(device: torch.device) -> Iterator[bool]:
    """Join the other processes, if there are any. Yields whether this is the outermost such block.

    Where the caller has a process group of its own, each process works alone.
    """
    if launch_size() == 1 or dist.is_initialized():
        yield False
        return
    if device.type == "mps":
        raise FewsightError("Several processes cannot share an Apple GPU. Use one process, or --device cpu.")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # PyTorch imports this later anyway, and its default arguments would then keep the group alive. The
    # group's threads would outlive the interpreter, which now and then aborts the process as it exits.
    import_module("torch.distributed.nn.functional")
    dist.init_process_group("gloo", timeout=_TIMEOUT)
    # Ctrl-C reaches every process, and the leader needs the others to finish its step.
    ignores_ctrl_c = launch_rank() > 0 and threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGINT, signal.SIG_IGN) if ignores_ctrl_c else None
    _state.is_joined = True
    try:
        _check_same_command()
        _state.nccl_group = _nccl_group(device)
        yield True
    finally:
        _state.is_joined = _state.is_out_of_step = False
        _state.nccl_group = None
        dist.destroy_process_group()
        if previous is not None:
            signal.signal(signal.SIGINT, previous)


def _check_same_command() -> None:
    """Refuse tasks of one Slurm step that were each meant to do a command of their own."""
    if "SLURM_STEP_ID" in os.environ and Path(sys.argv[0]).name in ("fewsight", "__main__.py"):
        commands = all_gather_objects((Path.cwd(), sys.argv[1:]))
        if any(command != commands[0] for command in commands):
            raise FewsightError(f"The tasks of this Slurm step have different commands or folders. {ALONE}")


def _nccl_group(device: torch.device) -> Any:
    """Return an NCCL group if every process has a GPU to itself, as NCCL demands, and otherwise ``None``."""
    # Slurm may show each process a different GPU as cuda:0, so an index does not tell them apart.
    own = None
    if device.type == "cuda" and dist.is_nccl_available():
        own = (socket.gethostname(), str(torch.cuda.get_device_properties(device).uuid))
    gpus = all_gather_objects(own)
    if None in gpus:
        return None
    if len(set(gpus)) < len(gpus):
        notify(
            "Some processes share a GPU, so their gradients go through the host, which is slow. "
            "Start one process for each GPU.",
            kind="processes share a GPU",
        )
        return None
    return dist.new_group(backend="nccl", timeout=_TIMEOUT_WITHIN_A_STEP)


def group_for(device: torch.device) -> Any:
    """Return the process group that sums tensors on this device. ``None`` is the default one, of gloo."""
    return _state.nccl_group if device.type == "cuda" else None


def local_rank() -> int:
    """Return this process's place among those on its machine."""
    return int(os.environ.get("LOCAL_RANK", "0")) if launch_size() > 1 else 0


def all_gather_objects(part: Any) -> list[Any]:
    """Return every process's ``part``, in order."""
    parts = [part] * size()
    if size() > 1:
        dist.all_gather_object(parts, part)
    return parts


def own_rows(count: int) -> slice:
    """Return this process's shard of ``count`` rows."""
    return slice(count * rank() // size(), count * (rank() + 1) // size())


def lead_or_follow(
    device: torch.device,
    lead: Callable[[], T],
    follow: Callable[[Iterator[tuple[Any, ...]]], None],
    for_followers: Callable[[T], T] = lambda result: result,
) -> T:
    """Call ``lead`` in the first process, and return its result, or raise its error, in all of them.

    The others call ``follow`` with what :func:`tell_followers` is given, until ``lead`` has ended.
    """
    with process_group(device) as is_outermost:
        if not is_outermost:
            return lead()
        if rank():
            ending: list[Any] = []
            follow(_messages(ending))
            if ending[0] == "failed":
                raise ending[1]
            return ending[1]
        try:
            result = lead()
        except (FewsightError, KeyboardInterrupt) as error:
            tell_followers("failed", error)
            raise
        tell_followers("finished", for_followers(result))
        return result


def tell_followers(*message: Any) -> None:
    """Send a message from the leader to its followers. In any other process, do nothing."""
    if size() > 1 and rank() == 0 and not _state.is_out_of_step:
        dist.broadcast_object_list([message], device=torch.device("cpu"))


def _messages(ending: list[Any]) -> Iterator[tuple[Any, ...]]:
    """Yield the leader's messages but for its last, which goes into ``ending``."""
    while not ending:
        received: list[Any] = [None]
        dist.broadcast_object_list(received, device=torch.device("cpu"))
        if received[0][0] in ("finished", "failed"):
            ending += received[0]
        else:
            yield received[0]


def send_to(other: int, part: Any) -> None:
    """Send something to the process of this rank, which must call :func:`receive_from`."""
    dist.send_object_list([part], other, device=torch.device("cpu"))


def receive_from(other: int) -> Any:
    """Wait for what the process of this rank sends."""
    received: list[Any] = [None]
    dist.recv_object_list(received, other, device=torch.device("cpu"))
    return received[0]
