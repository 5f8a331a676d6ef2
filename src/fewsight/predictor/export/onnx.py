"""Writes an encoder as one ONNX graph, which runs without PyTorch."""

from pathlib import Path

from fewsight.encoders.network import NetworkEncoder
from fewsight.predictor.export.snippet import write_checked_snippet

_LOADING = 'session = onnxruntime.InferenceSession(str(folder / "model.onnx"))'
_RUNNING = '    return session.run(["features"], {"pixel_values": batch})[0]'


def export_onnx(encoder: NetworkEncoder, folder: Path) -> tuple[str, float]:
    """Write the files, and return the loading snippet and how far its features are from ours."""
    encoder.write_onnx(folder / "model.onnx")
    return write_checked_snippet(encoder, folder, "onnxruntime", "import onnxruntime", _LOADING, _RUNNING)
