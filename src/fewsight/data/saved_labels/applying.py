"""Puts saved labels in place of those that folders, tables and annotations give, for every command."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, notify
from fewsight.data.dataset import Dataset
from fewsight.data.findings import Findings
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.names import Declared, unify_labels
from fewsight.data.saved_labels.files import copies_in, table_name, tables_in
from fewsight.data.saved_labels.finding import FilePlaces, tables_about, target_of
from fewsight.data.saved_labels.moving import Fingerprints, is_there
from fewsight.data.saved_labels.settings import adopt_task, are_folders_classes
from fewsight.data.saved_labels.store import LabelStore
from fewsight.data.saved_labels.table import ASKED, CHECK, CHOSEN, LABEL, REVIEWED, Cells
from fewsight.data.tasks import with_task
from fewsight.targets.masks import Masks
from fewsight.targets.multilabel import Multilabel

SAVED_SOURCE = "what `fewsight label` saved"
"""What gives the labels, in words, where nothing else does."""


class MatchedStore(NamedTuple):
    """A store that is about some of a set's images."""

    store: LabelStore
    names: list[str]
    """What it calls each image of the set."""
    moves: dict[str, str]
    """The new name of each of its rows whose picture has moved."""

    def rows(self) -> dict[str, Cells]:
        """Return its rows by the names that their pictures have now."""
        return {self.moves.get(name, name): cells for name, cells in self.store.rows.items()}

    def labelled_rows(self) -> dict[int, Cells]:
        """Return the cells of the images that it labels, by their rows in the set."""
        saved = self.rows()
        return {row: saved[name] for row, name in enumerate(self.names) if LABEL in saved.get(name, ())}

    def skipped_rows(self) -> list[int]:
        """Return the rows that were asked about, and have no label here."""
        skipped = {name for name, cells in self.rows().items() if ASKED in cells and LABEL not in cells}
        return [row for row, name in enumerate(self.names) if name in skipped]


def stores_of(images: Dataset, findings: Findings) -> list[MatchedStore]:
    """Open the stores that are about these images. Where two label one image, the later one counts."""
    places = FilePlaces.of(images) if isinstance(images, ImageDataset) else None
    if places is None:
        return []
    matched = []
    for table in tables_about(places, findings.home, target_of(findings)):
        store, names = LabelStore(table, findings.encoding), places.row_names(table)
        each = MatchedStore(store, names, Fingerprints(images).moves(store.rows, names, table))
        if table.parent == findings.home or not each.rows().keys().isdisjoint(names):
            matched.append(each)
            if not findings.ignore_labels:
                _notify_of_files(each)
    return matched


def with_saved_labels(sets: Sequence[Any], findings: Sequence[Findings]) -> list[Any]:
    """Return a command's sets with their saved labels, before the task is settled."""
    if findings[0].structure.task == Masks.kind:
        return list(sets)
    stores = [_readable_stores(images, found) for images, found in zip(sets, findings, strict=True)]
    if not any(stores):
        return list(sets)
    adopt_task([each.store for own in stores for each in own], findings)
    if findings[0].structure.task == Multilabel.kind:
        # How a cell lists its labels is judged from all the cells, so ours must not be among them yet.
        sets = with_task(sets, findings)
    return [
        _overridden(images, own, found) if own else images
        for images, own, found in zip(sets, stores, findings, strict=True)
    ]


def _readable_stores(images: Dataset, findings: Findings) -> list[MatchedStore]:
    try:
        stores = stores_of(images, findings)
    except FewsightError as error:
        if not findings.ignore_labels:
            raise
        notify(f"The saved labels are not used. {error}", kind="labels not read")
        return []
    if findings.home is None or findings.ignore_labels:
        return stores
    own_name = table_name(target_of(findings))
    if unused := [table.name for table in tables_in(findings.home) if table.name != own_name]:
        notify(
            "The labels that were saved for another --column are not used",
            kind="saved labels of another column not used",
            examples=unused,
        )
    if copies := copies_in(findings.home):
        notify(
            f"Only {own_name} is read, and no copy of it. Put any labels from these into it",
            kind="copies of the saved labels not used",
            examples=copies,
        )
    return stores


def _overridden(images: ImageDataset, stores: Sequence[MatchedStore], findings: Findings) -> ImageDataset:
    findings.given_labels = given = list(images.labels)
    folders = folder_labels(images, findings)
    if folders and not are_folders_classes(folders, [each.store for each in stores]):
        given = without_folders(given, images, findings)
        notify("As in `fewsight label`, the folders are no classes.", kind="folders not taken as classes")
    saved = {row: cells for each in stores for row, cells in each.labelled_rows().items()}
    skipped = {row for each in stores for row in each.skipped_rows() if row not in saved and not given[row]}
    labels = list(given)
    for row, cells in saved.items():
        labels[row] = Declared(cells[LABEL]) if cells[LABEL] in findings.structure.order else cells[LABEL]
    # A label that is only spelt otherwise is no correction.
    both = unify_labels([*labels, *given])
    labels, given = both[: len(images)], both[len(images) :]
    corrected = [row for row in saved if given[row] not in (None, labels[row])]
    if saved and not findings.ignore_labels:
        in_review = sum(REVIEWED in saved[row] for row in corrected)
        _notify_of_use(stores, len(saved), [images.paths[row] for row in corrected], in_review)
    findings.tables += [each.store.table.name for each in stores]
    findings.has_label_sets |= findings.structure.task == Multilabel.kind
    if saved and not any(given):
        findings.label_source = findings.label_source or SAVED_SOURCE

    def hashes_of(rows: Iterable[int]) -> frozenset[int]:
        return frozenset(images.content_hashes[np.fromiter(rows, np.int64)].tolist())

    chosen = hashes_of(row for row, cells in saved.items() if cells.get(ASKED) == CHOSEN)
    return replace(
        images,
        labels=labels,
        chosen=images.chosen | chosen,
        checks=images.checks | hashes_of(row for row, cells in saved.items() if cells.get(ASKED) == CHECK),
        passed_over=hashes_of(skipped),
        has_reserve=images.has_reserve or bool(chosen),
    )


def folder_labels(images: ImageDataset, findings: Findings) -> set[str]:
    """Return the labels that a set has from its folders' names, unless something else labels it."""
    if findings.home is None or findings.label_source not in ("", SAVED_SOURCE):
        return set()
    rows = zip(images.paths, findings.given_labels or images.labels, strict=True)
    return {label for path, label in rows if label and path not in findings.from_rounds}


def without_folders(
    labels: Sequence[str | None], images: ImageDataset, findings: Findings
) -> list[str | None]:
    """Return what is left of the labels of class folders and rounds, if the folders are no classes."""
    rows = zip(images.paths, labels, strict=True)
    return [label if path in findings.from_rounds else None for path, label in rows]


def _notify_of_use(stores: Sequence[MatchedStore], count: int, corrected: list[str], reviewed: int) -> None:
    tables = " and ".join(str(each.store.table) for each in stores)
    notify(
        f"Read {counted(count, 'label')} from {tables}, correcting {len(corrected):,} that the folders "
        "or other tables give.",
        kind="labels corrected by saved ones",
        count=len(corrected),
        examples=corrected,
    )
    if reviewed:
        notify(
            f"{counted(reviewed, 'label was', 'labels were')} corrected in review, which finds only the "
            "errors that a model disputes. So a score on these images may run a little high.",
            kind="labels corrected beside a model's answer",
            count=reviewed,
        )


def _notify_of_files(matched: MatchedStore) -> None:
    store, names, moves = matched
    if moves:
        notify(
            f"{counted(len(moves), 'image was', 'images were')} moved or renamed, and kept the labels",
            kind="saved labels followed their images",
            count=len(moves),
            examples=[f"{old} is now {new}" for old, new in moves.items()],
        )
    if not store.table.exists():
        notify(
            f"{store.table} is missing, so its labels come from {store.history.name}. To start afresh, move "
            "that file away too.",
            kind="saved labels read from their history",
        )
    others = sorted(store.labels().keys() - {*names, *moves})
    if lost := [name for name in others if not is_there(store.table.parent, name)]:
        notify(
            f"{counted(len(lost), 'label')} in {store.table.name} cannot be used, as the images are not "
            "found. If they still exist, correct the paths there",
            kind="saved labels without an image",
            examples=lost,
        )
