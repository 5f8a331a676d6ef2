"""Which images the page shows together, and what it suggests for each."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias

import numpy as np

from fewsight.core.results import Record
from fewsight.curation.labelling.choosing import SCREEN, choose
from fewsight.curation.labelling.model import Examples, LabelModel
from fewsight.curation.labelling.pool import LabellingPool, Roles
from fewsight.curation.labelling.progress import LabellingProgress, are_checks_due, progress_of
from fewsight.curation.labelling.review import disputed_labels
from fewsight.curation.labelling.space import LabelSpace
from fewsight.workflows.label.labels import LabelState

Wish: TypeAlias = Literal["next", "checks", "similar", "review", "labelled", "skipped"]
_LABELLED_AT_ONCE = 60


class ScreenWish(Record):
    """What the user wants to see."""

    kind: Wish = "next"
    row: int = 0
    """The image that others should be ``similar`` to."""
    name: str | None = None
    """The class whose ``labelled`` images are wanted, if not all."""
    passed: tuple[int, ...] = ()
    """The rows that the user has seen in this list, and left as they are."""


@dataclass(frozen=True)
class Screen:
    """Some images, and why they are shown."""

    kind: Literal[Wish, "random", "finished"]
    rows: np.ndarray
    suggestions: list[list[str]] | None = None
    """The classes that the model gives each."""
    left: int = 0
    """How many more are in the same list."""


@dataclass(frozen=True, eq=False)
class Disputes:
    """The labels that a model disputes, the least believed first."""

    rows: np.ndarray
    answers: np.ndarray
    """[k, C] bool: what the model says of each."""
    classes: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Screens:
    """All that can be shown for one state of the labels, and of the embedding."""

    pool: LabellingPool
    state: LabelState
    space: LabelSpace | None

    @cached_property
    def roles(self) -> Roles:
        """What each image may be used for."""
        return self.pool.roles(self.state.is_labelled, self.state.is_check, self.state.is_skipped)

    @cached_property
    def progress(self) -> LabellingProgress:
        """How good the model is, and whether to go on."""
        checks = self._embedded_examples(self.roles.checks)
        return progress_of(self._model, self._training, checks, self.pool.groups[checks.rows], self.roles)

    @cached_property
    def disputes(self) -> Disputes:
        """What is to be reviewed."""
        rows, answers, _ = self._training.take(slice(0))
        if self._model is not None:
            rows, answers = disputed_labels(self._model, self._training)
        return Disputes(rows, answers, self.state.settings.classes)

    def screen(self, wish: ScreenWish) -> Screen:
        """Return the images for any wish but a :meth:`review`."""
        if wish.kind == "similar":
            return self._similar(wish.row)
        if wish.kind in ("labelled", "skipped"):
            return self._listed(wish)
        roles = self.roles
        own_labels = int(np.isin(roles.training, self.state.saved_rows).sum())
        checks = int(self.state.is_check.sum())
        is_due = are_checks_due(own_labels, len(roles.training), checks)
        if len(roles.to_check) and (wish.kind == "checks" or is_due or not len(roles.to_choose)):
            return Screen("checks", roles.to_check[: SCREEN - checks % SCREEN])
        if not len(roles.to_choose):
            return Screen("finished", roles.to_choose)
        if self.space is None or not self.space.is_placed[roles.to_choose].any():
            return Screen("random", roles.to_choose[:SCREEN])
        rows = choose(self.space, self._model, roles.asked, roles.to_choose, SCREEN)
        return Screen("next", rows, self._suggestions(rows))

    @cached_property
    def _training(self) -> Examples:
        """The labels to learn from: those that the set came with, and then the saved ones in their order."""
        rows = self.roles.training
        saved = self.state.saved_rows
        return self._embedded_examples(
            np.concatenate([rows[~np.isin(rows, saved)], saved[np.isin(saved, rows)]])
        )

    @cached_property
    def _model(self) -> LabelModel | None:
        return None if self.space is None else LabelModel.fit(self.space, self._training)

    def _embedded_examples(self, rows: np.ndarray) -> Examples:
        return self.state.examples(rows[:0] if self.space is None else rows[self.space.is_placed[rows]])

    def _suggestions(self, rows: np.ndarray) -> list[list[str]] | None:
        return None if self._model is None else self._named(self._model.answers(rows))

    def _named(self, answers: np.ndarray) -> list[list[str]]:
        names = self.state.settings.classes
        return [sorted(names[column] for column in np.flatnonzero(answer)) for answer in answers]

    def _similar(self, row: int) -> Screen:
        # Labelling a check's neighbours would teach the model its answer.
        if self.space is None or not self.space.is_placed[row] or self.roles.is_reserved[row]:
            return Screen("similar", self.roles.to_choose[:0])
        rows = self.space.nearest(row, self.roles.to_choose, SCREEN)
        return Screen("similar", rows, self._suggestions(rows))

    def review(self, disputes: Disputes, passed: tuple[int, ...]) -> Screen:
        """Return the first of the ``disputes`` that are still open. They may be of an earlier state."""
        rows, answers = disputes.rows, disputes.answers
        is_open = self.state.is_labelled[rows] & ~self.state.is_reviewed[rows] & ~np.isin(rows, passed)
        rows, answers = rows[is_open], answers[is_open]
        return Screen("review", rows[:SCREEN], self._named(answers[:SCREEN]), max(0, len(rows) - SCREEN))

    def _listed(self, wish: ScreenWish) -> Screen:
        """List the skipped images, or the labelled ones from the latest."""
        state = self.state
        if wish.kind == "skipped":
            rows = self.pool.rows[state.is_skipped[self.pool.rows]]
        else:
            given = np.setdiff1d(np.flatnonzero(state.is_labelled), state.saved_rows)
            rows = np.concatenate([state.saved_rows[::-1], given])
            rows = rows[np.isin(rows, self.pool.rows)]
            if wish.name is not None:
                labels = state.labels[rows].tolist()
                wanted = {label for label in set(labels) if wish.name in state.classes_in(label)}
                rows = rows[np.array([label in wanted for label in labels], bool)]
        rows = rows[~np.isin(rows, wish.passed)]
        return Screen(wish.kind, rows[:_LABELLED_AT_ONCE], left=max(0, len(rows) - _LABELLED_AT_ONCE))
