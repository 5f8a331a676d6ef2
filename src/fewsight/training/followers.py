"""What the processes that do not lead do: build the leader's trainer, and take its steps with it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

from fewsight.core import distributed
from fewsight.core.config import build_config
from fewsight.core.errors import FewsightError
from fewsight.training.checkpoint import load_checkpoint
from fewsight.training.recipe import recipe_type
from fewsight.training.setup import Training

T = TypeVar("T")


def run_distributed(device: torch.device, lead: Callable[[], T], training: Callable[..., Training]) -> T:
    """``lead()`` in the first process, whose result they all return.

    The others call ``training`` with what the leader tells them to train.
    """
    with distributed.process_group(device) as is_outermost:
        if not is_outermost:
            return lead()
        if distributed.rank():
            return _follow(training)
        try:
            result = lead()
        except (FewsightError, KeyboardInterrupt) as error:
            distributed.broadcast_message("failed", error)
            raise
        distributed.broadcast_message("finished", result)
        return result


def _follow(training_for: Callable[..., Training]) -> Any:
    while True:
        match distributed.receive_message():
            case "training", *arguments:
                training = training_for(*arguments)
            case "trainer", settings:
                trainer = training.trainer(build_config(recipe_type(settings["method"]), settings))
            case ("prepare",):
                trainer.prepare()
            case "load", folder:
                load_checkpoint(Path(folder), trainer)
            case "step", clock:
                trainer.step(clock)
            case "failed", error:
                raise error
            case "finished", result:
                return result
