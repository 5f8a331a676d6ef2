"""What polygons, points and mask rasters have in common once they are read: each paints a scene's pixels."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import numpy as np

from fewsight.core.errors import FewsightError

BACKGROUND = "background"
USUAL_VOID = 255

# What a canvas holds where there is no class.
UNSAID = -1
CONTESTED = -2

Paint = Callable[[int, int, int, int], np.ndarray]
"""Takes top, left, height and width, and gives a canvas: the value of each pixel's class, as int16."""


class LabelsElsewhere(FewsightError):
    """No label lies on any scene."""


@dataclass(frozen=True)
class Painter:
    """The labels of one scene."""

    opened: Callable[[], AbstractContextManager[Paint]]
    points: np.ndarray = field(default_factory=lambda: np.empty((0, 3), int))
    """The row, column and value of each."""


@dataclass(frozen=True)
class SceneLabels:
    """The labels of all scenes."""

    names: Mapping[int, str]
    """The classes, by their values in the masks."""
    painters: Mapping[str, Painter]
    """By the names of the scenes that have any."""
    digests: Sequence[tuple[str, str]]
    """The name of each file, and a hash of all that was read from it."""
    has_masks: bool = True
    """Points alone give none."""

    @property
    def void(self) -> int:
        """The value of a pixel without a class."""
        return max(set(range(USUAL_VOID + 1)) - set(self.names))

    def is_background(self, value: int) -> bool:
        """Tell whether a value is named so, or is the 0 of a mask that has one other class."""
        name = self.names.get(value, "")
        return name.lower() == BACKGROUND or (name == "0" and len(self.names) == 2)


def blank_canvas(height: int, width: int) -> np.ndarray:
    """Return a canvas of which nothing is said."""
    return np.full((height, width), UNSAID, np.int16)


def add_to(
    canvas: np.ndarray, where: np.ndarray | tuple[np.ndarray, np.ndarray], values: np.ndarray | int
) -> None:
    """Give some pixels their classes. One that has another class already becomes contested."""
    before = canvas[where]
    canvas[where] = np.where((before == UNSAID) | (before == values), values, CONTESTED)
