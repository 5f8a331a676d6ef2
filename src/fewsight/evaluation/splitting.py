"""Which images train, which are labelled examples, and which are kept back to score on.

Nothing here knows the task: a split takes a like share of each of the target's strata.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Generic

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, notify
from fewsight.core.results import Skipped
from fewsight.data import splits_0_1
from fewsight.data.dataset import Dataset, SetT, with_shared_labels
from fewsight.data.feature_dataset import FeatureDataset
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.loading import concatenate
from fewsight.data.names import unify_groups
from fewsight.data.reading import read_like_the_first
from fewsight.data.splits import group_keys, groups_across, hold_out, label_subset
from fewsight.evaluation import chosen_labels, label_faults, leaks
from fewsight.evaluation.anomaly_split import good_and_scored
from fewsight.evaluation.earlier_sides import EarlierSides, notify_of_kept_sides
from fewsight.evaluation.label_faults import can_learn_from, strata_of
from fewsight.evaluation.seen_images import NOTHING_SEEN, is_unseen
from fewsight.heads.base import validation_rows
from fewsight.targets.anomalies import Anomalies
from fewsight.targets.base import Target

_FEWEST_TO_VALIDATE_ON = 100


@dataclass(frozen=True)
class Split(Generic[SetT]):
    """The parts of the data, of which no two share a picture or a group, but for ``pool`` and ``train``."""

    pool: SetT
    """What an encoder may train on."""
    train: SetT
    """The labelled images that heads learn from."""
    validation: SetT
    test: SetT
    """Labelled; empty when there is nothing to score on."""
    skipped: list[Skipped]
    given: tuple[SetT, ...] = ()
    """The sets as they were read, with the images that were left out."""
    withdrawn: int = 0
    """How many images were taken out of the test set because a model had already learned from them."""
    tuning_paths: frozenset[str] = frozenset()
    """Images of ``train`` that serve for validation first, and are then learned from too."""
    spares_no_labels: bool = False
    """Whether too few labels could be held out, so that all are to be cross-validated."""

    @property
    def target(self) -> Target:
        """The target of the training labels, by which every part is encoded."""
        return self.train.target

    @property
    def classes(self) -> list[str]:
        """The names that the training labels take, if they are names."""
        return self.train.classes

    def with_bank_limit(self, limit: int, seed: int) -> "Split[SetT]":
        """Return this split with about ``limit`` labelled training images at most; 0 is no limit."""
        if not 0 < limit < len(self.train):
            return self
        rows = label_subset(strata_of(self.train), self.train.content_hashes, limit / len(self.train), seed)
        notify(
            f"The probes learn from {len(rows)} of the {len(self.train)} labelled images, to leave time for "
            "training. Set probe.bank_limit=0 to use them all.",
            kind="labelled images not used by the probes",
            count=len(self.train) - len(rows),
        )
        return replace(self, train=self.train.subset(rows))

    def tuning_rows(self) -> np.ndarray:
        """Return [n] bool for the ``tuning_paths`` in ``train`` and, unless that takes all, their groups."""
        is_named = np.array([path in self.tuning_paths for path in self.train.paths], dtype=bool)
        if not is_named.any():
            return is_named
        groups = group_keys(self.train)
        in_named_group = np.isin(groups, groups[is_named])
        return is_named if in_named_group.all() else in_named_group

    def validation_images(self, seed: int) -> SetT:
        """Return the images on which a head's settings are chosen. They may be some of ``train``."""
        if len(self.validation):
            return self.validation
        is_held = validation_rows(strata_of(self.train), group_keys(self.train), seed, self.tuning_rows())
        return self.train.subset(np.flatnonzero(is_held))

    def with_validation(
        self: "Split[ImageDataset]", count: Callable[[int], int], seed: int, seen: np.ndarray = NOTHING_SEEN
    ) -> "Split[ImageDataset]":
        """Return this split with enough validation images to choose a candidate by, or with none.

        A validation split that is too small joins the training labels. Without one, ``count(labels)`` of
        those are set aside, and the pool loses them with their copies and group mates. No image validates
        that a candidate has ``seen``.
        """
        is_new = self.is_unseen(seen, self.validation)
        if is_new.sum() < _FEWEST_TO_VALIDATE_ON:
            is_new[:] = False
        train = self.train
        if not is_new.all():
            train = concatenate([train, self.validation.subset(np.flatnonzero(~is_new))])
        if is_new.any():
            return replace(self, train=train, validation=self.validation.subset(np.flatnonzero(is_new)))
        wanted = count(len(train))
        if not wanted:
            return replace(self, train=train, validation=self.validation.subset([]))
        is_held = hold_out(
            strata_of(train), group_keys(train), wanted / len(train), seed, self.is_unseen(seen, train)
        )
        validation = train.subset(np.flatnonzero(is_held))
        (pool,) = leaks.apart_from([self.pool], validation)
        return replace(self, pool=pool, train=train.subset(np.flatnonzero(~is_held)), validation=validation)

    def is_unseen(self, seen: np.ndarray, items: Dataset | None = None) -> np.ndarray:
        """Return [n] bool for the test set or ``items``: whether no copy or group mate was ``seen``."""
        return is_unseen(self.test if items is None else items, self.given, seen)

    def without_seen(self, seen: np.ndarray) -> "Split[SetT]":
        """Return this split with only the test images that are new to an encoder that has ``seen`` some."""
        is_new = self.is_unseen(seen)
        if is_new.all():
            return self
        count = int((~is_new).sum())
        notify(
            f"An encoder was trained on {count:,} of the {len(self.test):,} images of {self.test.name}, or "
            "on their copies or group mates, so they are not scored.",
            kind="test images not scored because an encoder was trained on them",
            count=count,
        )
        return replace(self, test=self.test.subset(np.flatnonzero(is_new)), withdrawn=self.withdrawn + count)


def split_data(
    data: SetT,
    labelled: SetT | None,
    test: SetT | None,
    fraction: float,
    seed: int,
    seen: np.ndarray = NOTHING_SEEN,
    as_read_today: Sequence[SetT] = (),
    few_labels: int = 0,
    earlier: EarlierSides | None = None,
) -> Split[SetT]:
    """Divide the images into those to train on and those to score on.

    The test set is ``test``, else the labelled test or validation split, else the checks of ``label``, else a
    held-out ``fraction``.
    Of no more than ``few_labels``, nothing is held out. After an ``earlier`` split, only new labels count.
    It has none of the ``seen`` content hashes, which the encoders to be scored were trained on.
    For a folder of release 0.1.0, ``as_read_today`` holds the same sets with any groups that it missed.
    """
    parts = _as_given(data, labelled, test)
    if parts.train.target_kind == Anomalies.kind:
        good, scored, skipped = good_and_scored(parts.train, parts.validation, parts.test)
        parts = replace(parts, pool=good, train=good, validation=good.subset([]), test=scored)
        return replace(parts, skipped=[*parts.skipped, *skipped]).without_seen(seen)
    if splits_0_1.in_force():
        split = _with_fair_test(_divided(parts, fraction, seed, NOTHING_SEEN), parts, as_read_today)
    else:
        split = _divided(_with_sound_labels(parts), fraction, seed, seen, few_labels, earlier)
    if test is not None and not can_learn_from(split.train):
        needed = "of two or more classes" if split.target.labels_are_names else "whose labels differ"
        raise FewsightError(
            f"Scoring on --test needs labelled training images {needed}. Give DATA labels, or add --labelled."
        )
    _notify_of_other_splits(parts.given[0], [parts.validation, parts.test])
    if caution := chosen_labels.chosen_caution(split.test):
        notify(caution, kind="scored on images that a model chose to be labelled")
    return split.without_seen(seen)


def _as_given(data: SetT, labelled: SetT | None, test: SetT | None) -> Split[SetT]:
    """Return the parts that the user named, unchecked. ``train`` may still hold unlabelled images."""
    given = with_shared_labels([each for each in (data, labelled, test) if each is not None])
    given = read_like_the_first(_with_shared_groups(given))
    data = given[0]
    if len(given) > 1 and isinstance(data, FeatureDataset):
        notify(
            "Near-duplicates cannot be sought between two files of features. To have them left out, give "
            "the images, or embed them all in one go with their splits.",
            kind="near-duplicates not sought between files of features",
        )
    pool = _part(data, "train")
    if not len(pool):
        raise FewsightError(
            f"Every image in {data.name} is in a validation or test split. Add a training split."
        )
    with_labels = data if labelled is None else given[1]
    train = _part(with_labels, "train")
    if labelled is not None and not train.is_labelled.any() and data.target_kind != Anomalies.kind:
        raise FewsightError(
            f"{with_labels.name} has no labelled training images. Give --labelled class folders or a table."
        )
    validation = _part(with_labels, "val").labelled()
    held = _part(with_labels, "test").labelled() if test is None else _test_part(given[-1])
    skipped = [file for each in given for file in each.skipped]
    return Split(pool, train, validation, held, skipped, tuple(given))


def _with_shared_groups(sets: list[SetT]) -> list[SetT]:
    """Give each group one spelling across sets that were read apart."""
    groups = iter(unify_groups([group for each in sets for group in each.groups]))
    return [replace(each, groups=[next(groups) for _ in each.paths]) for each in sets]


def _part(data: SetT, split: str) -> SetT:
    rows = [row for row, own in enumerate(data.splits) if (own or "train") == split]
    part = data.subset(rows)
    return part if split == "train" or len(rows) == len(data) else replace(part, name=f"{data.name}/{split}")


def _test_part(test: SetT) -> SetT:
    """Return what is scored of a set that was given for testing: its own test split, if it has one."""
    own_splits = (_part(test, split) for split in ("test", "val"))
    chosen = next((part for part in own_splits if part.is_labelled.any()), test)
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


def _with_sound_labels(parts: Split[SetT]) -> Split[SetT]:
    """Drop placeholder labels and labels that contradict each other, and refuse misspelt ones."""
    validation = label_faults.without_placeholders(parts.validation, parts.classes)
    test = label_faults.without_placeholders(parts.test, parts.classes)
    for part in (validation, test):
        label_faults.refuse_misspelt_classes(parts.train.classes, part)
    labelled_sets = [part for part in (parts.train, validation, test) if len(part)]
    contradicted = label_faults.contradicted_digests(labelled_sets)
    in_pool = np.union1d(contradicted, label_faults.contradicted_digests([parts.pool]))
    return replace(
        parts,
        pool=label_faults.without_labels_of(parts.pool, in_pool),
        train=label_faults.without_labels_of(parts.train, contradicted),
        validation=label_faults.without_labels_of(validation, contradicted).labelled(),
        test=label_faults.without_labels_of(test, contradicted).labelled(),
        skipped=[*parts.skipped, *label_faults.report_contradictions(labelled_sets, contradicted)],
    )


def _divided(
    parts: Split[SetT],
    fraction: float,
    seed: int,
    seen: np.ndarray,
    few_labels: int = 0,
    earlier: EarlierSides | None = None,
) -> Split[SetT]:
    """Return the parts with a test set, if there can be one, and with no group on two sides."""
    pool = parts.pool
    train = parts.train.labelled()
    validation = parts.validation
    test = parts.test
    if not len(test):
        test, validation = validation, test
    if not len(test):
        pool = chosen_labels.without_reserve(pool)
    if len(test):
        if earlier is not None:
            earlier.notify_of_moved(pool, train, test)
        (pool, train, validation), test = leaks.separate([pool, train, validation], test, seed)
        if len(validation) and splits_0_1.in_force():
            (train,) = leaks.apart_from([train], validation)
        elif len(validation):
            (pool, train), validation = leaks.separate([pool, train], validation, seed)
    elif (is_fair := _fair_test(parts, fraction, seed, seen, earlier)).any():
        test = replace(train.subset(np.flatnonzero(is_fair)), name=f"{parts.train.name} (held out)")
        leaks.notify_of_copies(train)
        pool, train = leaks.apart_from([pool, train], test)
        if earlier is not None:
            pool, train = earlier.without_linked(pool, train)
        chosen_labels.notify_of_fair_test(test, train)
    elif earlier is not None and len(train):
        is_held, is_new = earlier.roles(train, parts.given, seen)
        if not is_held.any() and few_labels and is_new.sum() <= few_labels:
            parts = replace(parts, spares_no_labels=True)
        elif is_new.any():
            is_held[is_new] = hold_out(
                strata_of(train)[is_new], _groups_of_labelled(parts)[is_new], fraction, seed
            )
        test = replace(train.subset(np.flatnonzero(is_held)), name=f"{parts.train.name} (held out)")
        leaks.notify_of_copies(train)
        pool, train = earlier.without_linked(*leaks.apart_from([pool, train], test))
        notify_of_kept_sides(test, int((is_held & is_new).sum()))
    elif 0 < len(train) <= few_labels:
        leaks.notify_of_copies(train)
    elif can_learn_from(train):
        is_new = is_unseen(train, parts.given, seen)
        is_held = hold_out(strata_of(train), _groups_of_labelled(parts), fraction, seed, is_new)
        test = replace(train.subset(np.flatnonzero(is_held)), name=f"{parts.train.name} (held out)")
        leaks.notify_of_copies(train)
        pool, train = leaks.apart_from([pool, train], test)
        _notify_of_hold_out(test, train, int((~is_new).sum()))
    if not len(pool):
        raise leaks.nothing_to_train_on(test)
    if not can_learn_from(train):
        label_faults.notify_of_nothing_to_learn(train, test)
        nothing = train.subset([])
        return replace(parts, pool=pool, train=nothing, validation=validation.subset([]), test=nothing)
    label_faults.check_test_classes(train, test)
    if len(validation):
        validation = validation.subset(np.flatnonzero(train.target.is_known(validation.y(train.target))))
    return replace(parts, pool=pool, train=train, validation=validation, test=test)


def _fair_test(
    parts: Split[SetT], fraction: float, seed: int, seen: np.ndarray, earlier: EarlierSides | None
) -> np.ndarray:
    """Return [n] bool for the labelled images to hold out where a model chose some, and else for none."""
    train = parts.train.labelled()
    is_held = nothing = np.zeros(len(train), bool)
    if not train.chosen or not train.is_among(train.chosen).any() or splits_0_1.in_force():
        return nothing
    if earlier is None:
        is_new = is_unseen(train, parts.given, seen)
    else:
        is_held, is_new = earlier.roles(train, parts.given, seen)
    is_held = is_held | chosen_labels.fair_to_hold_out(
        train, _groups_of_labelled(parts), is_new, fraction, seed
    )
    return is_held if can_learn_from(train.subset(np.flatnonzero(~is_held))) else nothing


def _groups_of_labelled(parts: Split[SetT]) -> np.ndarray:
    """Return the groups of the labelled training images, which unlabelled images can link."""
    if splits_0_1.in_force():
        groups = parts.train.group_ids(near_duplicates=False)
    else:
        groups, _ = groups_across([parts.train, parts.pool])
    return group_keys(parts.train.labelled(), groups[parts.train.is_labelled])


def _with_fair_test(split: Split[SetT], parts: Split[SetT], as_read_today: Sequence[SetT]) -> Split[SetT]:
    """Clean the test set of a split by release 0.1.0's rule, whose training images cannot change."""
    test = label_faults.without_placeholders(split.test, split.classes) if len(parts.test) else split.test
    labelled_sets = [part for part in (parts.train, parts.validation, parts.test) if len(part)]
    contradicted = np.intersect1d(label_faults.contradicted_digests(labelled_sets), test.content_hashes)
    skipped = [*split.skipped, *label_faults.report_contradictions(labelled_sets, contradicted)]
    test = label_faults.without_labels_of(test, contradicted).labelled()
    training = [split.pool, split.train, split.validation]
    is_leaked = leaks.related_to(training, test)
    trained_on = np.concatenate([part.content_hashes for part in training])
    for items in as_read_today:
        related = items.content_hashes[~is_unseen(items, as_read_today, trained_on)]
        is_leaked |= np.isin(test.content_hashes, related)
    if is_leaked.any():
        count = int(is_leaked.sum())
        notify(
            "This run keeps the split of fewsight 0.1.0. Any scores that it stored then may be too high; a "
            "run into a new folder gives clean ones. New scores leave out "
            f"{counted(count, 'test image')} with a near-duplicate or a group mate in training",
            kind="near-duplicates or group mates of training images left out of the test set",
            count=count,
            examples=test.subset(np.flatnonzero(is_leaked)).paths,
        )
    test = test.subset(np.flatnonzero(~is_leaked))
    return replace(split, test=test, skipped=skipped, withdrawn=len(split.test) - len(test))


def _notify_of_other_splits(data: Dataset, used: Sequence[Dataset]) -> None:
    is_training = np.array([split in (None, "train") for split in data.splits])
    is_used = np.isin(data.content_hashes, np.concatenate([part.content_hashes for part in used]))
    unused = int((~is_training & ~is_used).sum())
    if unused:
        notify(
            f"{counted(unused, 'image')} in other splits of {data.name} neither train nor are scored.",
            kind="images in other splits not used",
            count=unused,
        )


def _notify_of_hold_out(test: Dataset, train: Dataset, seen: int) -> None:
    if seen:
        outcome = "Only the others can be held out to score on" if len(test) else "So nothing is scored"
        notify(
            f"An encoder was trained on {seen:,} of the labelled images, or on their copies or group mates. "
            f"{outcome}.",
            kind="images not scored because an encoder was trained on them",
            count=seen,
        )
    elif not len(test):
        groups = counted(len(set(train.group_ids())), "separate image or group", "separate images or groups")
        has_classes = train.target.labels_are_names
        lost = "a whole class" if has_classes else "too much"
        fix = "Label each class in more places" if has_classes else "Label images in more places"
        notify(
            f"Nothing can be held out to score on, as training would lose {lost}: the "
            f"{counted(len(train), 'label')} are on {groups}. {fix}.",
            kind="too few labels to hold any out",
        )
    if not len(test):
        return
    notify(
        f"There is no test split, so {len(test)} labelled images were held out, and this command learns "
        "nothing from them.",
        kind="labelled images held out to score on",
        count=len(test),
    )
    absent = sorted(set(train.classes) - set(test.classes))
    if absent:
        notify(
            "The scores do not cover the classes with too few images or groups to hold one out",
            kind="classes that the scores do not cover",
            count=len(absent),
            examples=absent,
        )
