"""The labelled images that ``compare`` and ``sensitivity`` work on, checked before any slow work."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from fewsight.core.errors import FewsightError, unknown_name
from fewsight.core.messages import notify
from fewsight.data.catalogue import Catalogue
from fewsight.data.wording import counted, examples
from fewsight.probes.task import Task

CatalogueT = TypeVar("CatalogueT", bound=Catalogue)


def labelled_training_part(data: CatalogueT) -> CatalogueT:
    """Without unlabelled images, and without a test split unless that is all there is."""
    labelled = data.labelled()
    if not len(labelled):
        raise FewsightError(
            f"{data.name} has no labels. Put each class in its own folder, or give a table with a label "
            "column (in an .npz, an array called labels)."
        )
    if unlabelled := len(data) - len(labelled):
        notify(f"Left out for having no label: {counted(unlabelled, 'image')} of {data.name}.")
    kept = [row for row, split in enumerate(labelled.splits) if split != "test"]
    if 0 < len(kept) < len(labelled):
        notify(
            f"The test split of {data.name} ({counted(len(labelled) - len(kept), 'image')}) is left out, so "
            "that nothing is chosen on it."
        )
        return labelled.subset(kept)
    return labelled


def task_for(data: Catalogue, seed: int, order: str | Sequence[str] | None = None) -> Task:
    classes = data.classes
    if len(classes) < 2:
        raise FewsightError(
            f"{data.name} has only one class, '{classes[0]}', so there is nothing to tell apart. Add images "
            "of at least one other class. If the classes are in a table, call their column 'label'."
        )
    task = Task(data.codes(classes), data.units(), seed, _grades(order, classes))
    if lone := [f"'{classes[code]}'" for code in np.flatnonzero(np.bincount(task.labels) == 1)]:
        raise FewsightError(
            f"In {data.name}, there is only one image of class {examples(lone)}: once it is held out, "
            "nothing is left to learn its class from. Mend the label if it is misspelt. Otherwise give the "
            "class at least 2 images, merge it with another, or remove it."
        )
    confined = examples([f"'{classes[code]}'" for code in np.flatnonzero(~task.scorable)])
    if task.scorable.sum() < 2:
        raise FewsightError(
            f"In {data.name}, all images of class {confined} are in one group or are copies of each other, "
            "so none can be held out. At least two classes need images from 2 or more groups."
        )
    if confined:
        notify(
            f"All images of class {confined} are in one group or are copies of each other, so the class is "
            "never in training when it is tested. Its AUC is undefined and it enters no mean over classes; "
            "accuracy counts its images as errors."
        )
    return task


def _grades(order: str | Sequence[str] | None, classes: list[str]) -> np.ndarray | None:
    if not order:
        return None
    names = [order] if isinstance(order, str) else [str(name) for name in order]
    if len(names) == 1:
        names = [name.strip() for name in names[0].split(",")]
    for name in names:
        if name not in classes:
            raise unknown_name("class in --order", name, classes)
    if sorted(names) != classes:
        raise FewsightError(
            "--order must name every class once, from the lowest grade to the highest: "
            f"{examples(classes, 12)}."
        )
    return np.array([names.index(name) for name in classes])
