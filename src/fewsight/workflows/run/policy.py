"""What to try, and for how long: arithmetic on counts and speeds, with no image, label or clock in sight.

Frozen encoders are screened on a sample of the labels, and the best becomes the one to beat. Trained
challengers share what time is left: each has a short trial, and the best of them goes on.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

Kind = Literal["fine-tuned", "adapted", "distilled", "supervised", "self-supervised"]

RELEASED = (
    "facebook/dinov2-small",
    "timm/resnet18.a1_in1k",
    "facebook/dinov2-base",
    "google/vit-base-patch16-224",
)
"""In order of what they usually give for their cost."""

FEW_LABELS = 400
"""Up to here, every label is needed for cross-validation, so nothing may train on labels."""
MANY_LABELS = 5000
"""From here fine-tuning usually wins, so the frozen encoders get less of the time."""
TRIAL_SHARE = 0.1
SHOWN_WITHOUT_LABELS = 400
_SMALLEST_BANK, _LARGEST_POOL_SAMPLE = 2000, 10_000
_FEWEST_TO_ADAPT, _FEWEST_TO_DISTIL, _FEWEST_EXPOSURES = 200, 1000, 1500
_SHORTEST_TRAINING = 10.0
_TEACHERS_SHARE = 0.25
_MOST_TO_LEAVE_ONE_OUT = 50
_FLOPS_TO_FIT = 2000
"""A logistic probe takes as long as this many, for each class and pair of images."""


@dataclass(frozen=True)
class Situation:
    seconds: float
    pool: int
    """Images to train on, labelled or not."""
    labelled: int
    """Those that a classifier can learn from; the validation images come on top."""
    validation: int
    test: int
    classes: int
    bands: int
    quick_flops: float
    """Each second, at the precision of training."""
    exact_flops: float
    """Each second in float32, in which test images are embedded."""
    max_parameters: float = math.inf
    exposures: int | None = None
    """What a budget of steps, epochs or images asks for."""
    has_recipe: bool = False
    """The user named how to train."""

    @property
    def screened(self) -> int:
        return min(self.labelled, max(FEW_LABELS, 5 * self.classes))

    @property
    def frozen_share(self) -> float:
        return 0.16 if self.labelled >= MANY_LABELS else 0.7

    @property
    def screening_seconds(self) -> float:
        return self.seconds * (0.5 if self.pool < _FEWEST_TO_DISTIL else self.frozen_share / 5)

    def embedding_seconds(self, flops: float, images: float, is_exact: bool = False) -> float:
        # Resizing and copying cost about as much as 15 MFLOP and a twentieth of the network.
        return images * (1.05 * flops + 1.5e7) / (self.exact_flops if is_exact else self.quick_flops)

    def scoring_seconds(self, flops: float, bank: int) -> float:
        """To validate an encoder, and at the end to test it."""
        learning = self.embedding_seconds(flops, bank + self.validation)
        return learning + self.embedding_seconds(flops, self.test or SHOWN_WITHOUT_LABELS, is_exact=True)


class Offer(NamedTuple):
    """A released model."""

    name: str
    parameters: int
    flops: Mapping[int, float]
    """For one image at each size that it may be run at, largest first."""


class Frozen(NamedTuple):
    offer: Offer
    size: int

    @property
    def flops(self) -> float:
        return self.offer.flops[self.size]


class Challenger(NamedTuple):
    kind: Kind
    source: Frozen | None = None
    """What it starts from, or is taught by."""

    @property
    def name(self) -> str:
        if self.source is None:
            return f"{self.kind} network"
        return f"{'student of' if self.kind == 'distilled' else self.kind} {self.source.offer.name}"


class PermutationTest(NamedTuple):
    permutations: int
    leaves_one_out: bool
    seconds: float


def validation_size(labelled: int) -> int:
    return 0 if labelled <= FEW_LABELS else min(labelled // 4, max(1000, labelled // 20))


def frozen_options(situation: Situation, offers: Sequence[Offer]) -> list[Frozen]:
    """Each model at the largest size that could be scored in time; then, as time allows, at half of that."""
    bank, allowed = min(situation.labelled, _SMALLEST_BANK), situation.frozen_share * situation.seconds
    largest, halved = [], []
    for offer in offers:
        sizes = [
            size for size, cost in offer.flops.items() if situation.scoring_seconds(cost, bank) <= allowed
        ]
        if sizes and offer.parameters <= situation.max_parameters:
            largest.append(Frozen(offer, sizes[0]))
            halved += [Frozen(offer, size) for size in sizes if 2 * size <= sizes[0]][:1]
    if not situation.labelled:
        # Nothing could tell them apart, and they would miss any band beyond three.
        return largest[:1] if situation.bands <= 3 else []
    options, spent = list[Frozen](), 0.0
    for option in largest[:2] + halved[:2] + largest[2:]:
        cost = situation.embedding_seconds(option.flops, situation.screened)
        if not options or spent + cost <= situation.screening_seconds:
            options.append(option)
            spent += cost
    return options


def bank_size(situation: Situation, flops: float, seconds: float) -> int:
    """How many labelled images an encoder can learn from, if scoring it may take ``seconds``."""
    spare = seconds - situation.scoring_seconds(flops, 0)
    return min(situation.labelled, max(_SMALLEST_BANK, int(spare / situation.embedding_seconds(flops, 1))))


def pool_sample(situation: Situation, flops: float) -> int:
    """How many unlabelled images the classifier also learns from: none unless labels are far fewer."""
    count = min(situation.pool, _LARGEST_POOL_SAMPLE)
    count = min(count, int(0.12 * situation.seconds / situation.embedding_seconds(flops, 1)))
    return count if situation.labelled and count >= max(500, 5 * situation.labelled) else 0


def permutation_test(situation: Situation, candidates: int) -> PermutationTest:
    """As many shuffles of a few labels as fit in a twentieth of the time; none if too few for a finding."""
    images = 0 if situation.validation else situation.screened
    folds = images if images <= _MOST_TO_LEAVE_ONE_OUT else 5
    each = candidates * folds * _FLOPS_TO_FIT * images**2 * situation.classes / situation.exact_flops
    count = next((count for count in (199, 99, 39) if count * each <= 0.05 * situation.seconds), 0)
    return PermutationTest(count, folds == images, count * each)


def challengers(
    situation: Situation, offers: Sequence[Offer], leader: Frozen | None, seconds: float
) -> list[Challenger]:
    """What is worth training in ``seconds``, the most promising first. ``leader`` won the screening."""
    if leader is not None and (not situation.labelled or seconds < _SHORTEST_TRAINING):
        return []
    if situation.has_recipe:
        return [Challenger("self-supervised")]
    ranked = sorted(offers, key=lambda offer: leader is None or offer.name != leader.offer.name)
    small_enough = [offer for offer in ranked if offer.parameters <= situation.max_parameters]
    found: list[Challenger] = []
    if situation.validation:
        wanted = min(4 * situation.labelled, 12_000)
        starts = [_trainable(situation, offer, seconds, 4.5, wanted) for offer in small_enough]
        found += [Challenger("fine-tuned", start) for start in starts if start][:2]
    has_few_labels = situation.pool > 2 * (situation.labelled + situation.validation) or not found
    if leader is None and not situation.labelled and situation.bands > 3:
        return [Challenger("self-supervised")]
    if ranked and has_few_labels and situation.pool >= (_FEWEST_TO_DISTIL if leader else _FEWEST_TO_ADAPT):
        found.append(Challenger("distilled", _teacher(situation, ranked, seconds)))
    if leader and has_few_labels and situation.pool >= _FEWEST_TO_ADAPT:
        start = _trainable(situation, leader.offer, seconds, 9, min(10 * situation.pool, 10_000))
        # Adapting gains too little to make up for much smaller images.
        found += [Challenger("adapted", start)] if start and 2 * start.size >= leader.size else []
    # Released weights know three bands, so with more there is a case for starting afresh.
    if not (leader or found) or situation.bands > 3:
        found += [Challenger("supervised")] if situation.validation else []
        found += (
            [Challenger("self-supervised")] if situation.labelled < 0.5 * situation.pool or not found else []
        )
    can_race = situation.labelled and situation.exposures is None
    return found[: 3 if can_race and TRIAL_SHARE * seconds >= _SHORTEST_TRAINING else 1]


def _trainable(
    situation: Situation, offer: Offer, seconds: float, passes: float, wanted: int
) -> Frozen | None:
    """The largest size at which it sees ``wanted`` images, each costing as much as ``passes`` embeddings."""
    seen = {size: seconds / situation.embedding_seconds(cost, passes) for size, cost in offer.flops.items()}
    enough = [size for size, count in seen.items() if count >= (situation.exposures or wanted)]
    if enough:
        return Frozen(offer, enough[0])
    return Frozen(offer, min(seen)) if situation.exposures or seen[min(seen)] >= _FEWEST_EXPOSURES else None


def _teacher(situation: Situation, offers: Sequence[Offer], seconds: float) -> Frozen:
    """A teacher is of little use at the smallest sizes, so it may leave some images unseen in their place."""
    offer, allowed = offers[0], _TEACHERS_SHARE * seconds
    sizes = [size for size in offer.flops if 3 * size >= max(offer.flops)]
    fitting = [
        size for size in sizes if situation.embedding_seconds(offer.flops[size], situation.pool) <= allowed
    ]
    return Frozen(offer, fitting[0] if fitting else sizes[-1])


def taught_images(situation: Situation, teacher: Frozen, seconds: float) -> int:
    affordable = 1.5 * _TEACHERS_SHARE * seconds / situation.embedding_seconds(teacher.flops, 1)
    return min(situation.pool, max(_FEWEST_TO_ADAPT, int(affordable)))
