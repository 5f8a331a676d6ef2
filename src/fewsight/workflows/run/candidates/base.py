"""What a candidate is: when it applies, what it costs, and how it becomes a predictor."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, Self, TypeAlias

from fewsight.core.budget import Budget
from fewsight.encoders.model_facts import ModelFacts
from fewsight.training.setup import Training
from fewsight.workflows.run.fitting import FittedEncoder
from fewsight.workflows.run.inputs import RunSettings
from fewsight.workflows.run.models import ModelLoader, SizedModel
from fewsight.workflows.run.plan import candidate_key
from fewsight.workflows.run.policy import Resources
from fewsight.workflows.run.training_data import TrainingData

Stage: TypeAlias = Literal["screening", "training", "continuing", "baselines"]


@dataclass(frozen=True)
class Situation:
    """All that a kind of candidate knows when it is asked whether it applies."""

    resources: Resources
    models: Sequence[ModelFacts]
    """The models that can be had, the most promising first."""
    seconds: float
    """The time that the candidates of this stage share."""
    incumbent: "Candidate | None" = None
    """The candidate that won the screening or, in the stage ``continuing``, the one to go on from."""
    embedded: int = 0
    """How many unlabelled images its head learns from."""
    proposed: Sequence["Candidate"] = ()
    """What the kinds before this one in ``CANDIDATES`` have proposed for this stage."""


@dataclass(frozen=True)
class FitContext:
    """All that a candidate may be fitted with. It holds no test image."""

    data: TrainingData
    settings: RunSettings
    loader: ModelLoader
    given: "Candidate | None" = None
    """The one candidate, where an earlier run has made the choice."""
    may_train: bool = True
    """Whether a network may be trained although a frozen encoder is to be had."""
    most_labels: int = sys.maxsize
    most_unlabelled: int = sys.maxsize

    @classmethod
    def of(cls, data: TrainingData, settings: RunSettings) -> Self:
        """Return the context of a run that searches freely."""
        return cls(data, settings, ModelLoader(settings, data.scaling, data.pool))


@dataclass(frozen=True)
class Turn:
    """A candidate's share of the run."""

    budget: Budget
    """What its training is to be sized for."""
    train: Callable[[Training], FittedEncoder]
    """Runs or resumes one training, and stops it when the turn is over."""
    leader: FittedEncoder | None = None
    """For a baseline: the best of the other candidates. For any other: the default, or the incumbent."""


@dataclass(frozen=True)
class Candidate(ABC):
    """One way to get a predictor.

    The search has stages. Candidates that need no training are screened on a sample of the labels, and the
    best becomes the incumbent. Those that train then share the time that is left, and the best of them has to
    beat the incumbent. One that had no rival may be continued. Last, the leader is set beside the baselines.
    """

    sources: tuple[SizedModel, ...] = ()
    """The models that it is made of, starts from or is taught by."""

    kind: ClassVar[str]
    """Its key in ``CANDIDATES``."""
    stage: ClassVar[Stage] = "screening"
    is_supervised: ClassVar[bool] = False
    """Whether it learns from the labelled images alone."""
    starts_untrained: ClassVar[bool] = False
    """Whether its network begins with random weights, which are then its baseline."""
    is_leaders_start: ClassVar[bool] = False
    """Whether it is that baseline."""
    joins_incumbent: ClassVar[bool] = False
    """Whether it is trained to vote beside the incumbent, and not to replace it."""
    may_outvote: ClassVar[bool] = False
    """Whether, as a companion, it is expected to correct many answers of the model that it joins."""
    rounds: ClassVar[int] = 1
    """How often a companion is fitted, each time with the last result as the leader."""
    extends_default: ClassVar[bool] = False
    """Whether it is the default with further features."""
    has_precision: ClassVar[bool] = False
    """Whether its encoder comes in the precision that it is to keep."""

    @classmethod
    @abstractmethod
    def propose(cls, situation: Situation) -> Sequence[Self]:
        """Return the candidates of this kind that are worth trying, the most promising first."""

    @classmethod
    def seconds_to_keep(cls, situation: Situation) -> float:
        """Return how many of the seconds that are left the incumbent is not to spend on its pool."""
        return 0.0

    @classmethod  # noqa: B027  # Most kinds have nothing to refuse.
    def check(cls, context: FitContext) -> None:
        """Refuse settings that cannot work. This is asked before the output folder is made."""

    @property
    def is_default(self) -> bool:
        """Whether it stays unless another is shown to be better. It comes first in its stage."""
        return False

    @property
    def is_derived(self) -> bool:
        """Whether it is made of the default's own encoders, and has their precision and features."""
        return False

    @property
    def key(self) -> str:
        """What the stored plan knows it by. No two candidates of one run may share it."""
        return candidate_key(self.kind, [(source.model.name, source.size) for source in self.sources])

    @property
    def name(self) -> str:
        """What the user knows it by."""
        return f"{self.kind} {' + '.join(source.model.name for source in self.sources) or 'network'}"

    def screening_seconds(self, resources: Resources) -> float:
        """Return what it costs to screen. A candidate that trains takes the time that it is given instead."""
        flops = sum(resources.frozen_flops(*source) for source in self.sources)
        loading = sum(resources.loading_seconds(source.model) for source in self.sources)
        return loading + resources.throughput.embedding_seconds(flops, resources.screening_labels)

    @abstractmethod
    def fit(self, context: FitContext, turn: Turn) -> FittedEncoder:
        """Return its encoder, with any head that was trained along with it."""
