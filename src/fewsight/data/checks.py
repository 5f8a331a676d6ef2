"""What in a data set would flatter or muddle a score."""

from collections.abc import Iterable, Sequence

import numpy as np

from fewsight.core.results import Record
from fewsight.data.catalogue import Catalogue
from fewsight.data.wording import counted, examples

_LEAK = "in more than one split, which is a leak"


class DataFaults(Record):
    duplicates: list[list[str]]
    """Sets of paths with identical content."""
    conflicting_duplicates: list[list[str]]
    """Those sets whose members have different labels."""
    leaks: list[list[str]]
    """Those sets whose members lie in different splits."""
    leaking_groups: list[str]
    """Groups with members in different splits."""
    classes_not_in_training: list[str]


class DataChecks(DataFaults):
    def notices(self) -> list[str]:
        lines = [
            f"{counted(len(sets), 'set')} of identical images {what}: "
            f"{examples([examples(paths, 3, ' = ') for paths in sets], 2, '; ')}."
            for sets, what in (
                (self.duplicates, "found"),
                (self.conflicting_duplicates, "with different labels"),
                (self.leaks, _LEAK),
            )
            if sets
        ]
        if groups := self.leaking_groups:
            lines.append(f"{counted(len(groups), 'group')} {_LEAK}: {examples(groups)}.")
        if classes := self.classes_not_in_training:
            lines.append(
                f"{counted(len(classes), 'class', 'classes')} with no training image: {examples(classes)}."
            )
        return lines


def check(data: Catalogue) -> DataChecks:
    # Images of no split are trained on.
    splits = [split or "train" for split in data.splits]
    sets = _identical_rows(data.digests)

    def paths(chosen: Iterable[list[int]]) -> list[list[str]]:
        return [[data.paths[row] for row in rows] for rows in chosen]

    first_split: dict[str, str] = {}
    leaking = {
        group
        for group, split in zip(data.groups, splits, strict=True)
        # The id_ splits of WILDS share their groups with training by design.
        if group is not None and not split.startswith("id_") and first_split.setdefault(group, split) != split
    }
    trained = {label for label, split in zip(data.labels, splits, strict=True) if split == "train"} - {None}
    return DataChecks(
        duplicates=paths(sets),
        conflicting_duplicates=paths(conflicting_rows(data)),
        leaks=paths(rows for rows in sets if _differ(splits, rows)),
        leaking_groups=sorted(leaking),
        classes_not_in_training=[name for name in data.classes if trained and name not in trained],
    )


def conflicting_rows(data: Catalogue) -> list[list[int]]:
    """Return the rows of each set of identical images whose labels differ."""
    return [rows for rows in _identical_rows(data.digests) if _differ(data.labels, rows)]


def _identical_rows(digests: np.ndarray) -> list[list[int]]:
    _, ids, counts = np.unique(digests, return_inverse=True, return_counts=True)
    sets: dict[int, list[int]] = {}
    for row in np.flatnonzero(counts[ids] > 1).tolist():
        sets.setdefault(int(ids[row]), []).append(row)
    return list(sets.values())


def _differ(column: Sequence[str | None], rows: Iterable[int]) -> bool:
    return len({column[row] for row in rows} - {None}) > 1
