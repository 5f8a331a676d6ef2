"""A network as one ONNX graph, which runs without PyTorch."""

import logging
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fewsight.core.errors import FewsightError
from fewsight.core.outputs import write_bytes
from fewsight.core.threads import ignoring_warnings

INPUT = "pixel_values"
_MOST_BYTES = 2**31 - 2**26
"""A protobuf holds 2 GiB, of which a little goes on other things than weights."""
# The exporter patches PyTorch while it traces.
_EXPORTING = threading.Lock()


def traced_graph(
    network: nn.Module, inputs: Mapping[str, tuple[int | None, ...]], outputs: Sequence[str]
) -> Any:
    """Return ``network`` as an ONNX model from named ``inputs``, each [images, *shape], to ``outputs``.

    A shape may start with ``None``, for any number of windows.
    """
    if sum(tensor.nbytes for tensor in network.state_dict().values()) > _MOST_BYTES:
        raise FewsightError(
            "This network is too large for one ONNX file, which holds 2 GB. Use a smaller one."
        )
    examples = [torch.zeros(2, *(side or 3 for side in shape)) for shape in inputs.values()]
    windows = [{} if shape[0] else {1: f"windows_{place}"} for place, shape in enumerate(inputs.values())]
    # Masks and position tables are cached when first used. Made during the trace, they would hold no values.
    with torch.no_grad():
        network.eval()(*examples)
    log = logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        # The exporter warns of its own internals, which users can do nothing about.
        with _EXPORTING, ignoring_warnings():
            program = torch.onnx.export(
                _OnList(network).eval(),
                (examples,),
                input_names=list(inputs),
                output_names=list(outputs),
                dynamic_shapes=([{0: "images"} | own for own in windows],),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise FewsightError(
            f"PyTorch cannot write this backbone as ONNX ({cause}). Export the encoder alone with --format "
            "timm, or run the model with fewsight.Predictor."
        ) from error
    finally:
        log.setLevel(level)
    assert program is not None
    model = program.model_proto
    _drop_provenance(model)
    return model


class _OnList(nn.Module):
    """A network that takes its inputs as one list, so that their shapes are given alike for any number."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: list[torch.Tensor]) -> Any:
        return self.network(*inputs)


def save_graph(model: Any, path: Path) -> None:
    """Write an ONNX model, with its weights, as one file."""
    write_bytes(path, model.SerializeToString())


def _drop_provenance(part: Any) -> None:
    """Clear the exporter's notes from all parts of a model: their stack traces hold this machine's paths."""
    for field, value in part.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            part.ClearField(field.name)
        elif field.message_type is not None:
            members = [value] if hasattr(value, "ListFields") else value
            for member in members:
                _drop_provenance(member)
