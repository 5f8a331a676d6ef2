"""Distributed training: the first process leads, and the others repeat its training steps.

The leader alone decides, scores, prints and writes. It broadcasts a message before each piece of work that
needs every process, so whatever goes wrong between steps leaves the others waiting for its next message.
Every message of a training is sent and received in this file.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch

from fewsight.core.distributed import lead_or_follow, tell_followers
from fewsight.core.errors import FewsightError
from fewsight.core.timeline import Clock
from fewsight.training.checkpoint import TrainingState
from fewsight.training.recipe import Recipe, stored_recipe
from fewsight.training.step import Metrics, Trainer

T = TypeVar("T")


class TrainerSource(Protocol):
    """What a follower needs of a :class:`~fewsight.training.setup.Training`."""

    def trainer(self, recipe: Recipe) -> Trainer: ...


def run_distributed(
    device: torch.device,
    lead: Callable[[], T],
    set_up: Callable[..., TrainerSource],
    read: Callable[[], object] = object,
) -> T:
    """Call ``lead`` in the first process, and return its result in all of them.

    The others call ``read`` at :func:`announce_reading`, and ``set_up`` with the arguments of each
    :func:`announce_training`.
    """
    return lead_or_follow(device, lead, partial(_follow, set_up, read))


def announce_reading() -> None:
    """Have the followers decode their shares of the images that the leader is about to read."""
    tell_followers("read")


def announce_training(*arguments: Any) -> None:
    """Have the followers set up the training that the leader has just set up."""
    tell_followers("training", *arguments)


def announce_trainer(recipe: Recipe) -> None:
    """Have the followers build the trainer that the leader is about to build."""
    tell_followers("trainer", recipe.model_dump())


class SharedTrainer(Trainer):
    """A trainer whose followers, if it has any, do whatever it does."""

    def prepare(self) -> None:
        tell_followers("prepare")
        super().prepare()

    def load_checkpoint(self, folder: Path) -> TrainingState:
        state = super().load_checkpoint(folder)
        # The followers are told only now, so that a damaged file is the leader's alone to deal with.
        tell_followers("load", str(folder))
        return state

    def step(self, clock: Clock) -> Metrics | None:
        tell_followers("step", clock)
        return super().step(clock)


def _follow(
    set_up: Callable[..., TrainerSource], read: Callable[[], object], messages: Iterator[tuple[Any, ...]]
) -> None:
    for message in messages:
        match message:
            case ("read",):
                # It only fills the cache, and the leader meets the same fault.
                with suppress(FewsightError):
                    read()
            case "training", *arguments:
                training = set_up(*arguments)
            case "trainer", settings:
                trainer = training.trainer(stored_recipe(settings))
            case ("prepare",):
                trainer.prepare()
            case "load", folder:
                trainer.load_checkpoint(Path(folder))
            case "step", clock:
                trainer.step(clock)
