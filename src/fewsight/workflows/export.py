"""``export``: weights for other tools."""

from pathlib import Path

import torch

from fewsight.core.errors import unknown_name
from fewsight.core.results import Result
from fewsight.core.run_folder import claim
from fewsight.encoders.network import NetworkEncoder
from fewsight.encoders.timm_export import export_timm

_FORMATS = {"timm": export_timm}


class Exported(Result):
    out: Path
    format: str
    snippet: str
    """Python that loads the model without fewsight, and defines ``embed(images)``."""
    largest_difference: float
    """Between the snippet's features and ours, on made-up images."""


def export(folder: str | Path, out: str | Path, *, format: str = "timm") -> Exported:
    """Write the encoder in ``folder`` to the new folder ``out``, checked against our own features."""
    if format not in _FORMATS:
        raise unknown_name("format", format, _FORMATS)
    encoder = NetworkEncoder.load(folder, torch.device("cpu"))
    with claim(out, "export", {"format": format, "encoder": encoder.fingerprint()}) as target:
        snippet, difference = _FORMATS[format](encoder, target.path)
    return Exported(out=target.path, format=format, snippet=snippet, largest_difference=difference)
