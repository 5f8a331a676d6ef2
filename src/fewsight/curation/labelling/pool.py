"""The images that can be labelled, and which of them are kept back for checks."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from fewsight.data.dataset import Dataset
from fewsight.data.splits import drawn_for_checks, group_keys, reserved_for_checks, seeded_order


class Roles(NamedTuple):
    """What the rows of a set may be used for. Each list of rows is in the pool's random order."""

    is_reserved: np.ndarray
    """[n] bool. No model learns from these images, chooses them, or shows its answer to them."""
    training: np.ndarray
    checks: np.ndarray
    asked: np.ndarray
    """The training rows and the skipped ones. What is like a skipped image would be skipped too."""
    to_choose: np.ndarray
    to_check: np.ndarray


@dataclass(frozen=True, eq=False)
class LabellingPool:
    """Some rows of a set."""

    rows: np.ndarray
    """In a random order that rests on the images' content, so that any start of it is a random sample."""
    groups: np.ndarray
    """[n] the group of each row of the whole set, which only holds for ``rows``."""
    pictures: np.ndarray
    """[n] a number that identical images share."""

    @classmethod
    def of(cls, items: Dataset, rows: np.ndarray) -> Self:
        """Return the pool of these ``rows``."""
        groups = np.zeros(len(items), np.int64)
        groups[rows] = group_keys(items.subset(rows))
        order = seeded_order(items.content_hashes[rows], 0, "labelling")
        return cls(rows[order], groups, np.unique(items.content_hashes, return_inverse=True)[1])

    def distinct_rows(self) -> np.ndarray:
        """Return one row of each picture. Identical images follow each other in the order."""
        return self.rows[np.append(True, np.diff(self.pictures[self.rows]) != 0)]

    def roles(self, is_labelled: np.ndarray, is_check: np.ndarray, is_skipped: np.ndarray) -> Roles:
        """Divide the pool, given [n] bool for each row of the whole set."""
        rows = self.rows
        is_reserved = np.zeros(len(self.groups), bool)
        is_reserved[rows] = reserved_for_checks(*self._drawn_groups, is_labelled[rows], is_check[rows])
        is_answered = np.zeros(len(self.pictures), bool)
        is_answered[self.pictures[is_labelled | is_skipped]] = True
        labelled = rows[is_labelled[rows]]
        distinct = self.distinct_rows()
        unasked = distinct[~is_answered[self.pictures[distinct]]]
        return Roles(
            is_reserved,
            training=labelled[~is_reserved[labelled]],
            checks=labelled[is_reserved[labelled]],
            asked=rows[(is_labelled | is_skipped)[rows] & ~is_reserved[rows]],
            to_choose=unasked[~is_reserved[unasked]],
            to_check=unasked[is_reserved[unasked]],
        )

    @cached_property
    def _drawn_groups(self) -> tuple[np.ndarray, np.ndarray]:
        """The groups of ``rows`` as small numbers, which are quick to look up, and which are drawn."""
        groups = self.groups[self.rows]
        return np.unique(groups, return_inverse=True)[1], drawn_for_checks(groups)
