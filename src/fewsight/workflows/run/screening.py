"""Scores the frozen candidates on a sample of the labels, and the best of them on as many as time allows."""

from dataclasses import dataclass, replace

from fewsight.core.messages import say
from fewsight.data.image_dataset import ImageDataset
from fewsight.workflows.run import policy
from fewsight.workflows.run.arithmetic import SAFELY_FEW_CHANGED_LABELS, share_changed_by_fp32
from fewsight.workflows.run.candidates.base import Candidate
from fewsight.workflows.run.fitting import FittedEncoder, Validation, Validator
from fewsight.workflows.run.plan import Plan
from fewsight.workflows.run.policy import Resources
from fewsight.workflows.run.pool import PoolSupply

_FEWEST_TO_TIME = 50
_QUICKEST_BELIEVED = 0.75
"""As a share of the expected time."""


@dataclass(frozen=True)
class Screening:
    """The first stage of a search."""

    validator: Validator
    resources: Resources
    plan: Plan
    may_change_precision: bool

    @property
    def _sample(self) -> ImageDataset:
        return self.validator.sample(self.resources.screening_labels)

    def score(self, candidate: Candidate, fitted: FittedEncoder) -> tuple[FittedEncoder, Validation | None]:
        """Return a candidate with the speed that it showed, and the cross-validation that ranks it."""
        resources = self.resources
        if not resources.can_compare:
            return fitted, None
        if not candidate.is_derived and fitted.share_to_embed == 1:
            fitted = self._timed(candidate, fitted)
        # A lone candidate that is about to be validated need not be ranked.
        if resources.is_short and resources.validation:
            return fitted, None
        return fitted, self.validator.screen(fitted, resources.screening_labels)

    def promote(
        self, candidate: Candidate, fitted: FittedEncoder, screened: Validation | None, kept_back: float
    ) -> tuple[FittedEncoder, Validation | None]:
        """Return the best candidate with its precision and pool, and the score that challengers have to beat.

        Embedding the pool leaves ``kept_back`` seconds of the budget.
        """
        resources = self.resources
        spent = resources.throughput.embedding_seconds(fitted.flops, resources.screening_labels)
        exact = None if screened is None else self._in_fp32_if_unsteady(candidate.name, fitted, screened)
        if exact is not None:
            fitted = exact
            spent = 0.0
        fitted = PoolSupply(self.validator, resources, self.plan).for_incumbent(
            fitted, candidate.key, kept_back
        )
        if resources.validation:
            labels = policy.affordable_labels(resources, fitted.flops, self._seconds_to_score(spent))
            return fitted, self.validator.validate(fitted, labels)
        if screened is None or (exact is None and fitted.unlabelled is None):
            return fitted, screened
        return fitted, self.validator.validate(fitted, resources.screening_labels)

    def _timed(self, candidate: Candidate, fitted: FittedEncoder) -> FittedEncoder:
        resources = self.resources
        flops = fitted.encoder.flops
        sample = self._sample
        if resources.pace is None or not flops or len(sample) < _FEWEST_TO_TIME:
            return fitted
        expected = sum(resources.frozen_flops(*source) for source in candidate.sources) / flops

        def measure() -> float:
            started = self.plan.spent()
            self.validator.features(fitted, sample)
            planned = resources.throughput.embedding_seconds(flops, len(sample))
            # Features that were in the cache say nothing of those that are not.
            return max((self.plan.spent() - started) / planned, _QUICKEST_BELIEVED * expected)

        return replace(fitted, slowness=self.plan.recall(f"slowness/{candidate.key}", measure))

    def _in_fp32_if_unsteady(
        self, name: str, fitted: FittedEncoder, screened: Validation
    ) -> FittedEncoder | None:
        """Return the candidate in float32, if a fall back to that would change too many labels."""
        resources = self.resources
        if fitted.encoder.precision == "fp32" or not self.may_change_precision:
            return None
        exact = replace(
            fitted, encoder=fitted.encoder.with_precision("fp32"), slowness=resources.fp32_slowness
        )
        needed = resources.scoring_seconds(
            exact.flops, resources.fewest_labels + policy.wanted_unlabelled(resources)
        )
        if resources.is_timed and needed > self._seconds_to_score(spent=0.0):
            return None
        head = self.validator.fit_head(fitted, self._sample)
        share = share_changed_by_fp32(fitted.encoder, head, screened.held_out, self.validator.data.pool)
        if share <= SAFELY_FEW_CHANGED_LABELS:
            return None
        say(f"{name} goes on in fp32, as about {share:.1%} of its labels hang on the arithmetic.")
        return exact

    def _seconds_to_score(self, spent: float) -> float:
        """Return the time for all that the incumbent embeds, of which it has ``spent`` some in screening."""
        resources = self.resources
        if resources.pace is None:
            return resources.frozen_seconds
        labels = resources.fewest_labels
        left = self.plan.seconds_left("validating", resources)
        left -= policy.report_seconds(resources, labels) + policy.baseline_seconds(resources, labels)
        return min(resources.frozen_seconds, spent + left)
