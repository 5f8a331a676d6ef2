"""The model behind the page's suggestions: ridge regression in each view, mixed by leave-one-out fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from fewsight.curation.labelling.space import LabelSpace
from fewsight.heads.base import LabelledFeatures
from fewsight.heads.ridge import PENALTY, Affine, ridge, trust_in
from fewsight.targets.label_sets import parse_label_set

_MOST_EXAMPLES = 10_000
"""A linear model in a hundred directions gains nothing from more."""
_MOST_FOR_TRUST = 200


class Examples(NamedTuple):
    """Labelled rows, in the order in which they were labelled."""

    rows: np.ndarray
    targets: np.ndarray
    """[k, C] bool: the classes of each."""
    are_sets: bool
    """Whether a row may have several classes, or none."""

    @classmethod
    def of(
        cls, rows: np.ndarray, labels: Sequence[str], classes: Sequence[str], are_sets: bool
    ) -> "Examples":
        """Return rows that have these ``labels``, with a column for each of the ``classes``."""
        codes = {label: code for code, label in enumerate(dict.fromkeys(labels))}
        y = np.fromiter(map(codes.__getitem__, labels), np.int64, len(labels))
        columns = {name: column for column, name in enumerate(classes)}
        targets = np.zeros((len(codes), len(columns)), bool)
        for label, code in codes.items():
            names = parse_label_set(label).present if are_sets else [label]
            targets[code, [columns[name] for name in names]] = True
        return cls(rows, targets[y], are_sets)

    def take(self, part: slice | np.ndarray) -> "Examples":
        """Return some of the examples."""
        return Examples(self.rows[part], self.targets[part], self.are_sets)

    @property
    def can_teach(self) -> bool:
        """Whether the labels differ."""
        return bool((self.targets != self.targets[:1]).any())


@dataclass(frozen=True, eq=False)
class LabelModel:
    """Scores the placed rows of a space. A score is near 1 for a class that a row has, and else near 0."""

    space: LabelSpace
    examples: Examples
    maps: list[Affine]
    shares: np.ndarray
    """How far each view is trusted."""

    @classmethod
    def fit(cls, space: LabelSpace, examples: Examples) -> Self | None:
        """Fit on the latest examples. Return ``None`` while there is nothing to tell apart."""
        examples = examples.take(slice(-_MOST_EXAMPLES, None))
        if not examples.can_teach:
            return None
        targets = examples.targets.astype(np.float32)
        maps = [ridge(view[examples.rows], targets, PENALTY) for view in space.views]
        maps = [Affine(weight.astype(np.float32), bias.astype(np.float32)) for weight, bias in maps]
        return cls(space, examples, maps, _trust(space, examples))

    def scores(self, rows: np.ndarray) -> np.ndarray:
        """Return [len(rows), C]."""
        total = np.zeros((len(rows), self.examples.targets.shape[1]), np.float32)
        for view, fitted, share in zip(self.space.views, self.maps, self.shares, strict=True):
            total += np.float32(share) * mapped(fitted, view, rows)
        return total

    def decided(self, scores: np.ndarray) -> np.ndarray:
        """Return [n, C] bool: the classes that ``scores`` give. A class without examples is never given."""
        if self.examples.are_sets:
            return scores > 0.5
        best = np.where(self.examples.targets.any(axis=0), scores, -np.inf).argmax(axis=1)
        return best[:, None] == np.arange(scores.shape[1])

    def answers(self, rows: np.ndarray) -> np.ndarray:
        """Return the classes of these rows, as :meth:`decided` does."""
        return self.decided(self.scores(rows))

    def margins(self, scores: np.ndarray) -> np.ndarray:
        """Return how far each row of ``scores`` is from giving another answer."""
        if self.examples.are_sets:
            return np.abs(2 * scores - 1).min(axis=1)
        second, best = np.sort(scores[:, self.examples.targets.any(axis=0)], axis=1)[:, -2:].T
        return best - second


def mapped(affine: Affine, view: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return ``affine(view[rows])``. Copying most of a view would take longer than multiplying all of it."""
    return affine(view)[rows] if 4 * len(rows) > len(view) else affine(view[rows])


def _trust(space: LabelSpace, examples: Examples) -> np.ndarray:
    if examples.are_sets:
        return np.full(len(space.views), 1 / len(space.views))
    rows, targets, _ = examples.take(slice(None, None, -(-len(examples.rows) // _MOST_FOR_TRUST)))
    views = [view[rows] for view in space.views]
    labelled = LabelledFeatures(views[0], targets.argmax(axis=1), np.arange(len(rows)))
    return trust_in(views, labelled, targets.shape[1])
