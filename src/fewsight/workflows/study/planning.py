"""Turns an arm into a job that is known to work, with its cost, or into the reason why it cannot."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from fewsight.core.budget import Budget
from fewsight.core.config import build_config, flatten, identity
from fewsight.core.errors import FewsightError
from fewsight.data import splits_0_1
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.loading import load_images
from fewsight.encoders.loading import encoder_version
from fewsight.evaluation.scorer import checked_fractions, checked_protocols
from fewsight.evaluation.seen_images import NOTHING_SEEN
from fewsight.evaluation.settings import ProbeConfig
from fewsight.evaluation.splitting import Split
from fewsight.targets.classes import Classes
from fewsight.targets.registry import TARGETS
from fewsight.training.branching import branches_of
from fewsight.training.recipe import (
    Recipe,
    UserSettings,
)
from fewsight.workflows.compare.settings import CompareSettings, chosen_probes
from fewsight.workflows.sensitivity.api import SensitivitySettings
from fewsight.workflows.study import training
from fewsight.workflows.study.cells import END, Job, Scoring, digest
from fewsight.workflows.study.draws import notify_of_draws
from fewsight.workflows.study.grid import Arm, options_and_settings
from fewsight.workflows.study.identity import comparison_identity, training_identity
from fewsight.workflows.study.needs import (
    CellNeeds,
    ScoredSet,
    frozen_footprint,
    scored_sets,
    training_footprint,
)
from fewsight.workflows.study.sizing import FLOPS_BUDGET, NOMINAL_BUDGET, Sizer
from fewsight.workflows.study.sources import MissingData, StudyData, named_task, noting_missing
from fewsight.workflows.study.spec import CellOptions, Evaluation

_BY_THE_MACHINE = ("optim.precision", "optim.accumulate")


class ArmPlan(NamedTuple):
    """The job of one arm, for any seed, and what it costs."""

    job: Job
    method: str
    images: int | None = None
    steps: int | None = None
    flops: float | None = None
    missing: tuple[str, ...] = ()
    footprint: Callable[[], CellNeeds] | None = None
    """Estimates its other needs, if the number of its images is known."""

    def seeded(self, data_seed: int, model_seed: int) -> Job:
        """Return the job with these seeds."""
        seeds = {"data_seed": data_seed, "model_seed": model_seed}
        seeded = self.job.identity | {"settings": self.job.identity["settings"] | seeds}
        return self.job.model_copy(update=seeds | {"identity": seeded})


@dataclass
class Planner:
    """Plans the arms of one study."""

    sources: StudyData
    device: torch.device
    arms: list[Arm]
    earlier: Mapping[str, Any] = field(default_factory=dict)
    """The jobs that the study's folder already knows, by the names of their cells."""

    def __post_init__(self) -> None:
        self._sizer = Sizer(self.sources, self.device, self.arms, self.earlier)

    def plan(self, arm: Arm, tuned: dict[str, Any]) -> ArmPlan:
        """Plan an arm with one choice of its tuned settings. Missing data are listed, and raise no error."""
        options, settings = options_and_settings(arm, tuned, self.arms, self.sources)
        if options.task != "pretrain":
            return self._comparison(options, settings)
        missing: list[str] = []
        split = None
        with noting_missing(missing):
            split = self.sources.training_split(options, arm.evaluations)
        budget = _counted_budget(settings.pop("budget", NOMINAL_BUDGET if options.encoder else ""))
        user_settings = training.user_settings_of(settings)
        if not options.encoder:
            user_settings.check_teacher(bool(options.teacher))
        holds_out = _holds_out(user_settings, tuned)

        whole, images = _image_counts(split, options, user_settings, holds_out)
        facts = self._sizer.facts_of(options, split, whole)
        count = images or facts.images
        user_settings, fingerprints = self._sizer.with_defaults(arm, options, user_settings, split, facts)
        recipe, image_flops = self._sizer.with_budget(user_settings, budget, replace(facts, images=count))
        branches = [] if options.encoder else branches_of(recipe, count, options.branches)
        checkpoints = {} if options.encoder else training.checkpoint_steps(options, recipe, count)
        points = [*checkpoints, *map(training.branch_point, branches), END]

        resolved = self._resolved(recipe, options, settings)
        seen = NOTHING_SEEN if split is None or options.encoder else split.pool.content_hashes
        scorings = []
        for place, evaluation in enumerate(arm.evaluations):
            validates = bool(tuned) and place == 0
            scorings.append(
                _plan_scoring(self.sources, evaluation, options, recipe, settings, validates, seen, missing)
            )
        if not missing:
            _check_told_apart(self.sources, scorings, options)

        pool = None if split is None else split.pool
        cell_identity = training_identity(options, resolved, holds_out, pool, fingerprints, self.sources)
        job = self._job(cell_identity, options, resolved, points, scorings, holds_out)

        if options.encoder:
            scored = self._scored_sets(scorings, options, whole)
            embedded = sum({each.name: each.images for each in scored}.values())
            frozen = partial(frozen_footprint, options, embedded)
            return ArmPlan(job, f"frozen {options.encoder}", 0, 0, 0.0, tuple(missing), frozen)
        if not images and "epoch" in budget:
            return ArmPlan(job, recipe.method, missing=tuple(missing))
        steps = recipe.timeline(count).steps
        steps += sum(branch.timeline.steps - branch.timeline.stable_steps for branch in branches)
        flops = image_flops * steps * recipe.optim.batch_size

        def footprint() -> CellNeeds:
            scored = self._scored_sets(scorings, options, facts.images)
            is_curated = options.selection == "balanced" and count < facts.images
            curation = training.curation_of(options, settings, self.sources) if is_curated else None
            return training_footprint(recipe, options, facts, count, flops, len(points), scored, curation)

        return ArmPlan(job, recipe.method, images or None, steps, flops, tuple(missing), footprint)

    def _scored_sets(self, scorings: list[Scoring], options: CellOptions, own: int) -> list[ScoredSet]:
        sets = []
        for evaluation in (scoring.evaluation for scoring in scorings):
            found = {}
            with suppress(MissingData):
                splits = self.sources.scored_splits(evaluation, options)
                found = {
                    each.test.name: len(each.train) + len(each.validation) + len(each.test) for each in splits
                }
            sets += scored_sets(evaluation, options, own, found)
        return sets

    def _resolved(self, recipe: Recipe, options: CellOptions, settings: dict[str, Any]) -> dict[str, Any]:
        """Return every setting, except those that are left to the machine that runs the cell."""
        whole = identity(recipe)
        if options.selection == "balanced":
            whole["curation"] = identity(training.curation_of(options, settings, self.sources))
        resolved = {key: value for key, value in flatten(whole).items() if value is not None}
        resolved = {key: value for key, value in resolved.items() if key not in _BY_THE_MACHINE}
        return resolved | {key: settings[key] for key in _BY_THE_MACHINE if key in settings}

    def _comparison(self, options: CellOptions, settings: dict[str, Any]) -> ArmPlan:
        """Plan a cell whose task is ``compare`` or ``sensitivity``."""
        build_config(CompareSettings if options.task == "compare" else SensitivitySettings, settings)
        missing: list[str] = []
        datasets = []
        for name in filter(None, (options.data, options.edited)):
            with noting_missing(missing):
                datasets.append(
                    load_images(self.sources.path(name), self.sources.target, encoding=self.sources.encoding)
                )
        chosen_probes(options.probes, datasets[0].target if datasets else Classes())
        versions = {}
        if not missing:
            if options.class_sizes:
                notify_of_draws(datasets[0], options.class_sizes)
            for name in options.encoders:
                try:
                    versions[name] = encoder_version(self.sources.file_or_name(name))
                except FewsightError as error:
                    missing.append(str(error))
        cell_identity = comparison_identity(options, settings, datasets, versions, self.sources)
        images = sum(map(len, datasets)) or options.images
        scorings = [Scoring(key=options.task, evaluation=Evaluation(), validates=False)]
        return ArmPlan(
            self._job(cell_identity, options, settings, [END], scorings, False),
            options.task,
            missing=tuple(missing),
            footprint=partial(frozen_footprint, options, images) if images else None,
        )

    def _job(
        self,
        cell_identity: dict[str, Any],
        options: CellOptions,
        settings: dict[str, Any],
        points: list[str],
        scorings: list[Scoring],
        holds_out: bool,
    ) -> Job:
        sources = self.sources
        return Job(
            identity=cell_identity,
            options=options,
            settings=settings,
            home=str(sources.home) if sources.home else None,
            data_root=str(sources.data_root) if sources.data_root else None,
            encoding=sources.encoding,
            target=sources.target,
            data_seed=0,
            model_seed=0,
            holds_out=holds_out,
            points=points,
            scorings=scorings,
        )


def _counted_budget(budget: object) -> str:
    """Return a budget in its usual spelling, and refuse one that depends on the machine."""
    text = str(budget).strip().lower()
    if not text or (not FLOPS_BUDGET.fullmatch(text) and Budget.parse(text).is_time):
        raise FewsightError(
            "A cell needs a budget that is the same on any machine, like 200epochs, 5000steps, "
            "10Mimages or 2e15flops."
        )
    return text


def _holds_out(settings: UserSettings, tuned: Mapping[str, Any]) -> bool:
    """Return whether validation images must be kept from training, because it would learn their labels."""
    if not tuned or not settings.uses_labels:
        return False
    if not settings.method_type.needs_labels:
        keys = " or ".join(settings.method_type.label_settings)
        raise FewsightError(f"Nothing can be tuned beside {keys}, which trains on the validation labels too.")
    return True


def _image_counts(
    split: Split[ImageDataset] | None, options: CellOptions, settings: UserSettings, holds_out: bool
) -> tuple[int, int]:
    """Return how many images the cell could train on, and how many it does. Both are 0 if not known."""
    pool = split and training.usable_pool(split, settings, holds_out)
    if pool:
        return len(pool), len(training.sampled_rows(pool, options, settings, seed=0))
    task = named_task(options.data)
    whole = options.images or (task and task.train) or 0
    return whole, round((options.subset or whole) * settings.label_fraction)


def _plan_scoring(
    sources: StudyData,
    evaluation: Evaluation,
    options: CellOptions,
    recipe: Recipe,
    settings: dict[str, Any],
    validates: bool,
    seen: np.ndarray,
    missing: list[str],
) -> Scoring:
    """Plan one evaluation of a cell that will itself train on the content hashes ``seen``.

    Its key holds everything but the encoder that decides its scores, as release 0.1.0 computed it.
    """
    suite = None
    data = []
    target = TARGETS[sources.target.task or Classes.kind].of([], sources.target.order)
    with noting_missing(missing):
        suite = sources.suite(evaluation)
        for split in sources.scored_splits(evaluation, options):
            if not len(split.test):
                raise FewsightError(
                    f"{split.pool.name} has too few labels to score on. Name labelled data in [[evaluate]]."
                )
            target = split.target
            data += [
                split.test.name,
                *(part.fingerprint() for part in (split.train, split.validation, split.test)),
            ]
            is_unseen = split.is_unseen(np.union1d(seen, sources.seen_before(options, split)))
            if not is_unseen.any():
                raise FewsightError(
                    f"The encoder is trained on every image of {split.test.name}, or on its copies or group "
                    "mates, so any score would be a leak. Name other images in [[evaluate]]."
                )
            # Release 0.1.0 scored these images too, so its scores must not be taken for this one's.
            if splits_0_1.in_force() and not is_unseen.all():
                data.append("unseen images only")
    usual = suite[0].protocol if suite else recipe.method_type.judged_by
    protocols = evaluation.protocol or [usual if usual in target.protocols else target.head]
    checked_protocols([name for name in protocols if name != "head"], target)
    if "head" in protocols and (
        options.encoder or evaluation.data or suite or not recipe.method_type.needs_labels
    ):
        raise FewsightError("The protocol head scores a supervised cell on its own data. Use knn or linear.")
    of_suite = (
        {key.removeprefix("probe."): value for key, value in suite[0].settings.items()} if suite else {}
    )
    of_cell = {
        key.removeprefix("probe."): value for key, value in settings.items() if key.startswith("probe.")
    }
    probe = build_config(ProbeConfig, of_suite, of_cell, evaluation.probe)
    whole = {
        "protocol": tuple(protocols),
        "probe": probe.model_dump(mode="json", exclude_defaults=True, exclude={"diversity"}),
        "label_fractions": tuple(checked_fractions(evaluation.label_fractions)),
    }
    evaluation = evaluation.model_copy(update=whole)
    key = digest([identity(evaluation, {"data", "test", "suite"}), data, validates])
    return Scoring(key=key, evaluation=evaluation, validates=validates)


def _check_told_apart(sources: StudyData, scorings: list[Scoring], options: CellOptions) -> None:
    """Refuse scores that the table cannot tell apart, as they would be averaged like seeds."""
    counts = Counter(
        (split.test.name, protocol, fraction)
        for each in (scoring.evaluation for scoring in scorings)
        for split in sources.scored_splits(each, options)
        for protocol in each.protocol
        for fraction in each.label_fractions
    )
    if repeated := [key for key, count in counts.items() if count > 1]:
        name, protocol, _ = repeated[0]
        raise FewsightError(
            f"Two [[evaluate]] tables score a set named {name} by {protocol}. Drop one, rename a folder, "
            "or make their difference an axis."
        )
