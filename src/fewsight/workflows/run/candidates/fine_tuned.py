"""A pretrained model that is trained further, with the labels or without them."""

from typing import Self

from fewsight.core.budget import Budget
from fewsight.data.image_dataset import ImageDataset
from fewsight.encoders.model_facts import ModelFacts
from fewsight.training.setup import Training, set_up_training
from fewsight.workflows.run.candidates.base import FitContext, Situation
from fewsight.workflows.run.candidates.trained import (
    TrainedCandidate,
    models_by_promise,
    settings_for_pretrained,
    should_learn_from_pool,
)
from fewsight.workflows.run.models import SizedModel
from fewsight.workflows.run.policy import SMALLEST_POOL

_FEWEST_EXPOSURES = 1500


class FineTuned(TrainedCandidate):
    """A pretrained model, trained on the labels by the target's supervised method."""

    kind = "fine-tuned"
    is_supervised = True

    @classmethod
    def propose(cls, situation: Situation) -> list[Self]:
        """Propose the two most promising models that there is time to train."""
        resources = situation.resources
        if not resources.can_train_on_labels:
            return []
        wanted = min(4 * resources.labelled, 12_000)
        starts = [_sized_to_train(situation, model, 1, wanted) for model in models_by_promise(situation)]
        return [cls((start,)) for start in starts if start is not None][:2]

    def training(self, context: FitContext, budget: Budget) -> Training:
        method = context.data.target.supervised_method
        assert method is not None
        labelled = context.data.labelled.with_bands(context.data.pool.bands)
        return _training_from(self.sources[0], method, labelled, context, budget)


class Adapted(TrainedCandidate):
    """The best frozen model, trained further on the whole pool by a self-supervised method."""

    kind = "adapted"

    @classmethod
    def propose(cls, situation: Situation) -> list[Self]:
        """Propose the incumbent's model, if the pool has more to teach than the labels."""
        pool = situation.resources.pool
        sources = () if situation.incumbent is None else situation.incumbent.sources
        if not sources or pool < SMALLEST_POOL or not should_learn_from_pool(situation):
            return []
        start = _sized_to_train(situation, sources[0].model, 2, min(10 * pool, 10_000))
        # Adapting gains too little to make up for much smaller images.
        if start is None or 2 * start.size < sources[0].size:
            return []
        return [cls((start,))]

    def training(self, context: FitContext, budget: Budget) -> Training:
        return _training_from(
            self.sources[0], context.settings.label_free_method, context.data.pool, context, budget
        )


def _sized_to_train(situation: Situation, model: ModelFacts, views: int, wanted: int) -> SizedModel | None:
    """Return the model at the largest size at which it sees ``wanted`` images, in so many views each.

    Failing that it is the smallest size, unless even that would see too few to be worth training.
    """
    resources = situation.resources
    if not model.is_trainable or model.parameter_count > resources.max_parameters:
        return None
    exposures = {
        size: resources.throughput.exposures_within(situation.seconds, flops, views)
        for size, flops in model.flops.items()
    }
    for size, count in exposures.items():
        if count >= (resources.exposures or wanted):
            return SizedModel(model, size)
    smallest = min(exposures)
    if resources.is_timed and exposures[smallest] < _FEWEST_EXPOSURES:
        return None
    return SizedModel(model, smallest)


def _training_from(
    start: SizedModel, method: str, images: ImageDataset, context: FitContext, budget: Budget
) -> Training:
    return set_up_training(
        settings_for_pretrained(context, method, budget),
        images,
        context.data.target,
        seed=context.settings.seed,
        device=context.settings.device,
        init=context.loader.load_trainable(start),
    )
