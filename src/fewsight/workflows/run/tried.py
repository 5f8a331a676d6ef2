"""The record of a search: each fit of a candidate, how it fared, and what won."""

from dataclasses import dataclass

from fewsight.encoders.model_facts import ModelFacts
from fewsight.evaluation.held_out import HeldOut
from fewsight.workflows.run.candidates.base import Candidate, FitContext
from fewsight.workflows.run.choosing import Contender
from fewsight.workflows.run.fitting import FittedEncoder, Validation, Validator
from fewsight.workflows.run.plan import Plan
from fewsight.workflows.run.policy import Resources


@dataclass(frozen=True)
class Attempt:
    """One fit of a candidate."""

    candidate: Candidate
    is_trial: bool = False
    """Whether it is a short training, which only ranks the challengers."""
    round: int = 1
    rounds_after: int = 0
    """How many further trainings share the time that is left equally with it."""

    @property
    def key(self) -> str:
        """What the stored plan knows it by."""
        key = self.candidate.key if self.round == 1 else f"{self.candidate.key}/round-{self.round}"
        return f"{key}/trial" if self.is_trial else key

    @property
    def name(self) -> str:
        """What the user knows it by."""
        return f"{self.candidate.name} (trial)" if self.is_trial else self.candidate.name


@dataclass(eq=False)
class TriedCandidate:
    """A candidate that was fitted, and how it has fared."""

    name: str
    candidate: Candidate
    fitted: FittedEncoder
    validation: Validation | None
    """``None`` where there are no labels to score it on."""
    outcome: str
    seconds: float = 0.0
    trial: "TriedCandidate | None" = None
    """The trial that it went on from."""

    @property
    def held_out(self) -> HeldOut:
        """Its predictions for the labels that it was validated on."""
        assert self.validation is not None
        return self.validation.held_out

    def contender(self, held_out: HeldOut | None = None) -> Contender:
        """Return what the rules for choosing know of it: by its own validation, or by other predictions."""
        encoder = self.fitted.encoder
        return Contender(
            self.held_out if held_out is None else held_out,
            encoder.flops,
            bool(encoder.pretrained_sources),
            self.candidate.is_default,
            self.candidate.extends_default,
        )


@dataclass(frozen=True)
class SearchResult:
    """What was tried, and what won."""

    winner: TriedCandidate
    screened: list[TriedCandidate]
    incumbent: TriedCandidate | None
    """The best of the screened candidates."""
    challenger: TriedCandidate | None
    """The best of the trained ones."""
    leader: TriedCandidate
    """The one of those two that the baselines were set beside."""
    companion: TriedCandidate | None
    """A network that was trained to vote beside the leader. It is not among ``tried``."""
    baselines: list[TriedCandidate]
    """The untrained network comes first. They are among ``tried`` only where they could win."""
    tried: list[TriedCandidate]
    failures: list[str]
    """The names of those that could not be loaded or trained."""
    models: list[ModelFacts]
    """The models that could be used."""
    context: FitContext
    resources: Resources
    validator: Validator
    plan: Plan
