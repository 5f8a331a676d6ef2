"""Which images train, which are labelled examples, and which are kept back to score on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Generic, TypeVar

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify
from fewsight.core.results import Skipped
from fewsight.data.catalogue import Catalogue
from fewsight.data.checks import check
from fewsight.data.names import unify_groups, unify_labels
from fewsight.data.wording import counted, examples
from fewsight.probes.splits import hold_out, label_subset

SetT = TypeVar("SetT", bound=Catalogue)


@dataclass(frozen=True)
class Split(Generic[SetT]):
    pool: SetT
    """What an encoder may train on. Nothing in it is a duplicate of a test image, or shares its group."""
    bank: SetT
    """The labelled images that probes learn from."""
    validation: SetT
    test: SetT
    """Labelled; empty when there is nothing to score on."""
    skipped: list[Skipped]
    tuning_paths: frozenset[str] = frozenset()
    """Images of the bank that serve for validation first, and are then learnt from too."""

    @property
    def classes(self) -> list[str]:
        return self.bank.classes

    def with_bank_limit(self, limit: int, seed: int) -> "Split[SetT]":
        if not 0 < limit < len(self.bank):
            return self
        rows = label_subset(self.bank.codes(self.classes), limit / len(self.bank), seed)
        notify(
            f"The probes learn from {len(rows)} of the {len(self.bank)} labelled images, to leave time for "
            "training. Set probe.bank_limit=0 to use them all."
        )
        return replace(self, bank=self.bank.subset(rows))


def split_data(
    data: SetT, labelled: SetT | None, test: SetT | None, fraction: float, seed: int
) -> Split[SetT]:
    """The test set is ``test``, else the labelled test or validation split, else a held-out ``fraction``."""
    sets = _with_shared_names([given for given in (data, labelled, test) if given is not None])
    data, source = sets[0], sets[0 if labelled is None else 1]
    for given in sets:
        for line in check(given).notices():
            notify(f"{given.name}: {line}")
    pool, bank = _part(data, "train"), _part(source, "train").labelled()
    validation, held = _part(source, "val").labelled(), _part(source, "test").labelled()
    if test is not None:
        held = _test_part(sets[-1])
    elif not len(held):
        held, validation = validation, held
    if not len(pool):
        raise FewsightError(
            f"Every image in {data.name} is in a validation or test split. Add a training split."
        )
    if labelled is not None and not len(bank):
        raise FewsightError(
            f"{source.name} has no labelled training images. Give --labelled class folders or a table."
        )

    if not len(held) and len(bank.classes) > 1:
        # Units are joined over the whole source, as an unlabelled image can link two labelled ones.
        training = _part(source, "train")
        units = training.units()[training.codes(bank.classes) >= 0]
        chosen = hold_out(bank.codes(bank.classes), units, fraction, seed)
        held = replace(bank.subset(np.flatnonzero(chosen)), name=f"{source.name} (held out)")
        pool, bank = apart_from([pool, bank], held, is_leak=False)
        _notify_of_hold_out(held, bank)
    elif len(held):
        pool, bank, validation = apart_from([pool, bank, validation], held, is_leak=True)
        if len(validation):
            (bank,) = apart_from([bank], validation, is_leak=True)
        _check_classes(bank, held, is_required=test is not None)
    if len(bank.classes) < 2:
        if len(bank):
            notify(
                f"All labelled images are of one class, '{bank.classes[0]}', so there is nothing to score."
            )
        held = bank = bank.subset([])
    if unused := sum(split not in (None, "train") for split in data.splits) - _taken(data, held, validation):
        notify(f"{counted(unused, 'image')} in other splits of {data.name} neither train nor are scored.")
    validation = validation.subset(np.flatnonzero(validation.codes(bank.classes) >= 0))
    return Split(pool, bank, validation, held, [file for given in sets for file in given.skipped])


def _taken(data: Catalogue, *parts: Catalogue) -> int:
    """How many of the data's non-training images are in these parts."""
    used = {digest for part in parts for digest in part.digests.tolist()}
    return sum(
        s not in (None, "train") and d in used
        for s, d in zip(data.splits, data.digests.tolist(), strict=True)
    )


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
        notify(f"Of {test.name}, only the {len(chosen)} images of {chosen.name} are scored.")
    labelled = chosen.labelled()
    if not len(labelled):
        raise FewsightError(
            f"{test.name} has no labels to score against. Give --test class folders or a table."
        )
    if len(labelled) < len(chosen):
        notify(f"{counted(len(chosen) - len(labelled), 'image')} in {chosen.name}: no label, so not scored.")
    return labelled


def apart_from(sets: Sequence[SetT], held: SetT, is_leak: bool) -> list[SetT]:
    """``sets`` without the images that are, even through a chain, duplicates or group mates of ``held``."""
    everything = [held, *sets]
    paths = [path for part in everything for path in part.paths]
    groups = [group for part in everything for group in part.groups]
    digests = np.concatenate([part.digests for part in everything])
    units = Catalogue("", paths, [], groups, [], digests, []).units()
    held_units, *set_units = np.split(units, np.cumsum([len(part) for part in everything[:-1]]))
    kept, leaked = [], set()
    for part, own in zip(sets, set_units, strict=True):
        related = np.isin(own, held_units)
        leaked |= set(compress(part.paths, related))
        kept.append(part.subset(np.flatnonzero(~related)))
    if len(sets[0]) and not len(kept[0]):
        raise FewsightError(
            f"Every training image is also in {held.name}, or shares a group with an image there, which is a "
            "leak. Keep test images apart, or leave out the test split and a fair one will be held out."
        )
    if leaked and is_leak:
        notify(
            f"Leak: {counted(len(leaked), 'image')} also in {held.name}, or in the same group as one there, "
            f"left out of training: {examples(sorted(leaked))}."
        )
    return kept


def _notify_of_hold_out(held: Catalogue, bank: Catalogue) -> None:
    if not len(held):
        units = counted(len(set(bank.units())), "separate image or group", "separate images or groups")
        notify(
            "Nothing can be held out to score on, as training would lose a whole class: the "
            f"{counted(len(bank), 'label')} are on {units}. Label each class in more places."
        )
        return
    notify(
        f"There is no test split, so {len(held)} labelled images were held out and kept from all training."
    )
    if absent := sorted(set(bank.classes) - set(held.classes)):
        notify(f"The scores do not cover {examples(absent)}, with too few images or groups to hold one out.")


def _check_classes(bank: Catalogue, held: Catalogue, is_required: bool) -> None:
    if len(bank.classes) < 2:
        if is_required:
            raise FewsightError(
                "Scoring on --test needs labelled training images of two or more classes. Give DATA labels, "
                "or add --labelled."
            )
        notify(f"{held.name} is not scored, because the training images have fewer than two classes.")
        return
    unseen = sorted(set(held.classes) - set(bank.classes))
    if len(unseen) == len(held.classes):
        raise FewsightError(
            f"No class of {held.name} ({examples(unseen)}) is among the training classes "
            f"({examples(bank.classes)}). Labels are matched by name: spell them alike."
        )
    if unseen:
        notify(f"Test images of {examples(unseen)} count as wrong, because no training image has that label.")
