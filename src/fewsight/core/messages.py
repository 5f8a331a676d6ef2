"""Notices and progress, on stderr. Notices are also kept, for results and reports."""

import os
import threading
import time
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_EXAMPLES_SHOWN = 3
_UNKNOWN_KIND = "other notes"

_SECONDS_TO_THE_FIRST_LINE = 2.0
_SECONDS_BETWEEN_LINES = 10.0
_collectors: ContextVar[tuple[list[str], ...]] = ContextVar("notice_collectors", default=())
_hides_notices: ContextVar[bool] = ContextVar("hides_notices", default=False)
_hides_progress: ContextVar[bool] = ContextVar("hides_progress", default=False)


class Notice(str):
    """The sentence that the user reads, with a record of what it is about.

    The sentence and the examples may name the user's files. The kind and the count never do, so they are all
    that a model card or a shared page prints.
    """

    kind: str = _UNKNOWN_KIND
    count_of_cases: int | None = None
    examples: tuple[str, ...] = ()

    @classmethod
    def of(cls, text: str, kind: str, count: int | None = None, examples: Iterable[object] = ()) -> "Notice":
        """Make a notice whose sentence is ``text``, followed by the first few ``examples``."""
        cases = [str(example) for example in examples]
        shown = cases[:_EXAMPLES_SHOWN]
        if shown:
            separator = "; " if any("," in case for case in shown) else ", "
            rest = f" and {len(cases) - len(shown):,} more" if len(cases) > len(shown) else ""
            listed = f"{text.rstrip('.:')}: {separator.join(shown)}{rest}"
            text = f"{listed.removesuffix('.')}."
        if count is None and cases:
            count = len(cases)
        return cls.from_record(text, {"kind": kind, "count": count, "examples": shown})

    @classmethod
    def from_record(cls, text: str, record: Mapping[str, Any]) -> "Notice":
        """Rebuild a stored notice from its sentence and its :meth:`record`."""
        notice = cls(text)
        notice.kind = str(record["kind"])
        notice.count_of_cases = None if record["count"] is None else int(record["count"])
        notice.examples = tuple(record["examples"])
        return notice

    def record(self) -> dict[str, Any]:
        """Give the kind, count and examples, as JSON holds them."""
        return {"kind": self.kind, "count": self.count_of_cases, "examples": list(self.examples)}


def as_notice(text: str) -> Notice:
    """Take a bare sentence, such as one that 0.1.0 stored, as a notice of no known kind."""
    return text if isinstance(text, Notice) else Notice(text)


def shareable_lines(notices: Iterable[str]) -> list[str]:
    """Give one line for each kind of notice, with its counts and nothing of the user's."""
    counts: dict[str, list[str]] = {}
    for notice in map(as_notice, notices):
        of_kind = counts.setdefault(notice.kind, [])
        if notice.count_of_cases is not None:
            of_kind.append(f"{notice.count_of_cases:,}")
    lines = []
    for kind, of_kind in counts.items():
        # A word such as kNN keeps its own capitals.
        title = kind[:1].upper() + kind[1:] if kind[:2].islower() else kind
        if kind == _UNKNOWN_KIND:
            lines.append("There are further notes in the full report, which may name files.")
        else:
            lines.append(f"{title}: {' and '.join(of_kind)}." if of_kind else f"{title}.")
    return lines


def launch_size() -> int:
    """Return how many processes ``torchrun`` or Slurm started for this command."""
    return int(os.environ.get("WORLD_SIZE", "1")) if "RANK" in os.environ else 1


def launch_rank() -> int:
    """Return this process's rank among them. Only rank 0 prints."""
    return int(os.environ["RANK"]) if launch_size() > 1 else 0


def printable(text: str) -> str:
    """Escape control characters, so that a file name cannot drive the terminal."""
    return "".join(
        char.encode("unicode_escape").decode()
        if char != "\n" and unicodedata.category(char) in ("Cc", "Cs")
        else char
        for char in text
    )


def _console() -> Console:
    return Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class _Activity:
    """What the user has last seen of this process."""

    spoke_at: float | None = None
    bars = 0
    waits = 0


def say(text: str) -> None:
    """Tell the user what is going on."""
    _Activity.spoke_at = time.monotonic()
    if not launch_rank():
        _console().print(printable(text))


@contextmanager
def heartbeat() -> Iterator[None]:
    """Say that the command is alive whenever it has been silent for long, as while libraries are imported."""
    started = time.monotonic()
    has_ended = threading.Event()

    def watch() -> None:
        while not has_ended.wait(0.1):
            now = time.monotonic()
            if _Activity.bars or _Activity.waits:
                _Activity.spoke_at = now
            elif _Activity.spoke_at is None and now - started > _SECONDS_TO_THE_FIRST_LINE / 2:
                say("Starting.")
            # A progress line waits for its batch to end, so it needs time to come first.
            elif now - (_Activity.spoke_at or now) > 1.5 * _SECONDS_BETWEEN_LINES:
                say(f"Still working, after {now - started:.0f} s.")

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        has_ended.set()
        watcher.join()


@contextmanager
def waiting_for_the_user() -> Iterator[None]:
    """Keep :func:`heartbeat` quiet, as it is not the command that takes the time."""
    _Activity.waits += 1
    try:
        yield
    finally:
        _Activity.waits -= 1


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
    if not _hides_notices.get() and not any(notice in notices for notices in collectors):
        say(f"Note: {notice}")
    for notices in collectors:
        if notice not in notices:
            notices.append(notice)


@contextmanager
def collect_notices(is_apart: bool = False) -> Iterator[list[str]]:
    """Yield a list that gathers the notices of this block. With ``is_apart``, no outer list gets them."""
    notices: list[str] = []
    token = _collectors.set((notices,) if is_apart else (*_collectors.get(), notices))
    try:
        yield notices
    finally:
        _collectors.reset(token)


@contextmanager
def once_of_each_kind(said: set[str]) -> Iterator[None]:
    """Give only the notices whose kind is not yet among those ``said``, for work that is done in parts."""
    token = _hides_notices.set(True)
    try:
        with collect_notices(is_apart=True) as notices:
            yield
    finally:
        _hides_notices.reset(token)
    for notice in map(as_notice, notices):
        if notice.kind not in said:
            said.add(notice.kind)
            repeat_notice(notice)


@contextmanager
def without_progress(applies: bool = True) -> Iterator[None]:
    """Hide the progress bars of this block, for work that runs inside another bar."""
    token = _hides_progress.set(applies or _hides_progress.get())
    try:
        yield
    finally:
        _hides_progress.reset(token)


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Show a bar with the time left, or a line now and then in a log. Yield ``advance(count, new_total)``."""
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
    first: tuple[float, int] | None = None
    next_line = time.monotonic() + _SECONDS_TO_THE_FIRST_LINE
    count = done

    def advance(amount: int, new_total: int | None = None) -> None:
        nonlocal next_line, count, total, first
        count += amount
        total = new_total or total
        bar.update(task, advance=amount, total=total)
        now = time.monotonic()
        # The first step also pays for getting ready, so the pace is taken after it.
        first = first or (now, count)
        if not console.is_terminal and now > next_line and first[1] < count < total:
            next_line = now + _SECONDS_BETWEEN_LINES
            seconds_left = (now - first[0]) / (count - first[1]) * (total - count)
            say(f"{title}: {count}/{total}, {seconds_left:.0f} s left")

    if console.is_terminal:
        _Activity.bars += 1
        try:
            with bar:
                yield advance
        finally:
            _Activity.bars -= 1
    else:
        yield advance


def counted(number: int, noun: str, plural: str | None = None) -> str:
    """Write a number with its noun, as in ``1 image`` and ``1,200 images``."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def in_a_series(words: Sequence[str], conjunction: str = "and") -> str:
    """Join all the words, as in ``a, b and c``."""
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}" if len(words) > 1 else "".join(words)


def examples(
    items: Sequence[Any], limit: int = 3, separator: str = ", ", show: Callable[[Any], str] = str
) -> str:
    """List the first few items and count the rest, as in ``a, b, c and 7 more``."""
    shown = separator.join(map(show, items[:limit]))
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"
