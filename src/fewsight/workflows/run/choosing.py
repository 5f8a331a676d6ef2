"""The rules by which one candidate is preferred to another.

They read held-out predictions, and no folder or clock. So nested cross-validation applies the very rules
that the search does.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fewsight.evaluation.held_out import HeldOut, choose, weigh

_CLEARLY_QUICKER = 1.5
_SHARE_OF_LOSS_WORTH_MORE_TIME = 0.02
_NEGLIGIBLE_LOSS = 0.01
"""Of a metric that is shown as a percentage."""


class Contender(NamedTuple):
    """What the rules know of a candidate."""

    held_out: HeldOut
    flops: float
    has_outside_weights: bool
    is_default: bool = False
    """Whether it is known to do well on most kinds of image, which a few labels are too noisy to overturn."""
    extends_default: bool = False
    """Whether it has all of the default's features, and so can do little worse."""


def best_screened(contenders: Sequence[Contender]) -> int:
    """Return the index of the one with the lowest loss, or of the default unless another replaces it."""
    if not contenders[0].is_default:
        return choose([each.held_out for each in contenders])
    extended = (index for index, each in enumerate(contenders) if _adds_to(each, contenders[0]))
    best = choose([each.held_out for each in contenders], incumbent=next(extended, 0))
    quicker = [
        index for index, each in enumerate(contenders) if is_quicker_at_no_loss(each, contenders[best])
    ]
    return min(quicker, key=lambda index: contenders[index].flops, default=best)


def _adds_to(contender: Contender, default: Contender) -> bool:
    """Return whether its further features lower the loss by enough to pay for their time."""
    gain = default.held_out.loss - contender.held_out.loss
    least = max(default.held_out.target.least_gain, _SHARE_OF_LOSS_WORTH_MORE_TIME * default.held_out.loss)
    return contender.extends_default and gain > least


def replaces(challenger: Contender, incumbent: Contender) -> bool:
    """Return whether a trained candidate is shown to be better, or to be quicker and no worse."""
    if weigh(challenger.held_out, incumbent.held_out).is_better:
        return True
    return (incumbent.is_default or incumbent.extends_default) and is_quicker_at_no_loss(
        challenger, incumbent
    )


def is_quicker_at_no_loss(contender: Contender, reference: Contender) -> bool:
    """Return whether it is clearly quicker, scores no lower, and is shown to lose less than a point."""
    metric = contender.held_out.metric
    if metric.shown_as != "percent" or _CLEARLY_QUICKER * contender.flops > reference.flops:
        return False
    value, low, high = map(metric.gain, weigh(contender.held_out, reference.held_out).difference)
    return value >= 0 and min(low, high) > -_NEGLIGIBLE_LOSS


def baseline_ahead(baselines: Sequence[Contender], leader: Contender) -> int | None:
    """Return the index of the best baseline that has both a better score and a lower loss than the leader.

    Outside weights know more than a few labels can show, so against them its lead has to be significant.
    """
    theirs = leader.held_out

    def is_ahead(ours: HeldOut) -> bool:
        if ours.metric.gain(ours.value() - theirs.value()) <= 0:
            return False
        return weigh(ours, theirs).is_better if leader.has_outside_weights else ours.loss < theirs.loss

    ahead = [index for index, each in enumerate(baselines) if is_ahead(each.held_out)]
    return min(ahead, key=lambda index: baselines[index].held_out.loss, default=None)


def keeps_pool(with_pool: HeldOut, without_pool: HeldOut) -> bool:
    """Return whether a head is to learn from the unlabelled images.

    A few labels cannot measure the gain that they usually bring, so the pool stays unless it is shown to
    harm. A validation set can, and the lower loss decides.
    """
    if with_pool.is_cross_validated:
        return not weigh(without_pool, with_pool).is_better
    return with_pool.loss < without_pool.loss
