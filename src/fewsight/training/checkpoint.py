"""Everything needed to carry on, in one file that is replaced atomically."""

import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError

from fewsight.core import distributed
from fewsight.core.errors import FewsightError
from fewsight.core.files import PARTIAL_SUFFIX, atomic_path
from fewsight.core.messages import say
from fewsight.nn.weights import load_strictly, read_tensors, write_tensors
from fewsight.training.step import Trainer

CHECKPOINT = "checkpoint.safetensors"
_PREVIOUS, _DAMAGED = "checkpoint.previous", "checkpoint.damaged"
_OPTIMISER = "optimiser/"


@dataclass
class TrainingState:
    steps: int
    """The length of the run."""
    replanned: list[tuple[int, int]] = field(default_factory=list)
    done: int = 0
    seconds: float = 0.0
    skipped: list[int] = field(default_factory=list)
    """Steps that were not finite."""
    log_bytes: int = 0
    """How much of the metrics log belongs to these steps."""
    streaks: dict[str, int] = field(default_factory=dict)
    collapses: list[str] = field(default_factory=list)


def save_checkpoint(folder: Path, trainer: Trainer, state: TrainingState) -> None:
    tensors = dict(trainer.method.state_dict())
    for name, parameter in trainer.method.named_parameters():
        for slot, value in trainer.optimiser.state.get(parameter, {}).items():
            tensors[f"{_OPTIMISER}{name}/{slot}"] = value
    path, replaced = folder / CHECKPOINT, folder / f".{_PREVIOUS}{PARTIAL_SUFFIX}"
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


def drop_previous(folder: Path) -> None:
    (folder / _PREVIOUS).unlink(missing_ok=True)


def resume(folder: Path, trainer: Trainer) -> TrainingState | None:
    """From the newest checkpoint that is whole, if there is one. A damaged one is set aside."""
    path = folder / CHECKPOINT
    while path.exists():
        try:
            return load_checkpoint(folder, trainer)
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


def load_checkpoint(folder: Path, trainer: Trainer) -> TrainingState:
    path = folder / CHECKPOINT
    tensors, description = read_tensors(path, "Delete it to train again from the start.")
    slots = {name: tensors.pop(name) for name in list(tensors) if name.startswith(_OPTIMISER)}
    load_strictly(trainer.method, tensors, path)
    parameters = dict(trainer.method.named_parameters())
    for key, value in slots.items():
        _, name, slot = key.split("/")
        parameter = parameters[name]
        # Fused optimisers walk memory in order, so state must have its parameter's layout.
        laid_out = torch.empty_like(parameter).copy_(value) if value.ndim else value.to(parameter.device)
        trainer.optimiser.state[parameter][slot] = laid_out
    distributed.broadcast_message("load", str(folder))
    return TrainingState(**description)
