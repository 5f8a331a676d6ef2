"""The three parts of a pretrained encoder: preprocessing, backbone and pooling."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn

from fewsight.core.errors import FewsightError
from fewsight.encoders.pooling_suffix import POOLINGS, Pooling


@dataclass(frozen=True)
class Preprocessing:
    """The model's own resizing, cropping and normalisation."""

    apply: Callable[[Sequence[Image.Image]], Mapping[str, Tensor]]
    """RGB pictures to the backbone's keyword arguments, among them ``pixel_values``."""
    mean: tuple[float, ...]
    std: tuple[float, ...]
    settings: dict[str, Any]
    """Everything else that decides the result, for fingerprints."""


class Hidden(NamedTuple):
    patches: Tensor
    """[B, N, D], without class or register tokens. For a convolutional net, its last map's positions."""
    cls: Tensor | None
    head: Tensor | None


class Backbone(nn.Module):
    """A library's model, whose ``forward(pixel_values, ...)`` gives :class:`Hidden`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model: Any = model


def pool(hidden: Hidden, pooling: Pooling) -> Tensor:
    """[B, D]"""
    pooled = hidden.patches.mean(1) if pooling == "mean" else getattr(hidden, pooling)
    if pooled is None:
        raise FewsightError(f"This model has no '{pooling}' pooling ({POOLINGS[pooling]}). Choose @mean.")
    return pooled


def positions(feature_map: Tensor) -> Tensor:
    """[B, D, H, W] as [B, H·W, D]."""
    return torch.flatten(feature_map, 2).transpose(1, 2)


class Parts(NamedTuple):
    preprocessing: Preprocessing
    backbone: Backbone
    pooling: Pooling
