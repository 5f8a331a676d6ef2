"""A pretrained model as it is."""

from typing import Self

from fewsight.encoders.model_facts import ModelFacts
from fewsight.workflows.run import policy
from fewsight.workflows.run.candidates.base import Candidate, FitContext, Situation, Turn
from fewsight.workflows.run.fitting import FittedEncoder
from fewsight.workflows.run.models import SizedModel
from fewsight.workflows.run.policy import Resources


class Frozen(Candidate):
    """One model at one input size, under the target's head."""

    kind = "frozen"

    @classmethod
    def propose(cls, situation: Situation) -> list[Self]:
        """Propose each model at the largest size that can be scored in time, and two also at half of that.

        Beside a fusion, only the models that it leaves out are proposed.
        """
        resources = situation.resources
        if not resources.labelled and resources.bands > 3:
            # Without labels a frozen encoder is never challenged, and it would miss the further bands.
            return []
        largest = []
        halved = []
        for model in situation.models:
            sizes = [
                size
                for size in model.flops
                if _seconds_to_score(resources, model, size) <= resources.frozen_seconds
            ]
            if sizes and model.parameter_count <= resources.max_parameters:
                largest.append(SizedModel(model, sizes[0]))
                halved += [SizedModel(model, size) for size in sizes[1:] if 2 * size <= sizes[0]][:1]
        if situation.proposed:
            return [cls((source,)) for source in _beside(situation.proposed[0], largest, resources)]
        largest = largest or _last_resort(situation)
        return [cls((source,)) for source in largest[:2] + halved[:2] + largest[2:]]

    @property
    def name(self) -> str:
        return self.sources[0].name

    def fit(self, context: FitContext, turn: Turn) -> FittedEncoder:
        (source,) = self.sources
        return FittedEncoder(context.loader.load(source))


def _beside(fusion: Candidate, sources: list[SizedModel], resources: Resources) -> list[SizedModel]:
    """Return the models that the fusion leaves out. One that was not named must not take its pool's time."""
    others = [each for each in sources if each.model not in [part.model for part in fusion.sources]]
    if resources.has_named_models:
        return others
    flops = sum(resources.frozen_flops(*part) for part in fusion.sources)
    needed = resources.scoring_seconds(flops, resources.labelled + policy.wanted_unlabelled(resources))
    return others if needed + resources.screening_seconds <= resources.working_seconds else []


def _seconds_to_score(resources: Resources, model: ModelFacts, size: int) -> float:
    scoring = resources.scoring_seconds(resources.frozen_flops(model, size), resources.fewest_labels)
    return resources.loading_seconds(model) + scoring


def _last_resort(situation: Situation) -> list[SizedModel]:
    """Return the first model at its smallest size, unless training a small net would be quicker."""
    resources = situation.resources
    models = [model for model in situation.models if model.parameter_count <= resources.max_parameters]
    if resources.pace is None or not models:
        return []
    size = min(models[0].flops)
    is_bearable = _seconds_to_score(resources, models[0], size) <= max(
        resources.seconds, resources.shortest_search
    )
    return [SizedModel(models[0], size)] if is_bearable else []
