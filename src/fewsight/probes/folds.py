"""Cross-validation folds that keep units (groups and duplicates) whole."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fewsight.core.seeds import numpy_generator


class Fold(NamedTuple):
    train: np.ndarray
    test: np.ndarray


def folds_of(assignment: np.ndarray) -> list[Fold]:
    """One fold for each value in ``assignment`` [n], so none is empty."""
    return [
        Fold(np.flatnonzero(assignment != k), np.flatnonzero(assignment == k)) for k in np.unique(assignment)
    ]


def unit_table(labels: np.ndarray, units: np.ndarray) -> np.ndarray:
    """[units, C] how many images of each class each unit holds."""
    ids = np.unique(units, return_inverse=True)[1]
    table = np.zeros((ids.max() + 1, labels.max() + 1), dtype=np.int32)
    np.add.at(table, (ids, labels), 1)
    return table


def units_per_class(labels: np.ndarray, units: np.ndarray) -> np.ndarray:
    return (unit_table(labels, units) > 0).sum(0)


def stratified_assignment(
    labels: np.ndarray, units: np.ndarray, folds: int, seed: int, repeat: int = 0
) -> np.ndarray:
    """[n] fold numbers. The units of each class are shuffled and dealt round like cards.

    Nothing but a unit's commonest label is looked at, which is what makes labels exchangeable within
    a fold, and so the permutation test exact.
    """
    commonest = unit_table(labels, units).argmax(1)
    order = numpy_generator(seed, "folds", repeat).permutation(len(commonest))
    order = order[np.argsort(commonest[order], kind="stable")]
    return (np.argsort(order) % folds)[np.unique(units, return_inverse=True)[1]]


@dataclass(frozen=True)
class Scheme:
    assignments: np.ndarray
    """[R, n] the fold in which each image is held out, in each repeat."""
    leaves_one_out: bool

    @classmethod
    def leave_one_out(cls, units: np.ndarray) -> "Scheme":
        return cls(units[None], True)

    @classmethod
    def stratified(
        cls, labels: np.ndarray, units: np.ndarray, folds: int, repeats: int, seed: int
    ) -> "Scheme":
        return cls(
            np.stack([stratified_assignment(labels, units, folds, seed, r) for r in range(repeats)]), False
        )

    def __str__(self) -> str:
        repeats, images = self.assignments.shape
        folds = len(np.unique(self.assignments[0]))
        if self.leaves_one_out:
            return "leave-one-out" if folds == images else f"leave-one-group-out over {folds} groups"
        return f"{folds} stratified folds" + (f", repeated {repeats} times" if repeats > 1 else "")


def suits_leave_one_out(units: np.ndarray) -> bool:
    """Whether one fit a unit is affordable."""
    count = len(np.unique(units))
    return count <= 10 or (count <= 100 and count * len(units) <= 20_000)
