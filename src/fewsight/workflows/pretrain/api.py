"""The work of ``pretrain``: split, score the start, train, score again, and report.

``pretrain``: one training run.
"""

import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fewsight.core import distributed
from fewsight.core.budget import Budget, command_clock
from fewsight.core.command_line import command_line
from fewsight.core.config import Overrides, parse_overrides
from fewsight.core.devices import resolve_device
from fewsight.core.errors import FewsightError
from fewsight.core.messages import collect_notices, notify, say
from fewsight.core.plugins import KEY, plugin_files
from fewsight.core.run_folder import MANIFEST, check_available, claim, format_of
from fewsight.curation.features import diversity_of
from fewsight.data import splits_0_1
from fewsight.data.bands import parse_bands
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.loading import Data, GroupColumns, load_images_together
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.data.splits import label_subset
from fewsight.encoders.baselines import PixelEncoder
from fewsight.encoders.cache import features
from fewsight.encoders.network import NetworkEncoder
from fewsight.evaluation.readouts import obstacle
from fewsight.evaluation.scoring import Scorer, Trial, checked_protocols
from fewsight.evaluation.seen_images import seen_not_to_score
from fewsight.evaluation.splitting import Split, split_data
from fewsight.methods.registry import parse_method
from fewsight.training.branching import BRANCHES, Branch, branches_of, start_from_fork
from fewsight.training.finetuning import better_of, load_init, with_affordable_probes
from fewsight.training.followers import run_distributed
from fewsight.training.loop import Milestone
from fewsight.training.recipe import UserSettings
from fewsight.training.resolving import probe_settings
from fewsight.training.setup import RECIPE, Training, describe
from fewsight.training.step import Trainer
from fewsight.training.teacher import with_teacher
from fewsight.workflows.pretrain import report
from fewsight.workflows.pretrain.collecting import AssetCollector, saliency_kind
from fewsight.workflows.pretrain.result import BranchResult, Exposure, TrainingResult
from fewsight.workflows.pretrain.verdict import label_free_verdict, training_verdict

_SECONDS_TO_DRAW = 3.0
_OVERRUN_TO_MENTION = 1.15


@dataclass(frozen=True)
class TrainingJob:
    """The arguments of the command, as given."""

    data: Data
    out: str | Path
    labelled: Data | None = None
    test: Data | None = None
    method: str | None = None
    recipe: str | Path | None = None
    budget: str | None = None
    batch_size: int | None = None
    backbone: str | None = None
    init: str | Path | None = None
    teacher: str | Path | None = None
    protocol: str | Sequence[str] | None = None
    group: GroupColumns = None
    bands: str | Sequence[int] | None = None
    seed: int = 0
    device: str = "auto"
    settings: Overrides = None
    branch: str | Sequence[str] | None = None
    fork: Path | None = None
    """For a branch: where its trunk left the state to go on from."""

    def execute(self) -> TrainingResult:
        # A branch goes on from its trunk's weights, so it keeps the trunk's split.
        is_old = splits_0_1.in_force() if self.fork else format_of(self.out) == 1
        with command_clock(), splits_0_1.applied(is_old):
            return run_distributed(
                resolve_device(self.device), self._lead, lambda: self._load(self._request())[0]
            )

    def _request(self) -> UserSettings:
        named = {} if self.backbone is None else {"backbone.name": self.backbone}
        method = self.method or (None if self.teacher is None or self.recipe or self.fork else "distil")
        return UserSettings.read(
            method, self.recipe, self.budget, self.batch_size, parse_overrides(self.settings) | named
        )

    def _lead(self) -> TrainingResult:
        with command_clock() as elapsed, collect_notices() as notices:
            request = self._request()
            if (request.method == "distil") != (self.teacher is not None):
                raise FewsightError("--method distil and --teacher go together. Give both, or neither.")
            protocols = checked_protocols(self.protocol)
            protocols = list(dict.fromkeys([parse_method(request.method)[0].judged_by, *protocols]))
            parse_bands(self.bands)
            check_available(self.out, "pretrain")
            training, split, fingerprints = self._load(request)
            if self.fork is None:
                distributed.broadcast_message("training")
            # Resolving refuses what cannot work, before the folder is made.
            limit = training.recipe().probe.bank_limit
            budgets = [self.branch] if isinstance(self.branch, str) else self.branch or []
            branches = branches_of(training.recipe(), len(training.images), budgets)
            identity = {**request.identity(), **fingerprints, "seed": self.seed, "protocols": protocols}
            identity |= {"branches": [branch.budget for branch in branches]} if branches else {}
            if training.request.plugins() and not (Path(self.out).expanduser() / MANIFEST).exists():
                training.rehearse()
            with claim(self.out, "pretrain", identity) as folder:
                if folder.is_finished():
                    say(f"The run in {folder.path} has already finished.")
                else:
                    split = split.with_bank_limit(limit, self.seed)
                    if self.fork is not None:
                        start_from_fork(self.fork, folder.path)
                    result = self._train_and_score(training, split, protocols, folder.path, elapsed, branches)
                    finished = [self._finish(branch, folder.path) for branch in branches]
                    result.model_copy(update={"notices": notices, "branches": finished}).save(folder.path)
                report.draw(folder.path)
                return TrainingResult.load(folder.path)

    def _finish(self, branch: Branch, trunk: Path) -> BranchResult:
        fork = branch.fork_folder(trunk)
        say(f"Next: the branch at {branch.budget}.")
        unasked: dict[str, Any] = dict.fromkeys(
            ("method", "recipe", "budget", "batch_size", "backbone", "branch")
        )
        settings, out = branch.recipe.model_dump(exclude_none=True), trunk / BRANCHES / branch.budget
        result = replace(self, out=out, settings=settings, fork=fork, **unasked).execute()
        shutil.rmtree(fork, ignore_errors=True)
        return BranchResult(budget=branch.budget, **result.model_dump(include=set(BranchResult.model_fields)))

    def _load(self, request: UserSettings) -> tuple[Training, Split[ImageDataset], dict[str, str | None]]:
        device, fraction = resolve_device(self.device), probe_settings(request).test_fraction
        loaded = load_images_together(self.data, self.labelled, self.test, group=self.group)
        roles = ("data", "labelled", "test")
        sets = {role: images for role, images in zip(roles, loaded, strict=True) if images is not None}
        as_read_today = list(sets.values())
        if splits_0_1.in_force():
            trunk = Path(self.out).parents[1] if self.fork else self.out
            sets = {role: splits_0_1.as_first_read(images, trunk, role) for role, images in sets.items()}
        data, labelled, test = sets["data"], sets.get("labelled"), sets.get("test")
        seen = seen_not_to_score([self.init, self.teacher], data if labelled is None else labelled, test)
        split = split_data(data, labelled, test, fraction, self.seed, seen, as_read_today)
        if parse_method(request.method)[0].needs_labels:
            split = _labelled_only(split, request, self.seed)
        bands, pool, teacher = parse_bands(self.bands), split.pool, None
        tested = len(split.test) + split.withdrawn
        init = None if self.init is None else load_init(self.init, request, pool, tested, bands, device)
        if init is not None:
            request = with_affordable_probes(request, init, device)
        if self.teacher is not None:
            request, teacher = with_teacher(
                request, self.teacher, pool, PixelScaling.fit(pool), bands, device
            )
            if request.method_config().label_weight and not (pool.codes(split.classes) >= 0).any():
                raise FewsightError(
                    "distil.label_weight needs labels in DATA itself. Add some, or leave it at 0."
                )
        training = Training.of(request, pool, split.classes, self.seed, device, init, teacher)
        for images in (split.train, split.test):
            images.with_bands(training.images.bands)
        given = {"data": data, "labelled": labelled, "test": test, "init": init, "teacher": teacher}
        fingerprints = {name: None if part is None else part.fingerprint() for name, part in given.items()}
        return training, split, fingerprints

    def _train_and_score(
        self,
        training: Training,
        split: Split[ImageDataset],
        protocols: list[str],
        folder: Path,
        elapsed: Callable[[], float],
        branches: Sequence[Branch],
    ) -> TrainingResult:
        recipe, budget, is_scored = training.recipe(), training.request.budget, bool(len(split.test))
        scorer = Scorer(split, recipe.probe, self.seed, training.device)
        protocols = protocols if is_scored else []
        gallery, bands = split.train if is_scored else training.images, parse_bands(self.bands)
        collector = AssetCollector(gallery, split.test, split.classes, training.scaling, bands, self.seed)

        def assess(encoder: NetworkEncoder) -> list[Trial]:
            collector.add_encoder(encoder)
            return scorer.score(encoder, protocols)

        # The baselines go first: their time tells how much to keep back for the trained encoder.
        vendi = diversity_of(training.images, recipe.probe.diversity, bands, self.device)
        began, start = time.monotonic(), training.start(recipe)
        baselines, pixels = assess(start), PixelEncoder(training.scaling)
        kept_back = time.monotonic() - began + _SECONDS_TO_DRAW
        baselines += scorer.score(
            pixels, [name for name in protocols if not obstacle(pixels, name, recipe.probe.crops)]
        )

        forks = [Milestone(branch.fork_step, partial(branch.save_fork, folder)) for branch in branches]
        trainer, recipe, state = training.run(folder, lambda: budget.amount - elapsed() - kept_back, forks)
        exposure = Exposure.of(
            len(training.images.distinct_rows()), state.steps * recipe.optim.batch_size, vendi
        )
        trained = training.encoder("trained", trainer.method.encoder(), recipe)
        trials = assess(trained)
        used_labels = trainer.method.classifier() is not None
        kept = trained if training.init is None else better_of(start, trained, split, used_labels, self.seed)
        kept.save(folder)
        collector.add_saliency(trained)
        collector.add_task(trainer)
        differences = scorer.differences(trials, baselines)
        if is_scored:
            trials = _head_trials(trainer, trained, split.test) + trials
            collector.add_confusion(scorer.truth, trials[0].predicted[0])
            scorer.write_predictions(folder / "predictions.csv", trials + baselines)
        collector.assets.save(folder)
        notify_of_overrun(budget, elapsed(), state.seconds)

        rows = [scorer.row(trial) for trial in trials + baselines]
        ranks, backbone = collector.effective_ranks, trained.backbone
        command, exact_command = self._commands(folder)
        verdict = (
            training_verdict(rows, differences, protocols[0])
            if rows
            else label_free_verdict(ranks, backbone.width)
        )
        chosen = describe(recipe, len(training.images), training.device)
        if kept is start:
            verdict = (
                f"The stored encoder is the start, which did better on held-out training labels. {verdict}"
            )
            chosen = f"The weights of --init, in place of {chosen}"
        return TrainingResult(
            summary=verdict,
            results=rows,
            differences=differences,
            skipped=split.skipped,
            out=str(folder),
            method=recipe.method,
            chosen=chosen,
            parameters=kept.parameter_count,
            steps=state.steps,
            images=len(training.images),
            seconds=state.seconds,
            classes=split.classes,
            effective_rank=ranks,
            width=backbone.width,
            saliency=saliency_kind(backbone.config),
            confusion_of=f"{trials[0].encoder}, {trials[0].protocol}" if trials else "",
            command=command,
            exact_command=exact_command,
            **exposure.model_dump(),
        )

    def _commands(self, folder: Path) -> tuple[str, str]:
        bands = parse_bands(self.bands)
        shared: dict[str, Any] = {
            "labelled": self.labelled,
            "test": self.test,
            "group": self.group if isinstance(self.group, str | None) else list(self.group),
            "init": self.init,
            "teacher": self.teacher,
            "protocol": self.protocol and checked_protocols(self.protocol),
            "bands": bands and ",".join(map(str, bands)),
            "seed": self.seed,
            "device": None if self.device == "auto" else self.device,
        }
        asked = {
            "method": self.method,
            "recipe": self.recipe,
            "budget": self.budget,
            "batch_size": self.batch_size,
            "backbone": self.backbone,
            "branch": self.branch if isinstance(self.branch, str | None) else list(self.branch),
        }
        again = {"out": another_folder(folder)}
        # A stored recipe names no code, so that nothing in a folder can make it run.
        files = [plugin_files()[plugin] for plugin in self._request().plugins()]
        plugins = {KEY: [*dict.fromkeys(str(file) for file in files if file)] or None}
        return (
            command_line("pretrain", self.data, again | asked | shared, self.settings),
            command_line("pretrain", self.data, again | {"recipe": folder / RECIPE} | shared, plugins),
        )


def another_folder(folder: Path) -> str:
    return f"{folder.resolve()}-again" if folder.name in ("", "..") else f"{folder}-again"


def notify_of_overrun(budget: Budget, spent: float, training_seconds: float) -> None:
    if budget.is_time and spent + _SECONDS_TO_DRAW > _OVERRUN_TO_MENTION * budget.amount:
        notify(
            f"The budget of {budget} was overrun: "
            f"starting, reading and scoring alone took {spent - training_seconds:.0f} s.",
            kind="the budget was overrun",
        )


def _head_trials(trainer: Trainer, trained: NetworkEncoder, test: ImageDataset) -> list[Trial]:
    """The score of the layer that a method trained on labels, which reads features before any whitening."""
    if (head := trainer.method.classifier()) is None:
        return []
    plain = torch.tensor(features(trained.whitened(test, 0), test), device=head.weight.device)
    return [Trial("trained", "head", head(plain).argmax(dim=1).cpu().numpy()[None])]


def _labelled_only(split: Split[ImageDataset], request: UserSettings, seed: int) -> Split[ImageDataset]:
    """For supervised training: both the pool and the probes' bank are the labels that it may use."""
    if len(split.classes) < 2:
        raise FewsightError(
            f"{request.method} needs labelled images of two or more classes. Use class folders, a label "
            "table or --labelled, or choose a method that needs none, such as dino."
        )
    fraction = request.method_config().label_fraction
    rows = label_subset(split.train.codes(split.classes), split.train.content_hashes, fraction, seed)
    bank = split.train.subset(rows)
    if len(bank) < len(split.pool):
        notify(
            f"Training and the probes use {len(bank)} labelled images of {len(split.pool)}.",
            kind="images not used by supervised training",
            count=len(split.pool) - len(bank),
        )
    validation = split.validation if fraction == 1 else split.validation.subset([])
    return replace(split, pool=bank, train=bank, validation=validation)


def pretrain(
    data: Data,
    out: str | Path,
    *,
    method: str | None = None,
    recipe: str | Path | None = None,
    budget: str | None = None,
    batch_size: int | None = None,
    backbone: str | None = None,
    init: str | Path | None = None,
    teacher: str | Path | None = None,
    labelled: Data | None = None,
    test: Data | None = None,
    protocol: str | Sequence[str] | None = None,
    branch: str | Sequence[str] | None = None,
    group: GroupColumns = None,
    bands: str | Sequence[int] | None = None,
    seed: int = 0,
    device: str = "auto",
    settings: Overrides = None,
) -> TrainingResult:
    """Train an encoder on ``data``, and score it beside its start and raw pixels.

    ``method`` defaults to the recipe's, or ``dino``; ``budget`` to the recipe's, or ten minutes.
    ``backbone`` is a timm architecture. ``init`` is an output folder or a released model to start from, and
    ``teacher`` any encoder to distil. ``branch`` names shorter budgets that share this run's stable phase and
    then decay by themselves. Calling again with the same arguments carries on from the last
    checkpoint in ``out``.
    """
    return TrainingJob(**locals()).execute()
