"""A network as one ONNX graph, which runs without PyTorch."""

import logging
import threading
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fewsight.core.errors import FewsightError
from fewsight.core.outputs import output_path
from fewsight.core.threads import ignoring_warnings

# The exporter patches PyTorch while it traces.
_EXPORTING = threading.Lock()


def write_graph(network: nn.Module, input_shape: tuple[int, ...], path: Path) -> None:
    """Write ``network`` as a graph from ``pixel_values`` [images, *input_shape] to ``features``."""
    log = logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        # The exporter warns of its own internals, which users can do nothing about.
        with _EXPORTING, ignoring_warnings(), output_path(path) as scratch:
            program = torch.onnx.export(
                network.eval(),
                (torch.zeros(2, *input_shape),),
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


def _drop_provenance(part: Any) -> None:
    """Clear the exporter's notes from all parts of a model: their stack traces hold this machine's paths."""
    for field, value in part.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            part.ClearField(field.name)
        elif field.message_type is not None:
            members = [value] if hasattr(value, "ListFields") else value
            for member in members:
                _drop_provenance(member)
