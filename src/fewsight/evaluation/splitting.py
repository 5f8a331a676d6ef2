"""Which images train, which are labelled examples, and which are kept back to score on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify
from fewsight.core.results import Skipped
from fewsight.core.wording import counted, examples
from fewsight.data import splits_0_1
from fewsight.data.dataset import Dataset
from fewsight.data.feature_dataset import FeatureDataset
from fewsight.data.grouping import groups_across
from fewsight.data.names import unify_groups, unify_labels
from fewsight.data.reading import read_like_the_first
from fewsight.data.splits import group_keys, hold_out, label_subset
from fewsight.evaluation import label_faults
from fewsight.evaluation.leaks import apart_from, nothing_to_train_on, notify_of_copies, related_to, separate
from fewsight.evaluation.seen_images import NOTHING_SEEN, was_seen

SetT = TypeVar("SetT", bound=Dataset)


@dataclass(frozen=True)
class Split(Generic[SetT]):
    pool: SetT
    """What an encoder may train on. Nothing in it is a copy of a test image, or shares its group."""
    train: SetT
    """The labelled images that probes learn from."""
    validation: SetT
    test: SetT
    """Labelled; empty when there is nothing to score on."""
    skipped: list[Skipped]
    given: tuple[SetT, ...] = ()
    """The sets as they were read, with the images that were left out."""
    withdrawn: int = 0
    """How many images were taken out of the test set because a model had already learned from them."""
    tuning_paths: frozenset[str] = frozenset()
    """Images of the bank that serve for validation first, and are then learnt from too."""

    @property
    def classes(self) -> list[str]:
        return self.train.classes

    def with_bank_limit(self, limit: int, seed: int) -> "Split[SetT]":
        if not 0 < limit < len(self.train):
            return self
        rows = label_subset(
            self.train.codes(self.classes), self.train.content_hashes, limit / len(self.train), seed
        )
        notify(
            f"The probes learn from {len(rows)} of the {len(self.train)} labelled images, to leave time for "
            "training. Set probe.bank_limit=0 to use them all.",
            kind="labelled images not used by the probes",
            count=len(self.train) - len(rows),
        )
        return replace(self, train=self.train.subset(rows))

    def tuning_rows(self) -> np.ndarray:
        """Return [n] bool for the bank's ``tuning_paths`` and, unless that takes in all, their copies."""
        named = np.array([path in self.tuning_paths for path in self.train.paths], dtype=bool)
        if not named.any():
            return named
        groups = group_keys(self.train)
        whole_units = np.isin(groups, groups[named])
        return named if whole_units.all() else whole_units

    def is_unseen(self, seen: np.ndarray) -> np.ndarray:
        """Return, for each test image, whether neither it nor a copy or group mate is among ``seen``."""
        return _is_unseen(self.test, self.given, seen)

    def without_seen(self, seen: np.ndarray) -> "Split[SetT]":
        """Return this split with only the test images that are new to an encoder that has ``seen`` some."""
        is_unseen = self.is_unseen(seen)
        if is_unseen.all():
            return self
        count = int((~is_unseen).sum())
        notify(
            f"An encoder was trained on {count:,} of the {len(self.test):,} images of {self.test.name}, or "
            "on their copies or group mates, so they are not scored.",
            kind="test images not scored because an encoder was trained on them",
            count=count,
        )
        test = self.test.subset(np.flatnonzero(is_unseen))
        return replace(self, test=test, withdrawn=self.withdrawn + count)


def split_data(
    data: SetT,
    labelled: SetT | None,
    test: SetT | None,
    fraction: float,
    seed: int,
    seen: np.ndarray = NOTHING_SEEN,
    as_read_today: Sequence[SetT] = (),
) -> Split[SetT]:
    """Divide the images into those to train on and those to score on.

    The test set is ``test``, else the labelled test or validation split, else a held-out ``fraction``.
    It has none of the ``seen`` digests, which are those that the encoders to be scored were trained on.
    For a folder of release 0.1.0, ``as_read_today`` holds the same sets with any groups that it missed.
    """
    given = _with_shared_names([each for each in (data, labelled, test) if each is not None])
    given = read_like_the_first(given)
    data = given[0]
    if len(given) > 1 and isinstance(data, FeatureDataset):
        notify(
            "Near-duplicates cannot be sought between two files of features. To have them left out, give "
            "the images, or embed them all in one go with their splits.",
            kind="near-duplicates not sought between files of features",
        )
    source = given[0 if labelled is None else 1]
    pool = _part(data, "train")
    if not len(pool):
        raise FewsightError(
            f"Every image in {data.name} is in a validation or test split. Add a training split."
        )
    training = _part(source, "train")
    if labelled is not None and not training.classes:
        raise FewsightError(
            f"{source.name} has no labelled training images. Give --labelled class folders or a table."
        )
    validation = _part(source, "val").labelled()
    held = _part(source, "test").labelled() if test is None else _test_part(given[-1])
    skipped = [file for each in given for file in each.skipped]
    parts = Split(pool, training, validation, held, skipped, tuple(given))

    if splits_0_1.in_force():
        split = _with_fair_test(_divided(parts, fraction, seed, NOTHING_SEEN), parts, as_read_today)
    else:
        split = _divided(_with_sound_labels(parts), fraction, seed, seen)
    if test is not None and len(split.classes) < 2:
        raise FewsightError(
            "Scoring on --test needs labelled training images of two or more classes. Give DATA labels, "
            "or add --labelled."
        )
    _notify_of_other_splits(data, [validation, held])
    return split.without_seen(seen)


def _divided(parts: Split[SetT], fraction: float, seed: int, seen: np.ndarray) -> Split[SetT]:
    """Return ``parts``, whose bank may still hold unlabelled images, with no unit on two sides."""
    pool, train, validation, held = parts.pool, parts.train.labelled(), parts.validation, parts.test
    if not len(held):
        held, validation = validation, held
    if len(held):
        (pool, train, validation), held = separate([pool, train, validation], held, seed)
        if len(validation) and splits_0_1.in_force():
            (train,) = apart_from([train], validation)
        elif len(validation):
            (pool, train), validation = separate([pool, train], validation, seed)
    elif len(train.classes) > 1:
        is_unseen = _is_unseen(train, parts.given, seen)
        is_held = hold_out(train.codes(train.classes), _units_of_labelled(parts), fraction, seed, is_unseen)
        held = replace(train.subset(np.flatnonzero(is_held)), name=f"{parts.train.name} (held out)")
        notify_of_copies(train)
        pool, train = apart_from([pool, train], held)
        _notify_of_hold_out(held, train, int((~is_unseen).sum()))
    if not len(pool):
        raise nothing_to_train_on(held)
    if len(train.classes) < 2:
        _notify_of_too_few_classes(train, held)
        train = held = train.subset([])
    elif len(held):
        _check_classes(train, held)
    validation = validation.subset(np.flatnonzero(validation.codes(train.classes) >= 0))
    return replace(parts, pool=pool, train=train, validation=validation, test=held)


def _units_of_labelled(parts: Split[SetT]) -> np.ndarray:
    """Return the units of the labelled training images, which unlabelled images can link."""
    if splits_0_1.in_force():
        groups = parts.train.group_ids(near_duplicates=False)
    else:
        groups, _ = groups_across([parts.train, parts.pool])
    is_labelled = parts.train.codes(parts.train.classes) >= 0
    return group_keys(parts.train.labelled(), groups[is_labelled])


def _with_sound_labels(parts: Split[SetT]) -> Split[SetT]:
    """Drop placeholder labels and labels that contradict each other, and refuse misspelt ones."""
    validation = _unless_placeholders(parts.validation, parts.classes)
    held = _unless_placeholders(parts.test, parts.classes)
    for part in (validation, held):
        label_faults.refuse_misspelt_classes(parts.train, part)
    labelled_sets = [part for part in (parts.train, validation, held) if len(part)]
    contradicted = label_faults.contradicted_digests(labelled_sets)
    in_pool = np.union1d(contradicted, label_faults.contradicted_digests([parts.pool]))
    return replace(
        parts,
        pool=label_faults.without_labels_of(parts.pool, in_pool),
        train=label_faults.without_labels_of(parts.train, contradicted),
        validation=label_faults.without_labels_of(validation, contradicted).labelled(),
        test=label_faults.without_labels_of(held, contradicted).labelled(),
        skipped=[*parts.skipped, *label_faults.report_contradictions(labelled_sets, contradicted)],
    )


def _with_fair_test(split: Split[SetT], parts: Split[SetT], as_read_today: Sequence[SetT]) -> Split[SetT]:
    """Clean the test set of a split by release 0.1.0's rule, whose training images cannot change."""
    held = _unless_placeholders(split.test, split.classes) if len(parts.test) else split.test
    labelled_sets = [part for part in (parts.train, parts.validation, parts.test) if len(part)]
    contradicted = np.intersect1d(label_faults.contradicted_digests(labelled_sets), held.content_hashes)
    skipped = [*split.skipped, *label_faults.report_contradictions(labelled_sets, contradicted)]
    held = label_faults.without_labels_of(held, contradicted).labelled()
    training = [split.pool, split.train, split.validation]
    is_copy = related_to(training, held)
    trained_on = np.concatenate([part.content_hashes for part in training])
    for items in as_read_today:
        is_copy |= np.isin(
            held.content_hashes, items.content_hashes[~_is_unseen(items, as_read_today, trained_on)]
        )
    if is_copy.any():
        notify(
            "This run keeps the split of fewsight 0.1.0. Any scores that it stored then may be too high; a "
            "run into a new folder gives clean ones. New scores leave out "
            f"{counted(int(is_copy.sum()), 'test image')} with a near-duplicate or a group mate in training",
            kind="near-duplicates or group mates of training images left out of the test set",
            count=int(is_copy.sum()),
            examples=held.subset(np.flatnonzero(is_copy)).paths,
        )
    held = held.subset(np.flatnonzero(~is_copy))
    return replace(split, test=held, skipped=skipped, withdrawn=len(split.test) - len(held))


def _unless_placeholders(held: SetT, training_classes: Sequence[str]) -> SetT:
    if not label_faults.has_placeholder_labels(held, training_classes):
        return held
    notify(
        f"Every image of {held.name} has the label '{held.classes[0]}', which looks like a placeholder and "
        "can score nothing. These images are neither trained on nor scored.",
        kind="a test or validation split with one label on every image was not used",
        count=len(held),
    )
    return held.subset([])


def _is_unseen(items: Dataset, given: Sequence[Dataset], seen: np.ndarray) -> np.ndarray:
    if not len(seen) or not len(items):
        return np.ones(len(items), dtype=bool)
    trained_on = [each.subset(np.flatnonzero(was_seen(each, seen))) for each in (items, *given)]
    # Where the sides share their groups by design, the items have none, and groups must link nothing.
    return ~related_to(trained_on, items, groups=any(items.groups))


def _with_shared_names(sets: list[SetT]) -> list[SetT]:
    """One spelling of each label and group across sets that were read apart."""
    labels = iter(unify_labels([label for given in sets for label in given.labels]))
    groups = iter(unify_groups([group for given in sets for group in given.groups]))
    return [
        replace(given, labels=[next(labels) for _ in given.paths], groups=[next(groups) for _ in given.paths])
        for given in sets
    ]


def _part(data: SetT, split: str) -> SetT:
    rows = [row for row, own in enumerate(data.splits) if (own or "train") == split]
    part = data.subset(rows)
    return part if split == "train" or len(rows) == len(data) else replace(part, name=f"{data.name}/{split}")


def _test_part(test: SetT) -> SetT:
    chosen = next((part for split in ("test", "val") if len((part := _part(test, split)).labelled())), test)
    if len(chosen) < len(test):
        notify(
            f"Of {test.name}, only the {len(chosen)} images of {chosen.name} are scored.",
            kind="images outside the test split not scored",
            count=len(test) - len(chosen),
        )
    labelled = chosen.labelled()
    if not len(labelled):
        raise FewsightError(
            f"{test.name} has no labels to score against. Give --test class folders or a table."
        )
    if len(labelled) < len(chosen):
        notify(
            f"{counted(len(chosen) - len(labelled), 'image')} in {chosen.name}: no label, so not scored.",
            kind="test images without a label not scored",
            count=len(chosen) - len(labelled),
        )
    return labelled


def _notify_of_other_splits(data: Dataset, used: Sequence[Dataset]) -> None:
    is_training = np.array([split in (None, "train") for split in data.splits])
    is_used = np.isin(data.content_hashes, np.concatenate([part.content_hashes for part in used]))
    if unused := int((~is_training & ~is_used).sum()):
        notify(
            f"{counted(unused, 'image')} in other splits of {data.name} neither train nor are scored.",
            kind="images in other splits not used",
            count=unused,
        )


def _notify_of_too_few_classes(train: Dataset, held: Dataset) -> None:
    if len(held):
        notify(
            f"{held.name} is not scored, because the training images have fewer than two classes.",
            kind="test split not scored for lack of training labels",
            count=len(held),
        )
    if len(train):
        notify(
            f"All labelled images are of one class, '{train.classes[0]}', so there is nothing to score and "
            "no classifier to fit.",
            kind="all labels are of one class",
        )


def _notify_of_hold_out(held: Dataset, train: Dataset, seen: int) -> None:
    if seen:
        outcome = "Only the others can be held out to score on" if len(held) else "So nothing is scored"
        notify(
            f"An encoder was trained on {seen:,} of the labelled images, or on their copies or group mates. "
            f"{outcome}.",
            kind="images not scored because an encoder was trained on them",
            count=seen,
        )
    elif not len(held):
        groups = counted(len(set(train.group_ids())), "separate image or group", "separate images or groups")
        notify(
            "Nothing can be held out to score on, as training would lose a whole class: the "
            f"{counted(len(train), 'label')} are on {groups}. Label each class in more places.",
            kind="too few labels to hold any out",
        )
    if not len(held):
        return
    notify(
        f"There is no test split, so {len(held)} labelled images were held out and kept from all training.",
        kind="labelled images held out to score on",
        count=len(held),
    )
    if absent := sorted(set(train.classes) - set(held.classes)):
        notify(
            "The scores do not cover the classes with too few images or groups to hold one out",
            kind="classes that the scores do not cover",
            count=len(absent),
            examples=absent,
        )


def _check_classes(train: Dataset, held: Dataset) -> None:
    unseen = sorted(set(held.classes) - set(train.classes))
    if len(unseen) == len(held.classes):
        raise FewsightError(
            f"No class of {held.name} ({examples(unseen)}) is among the training classes "
            f"({examples(train.classes)}). Labels are matched by name: spell them alike."
        )
    if unseen:
        notify(
            "Test images count as wrong where no training image has their label",
            kind="test classes with no training image",
            count=len(unseen),
            examples=unseen,
        )
