"""Labels that would make a score meaningless: contradictions, placeholders and misspellings.

The rules about classes pass over a target whose labels are not names, as its data have no ``classes``.
"""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, examples, notify
from fewsight.core.results import Skipped
from fewsight.data.dataset import Dataset, SetT
from fewsight.targets.anomalies import Anomalies
from fewsight.targets.classes import Classes

_SEPARATORS = re.compile(r"(?<=[^\W\d_])[\s_.-]+(?=\w)|(?<=\d)[\s_-]+(?=[^\W\d_])")
_LEADING_ZEROS = re.compile(r"(?<![\d.,])0+(?=\d)")
# Shorter words that differ by a letter are mostly different words, as are "bear" and "boar".
_SHORTEST_PLURAL_STEM = 3
_SHORTEST_WORD_WITH_A_SLIP = 5
_FEWEST_ALIKE = 5
"""So many images do not have the very same number, or the same several labels, by chance."""


def can_learn_from(items: Dataset) -> bool:
    """Return whether the items have labels that leave something to tell apart."""
    return bool(items.is_labelled.any()) and items.target.can_be_learned


def strata_of(labelled: Dataset) -> np.ndarray:
    """Return [n]: the stratum of each labelled item."""
    return labelled.target.strata(labelled.y())


def contradicted_digests(sets: Sequence[Dataset]) -> np.ndarray:
    """Return the content hashes of the images that appear in ``sets`` under more than one label."""
    first_labels: dict[int, str] = {}
    contradicted = set()
    for items in sets:
        for content_hash, label in zip(items.content_hashes.tolist(), items.label_keys(), strict=True):
            if label is not None and first_labels.setdefault(content_hash, label) != label:
                contradicted.add(content_hash)
    return np.array(sorted(contradicted), dtype=np.uint64)


def without_labels_of(items: SetT, contradicted: np.ndarray) -> SetT:
    """Return ``items`` with no label on the ``contradicted`` images."""
    if not len(contradicted):
        return items
    is_contradicted = np.isin(items.content_hashes, contradicted).tolist()
    labels = [None if drop else label for label, drop in zip(items.labels, is_contradicted, strict=True)]
    return replace(items, labels=labels)


def report_contradictions(sets: Sequence[Dataset], contradicted: np.ndarray) -> list[Skipped]:
    """Tell the user of the ``contradicted`` images, and return a record of each for the result."""
    # For each picture, its paths and how each is shown.
    duplicates: dict[int, dict[str, str]] = {content_hash: {} for content_hash in contradicted.tolist()}
    for items in sets:
        for row in np.flatnonzero(np.isin(items.content_hashes, contradicted)).tolist():
            path = items.paths[row] if len(sets) == 1 else f"{items.name}/{items.paths[row]}"
            label = items.labels[row]
            if label is not None:
                shown = f"{path} ({label})" if np.ndim(label) == 0 else path
                duplicates[int(items.content_hashes[row])][path] = shown
    skipped = [
        Skipped(path=path, reason="an identical image has another label")
        for paths in duplicates.values()
        for path in paths
    ]
    if skipped:
        notify(
            f"{counted(len(skipped), 'image')} are identical to an image with another label, so their labels "
            "are neither learned from nor scored",
            kind="identical images with different labels left out",
            count=len(skipped),
            examples=[" = ".join(paths.values()) for paths in duplicates.values()],
        )
    return skipped


def has_placeholder_labels(held: Dataset, training_classes: Sequence[str]) -> bool:
    """Return whether one label stands on all of ``held``, as in the test table of a competition.

    Images in a folder that is named after a training class were sorted there, so their label is real.
    """
    if held.target_kind == Anomalies.kind:
        return False
    if not held.target.labels_are_names:
        return len(held) >= _FEWEST_ALIKE and len(set(held.label_keys())) == 1
    if len(held.classes) != 1 or len(training_classes) < 2:
        return False
    label = held.classes[0]
    in_own_folder = all(
        _plain(label) in map(_plain, PurePosixPath(held.name, path).parent.parts) for path in held.paths
    )
    is_known = any(label == name or _is_misspelling(label, name) for name in training_classes)
    return not (in_own_folder and is_known)


def without_placeholders(held: SetT, training_classes: Sequence[str]) -> SetT:
    """Return ``held``, or none of it if its labels are placeholders."""
    if not has_placeholder_labels(held, training_classes):
        return held
    notify(
        f"Every image of {held.name} has the label '{held.labels[0]}', which looks like a placeholder and "
        "can score nothing. These images are neither trained on nor scored.",
        kind="a test or validation split with one label on every image was not used",
        count=len(held),
    )
    return held.subset([])


def refuse_too_little(labelled: Dataset, fewest_groups: int) -> None:
    """Stop where all labels are the same, or lie on fewer than so many separate images or groups."""
    if not can_learn_from(labelled):
        raise FewsightError(constant_target(labelled))
    count = len(np.unique(labelled.group_ids()))
    if count < fewest_groups:
        raise FewsightError(
            f"The labels of {labelled.name} are on "
            f"{counted(count, 'separate image or group', 'separate images or groups')}, and telling how far "
            f"off a model is takes {fewest_groups}. Label more of them."
        )


def constant_target(labelled: Dataset) -> str:
    """Return the message for labels that are all the same."""
    source = f", by {labelled.origin.labels}" * bool(labelled.origin.labels)
    label = next(label for label in labelled.labels if label is not None)
    return (
        f"Every labelled training image of {labelled.name} has the same label{source}: '{label}'. So there "
        "is nothing to learn. Label images that differ, or name another column with --column."
    )


def notify_of_nothing_to_learn(train: Dataset, test: Dataset) -> None:
    """Say why training labels from which nothing can be learned give no scores."""
    has_classes = train.target.labels_are_names
    if len(test):
        lack = "fewer than two classes" if has_classes else "no labels that differ"
        notify(
            f"{test.name} is not scored, because the training images have {lack}.",
            kind="test split not scored for lack of training labels",
            count=len(test),
        )
    if len(train):
        alike = f"are of one class, '{train.classes[0]}'" if has_classes else "have the same label"
        model = "classifier" if has_classes else "head"
        notify(
            f"All labelled images {alike}, so there is nothing to score and no {model} to fit.",
            kind="all labels are of one class",
        )


def check_test_classes(train: Dataset, test: Dataset) -> None:
    """Name the classes of ``test`` that ``train`` lacks, and stop if it lacks them all."""
    if not train.target.labels_are_names:
        if unknown := sorted(set(test.target.names) - set(train.target.names)):
            notify(
                "The scores do not cover the labels that no training image has, which the model never gives",
                kind="test labels with no training image",
                examples=unknown,
            )
        return
    unseen = sorted(set(test.classes) - set(train.classes))
    if not unseen:
        return
    if len(unseen) == len(test.classes):
        raise FewsightError(
            f"No class of {test.name} ({examples(unseen)}) is among the training classes "
            f"({examples(train.classes)}). Labels are matched by name: spell them alike."
        )
    notify(
        "Test images count as wrong where no training image has their label",
        kind="test classes with no training image",
        count=len(unseen),
        examples=unseen,
    )


def refuse_misspelt_classes(training_classes: Sequence[str], held: Dataset) -> None:
    """Stop if a class of ``held`` that is never trained on looks like another spelling of one that is."""
    if held.target_kind != Classes.kind:
        return
    held_classes = set(held.classes)
    pairs = []
    for new in sorted(held_classes - set(training_classes)):
        for known in training_classes:
            # Where both spellings are in one set, whoever wrote them may have meant two words.
            if _is_misspelling(new, known, allow_slip=known not in held_classes):
                pairs.append(f"'{new}' in {held.name} and '{known}' in the training images")
    if pairs:
        raise FewsightError(
            f"{examples(pairs, 3, '; ')} look like two spellings of one class, whose images would all count "
            "as wrong. If they are one class, spell them alike. If they are two, give one of them a name "
            "that differs more."
        )


def _is_misspelling(first: str, second: str, allow_slip: bool = True) -> bool:
    # Names that still differ only in case were told apart on reading, as letters or genotypes.
    if first.casefold() == second.casefold():
        return False
    if _plain(first) == _plain(second):
        return True
    words = [re.findall(r"[^\W\d_]+|\d+|[^\w\s-]", _unaccented(name)) for name in (first, second)]
    if len(words[0]) != len(words[1]):
        return False
    differing = [sorted(pair, key=len) for pair in zip(*words, strict=True) if pair[0] != pair[1]]
    if len(differing) != 1 or not all(word.isalpha() for word in differing[0]):
        return False
    shorter, longer = differing[0]
    return _is_plural(shorter, longer) or (allow_slip and _is_one_slip(shorter, longer))


def _is_plural(singular: str, plural: str) -> bool:
    forms = (f"{singular}s", f"{singular}es", f"{singular.removesuffix('y')}ies")
    return len(singular) >= _SHORTEST_PLURAL_STEM and plural in forms


def _is_one_slip(shorter: str, longer: str) -> bool:
    """Return whether one letter was dropped, changed or swapped inside a word.

    A first or last letter often carries the meaning, as in ``atypical`` or ``gradeb``.
    """
    if len(longer) < _SHORTEST_WORD_WITH_A_SLIP or shorter[0] != longer[0] or shorter[-1] != longer[-1]:
        return False
    if len(longer) == len(shorter) + 1:
        return any(longer[:place] + longer[place + 1 :] == shorter for place in range(len(longer)))
    if len(longer) != len(shorter):
        return False
    places = [place for place in range(len(longer)) if longer[place] != shorter[place]]
    is_swap = len(places) == 2 and places[1] == places[0] + 1 and sorted(longer) == sorted(shorter)
    return len(places) == 1 or is_swap


def _plain(name: str) -> str:
    """Return ``name`` without case, accents, separators between words, or zeros in front of numbers."""
    return _LEADING_ZEROS.sub("", _SEPARATORS.sub("", _unaccented(name)))


def _unaccented(name: str) -> str:
    # Only these marks are accents; others, such as Japanese voicing marks, make another word.
    return re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", name)).casefold()
