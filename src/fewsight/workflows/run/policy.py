"""How a run shares out its time: arithmetic on counts and speeds, with no image, label or clock in sight.

When each kind of candidate applies is decided in its own file, under ``candidates``.
"""

import math
import sys
from dataclasses import dataclass
from typing import NamedTuple

from fewsight.core.budget import Budget
from fewsight.encoders.model_facts import ModelFacts
from fewsight.heads.propagation import FEWEST_UNLABELLED
from fewsight.targets.base import Target
from fewsight.training.cost_model import FEWEST_PROBE_LABELS, Throughput, probe_label_limit

FEW_LABELS = 400
"""Up to here, every label is needed for cross-validation, so nothing may train on labels."""
MOST_LABELS_FOR_RIDGE = 2000
"""On fused features. With more, logistic regression does better."""
SMALLEST_POOL = 200
"""The fewest images from which a network learns without labels, beside a pretrained model."""
MANY_LABELS = 5000
"""From here fine-tuning usually wins, so the frozen encoders get less of the time."""
LARGE_POOL = 1000
"""From here a student may beat its teacher, so screening leaves most of the time to training."""
TRIAL_SHARE = 0.1
FROZEN_SHARE_FOR_POOL = 0.3
"""Of the time, where the clock does not decide how many unlabelled images a frozen encoder gets."""
SHOWN_WITHOUT_LABELS = 400
"""How many images the report embeds where there is no test set."""

_SHORTEST_TRAINING = 10.0
# These three, and the report's, are of a recent core.
_SHORTEST_SEARCH = 10.0
_SECONDS_TO_FINE_TUNE = 100.0
_WEIGHTS_A_SECOND = 2e7
_LABELS_A_SECOND = 5
_FEWEST_LABELS = 150
_VALIDATION_IMAGES_A_SECOND = 3
_FEWEST_VALIDATION_IMAGES = 100
_MOST_TRIALS = 3
_SHARE_FOR_MORE_LABELS = 0.6
"""Of the time that is left once the winner is known."""
_SHARE_OF_SPARE_TIME = 0.85
"""The same where the pace is known, of what the report and the test set leave."""
_SHARE_IN_RESERVE = 0.05
_MOST_RESERVE = 15.0
_MOST_UNLABELLED = 10_000
_TRAINED_SHARE_FOR_POOL = 0.12
_MOST_TO_LEAVE_ONE_OUT = 50
# Scoring the baselines and drawing the report: a fixed part, and a part for each labelled or test image.
_REPORT_SECONDS = 7.0
_REPORT_SECONDS_AN_IMAGE = 0.0012
# The logistic heads on a fusion's thousands of features: the stored one, its folds, and the probes.
_FUSED_HEAD_SECONDS_A_LABEL = 0.003
# Nested cross-validation, and a pool's graphs with the heads on them: fixed, and for each image.
_FOLDS_SECONDS = 1.0
_FOLDS_SECONDS_A_LABEL = 0.01
_GRAPH_SECONDS = 1.0
_GRAPH_SECONDS_AN_IMAGE = 0.0015
# A count is planned as the time that the smallest pretrained model would take to train for it.
USUAL_BATCH = 64
_NOMINAL_IMAGES_A_SECOND = 100
_SHORTEST_NOMINAL_SECONDS = 120


class Pace(NamedTuple):
    """What a run with a time budget has measured of this machine, besides its throughput."""

    start_seconds: float
    """What importing, reading and splitting took."""
    slowness: float
    """How many times as long as on a recent core the fixed costs take."""
    embedding_speed: float
    """The FLOPs a second of a frozen encoder, in the precision that was asked for."""
    quantised_speed: float
    """The same for one that has an int8 form."""


@dataclass(frozen=True)
class Resources:
    """What a run has to work with."""

    seconds: float
    throughput: Throughput
    target: Target
    pool: int
    """How many images can be trained on, labelled or not."""
    labelled: int
    """How many a head can learn from. The validation images come on top."""
    validation: int
    test: int
    bands: int
    max_parameters: float = math.inf
    exposures: int | None = None
    """What a budget of steps, epochs or images asks for. It is ``None`` for a budget of time."""
    has_recipe: bool = False
    """Whether the user said how to train."""
    has_new_labels: bool = True
    """False if one of the models has already learned from every labelled training image."""
    pace: Pace | None = None
    """``None`` for a count, and for a run of release 0.1.0, which must go on as it was planned."""
    unlabelled: int = 0
    """How many images without labels a head could learn from."""
    is_scored_by_folds: bool = False
    has_named_models: bool = False
    has_min_recall: bool = False
    are_channels: bool = False
    """Whether the bands are not red, green and blue."""
    has_named_bands: bool = False
    may_fuse: bool = True
    """False for a run of release 0.1.0."""
    may_train: bool = True
    may_enlarge: bool = False
    """Whether a model may also see the images at more than its usual size."""
    has_windows: bool = False
    image_side: float = 0.0
    """That of a square with the median image's area."""
    most_labels: int = sys.maxsize
    """An update uses no larger a share of the images than its parent had time for."""
    most_unlabelled: int = sys.maxsize

    @property
    def shown(self) -> int:
        """How many further images the winner embeds at the end, to be tested on or for the report."""
        return self.test or (0 if self.is_scored_by_folds else SHOWN_WITHOUT_LABELS)

    @property
    def is_timed(self) -> bool:
        """Whether the budget is a time. A count is planned as a nominal time, and never reads the clock."""
        return self.exposures is None

    @property
    def can_compare(self) -> bool:
        """Whether there are labels to score candidates on."""
        return self.labelled > 0 and self.has_new_labels

    @property
    def can_train_on_labels(self) -> bool:
        """Whether a candidate may learn from the labels. It can then be judged only on a validation set."""
        return self.validation > 0 and self.target.supervised_method is not None

    @property
    def is_mostly_unlabelled(self) -> bool:
        """Whether the pool is over twice as large as the labelled images."""
        return self.pool > 2 * (self.labelled + self.validation)

    @property
    def screening_labels(self) -> int:
        """How many labels the frozen candidates are cross-validated on."""
        if self.is_short and self.validation:
            return self.fewest_labels
        return min(self.labelled, max(FEW_LABELS, 5 * len(self.target.names)))

    @property
    def frozen_seconds(self) -> float:
        """The time that validating and testing a frozen encoder may take."""
        return self.working_seconds * self._frozen_share

    @property
    def screening_seconds(self) -> float:
        """The time that screening all the frozen candidates may take."""
        return self.working_seconds * (0.5 if self.pool < LARGE_POOL else self._frozen_share / 5)

    @property
    def _frozen_share(self) -> float:
        # In a few minutes, fine-tuning comes no further than a frozen encoder with more labels.
        can_fine_tune = self.pace is None or self.working_seconds >= _SECONDS_TO_FINE_TUNE * self.slowness
        if self.labelled < MANY_LABELS or not can_fine_tune:
            return 0.7
        # A fusion keeps its vote beside the network that is trained.
        return 0.42 if self.may_fuse else 0.16

    @property
    def slowness(self) -> float:
        """The factor on the fixed costs."""
        return 1.0 if self.pace is None else self.pace.slowness

    @property
    def fp32_slowness(self) -> float:
        """How many times as long as planned a network takes in float32."""
        return self.throughput.fastest / self.throughput.fp32

    @property
    def working_seconds(self) -> float:
        """What the budget leaves to the candidates, between the start and the report."""
        if self.pace is None:
            return self.seconds
        return max(0.0, self.seconds - self.pace.start_seconds - report_seconds(self))

    @property
    def shortest_search(self) -> float:
        """About the least time in which several candidates can be tried, or any can be trained."""
        return _SHORTEST_SEARCH * self.slowness

    @property
    def is_short(self) -> bool:
        """Whether there is time only for one candidate, and for a plain report."""
        return self.pace is not None and self.working_seconds < self.shortest_search

    @property
    def fewest_labels(self) -> int:
        """How many labels a head gets at the least, even if that takes a smaller input."""
        if self.pace is None:
            return min(self.labelled, FEWEST_PROBE_LABELS)
        wanted = min(FEWEST_PROBE_LABELS, int(_LABELS_A_SECOND * self.working_seconds))
        return min(self.labelled, max(wanted, _FEWEST_LABELS, 5 * len(self.target.names)))

    @property
    def fewest_embedded(self) -> int:
        """How many images a winner embeds at the least."""
        return self.fewest_labels + self.validation + self.shown

    def frozen_flops(self, model: ModelFacts, size: int) -> float:
        """Return what to count for embedding an image with a model as it is, in its likely precision."""
        if self.pace is None:
            return model.flops[size]
        speed = self.pace.quantised_speed if model.can_be_quantised else self.pace.embedding_speed
        return model.flops[size] * self.throughput.fastest / speed

    def loading_seconds(self, model: ModelFacts) -> float:
        """Return the time to load a model, and to choose its precision."""
        return 0.0 if self.pace is None else self.slowness * model.parameter_count / _WEIGHTS_A_SECOND

    def testing_seconds(self, flops: float, images: int) -> float:
        """Return the time to embed test images, which release 0.1.0 did in float32."""
        return self.throughput.embedding_seconds(flops, images, in_fp32=self.pace is None)

    def scoring_seconds(self, flops: float, labels: int) -> float:
        """Return the time to validate an encoder with a head on so many labels, and at the end to test it."""
        validating = self.throughput.embedding_seconds(flops, labels + self.validation)
        return validating + self.testing_seconds(flops, self.shown)


def count_as_time(budget: Budget, pool: int) -> tuple[int, float]:
    """Return the exposures that a budget of steps, epochs or images asks for, and their nominal seconds."""
    exposures = budget.steps(pool, USUAL_BATCH) * USUAL_BATCH
    return exposures, max(_SHORTEST_NOMINAL_SECONDS, exposures / _NOMINAL_IMAGES_A_SECOND)


def validation_size(labelled: int, seconds: float = math.inf) -> int:
    """Return how many of the labelled training images to validate on: none if they are few."""
    if labelled <= FEW_LABELS:
        return 0
    affordable = max(_FEWEST_VALIDATION_IMAGES, _VALIDATION_IMAGES_A_SECOND * seconds)
    return int(min(labelled // 4, max(1000, labelled // 20), affordable))


def most_challengers(resources: Resources, seconds: float, has_incumbent: bool) -> int:
    """Return how many candidates may be trained in ``seconds``. Several each get a trial."""
    if has_incumbent and (not resources.can_compare or seconds < _SHORTEST_TRAINING * resources.slowness):
        return 0
    has_time_for_trials = resources.is_timed and TRIAL_SHARE * seconds >= _SHORTEST_TRAINING
    return _MOST_TRIALS if resources.can_compare and has_time_for_trials else 1


def affordable_labels(resources: Resources, flops: float, seconds: float) -> int:
    """Return how many labelled images a head can learn from, if scoring its encoder may take ``seconds``."""
    spare = seconds - resources.scoring_seconds(flops, 0)
    affordable = int(spare / resources.throughput.embedding_seconds(flops, 1))
    return min(resources.labelled, max(resources.fewest_labels, min(affordable, resources.most_labels)))


def final_labels(
    resources: Resources, flops: float, embedded: int, seconds_left: float, is_fused: bool = False
) -> int:
    """Return how many labels the final heads get, besides the validation images.

    ``flops`` is the sum over the encoders that are tested. The incumbent has ``embedded`` so many already.
    """
    if not embedded:
        return resources.labelled
    spent = resources.throughput.embedding_seconds(flops, embedded + resources.validation)
    if resources.pace is not None:
        # Each further label is also given to the baselines and to every probe.
        spare = (
            seconds_left
            - report_seconds(resources, embedded)
            - resources.testing_seconds(flops, resources.test)
        )
        each = (
            resources.throughput.embedding_seconds(flops, 1) + resources.slowness * _REPORT_SECONDS_AN_IMAGE
        )
        if is_fused:
            spare -= fused_head_seconds(resources, embedded)
            each += resources.slowness * _FUSED_HEAD_SECONDS_A_LABEL
        return min(resources.labelled, embedded + int(_SHARE_OF_SPARE_TIME * max(0, spare) / each))
    return max(embedded, affordable_labels(resources, flops, spent + _SHARE_FOR_MORE_LABELS * seconds_left))


def fewest_unlabelled(resources: Resources) -> int:
    """Return the smallest pool that adds anything to so many labels."""
    return max(FEWEST_UNLABELLED, 2 * resources.labelled if resources.validation else resources.labelled // 2)


def wanted_unlabelled(resources: Resources) -> int:
    """Return how many unlabelled images a head would learn from, given the time."""
    count = min(resources.unlabelled, resources.most_unlabelled, _MOST_UNLABELLED)
    is_of_use = resources.target.semi_supervised_head is not None and count >= fewest_unlabelled(resources)
    return count if is_of_use else 0


def affordable_unlabelled(resources: Resources, flops: float, share: float = _TRAINED_SHARE_FOR_POOL) -> int:
    """Return how many of those can be embedded in a ``share`` of the time, or 0 if too few to be of use."""
    affordable = int(share * resources.working_seconds / resources.throughput.embedding_seconds(flops, 1))
    count = min(wanted_unlabelled(resources), affordable)
    return count if count >= fewest_unlabelled(resources) else 0


def graph_seconds(resources: Resources, unlabelled: int) -> float:
    """Return the time to fit and validate the heads that learn from so many unlabelled images."""
    return resources.slowness * (_GRAPH_SECONDS + _GRAPH_SECONDS_AN_IMAGE * unlabelled) if unlabelled else 0.0


def pool_seconds(resources: Resources, flops: float) -> float:
    """Return the time for a trained candidate's head to learn from the pool."""
    count = affordable_unlabelled(resources, flops)
    return resources.throughput.embedding_seconds(flops, count) + graph_seconds(resources, count)


class PermutationTest(NamedTuple):
    """How the candidates are tested against shuffled labels."""

    permutations: int
    leaves_one_out: bool
    seconds: float


def permutation_test(resources: Resources, candidates: int) -> PermutationTest:
    """Return as many shuffles of a few labels as fit in a twentieth of the time, or none if too few do."""
    is_tested = not resources.validation and bool(resources.target.comparison_heads)
    images = resources.screening_labels if is_tested else 0
    # Five folds cost far less than leaving each image out, and are better than no test.
    for folds in (images, 5) if images <= _MOST_TO_LEAVE_ONE_OUT else (5,):
        each = resources.throughput.probe_seconds(candidates * folds, images, resources.target.outputs)
        for count in (199, 99, 39):
            if count * each <= 0.05 * resources.working_seconds:
                return PermutationTest(count, folds == images, count * each)
    return PermutationTest(0, images <= _MOST_TO_LEAVE_ONE_OUT, 0.0)


def baseline_seconds(resources: Resources, labels: int) -> float:
    """Return the time to validate the baselines, with heads that learn from so many labels."""
    return resources.slowness * _REPORT_SECONDS_AN_IMAGE * (labels + resources.validation)


def fused_head_seconds(resources: Resources, labels: int) -> float:
    """Return what a fusion adds to the report's time, with so many labels besides those for validation."""
    return resources.slowness * _FUSED_HEAD_SECONDS_A_LABEL * (labels + resources.validation)


def report_seconds(resources: Resources, labels: int = 0) -> float:
    """Return the time to fit the final heads to so many labels, test the baselines and draw the report."""
    seconds = resources.slowness * (_REPORT_SECONDS + _REPORT_SECONDS_AN_IMAGE * (labels + resources.test))
    if resources.is_scored_by_folds:
        seconds += resources.slowness * (_FOLDS_SECONDS + _FOLDS_SECONDS_A_LABEL * resources.labelled)
    # A shared machine may be slower at the end than when it was measured.
    reserve = 0.0 if resources.pace is None else min(_SHARE_IN_RESERVE * resources.seconds, _MOST_RESERVE)
    return seconds + reserve


def closing_seconds(resources: Resources, candidates: int, incumbent_flops: float | None) -> float:
    """Return what the end of the run takes, apart from scoring any trained candidate."""
    labels = min(resources.labelled, probe_label_limit(Budget(resources.seconds, "seconds")))
    seconds = report_seconds(resources, labels)
    seconds += permutation_test(resources, candidates).seconds
    if incumbent_flops is not None:
        seconds += resources.testing_seconds(incumbent_flops, resources.test)
    return seconds
