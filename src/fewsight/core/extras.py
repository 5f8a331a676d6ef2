"""Features that need packages beyond the usual install."""

from importlib.util import find_spec

from fewsight.core.errors import FewsightError

EXTRAS = {
    "dicom": {"pydicom": "pydicom>=3.0.2"},
    "geo": {"pyogrio": "pyogrio>=0.12", "rasterio": "rasterio>=1.4", "shapely": "shapely>=2.1"},
    "heic": {"pillow_heif": "pillow-heif>=0.22"},
    "label": {"starlette": "starlette>=0.47", "uvicorn": "uvicorn>=0.30"},
    "onnx": {"onnx": "onnx>=1.18", "onnxruntime": "onnxruntime>=1.22", "onnxscript": "onnxscript>=0.7"},
    "pcam": {"gdown": "gdown>=5"},
    "slurm": {"submitit": "submitit>=1.5"},
    "tensorboard": {"tensorboard": "tensorboard>=2.18"},
    "video": {"av": "av>=19.2"},
}
"""Each extra's modules, with their requirements as in pyproject.toml."""


def has_extra(extra: str) -> bool:
    """Tell whether all the packages of an extra are installed."""
    return all(map(find_spec, EXTRAS[extra]))


def install_command(extra: str) -> str:
    """Return the command that installs an extra.

    It names the packages, as fewsight is on no index. Double quotes suit every shell, Windows' too.
    """
    return "pip install " + " ".join(f'"{requirement}"' for requirement in EXTRAS[extra].values())


def require_extra(extra: str, purpose: str) -> None:
    """Refuse to go on without an extra. ``purpose`` opens the message."""
    if not has_extra(extra):
        raise FewsightError(f"{purpose} needs the extra '{extra}': {install_command(extra)}")
