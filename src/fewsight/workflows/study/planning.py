"""From an arm to a job that is known to work, with its cost; or to the reason why it cannot.

The settings of an arm, parted into the cell's own options and the keys of its recipe.

From an ``[[evaluate]]`` table to a scoring that is known to work.

What stands for our code in a cell's identity: explicit versions, and the digests of release 0.1.0.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from fewsight.core.budget import Budget
from fewsight.core.config import build_config, flatten, identity, setting_names
from fewsight.core.errors import FewsightError, unknown_name
from fewsight.core.plugins import KEY
from fewsight.data import splits_0_1
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.loading import load_images
from fewsight.encoders.loading import encoder_version
from fewsight.evaluation.label_faults import contradicted_digests
from fewsight.evaluation.scoring import checked_fractions, checked_protocols
from fewsight.evaluation.seen_images import seen_by
from fewsight.evaluation.settings import ProbeConfig
from fewsight.methods.registry import METHODS, method_names, parse_method
from fewsight.training.branching import branches_of
from fewsight.training.recipe import (
    Recipe,
    plugin_versions,
    raised_versions,
    recipe_type,
    recipe_with_plugins,
)
from fewsight.workflows.compare.settings import CompareSettings, chosen_probes
from fewsight.workflows.sensitivity.api import SensitivitySettings
from fewsight.workflows.study import training
from fewsight.workflows.study.cells import END, Job, Scoring, digest
from fewsight.workflows.study.grid import Arm
from fewsight.workflows.study.sizing import FLOPS_BUDGET, NOMINAL_BUDGET, Sizer
from fewsight.workflows.study.sources import StudyData, named_task, noting_missing
from fewsight.workflows.study.spec import CellOptions, Evaluation, Experiment, checked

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


class ArmPlan(NamedTuple):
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
    sources: StudyData
    device: torch.device
    arms: list[Arm]

    def __post_init__(self) -> None:
        self._sizer = Sizer(self.sources, self.device, self.arms)

    def plan(self, arm: Arm, tuned: dict[str, Any]) -> ArmPlan:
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
            return ArmPlan(job, f"frozen {options.encoder}", 0, 0, 0.0, tuple(missing))
        if not images and "epoch" in budget:
            return ArmPlan(job, recipe.method, missing=tuple(missing))
        steps = recipe.timeline(count).steps + sum(
            branch.timeline.steps - branch.fork_step for branch in branches
        )
        return ArmPlan(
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

    def _comparison(self, options: CellOptions, settings: dict[str, Any]) -> ArmPlan:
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
        return ArmPlan(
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


def options_and_settings(
    arm: Arm, tuned: dict[str, Any], arms: list[Arm], sources: StudyData
) -> tuple[CellOptions, dict[str, Any]]:
    given = arm.settings | tuned
    options = checked(
        CellOptions,
        {key: value for key, value in given.items() if key in CellOptions.model_fields},
        "The cell",
    )
    settings = {key: value for key, value in given.items() if key not in CellOptions.model_fields}
    recipe = recipe_with_plugins(sources.file_or_name(options.recipe)) if options.recipe else {}
    if options.task == "pretrain":
        _check_names(settings)
    if not options.data:
        raise FewsightError('It has no data. Name some, like data = "images".')
    if options.task != "pretrain":
        return options, settings
    if "budget" in settings:
        recipe.pop("optim.replanned", None)
    settings = recipe | settings
    # The study's shared settings may hold a table for each of its methods.
    foreign = {*METHODS, "sgc"} - set(str(settings.get("method", "dino")).split("+"))
    is_mixed = arm.baseline or any(
        "method" in other.own for other in arms if other.experiment is arm.experiment
    )
    is_mixed = is_mixed or len({other.settings.get("method") for other in arms}) > 1
    return options, {
        key: value
        for key, value in settings.items()
        if key in arm.own or key in tuned or key.partition(".")[0] not in foreign or not is_mixed
    }


def _check_names(settings: dict[str, Any]) -> None:
    if KEY in settings:
        raise FewsightError(f"{KEY} are loaded for the whole study. Move the key to the top of the file.")
    parse_method(str(settings.get("method", "dino")))
    known = {key for method in method_names() for key in setting_names(recipe_type(method))}
    for key in settings:
        if key not in known and not key.startswith("curation."):
            same_leaf = sorted(name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2])
            if same_leaf:
                raise FewsightError(
                    f"Unknown setting or axis '{key}'. Did you mean {' or '.join(map(repr, same_leaf))}?"
                )
            raise unknown_name(
                "setting or axis", key, sorted({*known, *CellOptions.model_fields, *Experiment.model_fields})
            )


def plan_scoring(
    sources: StudyData,
    evaluation: Evaluation,
    options: CellOptions,
    recipe: Recipe,
    settings: dict[str, Any],
    validates: bool,
    seen: np.ndarray,
    missing: list[str],
) -> Scoring:
    """Plan one evaluation of a cell whose encoder will have been trained on the ``seen`` digests."""
    suite, data = None, []
    with noting_missing(missing):
        suite = sources.suite(evaluation)
        for split in sources.scored_splits(evaluation, options):
            if not len(split.test):
                raise FewsightError(
                    f"{split.pool.name} has too few labels to score on. Name labelled data in [[evaluate]]."
                )
            data += [
                split.test.name,
                *(part.fingerprint() for part in (split.train, split.validation, split.test)),
            ]
            is_unseen = split.is_unseen(seen)
            if not is_unseen.any():
                raise FewsightError(
                    f"The encoder is trained on every image of {split.test.name}, or on its copies or group "
                    "mates, so any score would be a leak. Name other images in [[evaluate]]."
                )
            # Release 0.1.0 scored these images too, so its scores must not be taken for this one's.
            if splits_0_1.in_force() and not is_unseen.all():
                data.append("unseen images only")
    protocols = evaluation.protocol or [suite[0].protocol if suite else recipe.method_type.judged_by]
    checked_protocols([name for name in protocols if name != "head"])
    if "head" in protocols and (
        options.encoder or evaluation.data or suite or not recipe.method_type.needs_labels
    ):
        raise FewsightError("The protocol head scores a supervised cell on its own data. Use knn or linear.")
    layers = [
        {**suite[0].settings} if suite else {},
        {key: value for key, value in settings.items() if key.startswith("probe.")},
    ]
    probe = build_config(
        ProbeConfig,
        *({key.removeprefix("probe."): value for key, value in layer.items()} for layer in layers),
        evaluation.probe,
    )
    whole = {
        "protocol": tuple(protocols),
        "probe": probe.model_dump(mode="json", exclude_defaults=True, exclude={"diversity"}),
    }
    evaluation = evaluation.model_copy(
        update=whole | {"label_fractions": tuple(checked_fractions(evaluation.label_fractions))}
    )
    key = digest([identity(evaluation, {"data", "test", "suite"}), data, validates])
    return Scoring(key=key, evaluation=evaluation, validates=validates)


def check_told_apart(sources: StudyData, scorings: list[Scoring], options: CellOptions) -> None:
    """Scores that the table cannot tell apart would be averaged as if they were seeds."""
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


_NO_BUILT_IN_BASE = ""
# Release 0.1.0 named a cell by a digest of its method's source, which was the same under Python 3.11 to
# 3.13. The digests are now only fixed names, kept so that its cells are still found. A new method needs none.
_DIGESTS_OF_0_1 = {
    "aim": "1615ad9c4526911c",
    "barlow": "acc6039045958e6d",
    "barlow+sgc": "4397b95d92f55361",
    "beit": "ceb7c5a2f2d1d744",
    "byol": "bf49f5b891566de2",
    "byol+sgc": "e227f35d41bd7e66",
    "dino": "191de43f8958e66d",
    "dino+sgc": "8137a486e52ed9ac",
    "distil": "b51b17fd4dad5476",
    "ibot": "4ee00e92cc39dcc5",
    "ibot+sgc": "b560d6c47ae19b58",
    "mae": "61f165fb332502f5",
    "simclr": "e0c93f0b7971bb18",
    "simclr+sgc": "a02615885b1ce7ce",
    "supervised": "fb9b1147103762ca",
    "xtra": "cbfe0cbe9bdf6e97",
    # A plugin had the digest of the class that it derives from.
    _NO_BUILT_IN_BASE: "798fc4a83895b1ae",
    "joint_embedding": "8f2c67d7fee07d94",
    "joint_embedding+sgc": "22e687b4d226a2da",
}


def code_identity(settings: Mapping[str, Any], options: CellOptions) -> str:
    """Return a text that changes when a built-in part that the cell uses has its version raised."""
    versions = raised_versions(settings)
    if options.encoder:
        # Nothing is trained, so only the backbone of the untrained baseline can matter.
        is_untrained = options.encoder == "random"
        versions = {part: n for part, n in versions.items() if is_untrained and part.startswith("backbone")}
    code = "" if options.encoder else _digest_of_0_1(settings["method"])
    return code + "".join(f", {part} {version}" for part, version in sorted(versions.items()))


def _digest_of_0_1(method: str) -> str:
    kind, with_sgc = parse_method(method)
    nearest_built_in = next(iter(kind.built_in_versions()), _NO_BUILT_IN_BASE)
    return _DIGESTS_OF_0_1.get(nearest_built_in + ("+sgc" if with_sgc else ""), "")
