"""The default fusion, with the unusual patches of its first model, at a higher resolution."""

import math
from dataclasses import dataclass
from typing import Self

from fewsight.encoders.fusion import FusedEncoder
from fewsight.encoders.pooled_patches import IMAGES_TO_FIT_ON
from fewsight.workflows.run.candidates.base import Candidate, FitContext, Situation, Turn
from fewsight.workflows.run.fitting import FittedEncoder
from fewsight.workflows.run.models import SizedModel
from fewsight.workflows.run.policy import Resources, wanted_unlabelled

_ENLARGEMENTS = (2.0, 1.5, 1.25, 1.0)
_MOST_ZOOM = 1.2
_FEWEST_LABELS = 64
"""Fewer cannot show that it pays, and its time is better spent on the pool."""
# Of a ViT's cost at its usual size. It grows with the square of the patches.
_SHARE_OF_ATTENTION = 0.08
_SHARE_OF_TIME = 0.8


@dataclass(frozen=True)
class Detailed(Candidate):
    """It keeps a hairline or a spot, which a small square and a mean lose."""

    kind = "detailed"
    has_precision = True
    extends_default = True

    @classmethod
    def propose(cls, situation: Situation) -> list[Self]:
        """Propose it where images are as large as the model's input, at the largest affordable size."""
        resources = situation.resources
        if not situation.proposed or not situation.proposed[0].is_default or not resources.may_enlarge:
            return []
        if resources.labelled < _FEWEST_LABELS and not resources.has_windows:
            return []
        default = situation.proposed[0].sources
        lead = default[0]
        if not lead.model.is_resizable or not lead.model.is_trainable or lead.size < lead.model.size:
            return []
        if sum(each.model.parameter_count for each in (lead, *default)) > resources.max_parameters:
            return []
        enlargements = (
            [1.0]
            if resources.has_windows
            else [
                each
                for each in _ENLARGEMENTS
                if len(lead.model.flops) > 1 and each * lead.size <= _MOST_ZOOM * resources.image_side
            ]
        )
        step = math.gcd(*lead.model.flops)
        for enlargement in enlargements:
            size = round(enlargement * lead.size / step) * step
            area = (size / lead.size) ** 2
            flops = lead.flops * area * (1 + _SHARE_OF_ATTENTION * (area - 1))
            candidate = cls((*default, SizedModel(lead.model.with_pooled_patches({size: flops}), size)))
            if candidate._fits(situation):
                return [candidate]
        return []

    def _fits(self, situation: Situation) -> bool:
        resources = situation.resources
        if (
            situation.proposed[0].screening_seconds(resources) + self.screening_seconds(resources)
            > situation.seconds
        ):
            return False
        flops = sum(resources.frozen_flops(*source) for source in self.sources)
        allowed = (
            resources.frozen_seconds if resources.validation else _SHARE_OF_TIME * resources.working_seconds
        )
        return resources.scoring_seconds(flops, resources.labelled + wanted_unlabelled(resources)) <= allowed

    @property
    def name(self) -> str:
        *default, pooled = self.sources
        return f"fused layers of {' + '.join(source.name for source in default)} + {pooled.name}"

    def screening_seconds(self, resources: Resources) -> float:
        pooled = self.sources[-1]
        embedding = resources.throughput.embedding_seconds(
            resources.frozen_flops(*pooled), resources.screening_labels
        )
        fitting = resources.throughput.embedding_seconds(pooled.flops, IMAGES_TO_FIT_ON, in_fp32=True)
        return resources.loading_seconds(pooled.model) + fitting + embedding

    def fit(self, context: FitContext, turn: Turn) -> FittedEncoder:
        assert turn.leader is not None
        default = turn.leader.encoder
        assert isinstance(default, FusedEncoder)
        return FittedEncoder(
            default.with_part(context.loader.load(self.sources[-1]).with_precision(default.precision))
        )
