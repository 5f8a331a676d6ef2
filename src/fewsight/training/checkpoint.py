"""Stores everything that a training needs to resume, in one file that is replaced atomically."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import nn

from fewsight.core.errors import FewsightError
from fewsight.core.files import PARTIAL_SUFFIX, atomic_path
from fewsight.core.messages import say
from fewsight.nn.weights import load_strictly, read_tensors, write_tensors

CHECKPOINT = "checkpoint.safetensors"
_PREVIOUS = "checkpoint.previous"
_DAMAGED = "checkpoint.damaged"
_OPTIMISER_PREFIX = "optimiser/"


@dataclass
class TrainingState:
    """How far a training has come. Its fields are stored in the checkpoint."""

    steps: int
    """The length of the run."""
    replanned: list[tuple[int, int]] = field(default_factory=list)
    """The changes that a time budget made to that length, as in ``Timeline.replanned``."""
    done: int = 0
    seconds: float = 0.0
    skipped: list[int] = field(default_factory=list)
    """The steps whose loss or gradient was not finite."""
    log_bytes: int = 0
    """How much of the metrics log belongs to the steps that are done."""
    streaks: dict[str, int] = field(default_factory=dict)
    """For each sign of collapse, the number of steps in a row that have shown it."""
    collapses: list[str] = field(default_factory=list)
    """The collapses that the user has been told of."""


def write_checkpoint(
    folder: Path, model: nn.Module, optimiser: torch.optim.Optimizer, state: TrainingState
) -> None:
    """Replace the checkpoint in ``folder``, and keep the one before it in case this one is damaged."""
    tensors = dict(model.state_dict())
    for name, parameter in model.named_parameters():
        for slot, value in optimiser.state.get(parameter, {}).items():
            tensors[f"{_OPTIMISER_PREFIX}{name}/{slot}"] = value
    path = folder / CHECKPOINT
    replaced = folder / f".{_PREVIOUS}{PARTIAL_SUFFIX}"
    # A second name keeps the last one without a copy. A disk that has no hard links goes without.
    with suppress(OSError):
        replaced.unlink(missing_ok=True)
        os.link(path, replaced)
    try:
        # A checkpoint is working state that nobody edits, and too large to hash every half minute.
        write_tensors(path, tensors, asdict(state), atomic_path)
        with suppress(OSError):
            replaced.replace(folder / _PREVIOUS)
    finally:
        with suppress(OSError):
            replaced.unlink()


def read_checkpoint(folder: Path, model: nn.Module, optimiser: torch.optim.Optimizer) -> TrainingState:
    """Load the checkpoint in ``folder`` into ``model`` and ``optimiser``, and return its state."""
    path = folder / CHECKPOINT
    tensors, description = read_tensors(path, "Delete it to train again from the start.")
    slots = {name: tensors.pop(name) for name in list(tensors) if name.startswith(_OPTIMISER_PREFIX)}
    load_strictly(model, tensors, path)
    parameters = dict(model.named_parameters())
    for key, value in slots.items():
        _, name, slot = key.split("/")
        parameter = parameters[name]
        # Fused optimisers walk memory in order, so state must have its parameter's layout.
        laid_out = torch.empty_like(parameter).copy_(value) if value.ndim else value.to(parameter.device)
        optimiser.state[parameter][slot] = laid_out
    return TrainingState(**description)


def resume(folder: Path, load: Callable[[Path], TrainingState]) -> TrainingState | None:
    """Call ``load`` on the newest checkpoint that is whole, if there is one. A damaged one is set aside."""
    path = folder / CHECKPOINT
    while path.exists():
        try:
            return load(folder)
        except FewsightError as error:
            if not isinstance(error.__cause__, SafetensorError):
                raise
        path.replace(folder / _DAMAGED)
        with suppress(FileNotFoundError):
            (folder / _PREVIOUS).replace(path)
        next_best = "the checkpoint before it" if path.exists() else "its first step"
        say(f"{path} is cut off or damaged. It is kept as {_DAMAGED}, and training goes back to {next_best}.")
    drop_previous(folder)
    return None


def drop_previous(folder: Path) -> None:
    """Delete the spare checkpoint, which only a training in progress needs."""
    (folder / _PREVIOUS).unlink(missing_ok=True)
