"""Distributed training: the first process leads, and the others repeat its training steps.

The leader alone decides, scores, prints and writes. It broadcasts a message before each piece of work that
needs every process, so whatever goes wrong between steps leaves the others waiting for its next message.
Every message is sent and received in this file.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch

from fewsight.core import distributed
from fewsight.core.errors import FewsightError
from fewsight.core.timeline import Clock
from fewsight.training.checkpoint import TrainingState
from fewsight.training.recipe import Recipe, stored_recipe
from fewsight.training.step import Metrics, Trainer

T = TypeVar("T")


class TrainerSource(Protocol):
    """What a follower needs of a :class:`~fewsight.training.setup.Training`."""

    def trainer(self, recipe: Recipe) -> Trainer: ...


def run_distributed(device: torch.device, lead: Callable[[], T], set_up: Callable[..., TrainerSource]) -> T:
    """Call ``lead`` in the first process, and return its result in all of them.

    The others call ``set_up`` with the arguments of each :func:`announce_training`.
    """
    with distributed.process_group(device) as is_outermost:
        if not is_outermost:
            return lead()
        if distributed.rank():
            return _follow(set_up)
        try:
            result = lead()
        except (FewsightError, KeyboardInterrupt) as error:
            _broadcast_message("failed", error)
            raise
        _broadcast_message("finished", result)
        return result


def announce_training(*arguments: Any) -> None:
    """Have the followers set up the training that the leader has just set up."""
    _broadcast_message("training", *arguments)


def announce_trainer(recipe: Recipe) -> None:
    """Have the followers build the trainer that the leader is about to build."""
    _broadcast_message("trainer", recipe.model_dump())


class SharedTrainer(Trainer):
    """A trainer whose followers, if it has any, do whatever it does."""

    def prepare(self) -> None:
        _broadcast_message("prepare")
        super().prepare()

    def load_checkpoint(self, folder: Path) -> TrainingState:
        state = super().load_checkpoint(folder)
        # The followers are told only now, so that a damaged file is the leader's alone to deal with.
        _broadcast_message("load", str(folder))
        return state

    def step(self, clock: Clock) -> Metrics | None:
        _broadcast_message("step", clock)
        return super().step(clock)


def _follow(set_up: Callable[..., TrainerSource]) -> Any:
    while True:
        match _receive_message():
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
            case "failed", error:
                raise error
            case "finished", result:
                return result


def _broadcast_message(*message: Any) -> None:
    """Send a message from the leader to its followers. In any other process, do nothing."""
    if distributed.size() > 1 and distributed.rank() == 0 and not distributed.is_out_of_step():
        torch.distributed.broadcast_object_list([message], device=torch.device("cpu"))


def _receive_message() -> tuple[Any, ...]:
    received: list[Any] = [None]
    torch.distributed.broadcast_object_list(received, device=torch.device("cpu"))
    return received[0]
