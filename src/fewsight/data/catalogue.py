"""What is known about each item of a data set, whether the items are images or features."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fewsight.core.results import Skipped


@dataclass(frozen=True, eq=False)
class Catalogue:
    name: str
    paths: Sequence[str]
    """Unique, as shown to the user: relative to DATA, with forward slashes."""
    labels: Sequence[str | None]
    groups: Sequence[str | None]
    splits: Sequence[str | None]
    """``train``, ``val``, ``test``, or ``None`` where the data do not say."""
    digests: np.ndarray
    """[n] uint64 hash of the decoded content; equal digests are duplicates."""
    skipped: Sequence[Skipped]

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
            digests=self.digests[rows],
        )

    def sample(self, count: int) -> Self:
        """Up to ``count`` items, as good as random, that depend on the content alone and not on the order."""
        return self.subset(np.argsort(self.digests, kind="stable")[:count])

    def distinct_rows(self) -> np.ndarray:
        """The first row of each set of duplicates, in order."""
        return np.sort(np.unique(self.digests, return_index=True)[1])

    def labelled(self) -> Self:
        return self.subset([row for row, label in enumerate(self.labels) if label is not None])

    def codes(self, classes: Sequence[str]) -> np.ndarray:
        """[n] position of each label in ``classes``, or -1."""
        position: dict[str | None, int] = {name: code for code, name in enumerate(classes)}
        return np.array([position.get(label, -1) for label in self.labels], dtype=np.int64)

    def units(self) -> np.ndarray:
        """[n] ids from 0. Items that share a group or are duplicates, even through a chain, share an id."""
        parent = list(range(len(self)))

        def root(row: int) -> int:
            while parent[row] != row:
                parent[row] = parent[parent[row]]
                row = parent[row]
            return row

        for keys in (self.digests.tolist(), self.groups):
            first: dict[object, int] = {}
            for row, key in enumerate(keys):
                if key is not None:
                    low, high = sorted((root(first.setdefault(key, row)), root(row)))
                    parent[high] = low
        return np.unique([root(row) for row in range(len(self))], return_inverse=True)[1].astype(np.int64)

    def content_fingerprint(self) -> str:
        """Changes when the content or order of the items does."""
        return hashlib.blake2b(self.digests.tobytes(), digest_size=12).hexdigest()

    def fingerprint(self) -> str:
        """Also changes when a label, group or split does."""
        described = (self.content_fingerprint(), list(self.labels), list(self.groups), list(self.splits))
        return hashlib.blake2b(ascii(described).encode(), digest_size=12).hexdigest()
