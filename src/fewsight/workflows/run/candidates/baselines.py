"""The candidates that use neither training nor pretrained weights. Every other has to be worth more."""

from typing import Self

from fewsight.encoders.baselines import PixelEncoder
from fewsight.encoders.network import untrained_encoder
from fewsight.training.resolving import untrained_backbone
from fewsight.workflows.run.candidates.base import Candidate, FitContext, Situation, Turn
from fewsight.workflows.run.fitting import FittedEncoder


class Untrained(Candidate):
    """The leader before its training, or else a small network.

    Its batch-norm statistics are fitted, and it is whitened as the leader is.
    """

    kind = "untrained"
    stage = "baselines"
    is_leaders_start = True

    @classmethod
    def propose(cls, situation: Situation) -> list[Self]:
        """Propose it always."""
        return [cls()]

    def fit(self, context: FitContext, turn: Turn) -> FittedEncoder:
        data = context.data
        settings = context.settings
        leader = turn.leader
        assert leader is not None
        if leader.training is not None and leader.training.began_untrained:
            twin = leader.encoder.untrained(leader.training.images, settings.seed, self.kind)
            if twin is not None:
                return FittedEncoder(twin)
        backbone = untrained_backbone(settings.training, data.pool, data.scaling, settings.device)
        fit = "stretch" if settings.fit in (None, "windows") else settings.fit
        small = untrained_encoder(self.kind, backbone, data.scaling, settings.seed, settings.device, fit)
        small = small.with_fitted_statistics(data.pool)
        return FittedEncoder(small.whitened(data.pool, leader.encoder.whitening_power))


class Pixels(Candidate):
    """The image itself, at 16×16."""

    kind = "pixels"
    stage = "baselines"

    @classmethod
    def propose(cls, situation: Situation) -> list[Self]:
        """Propose it if it has the layer that the target reads."""
        return [cls()] if situation.resources.target.layer in PixelEncoder.layers else []

    @property
    def name(self) -> str:
        return "raw pixels"

    def fit(self, context: FitContext, turn: Turn) -> FittedEncoder:
        return FittedEncoder(PixelEncoder(context.data.scaling))
