"""Features that need packages beyond the usual install."""

from importlib.util import find_spec

from fewsight.core.errors import FewsightError

_MODULES = {
    "geo": ("rasterio",),
    "onnx": ("onnx", "onnxscript", "onnxruntime"),
    "slurm": ("submitit",),
    "tensorboard": ("tensorboard",),
}


def has_extra(extra: str) -> bool:
    return all(map(find_spec, _MODULES[extra]))


def install_command(extra: str) -> str:
    return f"pip install 'fewsight[{extra}]'"


def require_extra(extra: str, purpose: str) -> None:
    if not has_extra(extra):
        raise FewsightError(f"{purpose} needs {' and '.join(_MODULES[extra])}: {install_command(extra)}")
