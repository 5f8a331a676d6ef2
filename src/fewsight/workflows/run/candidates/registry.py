"""The kinds of candidate, and which of their proposals a run has time for."""

from dataclasses import replace

from fewsight.workflows.run import policy
from fewsight.workflows.run.candidates.base import Candidate, FitContext, Situation, Stage
from fewsight.workflows.run.candidates.baselines import Pixels, Untrained
from fewsight.workflows.run.candidates.companion import Companion
from fewsight.workflows.run.candidates.detailed import Detailed
from fewsight.workflows.run.candidates.distilled import Distilled
from fewsight.workflows.run.candidates.fine_tuned import Adapted, FineTuned
from fewsight.workflows.run.candidates.from_scratch import SelfSupervised, SupervisedFromScratch
from fewsight.workflows.run.candidates.frozen import Frozen
from fewsight.workflows.run.candidates.fused import Fused
from fewsight.workflows.run.candidates.self_trained import SelfTrained

_ALL = (
    Fused,
    Detailed,
    Frozen,
    Companion,
    FineTuned,
    Distilled,
    Adapted,
    SupervisedFromScratch,
    SelfSupervised,
    SelfTrained,
    Untrained,
    Pixels,
)
CANDIDATES: dict[str, type[Candidate]] = {kind.kind: kind for kind in _ALL}
"""Within each stage the most promising kinds come first, because the last may find no time left."""


def check_candidates(context: FitContext) -> None:
    """Refuse settings with which a kind of candidate cannot work, and a named model that cannot be had."""
    if context.given is not None:
        return
    for spec in context.settings.models if context.settings.start else context.settings.named_models:
        context.loader.describe(spec)
    for kind in CANDIDATES.values():
        kind.check(context)


def candidates_to_screen(situation: Situation) -> list[Candidate]:
    """Return the candidates that need no training: the first, and as many others as fit in the time."""
    proposed = _proposals(situation, "screening")
    if not situation.resources.can_compare or situation.resources.is_short:
        return proposed[:1]
    chosen: list[Candidate] = []
    seconds = 0.0
    for candidate in proposed:
        cost = candidate.screening_seconds(situation.resources)
        if not chosen or not cost or seconds + cost <= situation.seconds:
            chosen.append(candidate)
            seconds += cost
    return chosen


def candidates_to_train(situation: Situation) -> list[Candidate]:
    """Return the candidates that are worth training in the time that is left."""
    if situation.incumbent is not None and not situation.resources.may_train:
        return []
    most = policy.most_challengers(situation.resources, situation.seconds, situation.incumbent is not None)
    proposed = _proposals(situation, "training")[:most]
    # A companion is proposed only where there is too little time for the others to get far.
    return proposed[:1] if proposed and proposed[0].joins_incumbent else proposed


def candidate_to_continue_with(situation: Situation) -> Candidate | None:
    """Return the candidate that is to go on from the situation's incumbent, if there is one."""
    return next(iter(_proposals(situation, "continuing")), None)


def seconds_to_keep(situation: Situation) -> float:
    """Return the time that the incumbent's pool has to leave for training."""
    if not situation.resources.may_train:
        return 0.0
    return max(kind.seconds_to_keep(situation) for kind in CANDIDATES.values())


def baseline_candidates(situation: Situation) -> list[Candidate]:
    """Return the baselines, for which there is always time."""
    return _proposals(situation, "baselines")


def _proposals(situation: Situation, stage: Stage) -> list[Candidate]:
    proposed: list[Candidate] = []
    for kind in CANDIDATES.values():
        if kind.stage == stage:
            proposed += kind.propose(replace(situation, proposed=tuple(proposed)))
    return proposed
