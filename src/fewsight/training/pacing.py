"""Turns seconds into steps, and keeps to them when the machine's speed changes."""

import time

from fewsight.core.devices import synchronise
from fewsight.core.timeline import Timeline
from fewsight.training.step import Trainer

_SHARE_OF_TIME_BETWEEN_REVIEWS = 1 / 25
_SHARE_OF_STEPS_BETWEEN_REVIEWS = 1 / 10
"""Of the steps that are left. A run that is much quicker than planned is reviewed by this, in good time."""
_TOLERANCE = 0.04
# On Windows, a quick step can seem to take no time at all.
_CLOCK_RESOLUTION = time.get_clock_info("monotonic").resolution


def trial_timeline(trainer: Trainer) -> Timeline:
    """Return a timeline for steps that are thrown away. It is so long that no warm-up is cut to fit it."""
    return Timeline(10**12, len(trainer.feed.store), trainer.feed.batch_size)


def seconds_per_step(trainer: Trainer, seconds: float) -> float:
    """Time steps for about ``seconds``. They do train, so give this a trainer to throw away."""
    timeline = trial_timeline(trainer)
    durations: list[float] = []
    while sum(durations[1:]) < seconds or _is_warming_up(durations):
        started = time.monotonic()
        # From the middle of the run, past any cheap opening with a frozen backbone.
        trainer.step(timeline.at(timeline.steps // 2 + len(durations)))
        synchronise(trainer.feed.device)
        durations.append(time.monotonic() - started)
    settled = durations[len(durations) // 2 :]
    return sum(settled) / len(settled)


def _is_warming_up(durations: list[float]) -> bool:
    """Tell whether steps are still getting much quicker, as after allocation and compiling."""
    return len(durations) < 2 or durations[-1] < durations[-2] / 2


class Pacer:
    """Changes the length of a run that would miss its time by more than a few percent."""

    def __init__(self, allowed: float, done: int, spent: float) -> None:
        self.allowed = allowed
        self._done = done
        self._spent = spent
        self._durations: list[float] = []
        """Of the steps since the last review."""
        self._reviewed_at = spent

    def review(self, timeline: Timeline, done: int, spent: float) -> Timeline:
        """Take note of a step, and return the timeline to go on with."""
        self._durations.append((spent - self._spent) / (done - self._done))
        self._done = done
        self._spent = spent
        if not self._is_due(timeline):
            return timeline
        # One stall, as for compiling, says nothing about the steps to come.
        usual = sorted(self._durations)[:-1]
        per_step = max(sum(usual) / len(usual), _CLOCK_RESOLUTION)
        self._durations = []
        self._reviewed_at = spent
        left = self.allowed - spent
        # Early on, a slow or quick stretch says little about the rest, so it takes a larger miss.
        if abs((timeline.steps - done) * per_step - left) <= _TOLERANCE * self.allowed + 0.2 * max(0, left):
            return timeline
        steps = done + max(2, int(left / per_step))
        return timeline if steps == timeline.steps else timeline.with_length(done, steps)

    def _is_due(self, timeline: Timeline) -> bool:
        steps_left = timeline.steps - self._done
        if len(self._durations) < 2 or steps_left < 2:
            return False
        return (
            self._spent - self._reviewed_at >= _SHARE_OF_TIME_BETWEEN_REVIEWS * self.allowed
            or len(self._durations) >= _SHARE_OF_STEPS_BETWEEN_REVIEWS * steps_left
        )
