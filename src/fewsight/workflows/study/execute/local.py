"""Runs cells in worker processes on this machine. A worker that dies costs only its own cell.

The pool is written by hand because a worker must save its checkpoint and end when the study is stopped or
killed. loky can only kill a busy worker, and leaves it running if the parent dies. A spawned
``ProcessPoolExecutor`` imports the caller's script again, which fails without a ``__main__`` guard.

A worker reads a cell's key from its stdin and answers on its stdout. It stops when its stdin closes.
"""

import _thread
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

from fewsight.core.errors import FewsightError, MachineFault
from fewsight.core.files import disk_faults_explained

_SECONDS_TO_SAVE = 60


class _Outcome(NamedTuple):
    key: str
    death: str = ""
    """How the worker died, if it did."""
    fault: str = ""
    """A fault of the machine, such as a full disk, which ends the whole study."""


def run_in_workers(
    keys: Sequence[str],
    commands: Sequence[Sequence[str]],
    environment: Mapping[str, str],
    ended: Callable[[str, str], None],
) -> None:
    """Share the keys among one worker for each of ``commands``, which must call :func:`serve`.

    ``ended`` is called with each key and, if its worker died, with how.
    """
    waiting = SimpleQueue[str]()
    outcomes = SimpleQueue[_Outcome]()
    stopping = threading.Event()
    workers: list[subprocess.Popen[str]] = []
    for key in keys:
        waiting.put(key)

    def feed(command: Sequence[str]) -> None:
        worker = None
        with suppress(Empty):
            while not stopping.is_set():
                key = waiting.get_nowait()
                try:
                    if worker is None:
                        worker = _start(command, environment)
                        workers.append(worker)
                    outcome = _ask(worker, key)
                except OSError as error:
                    outcome = _Outcome(key, death=f"its process could not be started or reached ({error})")
                if outcome.death:
                    worker = None
                outcomes.put(outcome)

    with ThreadPoolExecutor(len(commands)) as pool:
        try:
            for command in commands:
                pool.submit(feed, command)
            for _ in keys:
                outcome = _next_of(outcomes)
                if outcome.fault:
                    raise MachineFault(outcome.fault)
                ended(outcome.key, outcome.death)
        finally:
            stopping.set()
            _stop(workers)


def _start(command: Sequence[str], environment: Mapping[str, str]) -> "subprocess.Popen[str]":
    # The worker gets a process group of its own. If Ctrl-C reached it beside the closing of its stdin, it
    # would count two presses, and stop without saving. Each system ignores the other's option for this.
    return subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, **environment},
        encoding="ascii",
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )


def _ask(worker: "subprocess.Popen[str]", key: str) -> _Outcome:
    """Hand a worker one cell, and wait for its answer or its death."""
    assert worker.stdout is not None
    print(key, file=worker.stdin, flush=True)
    answer = worker.stdout.readline()
    if not answer:
        return _Outcome(key, death=f"its process ended with status {worker.wait()}")
    return _Outcome(key, fault=json.loads(answer))


def _next_of(outcomes: SimpleQueue[_Outcome]) -> _Outcome:
    while True:
        # On Windows, Ctrl-C is not noticed during a wait without an end.
        with suppress(Empty):
            return outcomes.get(timeout=0.5)


def _stop(workers: Sequence["subprocess.Popen[str]"]) -> None:
    """Ask the workers to save and end, and kill those that do not."""
    for worker in workers:
        assert worker.stdin is not None
        with suppress(OSError):
            worker.stdin.close()
    for worker in workers:
        try:
            worker.wait(_SECONDS_TO_SAVE)
        except subprocess.TimeoutExpired:
            worker.kill()


def serve(work: Callable[[str], None]) -> None:
    """Work on each key from stdin. When that closes, as it does if the study dies, stop as for Ctrl-C."""
    keys = SimpleQueue[str]()
    # Whatever else is printed goes to stderr, so that it cannot be taken for an answer.
    answers = os.fdopen(os.dup(1), "w", encoding="ascii")
    os.dup2(2, 1)

    def read() -> None:
        for line in sys.stdin:
            keys.put(line.strip())
        _thread.interrupt_main()
        keys.put("")

    # A study that was started in the background has Ctrl-C switched off, and its workers inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=read, daemon=True).start()
    with suppress(KeyboardInterrupt, BrokenPipeError):
        while key := keys.get():
            print(json.dumps(_fault_of(work, key)), file=answers, flush=True)
    # The reader may still hold stdin, which an orderly exit would wait for.
    os._exit(0)


def _fault_of(work: Callable[[str], None], key: str) -> str:
    """Work on a cell, and return the error if it could not even record its own failure."""
    try:
        with disk_faults_explained(f"the cell {key}"):
            work(key)
    except FewsightError as error:
        return str(error)
    return ""
