"""Reads DATA for labelling, and finds the table that its labels go to."""

from collections import Counter
from pathlib import Path

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.files import check_writable
from fewsight.core.messages import examples, notify
from fewsight.data.findings import Findings
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.loading import load_with_findings
from fewsight.data.saved_labels.applying import MatchedStore, folder_labels, stores_of, without_folders
from fewsight.data.saved_labels.files import table_name
from fewsight.data.saved_labels.finding import FilePlaces, target_of
from fewsight.data.saved_labels.history import LabelSettings, edits_between
from fewsight.data.saved_labels.moving import Fingerprints
from fewsight.data.saved_labels.settings import are_folders_classes
from fewsight.data.saved_labels.store import LabelStore
from fewsight.data.saved_labels.table import LABEL
from fewsight.data.structure import Structure
from fewsight.targets.classes import Classes
from fewsight.targets.grades import Grades
from fewsight.targets.multilabel import Multilabel
from fewsight.workflows.label.labels import GivenLabels, WorkingLabels

TASKS = (Classes.kind, Grades.kind, Multilabel.kind)


def refuse_other_task(task: str | None) -> None:
    """Stop at a task whose labels are not picked from a list."""
    if task not in (None, *TASKS):
        raise FewsightError(
            f"The page serves classes, grades and several labels, and the task here is {task}. Name one of "
            f"{', '.join(TASKS)} with --task."
        )


def open_for_labelling(
    data: str | Path, structure: Structure, encoding: str | None
) -> tuple[ImageDataset, WorkingLabels]:
    """Return the images of ``data``, and their labels."""
    images, findings = load_with_findings(data, structure, encoding)
    places = FilePlaces.of(images)
    if places is None or images.parts[0].listed.listing.lease is not None or findings.home is None:
        raise FewsightError(
            f"Labels are saved by the paths of image files, and those of {images.name} are packed together. "
            "Unpack them into a folder, and name that."
        )
    stores = stores_of(images, findings)
    if stores and findings.home.is_relative_to(stores[-1].store.table.parent):
        *inner, own = stores
    else:
        table = findings.home / table_name(target_of(findings))
        inner, own = stores, MatchedStore(LabelStore(table, encoding), places.row_names(table), {})
    _refuse_unwritable(own.store.table)
    _refuse_equal_names(own.names, images)

    task = findings.structure.task or (
        images.target_kind if images.is_labelled.any() else own.store.settings.task
    )
    refuse_other_task(task)
    order = images.order or findings.structure.order
    if task == Grades.kind and not (order or own.store.settings.classes):
        raise FewsightError("Name the grades from the lowest to the highest, as in --order none,mild,severe.")
    if findings.unread_labels:
        notify(
            "The labels that are not read do not show on the page, and any that you save take their place.",
            kind="labels not read",
        )
    asked_for = LabelSettings(
        task=task or Classes.kind,
        classes=tuple(order),
        group=findings.structure.group,
        group_pattern=findings.structure.group_pattern,
    )
    given = _given_labels(images, findings, inner)
    labels = WorkingLabels(own.store, own.names, Fingerprints(images), given, asked_for)
    if own.store.rows:
        with own.store.locked():
            if own.moves:
                own.store.save(edits_between(own.store.rows, own.rows()), by="files")
            # Later commands must read the labels as the page does, even if it saves none.
            if labels.state().settings != own.store.settings:
                own.store.save({}, labels.state().settings)
    return images, labels


def rows_to_label(images: ImageDataset) -> np.ndarray:
    """Return the rows outside any validation or test split, whose labels no model should influence."""
    rows = np.flatnonzero([split in (None, "train") for split in images.splits])
    if not len(rows):
        raise FewsightError(
            f"Every image in {images.name} is in a validation or test split. Labels that a model suggests "
            "are no fair test of it, so name the training images."
        )
    if held := len(images) - len(rows):
        notify(
            f"The {held:,} validation and test images of {images.name} are not shown, so that no model "
            "influences their labels.",
            kind="validation and test images left out of the pool",
            count=held,
        )
    return rows


def _given_labels(images: ImageDataset, findings: Findings, inner: list[MatchedStore]) -> GivenLabels:
    given = images.labels if findings.given_labels is None else findings.given_labels
    of_inner_tables = {row: cells[LABEL] for each in inner for row, cells in each.labelled_rows().items()}
    usual = [of_inner_tables.get(row, label) for row, label in enumerate(given)]
    folders = folder_labels(images, findings)
    if not folders:
        return GivenLabels(usual, None, False)
    others = without_folders(given, images, findings)
    others = [of_inner_tables.get(row, label) for row, label in enumerate(others)]
    return GivenLabels(usual, others, are_folders_classes(folders, [each.store for each in inner]))


def _refuse_unwritable(table: Path) -> None:
    try:
        check_writable(table.parent)
    except FewsightError:
        raise FewsightError(
            f"The labels would be saved in {table.parent}, which cannot be written to. Allow that. Or make a "
            "folder elsewhere that holds a link to this one, and give that as DATA."
        ) from None


def _refuse_equal_names(names: list[str], images: ImageDataset) -> None:
    counts = Counter(names)
    if alike := [path for path, name in zip(images.paths, names, strict=True) if counts[name] > 1]:
        raise FewsightError(
            f"A table cannot tell these images apart by their paths: {examples(alike, show=repr)}. Rename "
            "all but one of each."
        )
