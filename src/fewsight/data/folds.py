"""Cross-validation folds that keep units (groups and duplicates) whole."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fewsight.data import splits_0_1
from fewsight.data.splits import seeded_order


class Fold(NamedTuple):
    train: np.ndarray
    test: np.ndarray


def folds_of(assignment: np.ndarray) -> list[Fold]:
    """One fold for each value in ``assignment`` [n], so none is empty."""
    return [
        Fold(np.flatnonzero(assignment != k), np.flatnonzero(assignment == k)) for k in np.unique(assignment)
    ]


def unit_table(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """[units, C] how many images of each class each unit holds."""
    ids = np.unique(groups, return_inverse=True)[1]
    table = np.zeros((ids.max() + 1, labels.max() + 1), dtype=np.int32)
    np.add.at(table, (ids, labels), 1)
    return table


def groups_per_class(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return (unit_table(labels, groups) > 0).sum(0)


def unit_strata(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return [units] a number for each unit's commonest label.

    Units in which labels tie form a stratum of their own, as picking one would go by the classes' names.
    """
    table = unit_table(labels, groups)
    strata = table.argmax(axis=1)
    is_commonest = table == table.max(axis=1, keepdims=True)
    is_tied = is_commonest.sum(axis=1) > 1
    if is_tied.any():
        ties = np.unique(is_commonest[is_tied], axis=0, return_inverse=True)[1]
        strata[is_tied] = table.shape[1] + ties.ravel()
    return strata


def stratified_assignment(
    labels: np.ndarray, groups: np.ndarray, folds: int, seed: int, repeat: int = 0
) -> np.ndarray:
    """Return [n] fold numbers that spread each class's units evenly.

    Nothing but a unit's commonest label and its seeded rank is looked at. That makes labels exchangeable
    within a fold, and so the permutation test exact.
    """
    keys, ids = np.unique(groups, return_inverse=True)
    order = seeded_order(keys, seed, "folds", repeat)
    if splits_0_1.in_force():
        return splits_0_1.dealt_folds(unit_table(labels, groups).argmax(axis=1), order, folds)[ids]
    strata = unit_strata(labels, groups)[order]
    assignment = np.zeros(len(keys), dtype=np.int64)
    dealt = 0
    # The strata take their turns by their first units, and not by their names.
    for stratum in dict.fromkeys(strata.tolist()):
        members = order[strata == stratum]
        # Dealing round like cards keeps the folds level. Sorting the deal gives each fold a run of
        # neighbouring ranks, so that a new unit moves only those at the ends of the runs.
        assignment[members] = np.sort((dealt + np.arange(len(members))) % folds)
        dealt += len(members)
    return assignment[ids]


@dataclass(frozen=True)
class Scheme:
    assignments: np.ndarray
    """[R, n] the fold in which each image is held out, in each repeat."""
    leaves_one_out: bool

    @classmethod
    def leave_one_out(cls, groups: np.ndarray) -> "Scheme":
        return cls(groups[None], True)

    @classmethod
    def stratified(
        cls, labels: np.ndarray, groups: np.ndarray, folds: int, repeats: int, seed: int
    ) -> "Scheme":
        return cls(
            np.stack([stratified_assignment(labels, groups, folds, seed, r) for r in range(repeats)]), False
        )

    def __str__(self) -> str:
        repeats, images = self.assignments.shape
        folds = len(np.unique(self.assignments[0]))
        if self.leaves_one_out:
            return "leave-one-out" if folds == images else f"leave-one-group-out over {folds} groups"
        return f"{folds} stratified folds" + (f", repeated {repeats} times" if repeats > 1 else "")


def suits_leave_one_out(groups: np.ndarray) -> bool:
    """Whether one fit a unit is affordable."""
    count = len(np.unique(groups))
    return count <= 10 or (count <= 100 and count * len(groups) <= 20_000)
