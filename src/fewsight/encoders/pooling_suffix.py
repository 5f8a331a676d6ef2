"""How a pretrained encoder's tokens become one vector, and the suffix (``@mean``) that chooses it."""

from pathlib import Path
from typing import Literal, TypeAlias

Pooling: TypeAlias = Literal["cls", "mean", "head"]
POOLINGS: dict[Pooling, str] = {
    "cls": "class token",
    "mean": "mean of the patch tokens",
    "head": "the model's own pooled output",
}


def split_pooling(spec: str) -> tuple[str, Pooling | None]:
    """The model's name or folder, and the pooling if one is named."""
    for pooling in POOLINGS:
        if spec.endswith(f"@{pooling}") and not Path(spec).expanduser().exists():
            return spec.removesuffix(f"@{pooling}"), pooling
    return spec, None
