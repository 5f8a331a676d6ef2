"""An encoder of ours as one ONNX graph, which runs without PyTorch."""

import logging
import threading
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fewsight.core.errors import FewsightError
from fewsight.core.outputs import output_path
from fewsight.core.threads import ignoring_warnings
from fewsight.encoders.network import NetworkEncoder
from fewsight.predictor.export.snippet import write_checked_snippet

# The exporter patches PyTorch while it traces.
_EXPORTING = threading.Lock()
_LOADING = 'session = onnxruntime.InferenceSession(str(folder / "model.onnx"))'
_RUNNING = '    return session.run(["features"], {"pixel_values": batch})[0]'


class _Features(nn.Module):
    def __init__(self, encoder: NetworkEncoder) -> None:
        super().__init__()
        self.parts, self.pooled = encoder.network(), encoder.pooled

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        return self.pooled(pixel_values)


def _drop_provenance(part: Any) -> None:
    """Clear the exporter's notes from all parts of a model: their stack traces hold this machine's paths."""
    for field, value in part.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            part.ClearField(field.name)
        elif field.message_type is not None:
            for member in [value] if hasattr(value, "ListFields") else value:
                _drop_provenance(member)


def export_onnx(encoder: NetworkEncoder, folder: Path) -> tuple[str, float]:
    size, log = encoder.backbone.config.size, logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        # The exporter warns of its own internals, which users can do nothing about.
        with _EXPORTING, ignoring_warnings(), output_path(folder / "model.onnx") as scratch:
            program = torch.onnx.export(
                _Features(encoder).eval(),
                (torch.zeros(2, encoder.backbone.bands, size, size),),
                input_names=["pixel_values"],
                output_names=["features"],
                dynamic_shapes=({0: "images"},),
                verbose=False,
            )
            assert program is not None
            model = program.model_proto
            _drop_provenance(model)
            scratch.write_bytes(model.SerializeToString())
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise FewsightError(
            f"PyTorch cannot write this backbone as ONNX ({cause}). Use --format timm."
        ) from error
    finally:
        log.setLevel(level)
    return write_checked_snippet(encoder, folder, "onnxruntime", "import onnxruntime", _LOADING, _RUNNING)
