"""Notices and progress, on stderr. Notices are also kept, for results and reports."""

import os
import threading
import time
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from fewsight.core.notices import Notice

_SECONDS_BETWEEN_LINES = 20.0
_collectors: ContextVar[tuple[list[str], ...]] = ContextVar("notice_collectors", default=())
_hides_progress: ContextVar[bool] = ContextVar("hides_progress", default=False)


def launch_size() -> int:
    """How many processes ``torchrun`` or Slurm started for this command."""
    return int(os.environ.get("WORLD_SIZE", "1")) if "RANK" in os.environ else 1


def launch_rank() -> int:
    """Which of them this is. Only the first, 0, prints."""
    return int(os.environ["RANK"]) if launch_size() > 1 else 0


def printable(text: str) -> str:
    """Text with control characters spelt out, so that a file name cannot drive the terminal."""
    return "".join(
        char.encode("unicode_escape").decode()
        if char != "\n" and unicodedata.category(char) in ("Cc", "Cs")
        else char
        for char in text
    )


def _console() -> Console:
    return Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(text: str) -> None:
    """Tell the user what is going on."""
    if not launch_rank():
        _console().print(printable(text))


def notify(text: str, *, kind: str, count: int | None = None, examples: Iterable[object] = ()) -> None:
    """Tell the user, once, of something that bears on the result: a skip, an adjustment, a doubt.

    Args:
        text: The sentence for the user.
        kind: What happened, in fixed words that hold nothing of the user's, such as "files left out".
        count: How many cases there are; by default, as many as ``examples``.
        examples: The cases. The first few are named after ``text``.
    """
    repeat_notice(Notice.of(text, kind, count, examples))


def repeat_notice(notice: str) -> None:
    """Give a notice that was collected earlier, with its kind and count."""
    collectors = _collectors.get()
    if not any(notice in notices for notices in collectors):
        say(f"Note: {notice}")
    for notices in collectors:
        if notice not in notices:
            notices.append(notice)


@contextmanager
def collect_notices(is_apart: bool = False) -> Iterator[list[str]]:
    """The list of what :func:`notify` says inside the block. ``is_apart`` keeps it from any outer list."""
    notices: list[str] = []
    token = _collectors.set((notices,) if is_apart else (*_collectors.get(), notices))
    try:
        yield notices
    finally:
        _collectors.reset(token)


@contextmanager
def without_progress() -> Iterator[None]:
    """For work inside a bar of its own."""
    token = _hides_progress.set(True)
    try:
        yield
    finally:
        _hides_progress.reset(token)


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """A bar with the time left, or a line now and then in a log. Yields ``advance(count, new_total)``."""
    if _hides_progress.get() or launch_rank():
        yield lambda *_: None
        return
    console = _console()
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
        # Bars in several threads would each put back the other's stand-in for stderr.
        redirect_stderr=threading.current_thread() is threading.main_thread(),
        disable=not console.is_terminal,
    )
    task = bar.add_task(printable(title), total=total, completed=done)
    started = last_line = time.monotonic()
    count = done

    def advance(amount: int, new_total: int | None = None) -> None:
        nonlocal last_line, count, total
        count, total = count + amount, new_total or total
        bar.update(task, advance=amount, total=total)
        now = time.monotonic()
        if not console.is_terminal and now - last_line > _SECONDS_BETWEEN_LINES and count > done:
            last_line = now
            say(f"{title}: {count}/{total}, {(now - started) / (count - done) * (total - count):.0f} s left")

    if console.is_terminal:
        with bar:
            yield advance
    else:
        yield advance
