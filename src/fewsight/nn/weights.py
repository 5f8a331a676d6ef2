"""Tensors on disk as safetensors, written atomically and loaded strictly."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import nn

from fewsight.core.errors import FewsightError
from fewsight.core.files import write_bytes

_KEY = "fewsight"


def write_tensors(path: Path, tensors: Mapping[str, torch.Tensor], description: Mapping[str, Any]) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_bytes(path, save(plain, {_KEY: json.dumps(description)}))


def read_tensors(path: Path, fix: str) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """The tensors and their description. ``fix`` ends the message for a damaged file."""
    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            return {name: file.get_tensor(name).clone() for name in names}, json.loads(file.metadata()[_KEY])
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise FewsightError(f"{path} is missing, cut off or damaged ({error}). {fix}") from error


def load_strictly(
    module: nn.Module,
    tensors: Mapping[str, torch.Tensor],
    source: Path | str,
    fix: str = "Use the file as fewsight wrote it.",
) -> None:
    """No weight is left as it was, and none in the file goes unused."""
    expected = module.state_dict()
    matched = {name for name in expected if name in tensors and tensors[name].shape == expected[name].shape}
    missing, unexpected = sorted(expected.keys() - matched), sorted(tensors.keys() - matched)
    if missing or unexpected:
        raise FewsightError(
            f"The weights in {source} do not fit the model: {len(matched)} matched, "
            f"{len(missing)} missing and {len(unexpected)} unexpected, such as {(missing or unexpected)[0]}. "
            f"{fix}"
        )
    module.load_state_dict(tensors)
