"""Keeping the copies and the group mates of test images out of training."""

from collections.abc import Sequence

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, notify
from fewsight.data import splits_0_1
from fewsight.data.dataset import Dataset, SetT
from fewsight.data.splits import group_keys, groups_across, hold_out
from fewsight.evaluation.label_faults import can_learn_from, strata_of

_LEAST_SHARE_LEFT = 0.1
"""Of the labelled training images. With fewer, a score would say more about their loss than the model."""
_SHARE_OF_SHARED_GROUPS_TO_TEST = 1 / 3


def related_to(others: Sequence[Dataset], items: Dataset, groups: bool = True) -> np.ndarray:
    """Return [n] bool: whether each item is a copy or a group mate, even through a chain, of ``others``."""
    own_groups, *other_groups = groups_across([items, *others], groups=groups)
    return np.isin(own_groups, np.concatenate(other_groups))


def apart_from(sets: Sequence[SetT], held: Dataset, groups: bool = True) -> list[SetT]:
    """Return ``sets`` without the copies and the group mates, even through a chain, of ``held``."""
    near_duplicates = not splits_0_1.in_force()
    held_groups, *set_groups = groups_across([held, *sets], groups=groups, near_duplicates=near_duplicates)
    return [
        part.subset(np.flatnonzero(~np.isin(own_groups, held_groups)))
        for part, own_groups in zip(sets, set_groups, strict=True)
    ]


def is_too_little(kept: Dataset, whole: Dataset) -> bool:
    """Return whether what is ``kept`` of some training images can no longer stand for the ``whole``."""
    if not can_learn_from(whole):
        return bool(len(whole)) and not len(kept)
    return not can_learn_from(kept) or len(kept) < _LEAST_SHARE_LEFT * len(whole)


def separate(sets: Sequence[SetT], held: SetT, seed: int) -> tuple[list[SetT], SetT]:
    """Correct a split that the user made, so that no group lies both in ``sets`` and in ``held``.

    ``sets`` starts with the pool and its labelled part. They lose the shared images, so that the test set
    stays as it was given. If that would leave nothing to train on, the shared groups are divided between
    the sides. No image ever changes sides.
    """
    kept = apart_from(sets, held)
    if splits_0_1.in_force() or _can_train(kept, sets):
        notify_of_leak(sets, kept, held)
        return kept, held
    if any(len(part) and np.isin(part.content_hashes, held.content_hashes).all() for part in sets[:2]):
        raise nothing_to_train_on(held)
    smaller = _with_fewer_shared_groups(held, sets, seed)
    kept = apart_from(sets, smaller)
    can_score = can_learn_from(smaller) if can_learn_from(held) else len(smaller) > 0
    if can_score and _can_train(kept, sets):
        notify(
            f"Nearly all training images share a group or a picture with {held.name}, which is a leak. So "
            f"each group or picture is kept on one side only, and {len(smaller):,} of the {len(held):,} "
            f"images of {held.name} are used.",
            kind="test images left out for sharing groups or pictures with training",
            count=len(held) - len(smaller),
        )
        notify_of_leak(sets, kept, smaller)
        return kept, smaller
    if not any(held.groups) and not held.splits_by_batch:
        raise nothing_to_train_on(held)
    notify(
        f"{held.name} has the same groups as the training images, and they are too few to divide. So the "
        "split is used as given, and the scores hold for new images of these groups, not for new groups.",
        kind="training and test images share their groups",
    )
    return separate([part.ungrouped() for part in sets], held.ungrouped(), seed)


def notify_of_leak(sets: Sequence[Dataset], kept: Sequence[Dataset], held: Dataset) -> None:
    """Name the images of ``sets`` that were not ``kept``."""
    leaked: set[str] = set()
    for whole, part in zip(sets, kept, strict=True):
        leaked |= set(whole.paths) - set(part.paths)
    if leaked:
        notify(
            f"Leak: {counted(len(leaked), 'image')} with a copy, a near-duplicate or a group mate in "
            f"{held.name}, left out of training",
            kind="copies or group mates of held-out images left out of training",
            count=len(leaked),
            examples=sorted(leaked),
        )


def notify_of_copies(items: Dataset) -> None:
    """Name the duplicates and near-duplicates among images that are about to be split."""
    first_paths: dict[int, str] = {}
    pairs = []
    for copy, path in zip(items.copies().tolist(), items.paths, strict=True):
        if first_paths.setdefault(copy, path) != path:
            pairs.append(f"{path} ≈ {first_paths[copy]}")
    if pairs and not splits_0_1.in_force():
        notify(
            f"Copies of one picture stay on one side of every split. {items.name} has "
            f"{counted(len(pairs), 'duplicate or near-duplicate', 'duplicates or near-duplicates')}",
            kind="duplicates and near-duplicates kept on one side of the split",
            count=len(pairs),
            examples=pairs,
        )


def _can_train(kept: Sequence[Dataset], sets: Sequence[Dataset]) -> bool:
    has_pool = len(kept[0]) > 0
    return has_pool and not is_too_little(kept[1], sets[1])


def _with_fewer_shared_groups(held: SetT, sets: Sequence[SetT], seed: int) -> SetT:
    """Return ``held`` with only some of the groups that it shares with ``sets``."""
    held_groups, *set_groups = groups_across([held, *sets])
    is_shared = np.isin(held_groups, np.concatenate(set_groups))
    strata = strata_of(held)[is_shared]
    groups = group_keys(held, held_groups)[is_shared]
    is_kept = ~is_shared
    is_kept[is_shared] = hold_out(strata, groups, _SHARE_OF_SHARED_GROUPS_TO_TEST, seed)
    return held.subset(np.flatnonzero(is_kept))


def nothing_to_train_on(held: Dataset) -> FewsightError:
    """Return the error for training images that are all in ``held``."""
    return FewsightError(
        f"The training images are also in {held.name}, which is a leak. Keep test images apart, or leave "
        "out the test split and a fair one will be held out."
    )
