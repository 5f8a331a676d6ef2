"""A pretrained model as it is."""

from typing import Self

from fewsight.training.cost_model import FEWEST_PROBE_LABELS
from fewsight.workflows.run.candidates.base import Candidate, FitContext, Situation, Turn
from fewsight.workflows.run.fitting import FittedEncoder
from fewsight.workflows.run.models import SizedModel


class Frozen(Candidate):
    """One model at one input size, under the target's head."""

    kind = "frozen"

    @classmethod
    def propose(cls, situation: Situation) -> list[Self]:
        """Propose each model at the largest size that can be scored in time, and two also at half of that."""
        resources = situation.resources
        if not resources.labelled and resources.bands > 3:
            # Without labels a frozen encoder is never challenged, and it would miss the further bands.
            return []
        labels = min(resources.labelled, FEWEST_PROBE_LABELS)
        largest = []
        halved = []
        for model in situation.models:
            sizes = [
                size
                for size, flops in model.flops.items()
                if resources.scoring_seconds(flops, labels) <= resources.frozen_seconds
            ]
            if sizes and model.parameter_count <= resources.max_parameters:
                largest.append(SizedModel(model, sizes[0]))
                halved += [SizedModel(model, size) for size in sizes[1:] if 2 * size <= sizes[0]][:1]
        return [cls((source,)) for source in largest[:2] + halved[:2] + largest[2:]]

    @property
    def name(self) -> str:
        (source,) = self.sources
        return f"{source.model.name} at {source.size} px" if source.size else source.model.name

    def fit(self, context: FitContext, turn: Turn) -> FittedEncoder:
        (source,) = self.sources
        return FittedEncoder(context.loader.load(source))
