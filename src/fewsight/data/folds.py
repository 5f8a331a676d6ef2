"""Cross-validation folds that keep groups whole. Here, the copies of one picture are a group too."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fewsight.data import splits_0_1
from fewsight.data.splits import seeded_order


class Fold(NamedTuple):
    """The rows to train on and to test on in one fold."""

    train: np.ndarray
    test: np.ndarray


def folds_of(assignment: np.ndarray) -> list[Fold]:
    """Return one fold for each value in ``assignment`` [n], so that none is empty."""
    return [
        Fold(np.flatnonzero(assignment != k), np.flatnonzero(assignment == k)) for k in np.unique(assignment)
    ]


def class_counts_by_group(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return [groups, C]: how many images of each class each group holds."""
    ids = np.unique(groups, return_inverse=True)[1]
    table = np.zeros((ids.max() + 1, labels.max() + 1), dtype=np.int32)
    np.add.at(table, (ids, labels), 1)
    return table


def groups_per_class(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return [C]: how many groups hold an image of each class."""
    return (class_counts_by_group(labels, groups) > 0).sum(0)


def unit_strata(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return [groups] a number for each group's commonest label.

    Groups in which labels tie form a stratum of their own, as picking one would go by the classes' names.
    """
    table = class_counts_by_group(labels, groups)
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
    """Return [n] fold numbers that spread each class's groups evenly.

    Nothing but a group's commonest label and its seeded rank is looked at. That makes labels exchangeable
    within a fold, and so the permutation test exact.
    """
    keys, ids = np.unique(groups, return_inverse=True)
    order = seeded_order(keys, seed, "folds", repeat)
    if splits_0_1.in_force():
        return splits_0_1.dealt_folds(class_counts_by_group(labels, groups).argmax(axis=1), order, folds)[ids]
    strata = unit_strata(labels, groups)[order]
    assignment = np.zeros(len(keys), dtype=np.int64)
    dealt = 0
    # The strata take their turns by their first groups, and not by their names.
    for stratum in dict.fromkeys(strata.tolist()):
        members = order[strata == stratum]
        # Dealing round like cards keeps the folds level. Sorting the deal gives each fold a run of
        # neighbouring ranks, so that a new group moves only those at the ends of the runs.
        assignment[members] = np.sort((dealt + np.arange(len(members))) % folds)
        dealt += len(members)
    return assignment[ids]


@dataclass(frozen=True)
class Scheme:
    """The folds of a cross-validation, in each of its repeats."""

    assignments: np.ndarray
    """[R, n] the fold in which each image is held out, in each repeat."""
    leaves_one_out: bool

    @classmethod
    def leave_one_out(cls, groups: np.ndarray) -> "Scheme":
        """Return the scheme that holds out one group at a time."""
        return cls(groups[None], leaves_one_out=True)

    @classmethod
    def stratified(
        cls, labels: np.ndarray, groups: np.ndarray, folds: int, repeats: int, seed: int
    ) -> "Scheme":
        """Return a scheme of repeated stratified folds."""
        assignments = [
            stratified_assignment(labels, groups, folds, seed, repeat) for repeat in range(repeats)
        ]
        return cls(np.stack(assignments), leaves_one_out=False)

    def __str__(self) -> str:
        repeats, images = self.assignments.shape
        folds = len(np.unique(self.assignments[0]))
        if self.leaves_one_out:
            return "leave-one-out" if folds == images else f"leave-one-group-out over {folds} groups"
        return f"{folds} stratified folds" + (f", repeated {repeats} times" if repeats > 1 else "")


def suits_leave_one_out(groups: np.ndarray) -> bool:
    """Tell whether one fit for each group is affordable."""
    count = len(np.unique(groups))
    return count <= 10 or (count <= 100 and count * len(groups) <= 20_000)
