"""A small network that learns a pretrained model's features."""

from dataclasses import dataclass
from typing import Self

from fewsight.core.budget import Budget
from fewsight.encoders.model_facts import ModelFacts
from fewsight.methods.registry import DEFAULT_METHOD_WITH_A_TEACHER
from fewsight.training.cost_model import TEACHER_SHARES_OF_A_SEARCH
from fewsight.training.setup import Training, set_up_training
from fewsight.workflows.run.candidates.base import FitContext, Situation
from fewsight.workflows.run.candidates.trained import (
    SMALLEST_POOL,
    TrainedCandidate,
    models_by_promise,
    settings_for,
    should_learn_from_pool,
    within_size_limit,
)
from fewsight.workflows.run.models import SizedModel
from fewsight.workflows.run.policy import LARGE_POOL


@dataclass(frozen=True)
class Distilled(TrainedCandidate):
    """A student of the most promising model, which may be larger than ``--max-params``."""

    teacher_images: int = 0
    """How many images the teacher has time for, or 0 for all."""
    uses_labels: bool = False

    kind = "distilled"
    starts_untrained = True

    @classmethod
    def propose(cls, situation: Situation) -> list[Self]:
        """Propose one student, if the pool is large enough and has more to teach than the labels."""
        resources = situation.resources
        if not situation.models or not should_learn_from_pool(situation):
            return []
        if resources.pool < (SMALLEST_POOL if situation.incumbent is None else LARGE_POOL):
            return []
        if not resources.labelled and resources.bands > 3:
            # Nothing could show what the student loses by a teacher that knows three bands.
            return []
        teacher = _sized_to_teach(situation, models_by_promise(situation)[0])
        # Beside the teacher's features, a student can only learn classes.
        uses_labels = resources.can_train_on_labels and resources.target.labels_are_names
        return [cls((teacher,), _teacher_images(situation, teacher), uses_labels)]

    @property
    def name(self) -> str:
        return f"student of {self.sources[0].model.name}"

    def training(self, context: FitContext, budget: Budget) -> Training:
        whiten = 0.0 if self.uses_labels else 0.5
        settings = settings_for(context, DEFAULT_METHOD_WITH_A_TEACHER, budget, whiten)
        if self.uses_labels:
            settings = settings.with_defaults({**settings.method_type.label_settings, "whiten": 0.0})
        training = set_up_training(
            settings,
            context.data.pool,
            context.data.target,
            seed=context.settings.seed,
            device=context.settings.device,
            teacher=context.loader.load(self.sources[0]),
            teacher_images=self.teacher_images,
            fit=context.settings.fit,
            scaling=context.data.scaling,
        )
        return within_size_limit(training, context)


def _sized_to_teach(situation: Situation, model: ModelFacts) -> SizedModel:
    """Return the model at the largest size at which it can embed the pool in its share of the time.

    A teacher is of little use at the smallest sizes, so it would rather leave some images unseen.
    """
    resources = situation.resources
    allowed = TEACHER_SHARES_OF_A_SEARCH.wanted * situation.seconds
    sizes = [size for size in model.flops if 3 * size >= max(model.flops)]
    for size in sizes:
        if resources.throughput.embedding_seconds(model.flops[size], resources.pool) <= allowed:
            return SizedModel(model, size)
    return SizedModel(model, sizes[-1])


def _teacher_images(situation: Situation, teacher: SizedModel) -> int:
    resources = situation.resources
    if not resources.is_timed:
        return 0
    allowed = TEACHER_SHARES_OF_A_SEARCH.most * situation.seconds
    affordable = int(allowed / resources.throughput.embedding_seconds(teacher.flops, 1))
    return min(resources.pool, max(SMALLEST_POOL, affordable))
