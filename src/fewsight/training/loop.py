"""Runs the one training loop, which knows no method: it steps, logs, paces itself and saves checkpoints."""

import json
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from pydantic import Field

from fewsight.core.config import Config
from fewsight.core.files import unwritable
from fewsight.core.messages import notify, progress, say
from fewsight.core.timeline import Timeline
from fewsight.nn.ops.compiling import Compilation
from fewsight.training.checkpoint import TrainingState, drop_previous, resume
from fewsight.training.health import check_for_collapse, diverged, record_bad_step
from fewsight.training.pacing import Pacer
from fewsight.training.step import Metrics, Trainer

METRICS = "metrics.jsonl"
_LEAST_SECONDS_BETWEEN_CHECKPOINTS = 20.0
_SHARE_FOR_SAVING = 0.02


class SpeedConfig(Config):
    """Settings that change nothing but rounding, and so may differ when a run resumes."""

    checkpoint_seconds: float | None = Field(None, ge=0)
    compile: Compilation = "off"
    """``on`` uses ``torch.compile``, and ``graphs`` adds CUDA graphs, which suit small networks."""
    tensorboard: bool = False

    def checkpoint_gap(self, seconds_to_save: float) -> float:
        """Return the seconds until the next checkpoint, given how long the last one took to save."""
        if self.checkpoint_seconds is not None:
            return self.checkpoint_seconds
        return max(_LEAST_SECONDS_BETWEEN_CHECKPOINTS, seconds_to_save / _SHARE_FOR_SAVING)


class Milestone(NamedTuple):
    """Work to do once ``step`` steps are done. After a stop it may be done again, on the same state."""

    step: int
    act: Callable[[Trainer, TrainingState], None]
    repeats: bool = False
    """Whether it is also done at every multiple of ``step``."""

    def is_due(self, done: int) -> bool:
        """Return whether it is to be done after so many steps."""
        return done % self.step == 0 if self.repeats else done == self.step


def train(
    trainer: Trainer,
    timeline: Timeline,
    folder: Path,
    speed: SpeedConfig,
    seconds: float | None = None,
    milestones: Sequence[Milestone] = (),
) -> TrainingState:
    """Train to the end of ``timeline``, from the checkpoint in ``folder`` if there is one.

    With ``seconds``, the timeline is stretched or cut so that training takes about that long.
    """
    state = resume(folder, trainer.load_checkpoint)
    if state is None:
        state = TrainingState(timeline.steps, list(timeline.replanned))
        trainer.prepare()
    else:
        replanned = tuple((step, length) for step, length in state.replanned)
        timeline = replace(timeline, steps=state.steps, replanned=replanned)
        say(f"Carrying on from step {state.done} of {state.steps}.")
    pacer = None if seconds is None else Pacer(seconds, state.done, state.seconds)
    started = time.monotonic() - state.seconds
    checkpoint_at = time.monotonic() + speed.checkpoint_gap(0)
    with (
        _metrics_log(folder / METRICS, state) as write_line,
        _tensorboard_log(folder, speed.tensorboard, state.done) as write_events,
        _deferred_interrupt() as interrupted,
        progress("Training", state.steps, state.done) as advance,
    ):
        while state.done < state.steps:
            is_checkpoint_due = time.monotonic() >= checkpoint_at
            metrics = trainer.step(timeline.at(state.done))
            state.done += 1
            state.seconds = time.monotonic() - started
            if metrics is None:
                record_bad_step(state)
            else:
                check_for_collapse(state, trainer.method.collapse_signs(metrics))
                line = {"step": state.done, "seconds": round(state.seconds, 3)} | metrics
                write_line(line)
                write_events(line)
            for milestone in milestones:
                if milestone.is_due(state.done):
                    milestone.act(trainer, state)
            if pacer is not None:
                timeline = pacer.review(timeline, state.done, state.seconds)
                state.steps = timeline.steps
                state.replanned = list(timeline.replanned)
            advance(1, state.steps)
            if (is_checkpoint_due and metrics) or state.done == state.steps or interrupted.is_set():
                saving_since = time.monotonic()
                _save(folder, trainer, state)
                checkpoint_at = time.monotonic() + speed.checkpoint_gap(time.monotonic() - saving_since)
                if interrupted.is_set():
                    say(f"Saved step {state.done} of {state.steps}.")
                    raise KeyboardInterrupt
    drop_previous(folder)
    _notify_of_faults(state)
    return state


def _save(folder: Path, trainer: Trainer, state: TrainingState) -> None:
    """Save a checkpoint, unless that would put weights that are not finite in place of good ones."""
    if not torch.stack([tensor.isfinite().all() for tensor in trainer.method.state_dict().values()]).all():
        raise diverged(f"the weights were not finite after step {state.done}")
    trainer.save_checkpoint(folder, state)


def _notify_of_faults(state: TrainingState) -> None:
    """Tell of collapses and skipped steps, including those from before the run was resumed."""
    for collapse in state.collapses:
        notify(collapse, kind="training collapsed")
    if state.skipped:
        notify(
            f"{len(state.skipped)} of {state.steps} steps had a loss or gradient that was not finite, and "
            f"changed nothing. The first was step {state.skipped[0] + 1}.",
            kind="training steps skipped",
            count=len(state.skipped),
        )


@contextmanager
def _metrics_log(path: Path, state: TrainingState) -> Iterator[Callable[[Metrics], None]]:
    """Yield a writer of lines. Those after the last checkpoint go, as their steps will be taken again."""
    try:
        with path.open("a+b") as log:
            log.seek(0)
            # After a power cut the log may be shorter than the checkpoint says, and end in mid-line.
            state.log_bytes = log.read(state.log_bytes).rfind(b"\n") + 1
            log.seek(log.truncate(state.log_bytes))

            def write(line: Metrics) -> None:
                state.log_bytes += log.write(f"{json.dumps(line)}\n".encode())
                log.flush()

            yield write
    except OSError as error:
        raise unwritable(path, error) from error


@contextmanager
def _tensorboard_log(folder: Path, is_wanted: bool, done: int) -> Iterator[Callable[[Metrics], None]]:
    """Yield a writer of the same lines as TensorBoard events."""
    if not is_wanted:
        yield lambda _: None
        return
    from torch.utils.tensorboard import SummaryWriter

    # Steps after the checkpoint will be taken again, so TensorBoard is told to forget them.
    with SummaryWriter(str(folder / "tensorboard"), purge_step=done + 1) as writer:

        def write(line: Metrics) -> None:
            for name in line.keys() - {"step"}:
                writer.add_scalar(name, line[name], int(line["step"]))

        yield write


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Turn a first Ctrl-C into an event, so that the step can finish and be saved. A second stops at once."""
    interrupted = threading.Event()
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield interrupted
        return

    def defer(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, previous)

    signal.signal(signal.SIGINT, defer)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, previous)
