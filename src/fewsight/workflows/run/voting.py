"""How much say a companion network gets beside the model that it joins, and the layer that holds both."""

from dataclasses import dataclass, replace

import numpy as np

from fewsight.data.image_dataset import ImageDataset
from fewsight.evaluation.held_out import HeldOut
from fewsight.heads.base import AffineHead
from fewsight.heads.linear import LinearHead
from fewsight.methods.semi_supervised import confident_labels
from fewsight.stats.intervals import Interval, accuracy_interval
from fewsight.workflows.run.fitting import FittedEncoder

_SHARES = np.linspace(0, 1, 21)
_LEAST_SHARE = 0.2
"""With less, the companion would only make the model slower."""
_SURE_SHARE = 0.65
# Of the fusion's surest answers, the share that a companion may contradict: with its full say, and with none.
_DISSENT = (0.01, 0.06)
# A network from scratch is often wrong even where it is sure, and self-training is there to correct it.
_DISSENT_TO_OUTVOTE = (0.15, 0.3)
_SHARE_TO_OUTVOTE = 0.8


@dataclass(frozen=True)
class Vote:
    """The scores of the two heads are added, each times its factor."""

    share: float
    """The companion's, from 0 to 1."""
    factors: tuple[float, float]
    """On the fusion's scores, and on the companion's."""
    reason: str
    held_out: HeldOut | None = None
    """The predictions of the two together, where there are labels that neither has learned."""
    changed: Interval | None = None
    """Otherwise, the share of the fusion's answers that the companion changes."""

    @property
    def is_joined(self) -> bool:
        """Whether the companion is to be part of the model."""
        return self.share >= _LEAST_SHARE

    def head(self, fusion: AffineHead, companion: AffineHead) -> LinearHead:
        """Return the head on the fusion's features, followed by the companion's."""
        first, second = self.factors
        return LinearHead(
            weight=np.hstack([first * fusion.weight, second * companion.weight]),
            bias=first * fusion.bias + second * companion.bias,
        )


def vote_by_labels(fusion: HeldOut, companion: HeldOut, final: HeldOut) -> Vote:
    """Return the mixture of calibrated logits that has the lowest loss on the validation images.

    The fusion's head is then fitted again on more labels, and ``final`` shows the scale of its scores.
    """
    first, second, refitted = (each.calibration["inverse_temperature"] for each in (fusion, companion, final))
    mixtures = [
        replace(fusion, scores=(1 - share) * first * fusion.scores + share * second * companion.scores)
        for share in _SHARES
    ]
    best = int(np.argmin([each.loss for each in mixtures]))
    share = float(_SHARES[best])
    reason = f"The loss on {len(fusion)} validation images is lowest when it has {share:.0%} of the vote."
    return Vote(share, ((1 - share) * refitted, share * second), reason, mixtures[best])


def vote_by_agreement(
    fusion: np.ndarray, companion: np.ndarray, groups: np.ndarray | None = None, may_outvote: bool = False
) -> Vote:
    """Return a vote from the scores [n, C] of unlabelled images that the companion was not trained on.

    The fusion's surest answers are nearly all right, so a network that contradicts them has learned little.
    """
    sure = confident_labels(fusion, _SURE_SHARE)
    dissent = float((companion.argmax(axis=1) != sure)[sure >= 0].mean())
    limits, most = (_DISSENT_TO_OUTVOTE, _SHARE_TO_OUTVOTE) if may_outvote else (_DISSENT, 0.5)
    share = float(np.interp(dissent, limits, (most, 0.0)))
    # The scores keep the scale of the fusion's, whose calibration they take over.
    scale = float(fusion.std(axis=1).mean() / max(companion.std(axis=1).mean(), 1e-30))
    factors = (1 - share, share * scale)
    together = factors[0] * fusion + factors[1] * companion
    reason = (
        f"On {len(fusion)} unlabelled images that it was not trained on, it repeats {1 - dissent:.1%} of the "
        f"other's surest answers, which gives it {share:.0%} of the vote."
    )
    changed = accuracy_interval(together.argmax(axis=1) != fusion.argmax(axis=1), groups)
    return Vote(share, factors, reason, changed=changed)


def images_to_check_on(fusion: FittedEncoder, companion: FittedEncoder) -> ImageDataset:
    """Return the images of the fusion's pool that the companion was not trained on."""
    assert fusion.unlabelled is not None and companion.training is not None
    is_learned = np.isin(fusion.unlabelled.content_hashes, companion.training.images.content_hashes)
    return fusion.unlabelled.subset(np.flatnonzero(~is_learned))
