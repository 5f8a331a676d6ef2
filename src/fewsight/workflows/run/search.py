"""The search: screen the frozen candidates, train challengers, try the baselines, and choose.

It names no kind of candidate, and it is never given the test set.
"""

import json
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from fewsight.core.budget import Budget
from fewsight.core.errors import FewsightError
from fewsight.core.memory import keep_freed_memory
from fewsight.core.messages import notify, say
from fewsight.data import splits_0_1
from fewsight.encoders.base import EACH_CHANNEL
from fewsight.encoders.fitted_layers import projection_flops
from fewsight.encoders.fusion import FusedEncoder
from fewsight.encoders.model_facts import ModelFacts
from fewsight.encoders.network import IMAGES_FOR_BATCH_NORM, IMAGES_TO_WHITEN_ON
from fewsight.evaluation.held_out import choose
from fewsight.nn.flops import inference_flops
from fewsight.reporting.tables import shown
from fewsight.training.health import DivergedError
from fewsight.training.loop import METRICS
from fewsight.training.recipe import stored_recipe
from fewsight.training.setup import Training
from fewsight.training.view_checks import destructive_views, without_views
from fewsight.workflows.run import policy
from fewsight.workflows.run.arithmetic import in_chosen_precision
from fewsight.workflows.run.candidates.base import Candidate, FitContext, Situation, Turn
from fewsight.workflows.run.candidates.registry import (
    baseline_candidates,
    candidate_to_continue_with,
    candidates_to_screen,
    candidates_to_train,
    seconds_to_keep,
)
from fewsight.workflows.run.choosing import baseline_ahead, best_screened, replaces
from fewsight.workflows.run.fitting import FittedEncoder, TrainingRecord, Validator
from fewsight.workflows.run.measuring import resources_of
from fewsight.workflows.run.models import SizedModel, failure_of
from fewsight.workflows.run.plan import Plan, candidate_key
from fewsight.workflows.run.policy import Resources
from fewsight.workflows.run.pool import PoolSupply
from fewsight.workflows.run.screening import Screening
from fewsight.workflows.run.tried import Attempt, SearchResult, TriedCandidate

_SCREENING_OVERRUN = 1.3
_LEAST_SHARE_TO_TRAIN = 0.1
"""Of the budget, where no screened candidate could win instead."""
_SHARE_TO_VALIDATE = 0.05


def run_search(context: FitContext, plan: Plan) -> SearchResult:
    """Try the candidates that fit in the budget, and return them with the winner."""
    keep_freed_memory()
    resources = resources_of(context, plan)
    validator = Validator(context.data, context.settings.seed)
    if context.given is not None:
        return _Search(context, resources, validator, [], plan).run()
    if resources.is_short and context.settings.models:
        notify(
            f"After starting and reading, {context.settings.budget} leaves time for one candidate only. A "
            "larger --budget gives a better model.",
            kind="the budget left time for one candidate only",
        )
    models = context.loader.available(plan, only_one=resources.is_short)
    return _Search(context, resources, validator, models, plan).run()


@dataclass
class _Search:
    """A search under way."""

    context: FitContext
    resources: Resources
    validator: Validator
    models: list[ModelFacts]
    plan: Plan
    incumbent: TriedCandidate | None = None
    companion: TriedCandidate | None = None
    tried: list[TriedCandidate] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def run(self) -> SearchResult:
        """Return the result, in which the incumbent leads unless the challenger is shown to be better."""
        incumbent = self._screen()
        self.incumbent = incumbent
        challenger = self._train_challengers()
        leader = incumbent or challenger
        if leader is None:
            raise FewsightError("No candidate could be trained. Start a new run with a lower optim.lr.")
        if incumbent is not None and challenger is not None:
            if replaces(challenger.contender(), incumbent.contender()):
                leader = challenger
            incumbent.outcome = "beaten"
            challenger.outcome = "not shown to be better"
        proposed = baseline_candidates(Situation(self.resources, self.models, seconds=0))
        baselines = [self._try_baseline(each, leader) for each in proposed]
        rivals = [each for each in baselines if each.validation]
        ahead = baseline_ahead([each.contender() for each in rivals], leader.contender()) if rivals else None
        winner = leader
        if ahead is not None:
            winner = rivals[ahead]
            leader.outcome = "behind a baseline"
        winner.outcome = "chosen"
        return SearchResult(
            winner=winner,
            screened=[each for each in self.tried if each.candidate.stage == "screening"],
            incumbent=incumbent,
            challenger=challenger,
            companion=self.companion,
            leader=leader,
            baselines=baselines,
            tried=self.tried,
            failures=self.failures,
            models=self.models,
            context=self.context,
            resources=self.resources,
            validator=self.validator,
            plan=self.plan,
        )

    def _screen(self) -> TriedCandidate | None:
        """Cross-validate the candidates that need no training on a sample, and validate the best."""
        resources = self.resources
        allowed = resources.screening_seconds
        at_first = self.plan.seconds_left("screening", resources)
        may_change_precision = self.context.settings.precision == "auto" and self.context.given is None
        screening = Screening(self.validator, resources, self.plan, may_change_precision)
        screened: list[TriedCandidate] = []
        candidates = self._candidates_to_screen(allowed)
        self._notify_of_unscreened(candidates)
        for candidate in candidates:
            attempt = Attempt(candidate)
            default = screened[0].fitted if screened and screened[0].candidate.is_default else None
            if (candidate.is_derived or candidate.extends_default) and default is None:
                continue
            spent = at_first - self.plan.seconds_left(attempt.key, resources) if screened else 0.0
            if screened and resources.pace is not None:
                spent += candidate.screening_seconds(resources)
            if spent > _SCREENING_OVERRUN * allowed and not candidate.is_derived:
                notify(
                    f"Screening ran out of time before {attempt.name}.",
                    kind="an encoder was not tried for lack of time",
                )
                continue
            started = self.plan.spent()
            fitted = self._fit(attempt, allowed, leader=default)
            if fitted is None:
                # What cannot be used frozen cannot be trained either.
                if len(candidate.sources) == 1:
                    self.models = [model for model in self.models if model != candidate.sources[0].model]
                continue
            fitted, validation = screening.score(candidate, fitted)
            screened.append(
                TriedCandidate(attempt.name, candidate, fitted, validation, "dropped in screening")
            )
            self._enter(screened[-1], attempt, started)
        if not screened:
            return None
        best = (
            screened[0]
            if len(screened) == 1
            else screened[best_screened([each.contender() for each in screened])]
        )
        _name_main_part(best, screened)
        started = self.plan.spent()
        situation = Situation(resources, self.models, resources.working_seconds, best.candidate)
        kept_back = seconds_to_keep(situation) + policy.closing_seconds(resources, len(screened), None)
        best.fitted, best.validation = screening.promote(
            best.candidate, best.fitted, best.validation, kept_back
        )
        if resources.validation or best.fitted.unlabelled is not None:
            self._announce(best, f"{best.candidate.key}/validated", started)
        return best

    def _candidates_to_screen(self, seconds: float) -> list[Candidate]:
        """Return the proposals, once no model that fails to load would take a fusion down with it."""
        if self.context.given is not None:
            return [self.context.given]
        while True:
            candidates = candidates_to_screen(Situation(self.resources, self.models, seconds))
            if not candidates or not candidates[0].is_default:
                return candidates
            broken = [source.model.name for source in candidates[0].sources if not self._can_load(source)]
            if not broken:
                return candidates
            self.models = [
                model for model in self.models if {model.name, model.name + EACH_CHANNEL}.isdisjoint(broken)
            ]

    def _can_load(self, source: SizedModel) -> bool:
        key = f"failure/{candidate_key('model', [(source.model.name, source.size)])}"
        failure = self.plan.recall(key, lambda: failure_of(self._load_sources, [source]))
        if failure:
            self._leave_out(source.name, failure)
        return not failure

    def _leave_out(self, name: str, failure: str) -> None:
        notify(f"{name} is left out. {failure}", kind="a candidate was left out")
        self.failures.append(name)

    def _notify_of_unscreened(self, candidates: Sequence[Candidate]) -> None:
        """Name the models that the user asked for, and that only a lack of time keeps from being screened."""
        screened = {source.model.name for candidate in candidates for source in candidate.sources}
        passed_over = [
            model.name
            for model in self.models
            if model.name not in screened and model.parameter_count <= self.resources.max_parameters
        ]
        if passed_over and self.context.settings.named_models and self.resources.can_compare:
            notify(
                "The budget is too small to score these as frozen encoders",
                kind="an encoder was not tried for lack of time",
                examples=passed_over,
            )

    def _train_challengers(self) -> TriedCandidate | None:
        """Spend the time that is left on the candidates that train, and return the best."""
        seconds = self.plan.seconds_left("training", self.resources) - self._closing_seconds()
        if self.incumbent is not None:
            uses_pool = self.incumbent.validation is not None and self.incumbent.validation.uses_pool
            embedded = len(self.incumbent.fitted.unlabelled or ()) if uses_pool else 0
            situation = Situation(self.resources, self.models, seconds, self.incumbent.candidate, embedded)
            challengers = candidates_to_train(situation)
            if challengers and challengers[0].joins_incumbent:
                self.companion = self._train_companion(challengers[0], seconds, self.incumbent)
                return None
            return self._race(challengers, seconds)
        seconds = max(seconds, _LEAST_SHARE_TO_TRAIN * self.resources.seconds)
        challengers = candidates_to_train(Situation(self.resources, self.models, seconds))
        if len(challengers) == 1:
            sequel = candidate_to_continue_with(
                Situation(self.resources, self.models, seconds, challengers[0])
            )
            if sequel is not None:
                return self._train_and_continue(challengers[0], sequel, seconds)
        best = self._race(challengers, seconds)
        if best is None and any(challenger.sources for challenger in challengers):
            notify(
                "No pretrained model could be used, so the run goes on from scratch.",
                kind="no pretrained model could be used",
            )
            return self._race(candidates_to_train(Situation(self.resources, [], seconds))[:1], seconds)
        return best

    def _train_and_continue(
        self, candidate: Candidate, sequel: Candidate, seconds: float
    ) -> TriedCandidate | None:
        """Train a candidate, and then its sequel as a companion, or itself if the pool is of no use."""
        first = self._challenge(Attempt(candidate, rounds_after=sequel.rounds), seconds)
        if first is None:
            return None
        if first.validation is not None and first.validation.uses_pool:
            self.companion = self._train_companion(sequel, seconds, first)
            return first
        if not self.resources.is_timed:
            return first
        first.outcome = "went on"
        return self._challenge(Attempt(candidate, round=2), seconds, trial=first) or first

    def _train_companion(
        self, candidate: Candidate, seconds: float, leader: TriedCandidate
    ) -> TriedCandidate | None:
        """Train a network that is to vote beside the leader, and validate its own layer if possible."""
        started = self.plan.spent()
        fitted = leader.fitted
        for number in range(1, candidate.rounds + 1):
            attempt = Attempt(candidate, round=number, rounds_after=candidate.rounds - number)
            trained = self._fit(attempt, seconds, leader=fitted)
            if trained is None:
                return None
            fitted = trained
        fitted = replace(fitted, encoder=fitted.encoder.with_precision(leader.fitted.encoder.precision))
        validation = self.validator.validate_own_head(fitted) if self.resources.validation else None
        companion = TriedCandidate(
            attempt.name, attempt.candidate, fitted, validation, "left out of the vote"
        )
        self._announce(companion, attempt.key, started)
        return companion

    def _race(self, challengers: Sequence[Candidate], seconds: float) -> TriedCandidate | None:
        """Give each of several challengers a trial, and the best of them the rest of the time."""
        if len(challengers) == 1:
            return self._challenge(Attempt(challengers[0]), seconds)
        attempted = [self._challenge(Attempt(each, is_trial=True), seconds) for each in challengers]
        trials = [trial for trial in attempted if trial is not None]
        if not trials:
            return None
        best = _best_of(trials)
        best.outcome = "went on"
        return self._challenge(Attempt(best.candidate), seconds, trial=best) or best

    def _challenge(
        self, attempt: Attempt, seconds: float, trial: TriedCandidate | None = None
    ) -> TriedCandidate | None:
        """Train a challenger and validate it, unless it fails."""
        resources = self.resources
        started = self.plan.spent()
        fitted = self._fit(attempt, seconds, trial)
        if fitted is None:
            return None
        if not attempt.is_trial and fitted.unlabelled is None:
            fitted = PoolSupply(self.validator, resources, self.plan).for_challenger(fitted)
        validation = None
        if resources.can_compare:
            # A trial has only to rank the challengers, which a few labels can do.
            labels = resources.screening_labels
            if resources.validation and not attempt.is_trial:
                labels = self._labels_to_validate_with(fitted.encoder.flops, seconds)
            validation = self.validator.validate(fitted, labels)
        outcome = "dropped after its trial"
        challenger = TriedCandidate(attempt.name, attempt.candidate, fitted, validation, outcome, trial=trial)
        self._enter(challenger, attempt, started)
        return challenger

    def _try_baseline(self, candidate: Candidate, leader: TriedCandidate) -> TriedCandidate:
        """Fit a baseline and, if it may win, validate it on the labels that the leader was validated on."""
        started = self.plan.spent()
        attempt = Attempt(candidate)
        turn = Turn(self.context.settings.budget, partial(self._train, attempt, 0.0, None), leader.fitted)
        fitted = candidate.fit(self.context, turn)
        if leader.candidate.starts_untrained and candidate.is_leaders_start:
            # What a head gains from the pool is not due to training.
            fitted = replace(fitted, unlabelled=leader.fitted.unlabelled)
        baseline = TriedCandidate(attempt.name, candidate, fitted, None, "baseline")
        is_too_large = fitted.encoder.parameter_count > self.resources.max_parameters
        # A folder of release 0.1.0 must come to the model that it would have come to then.
        if leader.validation is None or is_too_large or splits_0_1.in_force():
            return baseline
        # An inherited encoder has beaten the baselines already. They are still scored beside it.
        if self.context.given is not None:
            return baseline
        labels = self.resources.screening_labels
        if self.resources.validation:
            labels = min(leader.validation.labels, self.context.settings.probes.bank_limit or sys.maxsize)
        baseline.validation = self.validator.validate(fitted, labels)
        self._enter(baseline, attempt, started)
        return baseline

    def _fit(
        self,
        attempt: Attempt,
        seconds: float,
        trial: TriedCandidate | None = None,
        leader: FittedEncoder | None = None,
    ) -> FittedEncoder | None:
        """Fit a candidate whose stage has ``seconds``, or say why it is left out."""
        key = f"failure/{attempt.key}"
        failure = self.plan.recall(key, lambda: failure_of(self._load_sources, attempt.candidate.sources))
        if not failure:
            budget = self.context.settings.budget
            if budget.is_time:
                budget = Budget(max(1, round(seconds)), "seconds")
            elif attempt.candidate.rounds > 1:
                budget = Budget(math.ceil(budget.amount / attempt.candidate.rounds), budget.unit)
            turn = Turn(budget, partial(self._train, attempt, seconds, trial), leader)
            if attempt.candidate.stage == "training":
                say(f"Next: {attempt.name}.")
            elif attempt.candidate.stage == "continuing":
                say(f"Next: {attempt.name}, round {attempt.round} of {attempt.candidate.rounds}.")
            try:
                fitted = attempt.candidate.fit(self.context, turn)
            except DivergedError as error:
                failure = str(error)
            else:
                failure = self._missing_layer(fitted)
                if not failure and (attempt.candidate.is_derived or attempt.candidate.has_precision):
                    return fitted
                if not failure:
                    images = self.resources.fewest_embedded + policy.wanted_unlabelled(self.resources)
                    return in_chosen_precision(fitted, attempt.key, images, self.context, self.plan)
            self.plan.record(key, failure)
        self._leave_out(attempt.name, failure)
        return None

    def _load_sources(self, sources: Sequence[SizedModel]) -> None:
        """Load the models, and refuse one that cannot read these images' bands."""
        for source in sources:
            preprocessing = self.context.loader.load(source).preprocessing
            if preprocessing is not None:
                preprocessing.adapt(self.context.data.pool)

    def _missing_layer(self, fitted: FittedEncoder) -> str:
        layer = self.context.data.target.layer
        if not self.resources.labelled or layer in fitted.encoder.layers:
            return ""
        return f"This target needs the layer '{layer}', which it does not have."

    def _train(
        self, attempt: Attempt, seconds: float, trial: TriedCandidate | None, training: Training
    ) -> FittedEncoder:
        """Run or resume a training in the attempt's own folder, or repeat the one that the plan records."""
        plan = self.plan
        check = partial(destructive_views, training, self.context.data.labelled)
        training = without_views(training, plan.recall(f"views/{attempt.candidate.key}", check))
        if trial is not None and trial.fitted.training is not None:
            training = training.continued_from(trial.fitted.training.encoder)
        kept_back = self._seconds_after(training, attempt.candidate, seconds)
        kept_back += attempt.rounds_after * self._seconds_between_rounds(training)

        def seconds_to_train() -> float:
            if attempt.is_trial:
                return policy.TRIAL_SHARE * seconds
            return (self.resources.seconds - plan.spent() - kept_back) / (1 + attempt.rounds_after)

        folder = plan.training_folder(attempt.key)
        recipe_key = f"recipe/{attempt.key}"
        if recipe_key in plan:
            training = training.with_recipe(stored_recipe(plan[recipe_key]))
        elif (folder / METRICS).exists():
            plan.add_spent(_seconds_trained(folder / METRICS))
        elif plan.is_replay and self.resources.is_timed:
            notify(
                f"The replayed plan has no step count for {attempt.name}, so it is trained by the clock.",
                kind="a training was not in the replayed plan",
            )
        finished = training.run(folder, seconds_to_train)
        plan.recall(recipe_key, lambda: finished.recipe.model_dump(exclude_none=True))
        encoder = training.trained_encoder(finished.trainer.method.encoder(), attempt.name)
        head = training.trained_head(finished.trainer, encoder)
        record = TrainingRecord(
            folder, training.images, finished, encoder, attempt.candidate.starts_untrained
        )
        return FittedEncoder(encoder, head, record)

    def _seconds_after(self, training: Training, candidate: Candidate, seconds: float) -> float:
        """Return the time that the run still needs once this training has ended."""
        resources = self.resources
        flops = inference_flops(training.recipe.backbone, training.images.bands)
        labels = self._labels_to_validate_with(flops, seconds)
        scoring = resources.scoring_seconds(flops, labels)
        if training.recipe.backbone.kind != "vit":
            scoring += resources.throughput.embedding_seconds(flops, IMAGES_FOR_BATCH_NORM, in_fp32=True)
        needed = self._closing_seconds() + scoring + policy.pool_seconds(resources, flops)
        needed += policy.baseline_seconds(resources, labels)
        if candidate.starts_untrained or candidate.stage == "continuing":
            # The same network untrained is scored too, and both may be whitened. The winner's sample is
            # embedded once more for its decision rule.
            whitened = 3 * min(resources.pool, IMAGES_TO_WHITEN_ON) if training.recipe.whiten else 0
            needed += scoring + resources.throughput.embedding_seconds(flops, whitened)
            needed += policy.pool_seconds(resources, flops)
            projecting = projection_flops(training.recipe.backbone, training.images.bands, resources.pool)
            needed += 2 * projecting / resources.throughput.fp32
        return needed

    def _seconds_between_rounds(self, training: Training) -> float:
        """Return the time to make an encoder of what this training gives, and pseudo-labels with it."""
        resources = self.resources
        backbone = training.recipe.backbone
        projecting = projection_flops(backbone, training.images.bands, resources.pool)
        labelling = policy.pool_seconds(resources, inference_flops(backbone, training.images.bands))
        return projecting / resources.throughput.fp32 + labelling

    def _labels_to_validate_with(self, flops: float, seconds: float) -> int:
        """Return how many labels a challenger's head gets: as many as the incumbent's, to compare alike."""
        if self.incumbent is not None and self.incumbent.validation is not None:
            return self.incumbent.validation.labels
        return policy.affordable_labels(self.resources, flops, _SHARE_TO_VALIDATE * seconds)

    def _closing_seconds(self) -> float:
        incumbent = self.incumbent
        flops = None if incumbent is None else incumbent.fitted.flops
        seconds = policy.closing_seconds(self.resources, len(self.tried) + 1, flops)
        if (
            incumbent
            and incumbent.validation
            and incumbent.fitted.encoder.blocks
            and self.resources.validation
        ):
            seconds += policy.fused_head_seconds(self.resources, incumbent.validation.labels)
        return seconds

    def _enter(self, tried: TriedCandidate, attempt: Attempt, started: float) -> None:
        self.tried.append(tried)
        self._announce(tried, attempt.key, started)

    def _announce(self, tried: TriedCandidate, key: str, started: float) -> None:
        tried.seconds += self.plan.recall(f"seconds/{key}", lambda: self.plan.spent() - started)
        if tried.validation is not None:
            value, low, high = (shown(tried.held_out.metric, each) for each in tried.held_out.own_interval())
            say(f"{tried.name}: {value} ({low} to {high}) by {tried.validation.scored_on}.")


def _best_of(tried: Sequence[TriedCandidate]) -> TriedCandidate:
    # Without labels to score on, only one is ever tried.
    return tried[0] if len(tried) == 1 else tried[choose([each.held_out for each in tried])]


def _name_main_part(best: TriedCandidate, screened: Sequence[TriedCandidate]) -> None:
    """Let the part that did best alone stand for a fusion, wherever one encoder is needed."""
    sources = best.candidate.sources
    alone = [
        each for each in screened if len(each.candidate.sources) == 1 and each.candidate.sources[0] in sources
    ]
    encoder = best.fitted.encoder
    if alone and isinstance(encoder, FusedEncoder):
        # A net that is there for texture is at a small size, and has to be shown to be better.
        single = alone[choose([each.held_out for each in alone], incumbent=0)] if len(alone) > 1 else alone[0]
        best.fitted = replace(
            best.fitted, encoder=encoder.with_main(sources.index(single.candidate.sources[0]))
        )


def _seconds_trained(log: Path) -> float:
    """Return how long the training with this metrics log had run. Its last line may be cut off."""
    lines = log.read_text("utf-8").split("\n")[:-1]
    return float(json.loads(lines[-1])["seconds"]) if lines else 0.0
