"""Everything needed to carry on, in one file that is replaced atomically."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

from fewsight.core import team
from fewsight.nn.weights import load_strictly, read_tensors, write_tensors
from fewsight.train.step import Trainer

CHECKPOINT = "checkpoint.safetensors"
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
    write_tensors(folder / CHECKPOINT, tensors, asdict(state))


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
    team.tell("load", str(folder))
    return TrainingState(**description)
