"""How long to train: a time, or a count of epochs, steps or images."""

import math
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal

from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify
from fewsight.core.numbers import MULTIPLIERS_BY_LOWER_CASE

Unit = Literal["seconds", "epochs", "steps", "images"]

SECONDS_TO_DRAW = 3.0
"""What a command keeps back for its report."""
_OVERRUN_TO_MENTION = 1.15

_NUMBER = r"(?:\d{1,15}(?:\.\d{0,15})?|\.\d{1,15})"
_SUFFIX = "|".join(MULTIPLIERS_BY_LOWER_CASE)
_COUNT = re.compile(rf"({_NUMBER})\s*({_SUFFIX})?\s*(epoch|step|image)s?", re.ASCII)
_TIME_PART = rf"({_NUMBER})\s*(seconds?|secs?|s|minutes?|mins?|m|hours?|hrs?|h|days?|d)\s*"
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_UNITS: dict[str, Unit] = {"epoch": "epochs", "step": "steps", "image": "images"}


@dataclass(frozen=True)
class Budget:
    """An amount of time or of training, as the user gives it with ``--budget``."""

    amount: float
    unit: Unit

    @classmethod
    def parse(cls, text: str) -> "Budget":
        """Read ``90s``, ``10m``, ``1h30m``, ``200epochs``, ``5000steps`` or ``10Mimages``."""
        plain = str(text).strip().lower()
        budget = None
        if count := _COUNT.fullmatch(plain):
            number, suffix, unit = count.groups()
            amount = float(number) * MULTIPLIERS_BY_LOWER_CASE.get(suffix, 1)
            budget = cls(round(amount, 6), _UNITS[unit])
        elif re.fullmatch(f"(?:{_TIME_PART})+", plain, re.ASCII):
            parts = re.findall(_TIME_PART, plain, re.ASCII)
            budget = cls(sum(float(number) * _SECONDS[unit[0]] for number, unit in parts), "seconds")
        if budget is None or budget.amount <= 0 or (budget.unit == "steps" and budget.amount % 1):
            raise FewsightError(
                f"The budget '{text}' is not a positive time or count. "
                "Write it like 90s, 10m, 2h, 200epochs, 5000steps or 10Mimages."
            )
        return budget

    @property
    def is_time(self) -> bool:
        return self.unit == "seconds"

    def steps(self, images: int, batch_size: int) -> int:
        """Convert a count to steps, at least one. An epoch drops its last partial batch."""
        per_unit = {"steps": 1, "epochs": max(1, images // batch_size), "images": 1 / batch_size}
        return max(1, math.ceil(round(self.amount * per_unit[self.unit], 6)))

    def __str__(self) -> str:
        return f"{self.amount:.15g}{'s' if self.is_time else self.unit}"


@dataclass
class _Stopwatch:
    started: float

    def elapsed(self) -> float:
        return time.monotonic() - self.started


_stopwatch: ContextVar[_Stopwatch | None] = ContextVar("stopwatch", default=None)


@contextmanager
def command_clock() -> Iterator[Callable[[], float]]:
    """Yield a function that gives the seconds since the outermost such block began.

    That is the time which a budget covers.
    """
    stopwatch = _stopwatch.get() or _Stopwatch(time.monotonic())
    token = _stopwatch.set(stopwatch)
    try:
        yield stopwatch.elapsed
    finally:
        _stopwatch.reset(token)


@contextmanager
def off_the_clock() -> Iterator[None]:
    """Leave the time of this block out of the command's budget."""
    started = time.monotonic()
    try:
        yield
    finally:
        if stopwatch := _stopwatch.get():
            stopwatch.started += time.monotonic() - started


def notify_of_overrun(budget: Budget, spent: float, training_seconds: float) -> None:
    """Say so if a command has taken clearly longer than its budget."""
    if budget.is_time and spent + SECONDS_TO_DRAW > _OVERRUN_TO_MENTION * budget.amount:
        notify(
            f"The budget of {budget} was overrun: "
            f"starting, reading and scoring alone took {spent - training_seconds:.0f} s.",
            kind="the budget was overrun",
        )
