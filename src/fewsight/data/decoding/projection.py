"""Making one image of the planes of a z-stack."""

from typing import Literal, TypeAlias

import numpy as np

Projection: TypeAlias = Literal["max", "mean", "middle"]

_NOTES = {
    "max": "the z-stack is reduced to its maximum projection; --z mean and --z middle are the other ways",
    "mean": "the z-stack is reduced to its mean",
    "middle": "the z-stack is reduced to its middle plane",
}


def projected(values: np.ndarray, axis: int, how: Projection | None) -> np.ndarray:
    """Return the values without their z axis, in their own type."""
    if how == "middle":
        return values.take(values.shape[axis] // 2, axis)
    if how == "mean":
        mean = values.mean(axis, dtype=np.float64)
        return (mean if values.dtype.kind == "f" else mean.round()).astype(values.dtype)
    return np.fmax.reduce(values, axis)


def projection_note(how: Projection | None) -> str:
    """Return the note that an image gets for having been projected."""
    return _NOTES[how or "max"]
