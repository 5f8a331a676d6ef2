"""Finding what in a data set would flatter or muddle a score."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from fewsight.core.messages import Notice, counted, examples, notify, repeat_notice
from fewsight.core.results import Record
from fewsight.data.dataset import Dataset
from fewsight.targets.masks import Masks

_BLOCK_OF_TILES = re.compile(r" block \d+-\d+$")
"""Such a group is a piece of ground, which may well hold several classes."""
_LEAK = "in more than one split, which is a leak"


class DataFaults(Record):
    """The duplicates, leaks and untrained classes of a data set."""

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
    """The faults of a data set, with the notices that describe them."""

    def notices(self, prefix: str = "") -> list[str]:
        """Return a notice for each kind of fault that was found, with ``prefix`` in front of its text."""
        faults = [
            (self.duplicates, "found", "sets of identical images"),
            (self.conflicting_duplicates, "with different labels", "identical images with different labels"),
            (self.leaks, _LEAK, "identical images in more than one split"),
        ]
        notices: list[str] = []
        for sets, what, kind in faults:
            if sets:
                text = f"{prefix}{counted(len(sets), 'set')} of identical images {what}"
                notices.append(_notice_of_sets(text, kind, sets, " = "))
        if self.leaking_groups:
            text = f"{prefix}{counted(len(self.leaking_groups), 'group')} {_LEAK}"
            notices.append(Notice.of(text, "groups in more than one split", examples=self.leaking_groups))
        if self.classes_not_in_training:
            classes = self.classes_not_in_training
            text = f"{prefix}{counted(len(classes), 'class', 'classes')} with no training image"
            notices.append(Notice.of(text, "classes with no training image", examples=classes))
        return notices

    def notify(self, prefix: str = "") -> None:
        """Tell the user of each kind of fault."""
        for notice in self.notices(prefix):
            repeat_notice(notice)


class NearDuplicates(Record):
    """The near-duplicates of a data set."""

    near_duplicates: list[list[str]]
    """Sets of paths that are copies of one picture, and are not all identical."""
    conflicting_near_duplicates: list[list[str]]
    """Those sets whose members have different labels."""
    near_duplicate_leaks: list[list[str]]
    """Those sets whose members lie in different splits."""


def check(data: Dataset) -> DataChecks:
    """Find the duplicates, leaks and untrained classes in ``data``."""
    splits = _splits(data)
    sets = _equal_rows(data.content_hashes)

    first_split: dict[str, str] = {}
    leaking = set()
    for group, split in zip(data.groups, splits, strict=True):
        # The id_ splits of WILDS share their groups with training by design.
        if group is None or split.startswith("id_"):
            continue
        if first_split.setdefault(group, split) != split:
            leaking.add(group)
    labels = data.label_keys()
    trained = {label for label, split in zip(labels, splits, strict=True) if split == "train"} - {None}
    return DataChecks(
        duplicates=_paths(data, sets),
        conflicting_duplicates=_paths(data, conflicting_rows(data)),
        leaks=_paths(data, (rows for rows in sets if _differ(splits, rows))),
        leaking_groups=sorted(leaking),
        classes_not_in_training=[name for name in data.classes if trained and name not in trained],
    )


def check_near_duplicates(data: Dataset) -> NearDuplicates:
    """List the near-duplicates in ``data``, and tell the user of them."""
    sets = [
        rows for rows in _equal_rows(data.copy_keys()) if len(set(data.content_hashes[rows].tolist())) > 1
    ]
    splits = _splits(data)
    # No two pictures have quite the same mask.
    labels = [None] * len(data) if data.target_kind == Masks.kind else data.label_keys()
    found = NearDuplicates(
        near_duplicates=_paths(data, sets),
        conflicting_near_duplicates=_paths(data, (rows for rows in sets if _differ(labels, rows))),
        near_duplicate_leaks=_paths(data, (rows for rows in sets if _differ(splits, rows))),
    )
    for paths, what, kind in (
        (found.near_duplicates, "found", "sets of near-duplicates"),
        (found.conflicting_near_duplicates, "with different labels", "near-duplicates with different labels"),
        (found.near_duplicate_leaks, _LEAK, "near-duplicates in more than one split"),
    ):
        if paths:
            text = f"{counted(len(paths), 'set')} of near-duplicates {what}"
            repeat_notice(_notice_of_sets(text, kind, paths, " ≈ "))
    return found


def notify_of_mixed_groups(data: Dataset) -> None:
    """Name the groups that have two labels, where most have one and so seem to be specimens."""
    if not any(data.groups) or not data.classes:
        return
    labels: dict[str, set[str]] = defaultdict(set)
    for group, label in zip(data.groups, data.labels, strict=True):
        if group and label and not _BLOCK_OF_TILES.search(group):
            labels[group].add(label)
    mixed = [f"{group} ({' and '.join(sorted(own))})" for group, own in labels.items() if len(own) > 1]
    if 0 < 2 * len(mixed) <= len(labels):
        notify(
            f"Of the {len(labels):,} groups in {data.name}, {len(mixed):,} "
            f"{'has' if len(mixed) == 1 else 'have'} more than one label. Groups are scored only where each "
            "has one. If a group is one specimen, correct its labels",
            kind="groups with more than one label",
            examples=mixed,
        )


def conflicting_rows(data: Dataset) -> list[list[int]]:
    """Return the rows of each set of identical images whose labels differ."""
    labels = data.label_keys()
    return [rows for rows in _equal_rows(data.content_hashes) if _differ(labels, rows)]


def _notice_of_sets(text: str, kind: str, sets: Sequence[Sequence[str]], sign: str) -> Notice:
    return Notice.of(text, kind, examples=[examples(paths, 3, sign) for paths in sets])


def _splits(data: Dataset) -> list[str]:
    # Images of no split are trained on.
    return [split or "train" for split in data.splits]


def _paths(data: Dataset, sets: Iterable[list[int]]) -> list[list[str]]:
    return [[data.paths[row] for row in rows] for rows in sets]


def _equal_rows(keys: np.ndarray) -> list[list[int]]:
    _, ids, counts = np.unique(keys, return_inverse=True, return_counts=True)
    sets: dict[int, list[int]] = {}
    for row in np.flatnonzero(counts[ids] > 1).tolist():
        sets.setdefault(int(ids[row]), []).append(row)
    return list(sets.values())


def _differ(column: Sequence[str | None], rows: Iterable[int]) -> bool:
    return len({column[row] for row in rows} - {None}) > 1
