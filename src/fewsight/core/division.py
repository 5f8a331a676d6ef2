"""Dividing a command's slow work among the processes that ``torchrun`` or Slurm started.

The leader runs the command as if it were alone. Where it calls :func:`divided`, each follower does a share
and sends the result. Alone, a process does not import PyTorch for any of this.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from itertools import pairwise
from typing import Any, TypeAlias, TypeVar

from fewsight.core.errors import FewsightError
from fewsight.core.memory import memory_faults_explained
from fewsight.core.messages import launch_size

T = TypeVar("T")

Work: TypeAlias = Callable[[Any], Sequence[Any]]
"""Does a task, and returns its result in pieces that are small enough to send."""

_processes: ContextVar[int] = ContextVar("processes", default=1)


def with_followers(
    device: str,
    lead: Callable[[], T],
    set_up: Callable[[], Mapping[str, Work]],
    for_followers: Callable[[T], T] = lambda result: result,
) -> T:
    """Call ``lead`` in the first process, and return its result in all of them.

    Args:
        set_up: Gives a follower each kind of work by its name, once the leader calls :func:`call_followers`.
        for_followers: Takes out of the result what is too large to send.
    """
    if launch_size() == 1:
        return lead()
    from fewsight.core import distributed
    from fewsight.core.devices import resolve_device

    def lead_all() -> T:
        token = _processes.set(distributed.size())
        try:
            return lead()
        finally:
            _processes.reset(token)

    def follow(messages: Iterator[tuple[Any, ...]]) -> None:
        works = cache(set_up)
        for message in messages:
            if message == ("set up",):
                # The leader meets the same fault, or hears of it with the first task.
                with suppress(FewsightError):
                    works()
                continue
            task = distributed.receive_from(0)
            try:
                with memory_faults_explained():
                    pieces = works()[message[1]](task)
            except FewsightError as error:
                pieces = [error]
            for piece in [*pieces, None]:
                distributed.send_to(0, piece)

    return distributed.lead_or_follow(resolve_device(device), lead_all, follow, for_followers)


def process_count() -> int:
    """Return how many processes :func:`divided` has, which is 1 outside :func:`with_followers`."""
    return _processes.get()


def call_followers() -> None:
    """Have the followers read the data beside the leader, now that the command is known to go on."""
    if process_count() > 1:
        from fewsight.core import distributed

        distributed.tell_followers("set up")


def shares_of(rows: range, multiple: int = 1) -> list[range]:
    """Cut ``rows`` into a stretch for each process, at multiples of so many rows."""
    units = -(-len(rows) // multiple)
    bounds = [multiple * (units * rank // process_count()) for rank in range(process_count() + 1)]
    return [rows[start:stop] for start, stop in pairwise(bounds)]


def divided(name: str, work: Work, tasks: Sequence[Any]) -> Iterator[Any]:
    """Give each process its task, and yield all the pieces in order. The caller must take them all."""
    from fewsight.core import distributed

    with distributed.collective_work():
        distributed.tell_followers("work", name)
        for rank, task in enumerate(tasks[1:], 1):
            distributed.send_to(rank, task)
        yield from work(tasks[0])
        faults = []
        for rank in range(1, len(tasks)):
            while (piece := distributed.receive_from(rank)) is not None:
                if isinstance(piece, FewsightError):
                    faults.append(piece)
                elif not faults:
                    yield piece
    if faults:
        raise faults[0]
