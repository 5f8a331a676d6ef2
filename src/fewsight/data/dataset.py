"""What is known about each item of a data set, whether the items are images or features."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from fewsight.core.results import Skipped


@dataclass(frozen=True, eq=False)
class Dataset:
    name: str
    paths: Sequence[str]
    """Unique, as shown to the user: relative to DATA, with forward slashes."""
    labels: Sequence[str | None]
    groups: Sequence[str | None]
    splits: Sequence[str | None]
    """``train``, ``val``, ``test``, or ``None`` where the data do not say."""
    content_hashes: np.ndarray
    """[n] uint64 hash of the decoded content; equal digests are duplicates."""
    skipped: Sequence[Skipped]
    stored_copy_keys: np.ndarray | None = field(default=None, kw_only=True)
    """What :meth:`copy_keys` gave for the images that these items stand for, if that was recorded."""

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def classes(self) -> list[str]:
        return sorted({label for label in self.labels if label is not None})

    def subset(self, indices: Sequence[int] | np.ndarray) -> Self:
        """These items, in this order."""
        rows = np.asarray(indices, dtype=np.int64)
        return replace(
            self,
            paths=[self.paths[row] for row in rows],
            labels=[self.labels[row] for row in rows],
            groups=[self.groups[row] for row in rows],
            splits=[self.splits[row] for row in rows],
            content_hashes=self.content_hashes[rows],
            stored_copy_keys=None if self.stored_copy_keys is None else self.stored_copy_keys[rows],
        )

    def sample(self, count: int) -> Self:
        """Up to ``count`` items, as good as random, that depend on the content alone and not on the order."""
        return self.subset(np.argsort(self.content_hashes, kind="stable")[:count])

    def distinct_rows(self) -> np.ndarray:
        """The first row of each set of duplicates, in order."""
        return np.sort(np.unique(self.content_hashes, return_index=True)[1])

    def labelled(self) -> Self:
        return self.subset([row for row, label in enumerate(self.labels) if label is not None])

    def codes(self, classes: Sequence[str]) -> np.ndarray:
        """[n] position of each label in ``classes``, or -1."""
        position: dict[str | None, int] = {name: code for code, name in enumerate(classes)}
        return np.array([position.get(label, -1) for label in self.labels], dtype=np.int64)

    def copy_keys(self) -> np.ndarray:
        """Return [n] uint64 keys that duplicates and near-duplicates share: the lowest digest among them.

        They are sought in the whole set as it was loaded, so a subset keeps the keys that it had there.
        """
        return self.content_hashes if self.stored_copy_keys is None else self.stored_copy_keys

    def copies(self) -> np.ndarray:
        """Return [n] ids from 0 that duplicates and near-duplicates share. Groups play no part."""
        return joined_by(self.copy_keys())

    def group_ids(self, near_duplicates: bool = True) -> np.ndarray:
        """Return [n] ids from 0 for the items that must stay on one side of a split.

        Items share an id if they share a group or are copies of one picture, even through a chain.
        """
        return joined_by(self.copy_keys() if near_duplicates else self.content_hashes, self.groups)

    def content_fingerprint(self) -> str:
        """Changes when the content or order of the items does."""
        return hashlib.blake2b(self.content_hashes.tobytes(), digest_size=12).hexdigest()

    def fingerprint(self) -> str:
        """Also changes when a label, group or split does."""
        described = (self.content_fingerprint(), list(self.labels), list(self.groups), list(self.splits))
        return hashlib.blake2b(ascii(described).encode(), digest_size=12).hexdigest()


def joined_by(*columns: np.ndarray | Sequence[str | None]) -> np.ndarray:
    """Return [n] ids from 0, in order of first appearance, for rows that are equal in any of ``columns``.

    ``None`` equals nothing. Rows that are joined through a chain share an id too.
    """
    count = len(columns[0])
    first_rows = np.concatenate([_first_equal_rows(column) for column in columns])
    return components(count, np.tile(np.arange(count), len(columns)), first_rows)


def components(count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the connected component of each of ``count`` nodes, numbered in order of first appearance."""
    graph = sparse.coo_array((np.ones(len(first), bool), (first, second)), shape=(count, count))
    labels = connected_components(graph, directed=False)[1]
    return np.unique(_first_equal_rows(labels), return_inverse=True)[1].astype(np.int64)


def _first_equal_rows(column: np.ndarray | Sequence[str | None]) -> np.ndarray:
    if isinstance(column, np.ndarray):
        _, first_rows, inverse = np.unique(column, return_index=True, return_inverse=True)
        return first_rows[inverse]
    first: dict[str, int] = {}
    rows = [row if key is None else first.setdefault(key, row) for row, key in enumerate(column)]
    return np.array(rows, np.int64)
