"""The one loop, which knows no method."""

import json
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
from pydantic import Field

from fewsight.core.config import Config
from fewsight.core.files import unwritable
from fewsight.core.messages import notify, progress, say
from fewsight.core.timeline import Timeline
from fewsight.nn.ops.compiling import Compilation
from fewsight.training.checkpoint import TrainingState, drop_previous, resume, save_checkpoint
from fewsight.training.health import diverged, record_bad_step, watch_for_collapse
from fewsight.training.pacing import Pacer
from fewsight.training.step import Trainer
from fewsight.training.tensorboard import tensorboard_log

METRICS = "metrics.jsonl"
_LEAST_CHECKPOINT_GAP, _SHARE_FOR_SAVING = 20.0, 0.02


class SpeedConfig(Config):
    """Settings that change nothing but rounding, and so may differ when a run carries on."""

    checkpoint_seconds: float | None = Field(None, ge=0)
    compile: Compilation = "off"
    """``on`` uses ``torch.compile``, and ``graphs`` adds CUDA graphs, which suit small networks."""
    tensorboard: bool = False

    def checkpoint_gap(self, seconds_to_save: float) -> float:
        if self.checkpoint_seconds is not None:
            return self.checkpoint_seconds
        return max(_LEAST_CHECKPOINT_GAP, seconds_to_save / _SHARE_FOR_SAVING)


class Milestone(NamedTuple):
    """Work to do once ``step`` steps are done. After a stop it may be done again, on the same state."""

    step: int
    act: Callable[[Trainer, TrainingState], None]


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
    if (state := resume(folder, trainer)) is not None:
        timeline = replace(timeline, steps=state.steps, replanned=tuple((a, b) for a, b in state.replanned))
        say(f"Carrying on from step {state.done} of {state.steps}.")
    else:
        state = TrainingState(timeline.steps, list(timeline.replanned))
        trainer.prepare()
    ahead = None
    pacer = None if seconds is None else Pacer(seconds, state.done, state.seconds)
    started, due_at = time.monotonic() - state.seconds, time.monotonic() + speed.checkpoint_gap(0)
    with (
        _metrics_log(folder / METRICS, state) as log,
        tensorboard_log(folder, speed.tensorboard, state.done) as show,
        _deferred_interrupt() as interrupted,
        progress("Training", state.steps, state.done) as advance,
    ):
        while state.done < state.steps:
            is_due = time.monotonic() >= due_at or interrupted.is_set()
            if trainer.runs_ahead:
                # The device is kept one step ahead of what is read, except where its weights are needed.
                read = ahead or trainer.launch(timeline.at(state.done))
                must_settle = is_due or state.done + 1 in (state.steps, *(each.step for each in milestones))
                ahead = None if must_settle else trainer.launch(timeline.at(state.done + 1))
                metrics = read()
            else:
                metrics = trainer.step(timeline.at(state.done))
            state.done, state.seconds = state.done + 1, time.monotonic() - started
            if metrics is None:
                record_bad_step(state)
            else:
                watch_for_collapse(state, trainer.method.symptoms(metrics))
                line = {"step": state.done, "seconds": round(state.seconds, 3)} | metrics
                state.log_bytes += log.write(f"{json.dumps(line)}\n".encode())
                log.flush()
                show(line)
            for milestone in milestones:
                if milestone.step == state.done:
                    milestone.act(trainer, state)
            if pacer is not None:
                timeline = pacer.review(timeline, state.done, state.seconds)
                state.steps, state.replanned = timeline.steps, list(timeline.replanned)
            advance(1, state.steps)
            if ahead is None and ((is_due and metrics) or state.done == state.steps or interrupted.is_set()):
                saving_since = time.monotonic()
                _save(folder, trainer, state)
                due_at = time.monotonic() + speed.checkpoint_gap(time.monotonic() - saving_since)
                if interrupted.is_set():
                    say(f"Saved step {state.done} of {state.steps}.")
                    raise KeyboardInterrupt
    drop_previous(folder)
    for collapse in state.collapses:
        notify(collapse, kind="training collapsed")
    if state.skipped:
        notify(
            f"{len(state.skipped)} of {state.steps} steps had a loss or gradient that was not finite, and "
            f"changed nothing. The first was step {state.skipped[0] + 1}.",
            kind="training steps skipped",
            count=len(state.skipped),
        )
    return state


def _save(folder: Path, trainer: Trainer, state: TrainingState) -> None:
    if not torch.stack([tensor.isfinite().all() for tensor in trainer.method.state_dict().values()]).all():
        raise diverged(f"the weights were not finite after step {state.done}")
    save_checkpoint(folder, trainer, state)


@contextmanager
def _metrics_log(path: Path, state: TrainingState) -> Iterator[BinaryIO]:
    """Lines written after the last checkpoint are dropped, because those steps will be taken again."""
    try:
        with path.open("a+b") as log:
            log.seek(0)
            # After a power cut the log may be shorter than the checkpoint says, and end in mid-line.
            state.log_bytes = log.read(state.log_bytes).rfind(b"\n") + 1
            log.seek(log.truncate(state.log_bytes))
            yield log
    except OSError as error:
        raise unwritable(path, error) from error


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """A first Ctrl-C only sets the event, so that the step can finish and be saved; a second stops now."""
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
