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
class Resources:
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


def frozen_options(resources: Resources, offers: Sequence[Offer]) -> list[Frozen]:
    """Each model at the largest size that could be scored in time; then, as time allows, at half of that."""
    bank, allowed = min(resources.labelled, _SMALLEST_BANK), resources.frozen_share * resources.seconds
    largest, halved = [], []
    for offer in offers:
        sizes = [
            size for size, cost in offer.flops.items() if resources.scoring_seconds(cost, bank) <= allowed
        ]
        if sizes and offer.parameters <= resources.max_parameters:
            largest.append(Frozen(offer, sizes[0]))
            halved += [Frozen(offer, size) for size in sizes if 2 * size <= sizes[0]][:1]
    if not resources.labelled:
        # Nothing could tell them apart, and they would miss any band beyond three.
        return largest[:1] if resources.bands <= 3 else []
    options, spent = list[Frozen](), 0.0
    for option in largest[:2] + halved[:2] + largest[2:]:
        cost = resources.embedding_seconds(option.flops, resources.screened)
        if not options or spent + cost <= resources.screening_seconds:
            options.append(option)
            spent += cost
    return options


def bank_size(resources: Resources, flops: float, seconds: float) -> int:
    """How many labelled images an encoder can learn from, if scoring it may take ``seconds``."""
    spare = seconds - resources.scoring_seconds(flops, 0)
    return min(resources.labelled, max(_SMALLEST_BANK, int(spare / resources.embedding_seconds(flops, 1))))


def pool_sample(resources: Resources, flops: float) -> int:
    """How many unlabelled images the classifier also learns from: none unless labels are far fewer."""
    count = min(resources.pool, _LARGEST_POOL_SAMPLE)
    count = min(count, int(0.12 * resources.seconds / resources.embedding_seconds(flops, 1)))
    return count if resources.labelled and count >= max(500, 5 * resources.labelled) else 0


def permutation_test(resources: Resources, candidates: int) -> PermutationTest:
    """As many shuffles of a few labels as fit in a twentieth of the time; none if too few for a finding."""
    images = 0 if resources.validation else resources.screened
    folds = images if images <= _MOST_TO_LEAVE_ONE_OUT else 5
    each = candidates * folds * _FLOPS_TO_FIT * images**2 * resources.classes / resources.exact_flops
    count = next((count for count in (199, 99, 39) if count * each <= 0.05 * resources.seconds), 0)
    return PermutationTest(count, folds == images, count * each)


def challengers(
    resources: Resources, offers: Sequence[Offer], leader: Frozen | None, seconds: float
) -> list[Challenger]:
    """What is worth training in ``seconds``, the most promising first. ``leader`` won the screening."""
    if leader is not None and (not resources.labelled or seconds < _SHORTEST_TRAINING):
        return []
    if resources.has_recipe:
        return [Challenger("self-supervised")]
    ranked = sorted(offers, key=lambda offer: leader is None or offer.name != leader.offer.name)
    small_enough = [offer for offer in ranked if offer.parameters <= resources.max_parameters]
    found: list[Challenger] = []
    if resources.validation:
        wanted = min(4 * resources.labelled, 12_000)
        starts = [_trainable(resources, offer, seconds, 4.5, wanted) for offer in small_enough]
        found += [Challenger("fine-tuned", start) for start in starts if start][:2]
    has_few_labels = resources.pool > 2 * (resources.labelled + resources.validation) or not found
    if leader is None and not resources.labelled and resources.bands > 3:
        return [Challenger("self-supervised")]
    if ranked and has_few_labels and resources.pool >= (_FEWEST_TO_DISTIL if leader else _FEWEST_TO_ADAPT):
        found.append(Challenger("distilled", _teacher(resources, ranked, seconds)))
    if leader and has_few_labels and resources.pool >= _FEWEST_TO_ADAPT:
        start = _trainable(resources, leader.offer, seconds, 9, min(10 * resources.pool, 10_000))
        # Adapting gains too little to make up for much smaller images.
        found += [Challenger("adapted", start)] if start and 2 * start.size >= leader.size else []
    # Released weights know three bands, so with more there is a case for starting afresh.
    if not (leader or found) or resources.bands > 3:
        found += [Challenger("supervised")] if resources.validation else []
        found += (
            [Challenger("self-supervised")] if resources.labelled < 0.5 * resources.pool or not found else []
        )
    can_race = resources.labelled and resources.exposures is None
    return found[: 3 if can_race and TRIAL_SHARE * seconds >= _SHORTEST_TRAINING else 1]


def _trainable(
    resources: Resources, offer: Offer, seconds: float, passes: float, wanted: int
) -> Frozen | None:
    """The largest size at which it sees ``wanted`` images, each costing as much as ``passes`` embeddings."""
    seen = {size: seconds / resources.embedding_seconds(cost, passes) for size, cost in offer.flops.items()}
    enough = [size for size, count in seen.items() if count >= (resources.exposures or wanted)]
    if enough:
        return Frozen(offer, enough[0])
    return Frozen(offer, min(seen)) if resources.exposures or seen[min(seen)] >= _FEWEST_EXPOSURES else None


def _teacher(resources: Resources, offers: Sequence[Offer], seconds: float) -> Frozen:
    """A teacher is of little use at the smallest sizes, so it may leave some images unseen in their place."""
    offer, allowed = offers[0], _TEACHERS_SHARE * seconds
    sizes = [size for size in offer.flops if 3 * size >= max(offer.flops)]
    fitting = [
        size for size in sizes if resources.embedding_seconds(offer.flops[size], resources.pool) <= allowed
    ]
    return Frozen(offer, fitting[0] if fitting else sizes[-1])


def taught_images(resources: Resources, teacher: Frozen, seconds: float) -> int:
    affordable = 1.5 * _TEACHERS_SHARE * seconds / resources.embedding_seconds(teacher.flops, 1)
    return min(resources.pool, max(_FEWEST_TO_ADAPT, int(affordable)))
