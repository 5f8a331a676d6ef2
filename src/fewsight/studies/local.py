"""Cells in worker processes on this machine. A worker that dies costs only its own cell."""

import _thread
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue

_SECONDS_TO_SAVE = 60


def run_in_workers(
    keys: Sequence[str],
    commands: Sequence[Sequence[str]],
    environment: Mapping[str, str],
    ended: Callable[[str, str], None],
) -> None:
    """One worker for each of ``commands``, which call :func:`serve`. ``ended`` gets a key and any death."""
    waiting, outcomes, stopping = SimpleQueue[str](), SimpleQueue[tuple[str, str]](), threading.Event()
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
                        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
                        worker = subprocess.Popen(
                            command, env={**os.environ, **environment}, text=True, **pipes
                        )  # type: ignore[call-overload]
                        workers.append(worker)
                    print(key, file=worker.stdin, flush=True)
                    death = (
                        "" if worker.stdout.readline() else f"its process ended with status {worker.wait()}"
                    )
                except OSError as error:
                    death = f"its process could not be started or reached ({error})"
                worker = None if death else worker
                outcomes.put((key, death))

    with ThreadPoolExecutor(len(commands)) as pool:
        try:
            for command in commands:
                pool.submit(feed, command)
            for _ in keys:
                ended(*outcomes.get())
        finally:
            stopping.set()
            for worker in workers:
                _stop(worker)


def _stop(worker: "subprocess.Popen[str]") -> None:
    assert worker.stdin is not None
    with suppress(OSError):
        worker.stdin.close()
    try:
        worker.wait(_SECONDS_TO_SAVE)
    except subprocess.TimeoutExpired:
        worker.kill()


def serve(work: Callable[[str], None]) -> None:
    """Work on each key from stdin. When that closes, as it does if the study dies, stop as for Ctrl-C."""
    keys, answers = SimpleQueue[str](), os.fdopen(os.dup(1), "w")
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
            work(key)
            print(key, file=answers, flush=True)
    # The reader may still hold stdin, which an orderly exit would wait for.
    os._exit(0)
