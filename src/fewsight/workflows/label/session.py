"""What the page can ask and do, in the terms of its JSON. Any number of threads may call it."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import printable
from fewsight.curation.labelling.pool import LabellingPool
from fewsight.curation.labelling.space import LabelSpace
from fewsight.data.image_dataset import ImageDataset
from fewsight.workflows.label.labels import LabelState, UserAnswer, WorkingLabels
from fewsight.workflows.label.pictures import Pictures
from fewsight.workflows.label.result import LabelResult, summary_of
from fewsight.workflows.label.screens import Disputes, Screen, Screens, ScreenWish

Json: TypeAlias = dict[str, Any]


class LabelSession:
    """One set's images and labels, while they are being labelled."""

    space: LabelSpace | None = None
    """It is replaced as more images are embedded."""
    embedded = 0

    def __init__(
        self,
        images: ImageDataset,
        labels: WorkingLabels,
        pool: LabellingPool,
        pictures: Pictures,
        next_command: str,
    ) -> None:
        self.images = images
        self.pool = pool
        self.pictures = pictures
        self._labels = labels
        self._next_command = next_command
        self._is_shown = np.zeros(len(images), bool)
        self._is_shown[pool.rows] = True
        self._disputes: Disputes | None = None
        self._lock = threading.Lock()
        self._latest: tuple[int, Screens] | None = None

    def has_image(self, row: int) -> bool:
        """Tell whether the page may show this row."""
        return 0 <= row < len(self.images) and bool(self._is_shown[row])

    def screens(self) -> Screens:
        """Return what can be shown now. What it has worked out is kept until something changes."""
        with self._lock:
            return self._screens()

    def status(self) -> Json:
        """Describe the set, its classes, and anything that keeps the table from being written."""
        store = self._labels.store
        with self._lock:
            try:
                store.bring_table_up_to_date()
            except FewsightError as fault:
                store.table_fault = str(fault)
            state = self._labels.state()
        counts = state.counts(self.pool.rows)
        shown_bands = self.pictures.shown_bands or ()
        return {
            "name": printable(self.images.name),
            "task": state.settings.task,
            "classes": [{"name": name, "count": counts[name]} for name in state.settings.classes],
            "images": len(self.pool.rows),
            "labelled": int(state.is_labelled[self.pool.rows].sum()),
            "skipped": int(state.is_skipped[self.pool.rows].sum()),
            "embedded": self.embedded,
            "foldersAreClasses": None
            if self._labels.given.without_folders is None
            else state.settings.folders_are_classes,
            "bands": self.pictures.band_names,
            "shownBands": list(shown_bands) if self.pictures.band_names else [],
            "table": printable(str(_from_here(store.table))),
            "tableFault": printable(store.table_fault),
            "nextCommand": printable(self._next_command),
        }

    def screen(self, wish: ScreenWish) -> Json:
        """Return a screen of images, each with its label and any suggestion."""
        if wish.kind == "similar":
            self._check_rows([wish.row])
        screens = self.screens()
        screen = self._review(screens, wish.passed) if wish.kind == "review" else screens.screen(wish)
        cards = self._cards(screen.rows.tolist(), screens)
        for card, suggestion in zip(cards, screen.suggestions or (), strict=False):
            card["suggestion"] = suggestion
        for card, picture in zip(cards, self.pictures.quick_ones(screen.rows.tolist()), strict=False):
            card["picture"] = picture
        return {"kind": screen.kind, "cards": cards, "left": screen.left}

    def progress(self) -> Json:
        """Return the accuracy on the checks, its curve, and the advice on stopping."""
        screens = self.screens()
        skipped_checks = int((screens.state.is_check & screens.state.is_skipped).sum())
        return screens.progress.model_dump() | {
            "skippedChecks": skipped_checks,
            "checksLeft": len(screens.roles.to_check),
        }

    def save(self, answers: Sequence[UserAnswer], in_review: bool) -> Json:
        """Save answers. The cards that come back have the labels that are on disk."""
        self._check_rows([answer.row for answer in answers])
        with self._lock, self._labels.store.locked():
            before = self._screens()
            revision = self._labels.save(answers, before.roles.is_reserved, in_review)
            state = self._labels.state()
        cards = [
            _saved_part(each.row, state) | {"isInConflict": before.state.is_in_conflict(each)}
            for each in answers
        ]
        return {"revision": revision, "cards": cards}

    def undo(self, revision: str, rows: Sequence[int]) -> Json:
        """Take a change back, and return the cards of ``rows`` as they are afterwards."""
        self._check_rows(rows)
        with self._lock, self._labels.store.locked():
            self._labels.store.undo(revision)
            state = self._labels.state()
        return {"cards": [_saved_part(row, state) for row in rows]}

    def change(self, make: Callable[[WorkingLabels], str]) -> Json:
        """Make a change to the classes, and return its revision."""
        with self._lock, self._labels.store.locked():
            return {"revision": make(self._labels)}

    def result(self, encoder: str | None, notices: list[str]) -> LabelResult:
        """Leave the table up to date if that can be done, and sum up."""
        store = self._labels.store
        with self._lock, suppress(FewsightError):
            store.bring_table_up_to_date()
        screens = self.screens()
        state = screens.state
        result = LabelResult(
            summary="",
            table=_from_here(store.table) if store.rows else None,
            table_fault=store.table_fault,
            task=str(state.settings.task),
            encoder=encoder,
            images=len(self.pool.rows),
            labelled=int(state.is_labelled[self.pool.rows].sum()),
            saved=len(state.saved_rows),
            classes=dict(state.counts(self.pool.rows)),
            progress=screens.progress,
            command=self._next_command,
            skipped=list(self.images.skipped),
            notices=notices,
        )
        return result.model_copy(update={"summary": summary_of(result)})

    def _screens(self) -> Screens:
        state = self._labels.state()
        if self._latest is None or self._latest[0] != self.embedded or self._latest[1].state is not state:
            self._latest = (self.embedded, Screens(self.pool, state, self.space))
        return self._latest[1]

    def _review(self, screens: Screens, passed: tuple[int, ...]) -> Screen:
        """Keep to the list that a review began with, as ranking many labels again would hold it up."""
        disputes = self._disputes
        if not passed or disputes is None or disputes.classes != screens.state.settings.classes:
            self._disputes = disputes = screens.disputes
        return screens.review(disputes, passed)

    def _cards(self, rows: Sequence[int], screens: Screens) -> list[Json]:
        return [
            _saved_part(row, screens.state)
            | {"path": printable(self.images.paths[row]), "isCheck": bool(screens.roles.is_reserved[row])}
            for row in rows
        ]

    def _check_rows(self, rows: Sequence[int]) -> None:
        if not all(map(self.has_image, rows)):
            raise FewsightError("That image is not one of this set. Reload the page.")


def _saved_part(row: int, state: LabelState) -> Json:
    return {"row": row, "label": state.classes_of(row), "isSkipped": bool(state.is_skipped[row])}


def _from_here(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
