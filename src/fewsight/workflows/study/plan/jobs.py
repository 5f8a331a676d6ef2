"""From an arm to a job that is known to work, with its cost; or to the reason why it cannot."""

from dataclasses import dataclass, replace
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
from fewsight.evaluation.label_faults import contradicted_digests
from fewsight.evaluation.seen_images import seen_by
from fewsight.methods.registry import parse_method
from fewsight.training.branching import branches_of
from fewsight.training.recipe import Recipe, plugin_versions
from fewsight.workflows.compare.settings import CompareSettings, chosen_probes
from fewsight.workflows.sensitivity.api import SensitivitySettings
from fewsight.workflows.study.cells import END, Job, Scoring
from fewsight.workflows.study.execute import training
from fewsight.workflows.study.plan.grid import Arm
from fewsight.workflows.study.plan.scoring import check_told_apart, plan_scoring
from fewsight.workflows.study.plan.settings import options_and_settings
from fewsight.workflows.study.plan.sizing import FLOPS_BUDGET, NOMINAL_BUDGET, Sizer
from fewsight.workflows.study.plan.versions import code_identity
from fewsight.workflows.study.sources import Sources, named_task, noting_missing
from fewsight.workflows.study.spec import CellOptions, Evaluation

_BY_THE_MACHINE = ("optim.precision", "optim.accumulate")
# Options that a job's resolved settings or its data's fingerprint stand for.
_NOT_IDENTITY = {
    "data",
    "test",
    "images",
    "recipe",
    "baseline",
    "init",
    "teacher",
    "curation_recipe",
    "edited",
}


class Plan(NamedTuple):
    """Of one arm, for any seed."""

    job: Job
    method: str
    images: int | None = None
    steps: int | None = None
    flops: float | None = None
    missing: tuple[str, ...] = ()

    def seeded(self, data_seed: int, model_seed: int) -> Job:
        seeds = {"data_seed": data_seed, "model_seed": model_seed}
        seeded = self.job.identity | {"settings": self.job.identity["settings"] | seeds}
        return self.job.model_copy(update=seeds | {"identity": seeded})


@dataclass
class Planner:
    sources: Sources
    device: torch.device
    arms: list[Arm]

    def __post_init__(self) -> None:
        self._sizer = Sizer(self.sources, self.device, self.arms)

    def plan(self, arm: Arm, tuned: dict[str, Any]) -> Plan:
        options, settings = options_and_settings(arm, tuned, self.arms, self.sources)
        missing: list[str] = []
        if options.task != "pretrain":
            return self._comparison(options, settings)
        split = None
        with noting_missing(missing):
            split = self.sources.training_split(options, arm.evaluations)
        budget = str(settings.pop("budget", NOMINAL_BUDGET if options.encoder else "")).strip().lower()
        if not budget or (not FLOPS_BUDGET.fullmatch(budget) and Budget.parse(budget).is_time):
            raise FewsightError(
                "A cell needs a budget that is the same on any machine, like 200epochs, 5000steps, "
                "10Mimages or 2e15flops."
            )
        request = training.request_of(settings)
        if (request.method == "distil") != bool(options.teacher) and not options.encoder:
            raise FewsightError("The method distil and a teacher go together. Give both, or neither.")
        uses_labels = parse_method(request.method)[0].needs_labels
        if tuned and settings.get("distil.label_weight"):
            raise FewsightError(
                "Nothing can be tuned beside distil.label_weight, which trains on the validation labels too."
            )
        holds_out, task = bool(tuned) and uses_labels, named_task(options.data)
        pool = split and training.usable_pool(split, request, holds_out)
        whole = len(pool) if pool else options.images or (task and task.train) or 0
        if pool:
            images = len(training.baseline_rows(pool, options, request, 0))
        else:
            images = round((options.subset or whole) * getattr(request.method_config(), "label_fraction", 1))
        facts = self._sizer.facts_of(options, split, whole)
        sized, versions = self._sizer.sized(arm, options, request, split, facts)
        recipe, flops_each = self._sizer.with_budget(
            sized, budget, replace(facts, images=images or facts.images)
        )
        count = images or facts.images
        branches = [] if options.encoder else branches_of(recipe, count, options.branches)
        points = [] if options.encoder else [*training.checkpoint_steps(options, recipe, count)]
        points += [*(training.branch_point(branch.budget) for branch in branches), END]
        resolved = self._resolved(recipe, options, settings)
        versions |= self._frozen_versions(options, recipe) if split else {}
        seen = seen_by(map(self.sources.file_or_name, (options.init, options.teacher, options.encoder)))
        if split and not options.encoder:
            seen = np.union1d(seen, split.pool.content_hashes)
        scorings = [
            plan_scoring(
                self.sources, evaluation, options, recipe, settings, bool(tuned) and not place, seen, missing
            )
            for place, evaluation in enumerate(arm.evaluations)
        ]
        if not missing:
            check_told_apart(self.sources, scorings, options)
        decisive = {key: value for key, value in resolved.items() if _decides(key, options)}
        cell_identity = {
            "settings": decisive | identity(options, _NOT_IDENTITY) | {"holds_out": holds_out},
            "data": {"images": split and split.pool.fingerprint(), **versions},
            "code": code_identity(resolved, options),
        }
        cell_identity |= {"plugins": plugins} if (plugins := plugin_versions(decisive)) else {}
        job = self._job(cell_identity, options, resolved, points, scorings, holds_out)
        if options.encoder:
            return Plan(job, f"frozen {options.encoder}", 0, 0, 0.0, tuple(missing))
        if not images and "epoch" in budget:
            return Plan(job, recipe.method, missing=tuple(missing))
        steps = recipe.timeline(count).steps + sum(
            branch.timeline.steps - branch.fork_step for branch in branches
        )
        return Plan(
            job,
            recipe.method,
            images or None,
            steps,
            flops_each * steps * recipe.optim.batch_size,
            tuple(missing),
        )

    def _resolved(self, recipe: Recipe, options: CellOptions, settings: dict[str, Any]) -> dict[str, Any]:
        """Every setting, except those that are left to the machine that runs the cell."""
        whole = identity(recipe)
        if options.selection == "balanced":
            whole["curation"] = identity(training.curation_of(options, settings, self.sources))
        resolved = {key: value for key, value in flatten(whole).items() if value is not None}
        resolved = {key: value for key, value in resolved.items() if key not in _BY_THE_MACHINE}
        return resolved | {key: settings[key] for key in _BY_THE_MACHINE if key in settings}

    def _frozen_versions(self, options: CellOptions, recipe: Recipe) -> dict[str, str]:
        names = {
            "encoder": options.encoder,
            "curate_by": options.curate_by if options.selection == "balanced" else "",
            "diversity": "" if options.encoder else recipe.probe.diversity,
        }
        return {
            role: encoder_version(self.sources.file_or_name(name))
            for role, name in names.items()
            if name not in ("", "default")
        }

    def _comparison(self, options: CellOptions, settings: dict[str, Any]) -> Plan:
        build_config(CompareSettings if options.task == "compare" else SensitivitySettings, settings)
        chosen_probes(options.probes)
        missing, data, corrections = list[str](), dict[str, Any](), dict[str, str]()
        for name in filter(None, (options.data, options.edited)):
            with noting_missing(missing):
                images = load_images(self.sources.path(name))
                data[f"images {len(data)}"] = images.fingerprint()
                if name == options.data and splits_0_1.in_force() and _was_misjudged(images):
                    corrections["copies"] = "kept apart"
        for name in () if missing else options.encoders:
            try:
                data[name] = encoder_version(self.sources.file_or_name(name))
            except FewsightError as error:
                missing.append(str(error))
        cell_identity = {
            "settings": settings | identity(options, _NOT_IDENTITY),
            "data": data | corrections,
            "code": "",
        }
        scorings = [Scoring(key=options.task, evaluation=Evaluation(), validates=False)]
        return Plan(
            self._job(cell_identity, options, settings, [END], scorings, False),
            options.task,
            missing=tuple(missing),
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
        home, data_root = (folder and str(folder) for folder in (self.sources.home, self.sources.data_root))
        return Job(
            identity=cell_identity,
            options=options,
            settings=settings,
            home=home,
            data_root=data_root,
            data_seed=0,
            model_seed=0,
            holds_out=holds_out,
            points=points,
            scorings=scorings,
        )


def _was_misjudged(images: ImageDataset) -> bool:
    """Return whether release 0.1.0 cross-validated these images with copies on both sides, or at odds."""
    return not splits_0_1.is_sound_for(images) or bool(len(contradicted_digests([images])))


def _decides(key: str, options: CellOptions) -> bool:
    """Whether a setting bears on the encoder. Probes are part of a scoring's own key."""
    if options.encoder:
        return options.encoder == "random" and (key.startswith("backbone.") or key == "whiten")
    return key == "probe.diversity" or not key.startswith(("speed.", "probe."))
