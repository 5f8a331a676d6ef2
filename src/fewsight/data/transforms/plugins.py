"""Users' own changes to views."""

from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field

from fewsight.core.config import Config
from fewsight.core.errors import FewsightError
from fewsight.core.plugins import Registry
from fewsight.data.transforms.geometry import on_some, to_device


class ViewChange(Config):
    """A random change to every view, after the built-in ones. Its fields are the table ``views.NAME``."""

    name: ClassVar[str]
    probability: float = Field(1.0, ge=0, le=1)
    """The share of images that it is applied to."""

    def draw(self, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Every random choice for ``count`` images; the first axis of each is the image."""
        return {}

    def apply(self, images: torch.Tensor, drawn: dict[str, torch.Tensor]) -> torch.Tensor:
        """``images`` is float32 [B, C, S, S] in 0..1, and so is the result. It draws nothing."""
        raise NotImplementedError


VIEW_CHANGES: Registry[type[ViewChange]] = Registry("view")


def changed(
    change: ViewChange, views: torch.Tensor, rng: np.random.Generator, count: int, rows: slice
) -> torch.Tensor:
    """``views`` are ``rows`` of a batch of ``count``, and get the draws that they would get within it."""
    is_chosen, drawn = rng.random(count) < change.probability, change.draw(count, rng)
    for name, values in drawn.items():
        if np.shape(values)[:1] != (count,):
            raise FewsightError(
                f"The view {change.name} drew '{name}' with shape {list(np.shape(values))} for {count} "
                "images. Make the image its first axis."
            )

    def apply(some: torch.Tensor, at: np.ndarray | slice) -> torch.Tensor:
        own = {name: to_device(_single(values[rows][at]), some.device) for name, values in drawn.items()}
        result = change.apply(some.float(), own)
        if getattr(result, "shape", None) != some.shape:
            raise FewsightError(
                f"The view {change.name} must return a tensor of the shape that it was given, "
                f"{list(some.shape)}. Mend its apply."
            )
        return result.to(some.dtype)

    return on_some(views, is_chosen[rows], apply)


def _single(values: Any) -> np.ndarray:
    return values.astype(np.float32) if values.dtype == np.float64 else values
