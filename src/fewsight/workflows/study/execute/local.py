"""Cells in worker processes on this machine. A worker that dies costs only its own cell."""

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

from fewsight.core.errors import FewsightError, MachineFault
from fewsight.core.files import disk_faults_explained

_SECONDS_TO_SAVE = 60
# A worker is stopped through its stdin alone. If Ctrl-C reached it too, it would count that as a second
# press, and stop without saving. Each system ignores the other's way of saying so.
_APART = {"start_new_session": True, "creationflags": getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)}


def run_in_workers(
    keys: Sequence[str],
    commands: Sequence[Sequence[str]],
    environment: Mapping[str, str],
    ended: Callable[[str, str], None],
) -> None:
    """One worker for each of ``commands``, which call :func:`serve`. ``ended`` gets a key and any death."""
    waiting, stopping = SimpleQueue[str](), threading.Event()
    outcomes = SimpleQueue[tuple[str, str, str]]()
    workers: list[subprocess.Popen[str]] = []
    for key in keys:
        waiting.put(key)

    def feed(command: Sequence[str]) -> None:
        worker = None
        with suppress(Empty):
            while not stopping.is_set():
                key, answer = waiting.get_nowait(), ""
                try:
                    if worker is None:
                        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
                        worker = subprocess.Popen(
                            command, env={**os.environ, **environment}, encoding="ascii", **pipes, **_APART
                        )  # type: ignore[call-overload]
                        workers.append(worker)
                    print(key, file=worker.stdin, flush=True)
                    answer = worker.stdout.readline()
                    death = "" if answer else f"its process ended with status {worker.wait()}"
                except OSError as error:
                    death = f"its process could not be started or reached ({error})"
                worker = None if death else worker
                outcomes.put((key, death, answer and json.loads(answer)))

    with ThreadPoolExecutor(len(commands)) as pool:
        try:
            for command in commands:
                pool.submit(feed, command)
            for _ in keys:
                key, death, fault = _next_of(outcomes)
                if fault:
                    raise MachineFault(fault)
                ended(key, death)
        finally:
            stopping.set()
            _stop(workers)


def _next_of(outcomes: SimpleQueue[tuple[str, str, str]]) -> tuple[str, str, str]:
    while True:
        # On Windows, Ctrl-C is not noticed during a wait without an end.
        with suppress(Empty):
            return outcomes.get(timeout=0.5)


def _stop(workers: Sequence["subprocess.Popen[str]"]) -> None:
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
    keys, answers = SimpleQueue[str](), os.fdopen(os.dup(1), "w", encoding="ascii")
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
    """A cell records its own failures, so what gets out is that even the record could not be written."""
    try:
        with disk_faults_explained(f"the cell {key}"):
            work(key)
    except FewsightError as error:
        return str(error)
    return ""
