"""The rows of a data set and what is known of each, whether they are images or features."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from fewsight.core.errors import FewsightError
from fewsight.core.results import Skipped
from fewsight.data.decoding.facts import SIGNATURE_BYTES
from fewsight.data.file_properties import PROPERTIES
from fewsight.data.io.text_column import taken
from fewsight.data.names import unify_labels
from fewsight.data.tables.columns import Column
from fewsight.targets.base import LabelType, Target
from fewsight.targets.classes import Classes
from fewsight.targets.masks import Mask
from fewsight.targets.registry import TARGETS


class Levels(NamedTuple):
    """How files came to be samples, and samples groups, in words. A text is empty if there are none."""

    sample: str = ""
    group: str = ""
    group_noun: str = "group"
    """What one group is, such as a slide."""


class Origin(NamedTuple):
    """How the data lie, and what in them holds the labels, in words. A text is empty if it is not known."""

    layout: str = ""
    labels: str = ""
    column: str | None = None
    """The one column that holds the labels, if no title said so."""
    unread: tuple[Column, ...] = ()
    """The columns that may hold labels, and were not read."""
    unit: str = ""
    """What the numbers were written with."""


@dataclass(frozen=True, eq=False)
class Dataset(ABC):
    """Rows with ids, labels, groups and splits.

    The fields are known without looking at the content of any row. The columns that rest on content, such
    as :attr:`content_hashes` and :meth:`group_ids`, are worked out when they are asked for.
    """

    name: str
    paths: Sequence[str]
    """The rows' unique ids, as shown to the user: relative to DATA, with forward slashes."""
    labels: Sequence[Any]
    """Each row's raw value of the target, a ``str`` or a ``Mask``, or ``None`` if it has none."""
    groups: Sequence[str | None]
    """The subject that the user named for each row. Splits go by :meth:`group_ids`, which adds copies."""
    splits: Sequence[str | None]
    """``train``, ``val``, ``test``, or ``None`` where the data do not say."""
    skipped: Sequence[Skipped]
    """The files that were left out, with the reasons."""
    target_kind: str = field(default=Classes.kind, kw_only=True)
    """The key in ``TARGETS`` of the kind of target that the labels are."""
    order: tuple[str, ...] = field(default=(), kw_only=True)
    """The whole scale of grades from the lowest, if the labels are grades."""
    label_type: LabelType = field(default="text", kw_only=True)
    has_predicted_labels: bool = field(default=False, kw_only=True)
    """Whether the labels come from a table that ``predict`` wrote, which may have been corrected since."""
    chosen: frozenset[int] = field(default=frozenset(), kw_only=True)
    """The content hashes of the images that a model chose to have labelled, which are no fair test."""
    checks: frozenset[int] = field(default=frozenset(), kw_only=True)
    """Those of the images that ``label`` drew at random, and showed without a suggestion."""
    passed_over: frozenset[int] = field(default=frozenset(), kw_only=True)
    """Those of the images that the user skipped there."""
    has_reserve: bool = field(default=False, kw_only=True)
    """Whether ``label`` is at work on the set, and keeps some groups back for further checks."""
    columns: Mapping[str, np.ndarray] = field(default_factory=dict, kw_only=True)
    """The batch, and further columns that are never learned from. Each is [n] texts or ``None``."""
    batch_title: str | None = field(default=None, kw_only=True)
    """Which of the ``columns`` names the batches."""
    splits_by_batch: bool = field(default=False, kw_only=True)
    """Whether a batch stays on one side of every split, as it must where it holds a single class."""
    levels: Levels = field(default=Levels(), kw_only=True)
    origin: Origin = field(default=Origin(), kw_only=True)

    def __len__(self) -> int:
        return len(self.paths)

    def subset(self, indices: Sequence[int] | np.ndarray) -> Self:
        """Return these rows, in this order."""
        rows = np.asarray(indices, dtype=np.int64)
        return replace(
            self,
            paths=taken(self.paths, rows),
            labels=taken(self.labels, rows),
            groups=taken(self.groups, rows),
            splits=taken(self.splits, rows),
            columns={title: cells[rows] for title, cells in self.columns.items()},
        )

    @property
    def batches(self) -> list[str | None]:
        """The batch of each row, such as its plate, day or site."""
        return [None] * len(self) if self.batch_title is None else self.columns[self.batch_title].tolist()

    @property
    def whole_batches(self) -> list[str | None]:
        """The batches where no split may part them, and else ``None`` for each row."""
        return self.batches if self.splits_by_batch else [None] * len(self)

    def ungrouped(self) -> Self:
        """Return these rows with nothing but copies to tie them together."""
        return replace(self, groups=[None] * len(self), splits_by_batch=False)

    @cached_property
    def target(self) -> Target:
        """The target that these labels make. A subset's may know fewer classes than the whole set's."""
        labels = list(compress(self.labels, self.is_labelled))
        return TARGETS[self.target_kind].of(labels, self.order).with_label_type(self.label_type)

    def y(self, target: Target | None = None) -> np.ndarray:
        """Return the labels as ``target`` encodes them, or as the set's own target does."""
        return (self.target if target is None else target).encode(self.labels)

    @property
    def is_labelled(self) -> np.ndarray:
        """[n] bool: which rows have a label."""
        return np.array([label is not None for label in self.labels], dtype=bool)

    def labelled(self) -> Self:
        """Return the rows that have a label."""
        return self.subset(np.flatnonzero(self.is_labelled))

    @property
    def classes(self) -> list[str]:
        """The names that the labels take, if they are names."""
        if not self.target.labels_are_names:
            return []
        present = set(self.labels)
        return [name for name in self.target.names if name in present]

    def label_keys(self) -> list[str | None]:
        """Return a text for each label, so that labels of any kind can be compared and counted."""
        return [label if label is None or isinstance(label, str) else _hashed(label) for label in self.labels]

    @property
    @abstractmethod
    def content_hashes(self) -> np.ndarray:
        """[n] uint64 hashes of the decoded content. Rows with equal hashes are duplicates."""

    def is_among(self, hashes: frozenset[int]) -> np.ndarray:
        """Return [n] bool: which rows have one of these content hashes."""
        return np.isin(self.content_hashes, np.fromiter(hashes, np.uint64, len(hashes)))

    def signatures(self) -> np.ndarray:
        """Return [n, 32] uint8 perceptual hashes, which are zeros for rows that have no pixels."""
        return np.zeros((len(self), SIGNATURE_BYTES), np.uint8)

    def file_properties(self) -> np.ndarray:
        """Return [n, PROPERTIES]: each file's size, format and camera tags, or zeros where not known."""
        return np.zeros((len(self), len(PROPERTIES)))

    def sample(self, count: int) -> Self:
        """Return up to ``count`` rows, as good as random, that depend on the content and not on the order."""
        return self.subset(np.argsort(self.content_hashes, kind="stable")[:count])

    def distinct_rows(self) -> np.ndarray:
        """Return the first row of each set of duplicates, in order."""
        return np.sort(np.unique(self.content_hashes, return_index=True)[1])

    @abstractmethod
    def copy_keys(self) -> np.ndarray:
        """Return [n] uint64 keys that duplicates and near-duplicates share: their lowest content hash.

        They are sought in the whole set as it was loaded, so a subset keeps the keys that it had there.
        """

    def copies(self) -> np.ndarray:
        """Return :meth:`copy_keys` renumbered from 0, in order of first appearance."""
        return joined_by(self.copy_keys())

    def group_ids(self, near_duplicates: bool = True) -> np.ndarray:
        """Return [n] ids from 0 for the rows that must stay on one side of a split.

        Rows share an id if they share a group or a whole batch, or are copies of one picture, even through a
        chain.
        """
        copies = self.copy_keys() if near_duplicates else self.content_hashes
        return joined_by(copies, self.groups, *([self.batches] if self.splits_by_batch else []))

    def content_fingerprint(self) -> str:
        """Return a hash of the content and order of the rows."""
        return hashlib.blake2b(self.content_hashes.tobytes(), digest_size=12).hexdigest()

    def fingerprint(self) -> str:
        """Return a hash of the content and order of the rows, and of their labels, groups and splits."""
        described = [self.content_fingerprint(), self.label_keys(), list(self.groups), list(self.splits)]
        # Folders that were stored before there were other targets hold fingerprints without the kind.
        if self.target_kind != Classes.kind:
            described += [self.target_kind, *self.order]
        return hashlib.blake2b(ascii(tuple(described)).encode(), digest_size=12).hexdigest()


SetT = TypeVar("SetT", bound=Dataset)


def _hashed(label: Any) -> str:
    if isinstance(label, Mask):
        return label.key
    values = np.asarray(label)
    if values.dtype.kind not in "buif":
        return ascii(values.tolist())
    # Equal values give equal bytes, whatever their type. Adding zero turns -0.0 into 0.0.
    content = ascii(values.shape).encode() + (values.astype(np.float64) + 0.0).tobytes()
    return hashlib.blake2b(content, digest_size=12).hexdigest()


def with_shared_labels(sets: Sequence[SetT]) -> list[SetT]:
    """Give sets that were read apart one kind of target, and one spelling of each class."""
    names_by_kind = {each.target_kind: each.name for each in sets if each.is_labelled.any()}
    if len(names_by_kind) > 1:
        kinds = " and ".join(f"{name} has labels for {kind}" for kind, name in names_by_kind.items())
        raise FewsightError(f"{kinds}. Data that are used together need labels of one kind.")
    kind = next(iter(names_by_kind), sets[0].target_kind)
    all_labels = [label for each in sets for label in each.labels]
    labels = iter(unify_labels(all_labels) if kind == Classes.kind else all_labels)
    first = next((each for each in sets if each.is_labelled.any()), sets[0])
    order = max((each.order for each in sets), key=len)
    return [
        replace(
            each,
            labels=[next(labels) for _ in each.paths],
            target_kind=kind,
            label_type=first.label_type,
            order=order,
        )
        for each in sets
    ]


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
