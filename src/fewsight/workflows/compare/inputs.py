"""The labelled images that ``compare`` and ``sensitivity`` work on, checked before any slow work."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from fewsight.core.errors import FewsightError, unknown_name
from fewsight.core.messages import counted, examples, notify
from fewsight.data.dataset import Dataset
from fewsight.data.splits import group_keys
from fewsight.evaluation import label_faults
from fewsight.evaluation.leaks import is_too_little, notify_of_copies, notify_of_leak, related_to
from fewsight.evaluation.seen_images import learned_from_labels, seen_by, was_seen
from fewsight.evaluation.task import Task

CatalogueT = TypeVar("CatalogueT", bound=Dataset)


def labelled_training_part(data: CatalogueT) -> CatalogueT:
    """Without unlabelled images, and without a test split unless that is all there is."""
    labelled = data.labelled()
    if not len(labelled):
        raise FewsightError(
            f"{data.name} has no labels. Put each class in its own folder, or give a table with a label "
            "column (in an .npz, an array called labels)."
        )
    if unlabelled := len(data) - len(labelled):
        notify(
            f"Left out for having no label: {counted(unlabelled, 'image')} of {data.name}.",
            kind="images without a label left out",
            count=unlabelled,
        )
    kept = [row for row, split in enumerate(labelled.splits) if split != "test"]
    if 0 < len(kept) < len(labelled):
        notify(
            f"The test split of {data.name} ({counted(len(labelled) - len(kept), 'image')}) is left out, so "
            "that nothing is chosen on it.",
            kind="the test split was left out",
            count=len(labelled) - len(kept),
        )
        return labelled.subset(kept)
    return labelled


def fairly_scorable(items: CatalogueT, data: CatalogueT, specs: Sequence[str]) -> CatalogueT:
    """Return those of ``items``, the labelled training part of ``data``, that give clean scores.

    Args:
        specs: The encoders that are to be scored.
    """
    label_faults.refuse_misspelt_classes(_in_splits(items, "train", None), _in_splits(items, "val"))
    test = _in_splits(data, "test") if "test" not in items.splits else data.subset([])
    labelled_sets = [items]
    if len(test.classes) and not label_faults.has_placeholder_labels(test.labelled(), items.classes):
        labelled_sets.append(replace(test, name=f"{data.name}/test"))
    contradicted = label_faults.contradicted_digests(labelled_sets)
    skipped = [*items.skipped, *label_faults.report_contradictions(labelled_sets, contradicted)]
    items = replace(label_faults.without_labels_of(items, contradicted).labelled(), skipped=skipped)
    if not len(items):
        raise FewsightError(
            f"Every image of {data.name} is identical to one with another label. Give each image one label."
        )
    if len(test):
        items = _apart_from_test(items, replace(test, name=f"{data.name}/test"))
    for spec in specs:
        items = _new_to(spec, items, data)
    notify_of_copies(items)
    return items


def _in_splits(data: CatalogueT, *splits: str | None) -> CatalogueT:
    return data.subset([row for row, split in enumerate(data.splits) if split in splits])


def _apart_from_test(items: CatalogueT, test: Dataset) -> CatalogueT:
    """Leave out the relatives of the test split, which the stored classifier may yet be scored on."""
    for groups in (True, False):
        kept = items.subset(np.flatnonzero(~related_to([test], items, groups)))
        if not is_too_little(kept, items):
            notify_of_leak([items], [kept], test)
            return kept
    # Cross-validation reads nothing of the test split, so its scores are clean all the same.
    return items


def _new_to(spec: str, items: CatalogueT, data: CatalogueT) -> CatalogueT:
    """Leave out the images whose labels the encoder learned from, with their copies and group mates."""
    seen = data.subset(np.flatnonzero(was_seen(data, seen_by([spec]))))
    if not len(seen) or not (is_known := related_to([seen], items)).any():
        return items
    count = int(is_known.sum())
    if not learned_from_labels(spec):
        notify(
            f"{spec} was trained on {count:,} of these {len(items):,} images, without their labels. So its "
            "scores hold for images of its training pool; fewsight evaluate scores it on new ones.",
            kind="an encoder was trained on these images, without their labels",
            count=count,
        )
        return items
    kept = items.subset(np.flatnonzero(~is_known))
    if not len(kept) or kept.classes != items.classes or np.bincount(kept.codes(kept.classes)).min() < 2:
        raise FewsightError(
            f"{spec} learned from the labels of {count:,} of these {len(items):,} images, or of their copies "
            "or group mates, and the others are too few to score. Give images that it has not seen."
        )
    notify(
        f"{spec} learned from the labels of {count:,} of these {len(items):,} images, or of their copies or "
        f"group mates, so every encoder is scored on the other {len(kept):,}.",
        kind="images not scored because an encoder learned from their labels",
        count=count,
    )
    return kept


def task_for(data: Dataset, seed: int, order: str | Sequence[str] | None = None) -> Task:
    classes = data.classes
    if len(classes) < 2:
        raise FewsightError(
            f"{data.name} has only one class, '{classes[0]}', so there is nothing to tell apart. Add images "
            "of at least one other class. If the classes are in a table, call their column 'label'."
        )
    task = Task(
        data.codes(classes), group_keys(data), seed, _grades(order, classes), group_keys(data, data.copies())
    )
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
            "accuracy counts its images as errors.",
            kind="classes that lie in one group",
            count=int((~task.scorable).sum()),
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
