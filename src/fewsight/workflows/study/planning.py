"""Turns an arm into a job that is known to work, with its cost, or into the reason why it cannot.

A job's identity holds everything that decides its encoder, and a scoring's key everything else that decides
its scores. Both must stay as release 0.1.0 computed them wherever the result is the same.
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
from fewsight.evaluation.splitting import Split
from fewsight.methods.registry import DEFAULT_METHOD, foreign_tables, method_names, parse_method
from fewsight.training.branching import branches_of
from fewsight.training.recipe import (
    Recipe,
    UserSettings,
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
# Options that a job's resolved settings, its data's fingerprint or _with_fits stand for.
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
    "fit",
    "curation_fit",
}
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


class ArmPlan(NamedTuple):
    """The job of one arm, for any seed, and what it costs."""

    job: Job
    method: str
    images: int | None = None
    steps: int | None = None
    flops: float | None = None
    missing: tuple[str, ...] = ()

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

    def __post_init__(self) -> None:
        self._sizer = Sizer(self.sources, self.device, self.arms)

    def plan(self, arm: Arm, tuned: dict[str, Any]) -> ArmPlan:
        """Plan an arm with one choice of its tuned settings. Missing data are listed, and raise no error."""
        options, settings = _options_and_settings(arm, tuned, self.arms, self.sources)
        options, fits = _with_fits(options, settings)
        if options.task != "pretrain":
            return self._comparison(options, settings, fits)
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
        user_settings, versions = self._sizer.with_defaults(arm, options, user_settings, split, facts)
        recipe, image_flops = self._sizer.with_budget(user_settings, budget, replace(facts, images=count))
        branches = [] if options.encoder else branches_of(recipe, count, options.branches)
        checkpoints = {} if options.encoder else training.checkpoint_steps(options, recipe, count)
        points = [*checkpoints, *map(training.branch_point, branches), END]

        resolved = self._resolved(recipe, options, settings)
        if split is not None:
            versions |= self._frozen_versions(options, recipe)
        seen = self._seen_hashes(options, split)
        scorings = []
        for place, evaluation in enumerate(arm.evaluations):
            validates = bool(tuned) and place == 0
            scorings.append(
                _plan_scoring(self.sources, evaluation, options, recipe, settings, validates, seen, missing)
            )
        if not missing:
            _check_told_apart(self.sources, scorings, options)

        decisive = {key: value for key, value in resolved.items() if _decides(key, options)}
        cell_identity: dict[str, Any] = {
            "settings": decisive | identity(options, _NOT_IDENTITY) | fits | {"holds_out": holds_out},
            "data": {"images": split and split.pool.fingerprint(), **versions},
            "code": _code_identity(resolved, options),
        }
        if plugins := plugin_versions(decisive):
            cell_identity["plugins"] = plugins
        job = self._job(cell_identity, options, resolved, points, scorings, holds_out)

        if options.encoder:
            return ArmPlan(
                job, f"frozen {options.encoder}", images=0, steps=0, flops=0.0, missing=tuple(missing)
            )
        if not images and "epoch" in budget:
            return ArmPlan(job, recipe.method, missing=tuple(missing))
        steps = recipe.timeline(count).steps
        steps += sum(branch.timeline.steps - branch.timeline.stable_steps for branch in branches)
        flops = image_flops * steps * recipe.optim.batch_size
        return ArmPlan(job, recipe.method, images or None, steps, flops, tuple(missing))

    def _seen_hashes(self, options: CellOptions, split: Split[ImageDataset] | None) -> np.ndarray:
        """Return the content hashes of the images that the cell's encoder will have learned from."""
        seen = seen_by(map(self.sources.file_or_name, (options.init, options.teacher, options.encoder)))
        if split is None or options.encoder:
            return seen
        return np.union1d(seen, split.pool.content_hashes)

    def _resolved(self, recipe: Recipe, options: CellOptions, settings: dict[str, Any]) -> dict[str, Any]:
        """Return every setting, except those that are left to the machine that runs the cell."""
        whole = identity(recipe)
        if options.selection == "balanced":
            whole["curation"] = identity(training.curation_of(options, settings, self.sources))
        resolved = {key: value for key, value in flatten(whole).items() if value is not None}
        resolved = {key: value for key, value in resolved.items() if key not in _BY_THE_MACHINE}
        return resolved | {key: settings[key] for key in _BY_THE_MACHINE if key in settings}

    def _frozen_versions(self, options: CellOptions, recipe: Recipe) -> dict[str, str]:
        """Return the version of each frozen encoder that the cell reads, by its role."""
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

    def _comparison(self, options: CellOptions, settings: dict[str, Any], fits: dict[str, str]) -> ArmPlan:
        """Plan a cell whose task is ``compare`` or ``sensitivity``."""
        build_config(CompareSettings if options.task == "compare" else SensitivitySettings, settings)
        chosen_probes(options.probes)
        missing: list[str] = []
        data: dict[str, Any] = {}
        corrections = {}
        for name in filter(None, (options.data, options.edited)):
            with noting_missing(missing):
                images = load_images(self.sources.path(name), encoding=self.sources.encoding)
                data[f"images {len(data)}"] = images.fingerprint()
                if name == options.data and splits_0_1.in_force() and _was_misjudged(images):
                    corrections["copies"] = "kept apart"
        encoders = () if missing else options.encoders
        for name in encoders:
            try:
                data[name] = encoder_version(self.sources.file_or_name(name))
            except FewsightError as error:
                missing.append(str(error))
        cell_identity = {
            "settings": settings | identity(options, _NOT_IDENTITY) | fits,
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
        sources = self.sources
        return Job(
            identity=cell_identity,
            options=options,
            settings=settings,
            home=str(sources.home) if sources.home else None,
            data_root=str(sources.data_root) if sources.data_root else None,
            encoding=sources.encoding,
            data_seed=0,
            model_seed=0,
            holds_out=holds_out,
            points=points,
            scorings=scorings,
        )


def _with_fits(options: CellOptions, settings: Mapping[str, Any]) -> tuple[CellOptions, dict[str, str]]:
    """Fill in ``fit`` and ``curation_fit``, and return too those of them that count in the cell's identity.

    Release 0.1.0 cropped for a frozen model that a study named, and stretched for everything else. Its
    studies keep those defaults. A fit counts only where it departs from them, so its cells are still found.
    """
    is_frozen = options.task != "pretrain" or options.encoder not in ("", "random")
    curating = {
        settings.get("probe.diversity", ""),
        options.curate_by if options.selection == "balanced" else "",
    }
    former = {
        "fit": "crop" if is_frozen else "stretch",
        "curation_fit": "crop" if curating - {"", "default"} else "stretch",
    }
    fits = {}
    for key, former_fit in former.items():
        fits[key] = getattr(options, key) or (former_fit if splits_0_1.in_force() else "stretch")
    if not any(curating):
        fits["curation_fit"] = "stretch"
    return options.model_copy(update=fits), {key: fit for key, fit in fits.items() if fit != former[key]}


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


def _was_misjudged(images: ImageDataset) -> bool:
    """Return whether release 0.1.0 cross-validated these images with copies on both sides, or at odds."""
    return not splits_0_1.is_sound_for(images) or bool(len(contradicted_digests([images])))


def _decides(key: str, options: CellOptions) -> bool:
    """Return whether a setting bears on the encoder. Probes are part of a scoring's own key."""
    if options.encoder:
        return options.encoder == "random" and (key.startswith("backbone.") or key == "whiten")
    return key == "probe.diversity" or not key.startswith(("speed.", "probe."))


def _options_and_settings(
    arm: Arm, tuned: dict[str, Any], arms: list[Arm], sources: StudyData
) -> tuple[CellOptions, dict[str, Any]]:
    """Part an arm's settings into the cell's own options and the keys of its recipe."""
    given = arm.settings | tuned
    own_options = {key: value for key, value in given.items() if key in CellOptions.model_fields}
    options = checked(CellOptions, own_options, "The cell")
    settings = {key: value for key, value in given.items() if key not in own_options}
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

    has_several_methods = (
        arm.baseline
        or any("method" in other.own for other in arms if other.experiment is arm.experiment)
        or len({other.settings.get("method") for other in arms}) > 1
    )
    if has_several_methods:
        # The study's shared settings may then hold a table for each of them.
        foreign = foreign_tables(str(settings.get("method", DEFAULT_METHOD)))
        for key in settings.keys() - arm.own.keys() - tuned.keys():
            if key.partition(".")[0] in foreign:
                del settings[key]
    return options, settings


def _check_names(settings: dict[str, Any]) -> None:
    """Refuse a key that no method's recipe has."""
    if KEY in settings:
        raise FewsightError(f"{KEY} are loaded for the whole study. Move the key to the top of the file.")
    parse_method(str(settings.get("method", DEFAULT_METHOD)))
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
    """Plan one evaluation of a cell whose encoder will have learned from the hashes ``seen``."""
    suite = None
    data = []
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


def _code_identity(settings: Mapping[str, Any], options: CellOptions) -> str:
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
