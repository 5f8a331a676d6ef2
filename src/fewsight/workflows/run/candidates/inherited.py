"""The frozen encoder of the model that is being updated, which needs only a new head."""

from dataclasses import dataclass, field
from typing import Self

from fewsight.encoders.base import Encoder
from fewsight.workflows.run.candidates.base import Candidate, FitContext, Situation, Turn
from fewsight.workflows.run.fitting import FittedEncoder


@dataclass(frozen=True)
class Inherited(Candidate):
    """An encoder as it was stored, in the precision that it had."""

    encoder: Encoder = field(kw_only=True)
    winner: str = field(kw_only=True)
    """What the earlier run called it."""
    share_to_embed: float = field(kw_only=True)

    kind = "inherited"
    has_precision = True

    @classmethod
    def propose(cls, situation: Situation) -> list[Self]:
        """Propose none: an update hands it to the search."""
        return []

    @property
    def name(self) -> str:
        return self.winner

    def fit(self, context: FitContext, turn: Turn) -> FittedEncoder:
        return FittedEncoder(self.encoder, share_to_embed=self.share_to_embed)
