"""The split for anomalies: good images to learn from, and whatever else is labelled to score on."""

from dataclasses import replace

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, notify
from fewsight.core.results import Skipped
from fewsight.data.dataset import SetT
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.loading import concatenate
from fewsight.evaluation import label_faults, leaks
from fewsight.targets.anomalies import NORMAL


def good_and_scored(train: SetT, validation: SetT, test: SetT) -> tuple[SetT, SetT, list[Skipped]]:
    """Return the good images, a test set that may lack good images or defects, and what was left out.

    No good image is held out. Each gets a score without its group when the bank is made.
    """
    if not isinstance(train, ImageDataset):
        raise FewsightError(
            "Finding anomalies needs the images themselves, and a file of features holds none."
        )
    if not train.is_labelled.any():
        notify(
            f"The training images have no labels, so all {len(train):,} are taken as good. A defect among "
            "them would be learned as normal.",
            kind="unlabelled images taken as good",
        )
        train = replace(train, labels=[NORMAL] * len(train))
    elif unlabelled := int((~train.is_labelled).sum()):
        notify(
            f"Not learned from, for not being labelled as good: {counted(unlabelled, 'image')}.",
            kind="unlabelled images not used",
            count=unlabelled,
        )
    if not len(test):
        test, validation = validation, test
    train = _joined(train.labelled(), validation)
    labelled_sets = [part for part in (train, test) if len(part)]
    contradicted = label_faults.contradicted_digests(labelled_sets)
    skipped = label_faults.report_contradictions(labelled_sets, contradicted)
    train, test = (label_faults.without_labels_of(part, contradicted).labelled() for part in (train, test))

    is_good = np.array([label == NORMAL for label in train.labels], bool)
    good, defects = train.subset(np.flatnonzero(is_good)), train.subset(np.flatnonzero(~is_good))
    if not len(good):
        raise FewsightError(
            f"No training image of {train.name} is a good one. Put good images in the training split, or "
            "name their class with --normal."
        )
    if len(test):
        good = _apart(good, test)
    if len(defects) and set(test.labels) - {NORMAL}:
        notify(
            f"A model of anomalies learns from no defect, so the {len(defects):,} outside the test set are "
            "not used.",
            kind="defects outside the test set not used",
            count=len(defects),
        )
    elif len(defects):
        test = _joined(test, defects) if len(test) else defects
    leaks.notify_of_copies(good)
    return good, test, skipped


def _apart(good: SetT, test: SetT) -> SetT:
    """Leave out the copies and group mates of good test images. A defect's only make it harder to find."""
    held = test.subset([row for row, label in enumerate(test.labels) if label == NORMAL])
    if not len(held):
        return good
    (kept,) = leaks.apart_from([good], held)
    if not len(kept):
        raise leaks.nothing_to_train_on(test)
    leaks.notify_of_leak([good], [kept], test)
    return kept


def _joined(first: SetT, second: SetT) -> SetT:
    assert isinstance(first, ImageDataset) and isinstance(second, ImageDataset)
    return concatenate([first, second]) if len(second) else first  # type: ignore[return-value]
