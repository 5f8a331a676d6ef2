"""``export``: weights for other tools."""

from pathlib import Path

import torch

from fewsight.core.errors import FewsightError, unknown_name
from fewsight.core.extras import require_extra
from fewsight.core.outputs import write_text
from fewsight.core.results import Result
from fewsight.core.run_folder import RunFolder, claim
from fewsight.encoders.network import NetworkEncoder
from fewsight.predictor.export import onnx, transformers
from fewsight.predictor.export.timm import export_timm
from fewsight.workflows.export.model_card import model_card
from fewsight.workflows.pretrain.result import TrainingResult
from fewsight.workflows.run.result import RunResult

_FORMATS = {
    "timm": export_timm,
    "transformers": transformers.export_transformers,
    "onnx": onnx.export_onnx,
}


class Exported(Result):
    out: Path
    format: str
    snippet: str
    """Python that loads the model without fewsight, and defines ``embed(images)``."""
    largest_difference: float
    """Between the snippet's features and ours, on made-up images."""


def export(folder: str | Path, out: str | Path, *, format: str = "timm") -> Exported:
    """Write the encoder in ``folder`` to the new folder ``out``, checked against our own features.

    ``format`` is ``timm``, ``transformers`` or ``onnx``. The folder also gets the preprocessing, a model
    card and ``load.py``.
    """
    if format not in _FORMATS:
        raise unknown_name("format", format, _FORMATS)
    encoder = NetworkEncoder.load(folder, torch.device("cpu"))
    source = RunFolder.open(folder)
    result = (RunResult if source.kind == "run" else TrainingResult).load(Path(folder).expanduser())
    config = encoder.backbone.config
    if config.is_plugin and format != "onnx":
        raise FewsightError(f"{format} does not know the backbone {config.kind}. Use --format onnx.")
    if format == "transformers" and (reason := transformers.refusal(config)):
        raise FewsightError(f"This encoder has no form in transformers: {reason}. Use --format timm or onnx.")
    if format == "onnx":
        require_extra("onnx", "ONNX export")
    with claim(out, "export", {"format": format, "encoder": encoder.fingerprint()}) as target:
        snippet, difference = _FORMATS[format](encoder, target.path)
        card = model_card(result, format, config.size, encoder.backbone.bands, encoder.outside, difference)
        write_text(target.path / "README.md", card)
    return Exported(out=target.path, format=format, snippet=snippet, largest_difference=difference)
