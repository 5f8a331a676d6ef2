"""Carrying out the policy: screen, train and choose. The test split is not within its reach."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from fewsight.core.budget import Budget
from fewsight.core.errors import FewsightError, MachineFault
from fewsight.core.messages import notify, say
from fewsight.encoders.network import IMAGES_TO_WHITEN_ON
from fewsight.heads.linear import LinearModel
from fewsight.nn.flops import inference_flops
from fewsight.reporting.tables import percent
from fewsight.training.defaults import bank_limit
from fewsight.training.finetuning import finetuning_settings
from fewsight.training.health import DivergedError
from fewsight.training.loop import METRICS
from fewsight.training.recipe import UserSettings
from fewsight.training.setup import Training, describe
from fewsight.workflows.run import policy
from fewsight.workflows.run.plan import Journal
from fewsight.workflows.run.policy import Challenger, Frozen, Offer, Resources
from fewsight.workflows.run.trainings import Stable
from fewsight.workflows.run.validator import Entry, Trained, Validator

CANDIDATES = "candidates"
# Scoring the baselines and drawing the report: a fixed part, and a part for each labelled or test image.
_CLOSING_SECONDS, _CLOSING_SECONDS_AN_IMAGE = 7.0, 0.0012
_LEAST_SHARE = 0.1


@dataclass
class Search:
    resources: Resources
    budget: Budget
    offers: Sequence[Offer]
    judge: Validator
    stable: Stable
    journal: Journal
    folder: Path
    entries: list[Entry] = field(default_factory=list)
    frozen: Entry | None = None
    """The frozen encoder to beat."""
    contender: Entry | None = None
    """The best of the trained."""
    failures: list[str] = field(default_factory=list)
    """The candidates that could not be loaded or trained."""
    _trainings: int = 0

    def fly(self) -> Entry:
        """The winner."""
        leader = self._screen()
        seconds = self.left("before training") - self._closing_seconds()
        seconds = seconds if leader else max(seconds, _LEAST_SHARE * self.resources.seconds)
        challengers = policy.challengers(self.resources, self.offers, leader, seconds)
        self.contender = self._race(challengers, seconds)
        if not (self.frozen or self.contender) and any(challenger.source for challenger in challengers):
            notify(
                "No released model could be used, so the run goes on from scratch.",
                kind="no pretrained model could be used",
            )
            self.contender = self._race(policy.challengers(self.resources, [], None, seconds)[:1], seconds)
        if (winner := self.frozen or self.contender) is None:
            raise FewsightError("No candidate could be trained. Start a new run with a lower optim.lr.")
        if self.frozen and self.contender and self.contender.held_out and self.frozen.held_out:
            is_shown = self.contender.held_out.lead_over(self.frozen.held_out).is_shown
            winner = self.contender if is_shown else self.frozen
            self.frozen.outcome, self.contender.outcome = "beaten", "not shown to be better"
        winner.outcome = "chosen"
        return winner

    def left(self, moment: str) -> float:
        """Of the budget. A count is planned as a nominal time, and never looks at the clock."""
        seconds = self.resources.seconds
        return self.journal.recall(
            f"left {moment}", lambda: seconds - (self.journal.spent() if self.budget.is_time else 0.0)
        )

    def _screen(self) -> Frozen | None:
        resources, screened, at_first = self.resources, dict[Entry, Frozen](), self.left("before screening")
        for option in policy.frozen_options(resources, self.offers):
            name = f"{option.offer.name} at {option.size} px"
            if screened and at_first - self.left(f"before {name}") > 1.3 * resources.screening_seconds:
                notify(
                    f"Screening ran out of time before {name}.",
                    kind="an encoder was not tried for lack of time",
                )
                continue
            started = self.journal.spent()
            if failure := self.journal.recall(f"failure of {name}", lambda: self._failure(option)):  # noqa: B023
                self._leave_out(option.offer.name, failure)
                self.offers = [offer for offer in self.offers if offer.name != option.offer.name]
                continue
            entry = Entry(name, "frozen", self.stable.load(option), outcome="dropped in screening")
            if resources.labelled:
                self.judge.screen(entry, resources.screened)
            screened[self._enter(entry, started)] = option
        if not screened:
            return None
        self.frozen, started = min(screened, key=lambda entry: entry.error), self.journal.spent()
        if resources.validation:
            allowed = resources.frozen_share * resources.seconds
            self.judge.validate(self.frozen, policy.bank_size(resources, self.frozen.flops, allowed))
            self._announce(self.frozen, started)
        return screened[self.frozen]

    def _failure(self, option: Frozen) -> str:
        try:
            self.stable.load(option)
        except MachineFault:
            raise
        except FewsightError as error:
            return str(error)
        return ""

    def _leave_out(self, name: str, failure: str) -> None:
        notify(f"{name} is left out. {failure}", kind="a candidate was left out")
        self.failures.append(name)

    def _closing_seconds(self) -> float:
        """What the end of the run takes, whichever trained candidate there may be."""
        resources, frozen = self.resources, self.frozen
        seconds = _CLOSING_SECONDS + _CLOSING_SECONDS_AN_IMAGE * (
            min(resources.labelled, bank_limit(Budget(resources.seconds, "seconds"))) + resources.test
        )
        seconds += policy.permutation_test(resources, len(self.entries) + 1).seconds
        if frozen is not None:
            seconds += resources.embedding_seconds(frozen.flops, resources.test, is_exact=True)
            seconds += resources.embedding_seconds(frozen.flops, policy.pool_sample(resources, frozen.flops))
        return seconds

    def _race(self, challengers: list[Challenger], seconds: float) -> Entry | None:
        if len(challengers) == 1:
            return self._train(challengers[0], seconds, None)
        trials = {
            entry: each for each in challengers if (entry := self._train(each, seconds, None, is_trial=True))
        }
        if not trials:
            return None
        best = min(trials, key=lambda entry: entry.error)
        best.outcome = "went on"
        return self._train(trials[best], seconds, best) or best

    def _train(
        self, challenger: Challenger, seconds: float, trial: Entry | None, is_trial: bool = False
    ) -> Entry | None:
        kind, source = challenger
        name = f"{challenger.name} (trial)" if is_trial else challenger.name
        started, resources, key = self.journal.spent(), self.resources, f"failure of {name}"
        self._trainings += 1
        if failure := self.journal.recall(key, lambda: self._failure(source) if source else ""):
            self._leave_out(name, failure)
            return None
        say(f"Next: {name}.")
        budget = Budget(max(1, round(seconds)), "seconds") if self.budget.is_time else self.budget
        taught = policy.taught_images(resources, source, seconds) if source and self.budget.is_time else 0
        training = self.stable.training(challenger, budget, taught)
        if trial is not None:
            training = _going_on(training, trial)
        recipe = training.recipe()
        flops = inference_flops(recipe.backbone, training.images.bands)
        bank = self.frozen.learnt_from if self.frozen else policy.bank_size(resources, flops, 0.05 * seconds)
        kept_back = self._closing_seconds() + resources.scoring_seconds(flops, bank)
        kept_back += resources.embedding_seconds(flops, policy.pool_sample(resources, flops))
        if kind not in ("fine-tuned", "adapted"):
            # Its untrained twin is scored too, and both may be whitened.
            whitened = 2 * min(resources.pool, IMAGES_TO_WHITEN_ON) if recipe.whiten else 0
            kept_back += resources.scoring_seconds(flops, bank) + resources.embedding_seconds(flops, whitened)

        def seconds_left() -> float:
            return (
                policy.TRIAL_SHARE * seconds
                if is_trial
                else resources.seconds - self.journal.spent() - kept_back
            )

        try:
            entry = self._trained(name, kind, training, seconds_left)
        except DivergedError as error:
            self.journal.entries[key] = str(error)
            self._leave_out(name, str(error))
            return None
        entry.trial, entry.outcome = trial, "dropped after its trial"
        # A trial has only to rank the challengers, which a few labels can do.
        self.judge.validate(entry, bank if resources.validation and not is_trial else resources.screened)
        return self._enter(entry, started)

    def _trained(self, name: str, kind: str, training: Training, seconds_left: Callable[[], float]) -> Entry:
        folder, key = self.folder / CANDIDATES / f"{self._trainings}-{kind}", f"recipe of {name}"
        if key in self.journal.entries:
            training = replace(training, request=UserSettings.read(overrides=self.journal.entries[key]))
        elif (log := folder / METRICS).exists():
            self.journal.catch_up(_seconds_in(log))
        trainer, recipe, state = training.run(folder, seconds_left)
        self.journal.recall(key, lambda: recipe.model_dump(exclude_none=True))
        encoder = training.encoder(name, trainer.method.encoder(), recipe)
        head, layer = None, trainer.method.classifier()
        if layer is not None and encoder.whitening is None:
            head = LinearModel(layer.weight.detach().cpu().numpy(), layer.bias.detach().cpu().numpy(), 0.0)
        described = describe(recipe, len(training.images), training.device)
        trained = Trained(folder, trainer, state, recipe.method, described, training.images)
        return Entry(name, kind, encoder, trained, head)

    def _enter(self, entry: Entry, started: float) -> Entry:
        self.entries.append(entry)
        self._announce(entry, started)
        return entry

    def _announce(self, entry: Entry, started: float) -> None:
        key = f"seconds of {entry.name} on {entry.scored_on}"
        entry.seconds += self.journal.recall(key, lambda: self.journal.spent() - started)
        if entry.held_out is not None:
            value, low, high = map(percent, entry.held_out.accuracy)
            say(f"{entry.name}: {value} ({low} to {high}) by {entry.scored_on}.")


def _going_on(training: Training, trial: Entry) -> Training:
    """The same training again, from where its trial ended."""
    init = replace(trial.encoder, whitening=None)
    return replace(training, request=finetuning_settings(training.request, init, is_gentle=False), init=init)


def _seconds_in(log: Path) -> float:
    """How long the training with this metrics log had run."""
    lines = log.read_text("utf-8").split("\n")[:-1]
    return float(json.loads(lines[-1])["seconds"]) if lines else 0.0
