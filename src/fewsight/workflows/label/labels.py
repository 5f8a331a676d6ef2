"""A set's labels as they stand, given or saved, and the changes that the page makes to them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import once_of_each_kind
from fewsight.curation.labelling.model import Examples
from fewsight.data.names import unify_labels
from fewsight.data.saved_labels.history import Edits, LabelSettings
from fewsight.data.saved_labels.moving import Fingerprints
from fewsight.data.saved_labels.store import LabelStore
from fewsight.data.saved_labels.table import ASKED, CHECK, CHOSEN, FINGERPRINT, LABEL, REVIEWED
from fewsight.data.tables.listed_labels import set_of_cell
from fewsight.targets.grades import Grades
from fewsight.targets.label_sets import SEPARATOR, label_set_text, parse_label_set
from fewsight.targets.multilabel import Multilabel
from fewsight.workflows.label.class_names import checked_class_name


class UserAnswer(NamedTuple):
    """What the user says of one image."""

    row: int
    classes: Sequence[str] | None
    """``None`` skips the image, and takes back any saved label."""
    was: Sequence[str] | None
    """The classes that the page showed it to have."""


class GivenLabels(NamedTuple):
    """What a set says without the table that the page saves to. Each has a label or ``None`` for each row."""

    usual: Sequence[str | None]
    without_folders: Sequence[str | None] | None
    """The same if the folders are no classes. It is ``None`` where they give no labels."""
    are_folders_classes: bool
    """Until the page says otherwise."""


@dataclass(frozen=True)
class LabelState:
    """The labels at one moment."""

    labels: np.ndarray
    """[n] texts or ``None``."""
    is_labelled: np.ndarray
    is_check: np.ndarray
    is_skipped: np.ndarray
    is_reviewed: np.ndarray
    saved_rows: np.ndarray
    """The rows that the table labels, in the order in which they were first saved."""
    settings: LabelSettings
    """With every class that is in use."""

    @property
    def are_sets(self) -> bool:
        """Whether an image may have several classes, or none."""
        return self.settings.task == Multilabel.kind

    def classes_in(self, label: str) -> list[str]:
        """Return the classes that a label names."""
        return sorted(parse_label_set(label).present) if self.are_sets else [label]

    def classes_of(self, row: int) -> list[str] | None:
        """Return an image's classes, or ``None`` if it has no label."""
        return self.classes_in(self.labels[row]) if self.is_labelled[row] else None

    def is_in_conflict(self, answer: UserAnswer) -> bool:
        """Tell whether the image has got another label since the page showed it."""
        return self.classes_of(answer.row) != (None if answer.was is None else sorted(answer.was))

    def counts(self, rows: np.ndarray) -> Counter[str]:
        """Count the images of each class among ``rows``."""
        counts: Counter[str] = Counter()
        for label, count in Counter(self.labels[rows[self.is_labelled[rows]]].tolist()).items():
            counts.update(dict.fromkeys(self.classes_in(label), count))
        return counts

    def examples(self, rows: np.ndarray) -> Examples:
        """Return these labelled rows, with a column for each class."""
        return Examples.of(rows, self.labels[rows].tolist(), self.settings.classes, self.are_sets)


class WorkingLabels:
    """Lays a store's labels over the given ones. One thread at a time may use it."""

    def __init__(
        self,
        store: LabelStore,
        names: Sequence[str],
        fingerprints: Fingerprints,
        given: GivenLabels,
        asked_for: LabelSettings,
    ) -> None:
        """Take what the store calls each image, and the command's task, groups and any grades."""
        self.store = store
        self.given = given
        self._names = names
        self._rows = {name: row for row, name in enumerate(names)}
        self._fingerprints = fingerprints
        self._asked_for = asked_for
        self._task = asked_for.task
        # An order that was asked for counts until the page changes the grades.
        self._first_order = (store.settings.classes, asked_for.classes)
        self._notices_given: set[str] = set()
        self._state: tuple[int, LabelState] | None = None

    def state(self) -> LabelState:
        """Return the labels as they are on disk now."""
        self.store.refresh()
        if self._state is None or self._state[0] != self.store.version:
            with once_of_each_kind(self._notices_given):
                self._state = (self.store.version, self._read_state())
        return self._state[1]

    def save(self, answers: Sequence[UserAnswer], is_reserved: np.ndarray, in_review: bool) -> str | None:
        """Save answers under the store's lock, and return the revision if anything has changed.

        An answer that is in conflict is left out, for the user to decide.
        """
        state = self.state()
        given = self._given_under(state.settings)
        edits: Edits = {}
        for answer in answers:
            if state.is_in_conflict(answer):
                continue
            row, classes, _ = answer
            name = self._names[row]
            cells = {REVIEWED: "yes"} if in_review else {}
            if classes is None and LABEL in self.store.rows.get(name, {}):
                cells[LABEL] = ""
            elif classes is not None and sorted(classes) != state.classes_of(row):
                cells[LABEL] = self._label_of(classes, state)
            if not state.is_labelled[row] and given[row] is None:
                cells[ASKED] = CHECK if is_reserved[row] else CHOSEN
            if cells:
                edits[name] = cells | {FINGERPRINT: self._fingerprints.cell(row)}
        return self.store.save(edits, state.settings) if edits else None

    def add_class(self, name: str) -> str:
        """Append a class under the store's lock, and return the revision."""
        state = self.state()
        if self._task == Grades.kind:
            raise FewsightError(
                f"The grades are {', '.join(state.settings.classes)}. To add one, start again with an "
                "--order that has it in its place."
            )
        classes = (*state.settings.classes, checked_class_name(name, state.settings.classes, state.are_sets))
        return self.store.save({}, state.settings.model_copy(update={"classes": classes}))

    def rename_class(self, old: str, new: str) -> str:
        """Rename a class under the store's lock, or merge it into one that exists. Return the revision."""
        state = self.state()
        self._check_known([old], state)
        others = [name for name in state.settings.classes if name != old]
        if new in others:
            classes = tuple(others)
        else:
            new = checked_class_name(new, others, state.are_sets)
            classes = tuple(new if name == old else name for name in state.settings.classes)

        def renamed(label: str) -> str:
            if not state.are_sets:
                return new if label == old else label
            present, unknown = (
                {new if name == old else name for name in each} for each in parse_label_set(label)
            )
            return label_set_text(present, unknown)

        # The test images, and any that the table lists outside this set, must keep the same names.
        labels = self.store.labels()
        labels |= {self._names[row]: state.labels[row] for row in np.flatnonzero(state.is_labelled).tolist()}
        changed = {label: renamed(label) for label in set(labels.values()) if renamed(label) != label}
        edits = {name: {LABEL: changed[label]} for name, label in labels.items() if label in changed}
        for name in edits.keys() & self._rows.keys():
            edits[name][FINGERPRINT] = self._fingerprints.cell(self._rows[name])
        return self.store.save({**edits}, state.settings.model_copy(update={"classes": classes}))

    def take_folders_as_classes(self, are_classes: bool) -> str:
        """Say whether the folders' names are labels, under the store's lock. Return the revision."""
        if self.given.without_folders is None:
            raise FewsightError("The folders give no labels here, so there is nothing to change.")
        settings = self.state().settings
        folders = set() if are_classes else set(self.given.usual) - set(self.store.labels().values())
        classes = tuple(name for name in settings.classes if name not in folders)
        changed = {"classes": classes, "folders_are_classes": are_classes}
        return self.store.save({}, settings.model_copy(update=changed))

    def _label_of(self, classes: Sequence[str], state: LabelState) -> str:
        self._check_known(classes, state)
        if state.are_sets:
            return label_set_text(classes)
        if len(classes) != 1:
            raise FewsightError("An image takes one class. For several, start with --task multilabel.")
        return classes[0]

    def _check_known(self, classes: Sequence[str], state: LabelState) -> None:
        for name in classes:
            if name not in state.settings.classes:
                raise FewsightError(f"There is no class '{name}'. It may have been renamed. Choose again.")

    def _given_under(self, settings: LabelSettings) -> Sequence[str | None]:
        usual, without_folders, _ = self.given
        return usual if settings.folders_are_classes or without_folders is None else without_folders

    def _read_state(self) -> LabelState:
        settings = self.store.settings.model_copy(
            update=self._asked_for.model_dump(include={"task", "group", "group_pattern"})
        )
        if self.given.without_folders is not None and settings.folders_are_classes is None:
            settings = settings.model_copy(update={"folders_are_classes": self.given.are_folders_classes})
        first_classes, order = self._first_order
        classes = order if order and settings.classes == first_classes else settings.classes

        saved = {self._rows[name]: cells for name, cells in self.store.rows.items() if name in self._rows}
        saved_rows = np.array([row for row, cells in saved.items() if LABEL in cells], np.int64)
        labels = np.array(self._given_under(settings), dtype=object)
        labels[saved_rows] = [saved[row][LABEL] for row in saved_rows.tolist()]
        written = sorted(filter(None, set(labels.tolist())))
        spellings = self._spellings(written, classes, {*order, *classes})
        if any(label != spelling for label, spelling in spellings.items()):
            labels = np.array([spellings.get(label) for label in labels.tolist()], dtype=object)
        in_use = filter(None, spellings.values())
        if self._task == Multilabel.kind:
            in_use = filter(
                None, sorted({name for label in in_use for name in parse_label_set(label).present})
            )

        def having(title: str, text: str | None = None) -> np.ndarray:
            is_so = np.zeros(len(labels), bool)
            is_so[
                [row for row, cells in saved.items() if title in cells and text in (None, cells[title])]
            ] = True
            return is_so

        is_labelled = labels.astype(bool)
        return LabelState(
            labels=labels,
            is_labelled=is_labelled,
            is_check=having(ASKED, CHECK),
            is_skipped=having(ASKED) & ~is_labelled,
            is_reviewed=having(REVIEWED),
            saved_rows=saved_rows[is_labelled[saved_rows]],
            settings=settings.model_copy(update={"classes": tuple(dict.fromkeys([*classes, *in_use]))}),
        )

    def _spellings(
        self, labels: Sequence[str], classes: Sequence[str], declared: set[str]
    ) -> dict[str, str | None]:
        """Return how each label is read by other commands, which matters for one typed into the table."""

        def spelt(names: Sequence[str]) -> dict[str, str | None]:
            # Counted twice, a class's own spelling is the commonest.
            unified = unify_labels([*names, *classes, *classes])
            return {
                name: name if name in declared else own for name, own in zip(names, unified, strict=False)
            }

        if self._task != Multilabel.kind:
            return spelt(labels)
        sets = {label: parse_label_set(set_of_cell(label, SEPARATOR)) for label in labels}
        names = spelt(sorted({name for each in sets.values() for name in each.present}))
        return {
            label: label_set_text((names[name] or name for name in present), unknown)
            for label, (present, unknown) in sets.items()
        }
