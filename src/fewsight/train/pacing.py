"""Turning seconds into steps, and keeping to them when the machine's speed changes."""

import time

from fewsight.core.devices import synchronise
from fewsight.core.timeline import Timeline
from fewsight.train.step import Trainer

_CHECKS = 25
_TOLERANCE = 0.04


def trial_timeline(trainer: Trainer) -> Timeline:
    """So long that no warm-up is cut, with a notice, on account of a trial."""
    return Timeline(10**12, len(trainer.feed.store), trainer.feed.batch_size)


def seconds_per_step(trainer: Trainer, seconds: float) -> float:
    """Time steps for about ``seconds``. They do train, so give this a trainer to throw away."""
    timeline = trial_timeline(trainer)
    durations: list[float] = []
    while sum(durations[1:]) < seconds and sum(durations[:1]) < 5 * seconds:
        started = time.monotonic()
        # From the middle of the run, past any cheap opening with a frozen backbone.
        trainer.step(timeline.at(timeline.steps // 2 + len(durations)))
        synchronise(trainer.feed.device)
        durations.append(time.monotonic() - started)
    # The first steps pay for allocation and the choice of kernels.
    settled = durations[len(durations) // 2 :]
    return sum(settled) / len(settled)


class Pacer:
    """Changes the length of a run that would miss its time by more than a few percent."""

    def __init__(self, allowed: float, done: int, spent: float) -> None:
        self.allowed = allowed
        self._done, self._spent = done, spent

    def review(self, timeline: Timeline, done: int, spent: float) -> Timeline:
        if spent - self._spent < self.allowed / _CHECKS or done > timeline.steps - 2:
            return timeline
        per_step = (spent - self._spent) / (done - self._done)
        self._done, self._spent = done, spent
        left = self.allowed - spent
        # Early on, a slow or quick stretch says little about the rest, so it takes a larger miss.
        if abs((timeline.steps - done) * per_step - left) <= _TOLERANCE * self.allowed + 0.2 * max(0, left):
            return timeline
        steps = done + max(2, int(left / per_step))
        return timeline if steps == timeline.steps else timeline.with_length(done, steps)
