"""Scoring where a model chose which images to label.

It asks first about typical images and then about hard ones, so a score on them can be far off either way.
"""

import numpy as np

from fewsight.core.messages import counted, notify
from fewsight.data.dataset import Dataset, SetT
from fewsight.data.splits import drawn_for_checks, group_keys, hold_out, reserved_for_checks
from fewsight.evaluation.label_faults import strata_of

_FEWEST_TO_HOLD_OUT_FROM = 50


def fair_to_hold_out(
    labelled: Dataset, groups: np.ndarray, is_new: np.ndarray, fraction: float, seed: int
) -> np.ndarray:
    """Return [n] bool for the checks, and for a ``fraction`` of the labels that the set came with.

    Args:
        is_new: [n] bool. The others have been learned from, or have a side of the split already.
    """
    is_free = is_new & ~np.isin(groups, groups[labelled.is_among(labelled.chosen)])
    is_held = is_free & np.isin(groups, groups[labelled.is_among(labelled.checks)])
    others = is_free & ~is_held
    if others.sum() >= _FEWEST_TO_HOLD_OUT_FROM:
        is_held[others] = hold_out(strata_of(labelled)[others], groups[others], fraction, seed)
    return is_held


def notify_of_fair_test(test: Dataset, train: Dataset) -> None:
    """Say what is held out, and why."""
    chosen = int(train.is_among(train.chosen).sum())
    checks = int(test.is_among(test.checks).sum())
    scored = {"random check": checks, "other labelled image": len(test) - checks}
    notify(
        f"A model chose {counted(chosen, 'image')} to be labelled, so those only train. The score is on "
        f"{' and '.join(counted(count, noun) for noun, count in scored.items() if count)}.",
        kind="labelled images held out to score on",
        count=len(test),
    )


def without_reserve(pool: SetT) -> SetT:
    """Leave out the unlabelled images that may become checks, so that a later update can score on them."""
    if not pool.has_reserve:
        return pool
    is_labelled = pool.is_labelled
    groups = group_keys(pool)
    is_check = is_labelled & pool.is_among(pool.checks)
    is_reserved = reserved_for_checks(groups, drawn_for_checks(groups), is_labelled, is_check)
    is_left_out = is_reserved & ~is_labelled
    if count := int(is_left_out.sum()):
        notify(
            f"{counted(count, 'unlabelled image')} may become checks in `fewsight label`, so nothing learns "
            "from them.",
            kind="unlabelled images kept back for checks",
            count=count,
        )
    return pool.subset(np.flatnonzero(~is_left_out))


def chosen_caution(scored: Dataset) -> str:
    """Return the sentence that a score on these images needs, if a model chose any."""
    count = int(scored.is_among(scored.chosen).sum()) if scored.chosen else 0
    if not count:
        return ""
    return (
        f"A model chose {count:,} of the {len(scored):,} scored images to be labelled, so this score is no "
        "fair estimate for new images. Only the random checks of `fewsight label` give one, and answering "
        "more of them narrows its interval."
    )
