"""Places each step in its run, and computes the schedules that follow from that."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import AfterValidator
from pydantic.fields import FieldInfo

from fewsight.core.budget import Budget
from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify

_SHARE_WHEN_TOO_LONG = 0.1


def _check_span(text: str) -> str:
    try:
        is_valid = 0 <= float(text[:-1]) <= 100 if text.endswith("%") else not Budget.parse(text).is_time
    except (ValueError, FewsightError):
        is_valid = False
    if not is_valid:
        raise ValueError("Write it like 10epochs, 500steps or 5%, and none as 0%")
    return text


Span = Annotated[str, AfterValidator(_check_span)]
"""A stretch of a run: ``10epochs``, ``500steps``, ``1Mimages`` or ``5%``."""


def is_span(field: FieldInfo) -> bool:
    """Return whether a setting is a :data:`Span`."""
    return any(getattr(check, "func", None) is _check_span for check in field.metadata)


@dataclass(frozen=True)
class Timeline:
    """The length of a run, and the shape of its schedules."""

    steps: int
    images: int
    batch_size: int
    shape: Literal["cosine", "wsd"] = "cosine"
    decay: str = "10%"
    """For ``wsd`` (warm-up, stable, decay): the closing stretch."""
    replanned: tuple[tuple[int, int], ...] = ()
    """Each step at which a time budget changed the run's length, with the length until then.

    Schedules are laid out on the first plan. After a change, what is left of them is spread over the
    steps that remain, so they stay continuous and still end at the last step.
    """

    @property
    def steps_per_epoch(self) -> int:
        """The number of whole batches in the images."""
        return max(1, self.images // self.batch_size)

    @property
    def planned_steps(self) -> int:
        """The length that the run began with."""
        return self.replanned[0][1] if self.replanned else self.steps

    @property
    def stable_steps(self) -> int:
        """For ``wsd``: the steps before the first at which anything has begun to decay."""
        return self.planned_steps - max(1, self.length(self.decay))

    def with_length(self, step: int, steps: int) -> "Timeline":
        """Return this timeline up to ``step``, then ending after ``steps`` in all."""
        return replace(self, steps=steps, replanned=(*self.replanned, (step, self.steps)))

    def length(self, span: str) -> int:
        """Return a span in steps. One that would outlast the run is cut to a tenth of it, with a notice."""
        if span.endswith("%"):
            return min(round(self.planned_steps * float(span[:-1]) / 100), self.planned_steps - 1)
        steps = Budget.parse(span).steps(self.images, self.batch_size)
        if steps < self.planned_steps:
            return steps
        cut = int(self.planned_steps * _SHARE_WHEN_TOO_LONG)
        notify(
            f"A warm-up or other phase of {span} ({steps} steps) does not fit a run of "
            f"{self.planned_steps} steps, so it was cut to {cut}.",
            kind="phase of the schedule shortened",
        )
        return cut

    def at(self, step: int) -> "Clock":
        """Return the clock of a step, counted from 0."""
        last = self.planned_steps - 1
        position = 0.0
        start = 0
        for stop, length in (*self.replanned, (self.steps, self.steps)):
            position += (last - position) * (min(step, stop) - start) / max(1, length - 1 - start)
            if step <= stop:
                break
            start = stop
        return Clock(self, step, position)


@dataclass(frozen=True)
class Clock:
    """One step of a run, and the values that schedules have at it."""

    timeline: Timeline
    step: int
    position: float
    """The step on the first plan; equal to ``step`` unless the run was replanned."""

    def within(self, span: str) -> bool:
        """Return whether this step lies in the opening ``span`` of the run."""
        return self.position < self.timeline.length(span)

    def ramp(self, start: float, end: float, span: str) -> float:
        """Go linearly to ``end`` over the opening ``span``. A span in epochs moves once an epoch."""
        length = self.timeline.length(span)
        position = self.position
        if span.rstrip("s").endswith("epoch") and length >= 2 * self.timeline.steps_per_epoch:
            length -= self.timeline.steps_per_epoch
            position -= position % self.timeline.steps_per_epoch
        return end if position >= length else start + (end - start) * position / length

    def anneal(self, start: float, end: float, after: int = 0) -> float:
        """Go from ``start`` at step ``after`` to ``end`` at the last step, in the timeline's shape."""
        last = self.timeline.planned_steps - 1
        if self.timeline.shape == "wsd":
            after = max(after, self.timeline.stable_steps - 1)
        done = max(0.0, self.position - after) / max(1, last - after)
        if self.timeline.shape == "cosine":
            done = (1 - math.cos(math.pi * done)) / 2
        return start + (end - start) * done
