"""Writes tensors atomically as safetensors, and loads them strictly."""

import json
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from fewsight.core.errors import FewsightError
from fewsight.core.outputs import output_path

_KEY = "fewsight"
_TYPE_NAMES = {
    torch.bool: "BOOL",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    **{getattr(torch, f"float{bits}"): f"F{bits}" for bits in (16, 32, 64)},
    **{getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
}


def write_tensors(
    path: Path,
    tensors: Mapping[str, torch.Tensor],
    description: Mapping[str, Any],
    scratch_for: Callable[[Path], AbstractContextManager[Path]] = output_path,
) -> None:
    """Write a safetensors file, one tensor at a time, with ``description`` as its JSON metadata.

    The library's ``save_file`` needs every tensor contiguous and on the host at once. For a channels-last
    net that is a second copy: 288 MiB more for a file of 288 MiB, against 10 MiB here. It also reports a
    full disk with no error number, and makes a file that only its owner can read.
    """
    # The widest come first, so that every tensor is aligned.
    names = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))
    entries: dict[str, Any] = {"__metadata__": {_KEY: json.dumps(description)}}
    end = 0
    for name in names:
        tensor = tensors[name]
        if tensor.dtype not in _TYPE_NAMES:
            raise FewsightError(f"{name} cannot be saved, because it is a {tensor.dtype}. Make it a float32.")
        start = end
        end += tensor.nbytes
        entries[name] = {
            "dtype": _TYPE_NAMES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [start, end],
        }
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with scratch_for(path) as scratch, scratch.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name in names:
            file.write(_bytes_of(tensors[name]))


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    values = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    values.view(tensor.shape).copy_(tensor.detach())
    return values.view(torch.uint8).numpy().data


def read_tensors(path: Path, fix: str) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """Return a file's tensors and their description. ``fix`` ends the message for a damaged file."""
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
    """Load ``tensors``, or refuse if a weight would be left as it was or a tensor would go unused."""
    expected = module.state_dict()
    matched = {name for name in expected if name in tensors and tensors[name].shape == expected[name].shape}
    missing = sorted(expected.keys() - matched)
    unexpected = sorted(tensors.keys() - matched)
    if missing or unexpected:
        raise FewsightError(
            f"The weights in {source} do not fit the model: {len(matched)} matched, "
            f"{len(missing)} missing and {len(unexpected)} unexpected, such as {(missing or unexpected)[0]}. "
            f"{fix}"
        )
    module.load_state_dict(tensors)
