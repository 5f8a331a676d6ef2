"""A class for each pixel. ``stats/segmentation.py`` says how y and the scores count an image's pixels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

import numpy as np
from PIL import Image

from fewsight.core.errors import FewsightError
from fewsight.core.messages import examples
from fewsight.stats.segmentation import MeanIoU
from fewsight.targets.base import Calibration, Target

VOID = -1
"""In a mask of class indices, a pixel that is neither learned from nor scored."""
MaskValue: TypeAlias = int | tuple[int, ...]
"""What a pixel of a mask holds: a number, or red, green and blue."""
_OTHER_COLUMNS = ("path", "group", "unfamiliar")
_SMALLEST_SIDE = 2


def value_in_words(value: MaskValue) -> str:
    """Write a number as it is, and a colour as ``#rrggbb``."""
    return str(value) if isinstance(value, int) else f"#{bytes(value).hex()}"


@dataclass(frozen=True)
class Legend:
    """The classes of some masks, and what stands for each in the user's files."""

    names: tuple[str, ...] = ()
    values: tuple[MaskValue, ...] = ()
    void: tuple[MaskValue, ...] = ()
    is_named: bool = False
    """Whether the user gave the names. Otherwise they are the values in words."""
    palette: tuple[int, ...] = ()
    """Of palette masks: red, green and blue for each index in turn."""

    def in_words(self) -> str:
        """List the classes, each with its value."""
        classes = [
            name if name == value_in_words(value) else f"{name} ({value_in_words(value)})"
            for name, value in zip(self.names, self.values, strict=True)
        ]
        return examples(classes, 12)


@dataclass(frozen=True, eq=False)
class Mask:
    """One image's mask. Its pixels stay on disk until they are asked for."""

    source: str
    """The file that it comes from, as the user knows it."""
    legend: Legend
    counts: tuple[int, ...]
    """How many pixels each class of the legend has."""
    key: str
    """A hash of what is painted."""
    read: Callable[[], np.ndarray] = field(repr=False)
    """Gives [H, W] int16 for the upright image: places in the legend, or ``VOID``."""

    def __str__(self) -> str:
        return self.source


@dataclass(frozen=True)
class Masks(Target):
    """Semantic segmentation."""

    legend: Legend = Legend()
    painted: int = field(default=0, compare=False)
    """How many classes have pixels in the masks that it was made from."""

    kind = "segmentation"
    noun = "masks"
    metrics = (MeanIoU(),)
    head = "pixel classifier"
    reads_patches = True
    takes_arrays = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "names", list(self.legend.names))

    @classmethod
    def recognises(cls, labels: Sequence[Any]) -> bool:
        def is_picture(label: Any) -> bool:
            if isinstance(label, np.ndarray):
                return label.ndim > 1 and sorted(label.shape)[-2] >= _SMALLEST_SIDE
            return isinstance(label, Image.Image)

        first = next((label for label in labels if label is not None), None)
        return is_picture(first) and all(label is None or is_picture(label) for label in labels)

    @classmethod
    def of(cls, labels: Sequence[Any], order: Sequence[str] = ()) -> Self:
        masks = [label for label in labels if isinstance(label, Mask)]
        if not masks:
            return cls()
        legend = masks[0].legend
        return cls(legend, int(np.count_nonzero(cls(legend).encode(masks).sum(axis=0))))

    @property
    def can_be_learned(self) -> bool:
        return self.painted > 1

    def indices(self, mask: Mask) -> np.ndarray:
        """Return [H, W] int16: each pixel's place in ``names``, or ``VOID``."""
        own = mask.read()
        # The entry at the end is what VOID picks.
        return (
            own if mask.legend == self.legend else np.append(self._places(mask), VOID).astype(np.int16)[own]
        )

    def _places(self, mask: Mask) -> np.ndarray:
        """Return where each class of a mask's own legend is in this one: by its name, or else its value."""
        ours, theirs = self.legend, mask.legend
        if theirs == ours:
            return np.arange(len(ours.names))
        by_name = {name.casefold(): place for place, name in enumerate(ours.names)}
        by_value = dict.fromkeys(ours.void, VOID) | {value: place for place, value in enumerate(ours.values)}
        places = []
        for name, value, count in zip(theirs.names, theirs.values, mask.counts, strict=True):
            if ours.is_named and theirs.is_named:
                place = by_name.get(name.casefold())
            else:
                # A black mask is often saved in grey.
                place = by_value.get(value, by_value.get((value,) * 3) if isinstance(value, int) else None)
            if place is None and count:
                raise FewsightError(
                    f"The mask {mask.source} has {name}, which is not among the model's classes: "
                    f"{ours.in_words()}. Correct the mask, or make a new model with that class."
                )
            places.append(VOID if place is None else place)
        return np.array(places)

    def encode(self, labels: Sequence[Any]) -> np.ndarray:
        y = np.zeros((len(labels), len(self.names) + 1), np.int64)
        for row, mask in enumerate(labels):
            if mask is not None:
                np.add.at(y[row], self._places(mask), mask.counts)
        return y[:, :-1]

    def is_known(self, y: np.ndarray) -> np.ndarray:
        return y.sum(axis=1) > 0

    def strata(self, y: np.ndarray) -> np.ndarray:
        """Set the masks of one class apart, as those of faultless parts are."""
        return np.unique(np.count_nonzero(y, axis=1) > 1, return_inverse=True)[1]

    def losses(self, scores: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return one minus each image's own mean IoU."""
        hits, unions = MeanIoU().records(scores, y).transpose(1, 0, 2)
        return 1 - (hits / np.maximum(unions, 1)).sum(axis=1) / np.maximum(
            np.count_nonzero(unions, axis=1), 1
        )

    def decide(self, scores: np.ndarray, calibration: Calibration) -> dict[str, Sequence[Any]]:
        pixels = scores.sum(axis=1)
        shares = pixels / np.maximum(pixels.sum(axis=1, keepdims=True), 1)
        titles = [f"{name} (class)" if name in _OTHER_COLUMNS else name for name in self.names]
        return dict(zip(titles, shares.T.tolist(), strict=True))

    def predicted_labels(self, scores: np.ndarray) -> list[Any]:
        return [None] * len(scores)

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, **vars(self.legend)}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        def values(name: str) -> tuple[MaskValue, ...]:
            return tuple(value if isinstance(value, int) else tuple(value) for value in stored[name])

        names = tuple(stored["names"])
        legend = Legend(names, values("values"), values("void"), stored["is_named"], tuple(stored["palette"]))
        return cls(legend, len(names))
