"""From an arm to a job that is known to work, with its cost; or to the reason why it cannot."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from fewsight.core.budget import Budget
from fewsight.core.config import build_config, flatten, setting_names
from fewsight.core.errors import FewsightError, unknown_name
from fewsight.core.plugins import KEY
from fewsight.data.image_set import ImageSet
from fewsight.data.loading import load_images
from fewsight.data.scaling import PixelScaling
from fewsight.encoders.resolve import encoder_version
from fewsight.methods.registry import METHODS, method_names, parse_method
from fewsight.nn.build import build_backbone
from fewsight.probes.split_settings import ProbeConfig
from fewsight.studies.cells import END, Job, Scoring, digest
from fewsight.studies.grid import Arm
from fewsight.studies.spec import CellOptions, Evaluation, Experiment, checked
from fewsight.workflows.branching import branches_of
from fewsight.workflows.compare_settings import CompareSettings, chosen_probes
from fewsight.workflows.recipe import Recipe, Request, plugin_versions, recipe_type, recipe_with_plugins
from fewsight.workflows.resolving import resolve
from fewsight.workflows.scoring import checked_fractions, checked_protocols
from fewsight.workflows.sensitivity import SensitivitySettings
from fewsight.workflows.sizing import DataFacts
from fewsight.workflows.splitting import Split
from fewsight.workflows.studying import cell_training
from fewsight.workflows.studying.code_version import code_version
from fewsight.workflows.studying.sources import MissingData, Sources, named_task

_FLOPS = re.compile(r"([\d.]+(?:e\+?\d+)?)\s*([kmgtpez]?)flops?")
_NOMINAL_BUDGET, _NOMINAL_IMAGES = "1000steps", 100_000
_SIZES = ("kind", "size", "stages", "patch", "width", "depth", "heads")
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
        identity = self.job.identity | {"settings": self.job.identity["settings"] | seeds}
        return self.job.model_copy(update=seeds | {"identity": identity})


@dataclass
class Planner:
    sources: Sources
    device: torch.device
    arms: list[Arm]
    _facts: dict[tuple[str, str], DataFacts] = field(default_factory=dict)

    def plan(self, arm: Arm, tuned: dict[str, Any]) -> Plan:
        options, settings = self._options_and_settings(arm, tuned)
        missing: list[str] = []
        if options.task != "pretrain":
            return self._comparison(options, settings)
        split = None
        with _noting(missing):
            split = self.sources.split(options.data, options.test)
        budget = str(settings.pop("budget", _NOMINAL_BUDGET if options.encoder else "")).strip().lower()
        if not budget or (not _FLOPS.fullmatch(budget) and Budget.parse(budget).is_time):
            raise FewsightError(
                "A cell needs a budget that is the same on any machine, like 200epochs, 5000steps, "
                "10Mimages or 2e15flops."
            )
        request = cell_training.request_of(settings)
        if (request.method == "distil") != bool(options.teacher) and not options.encoder:
            raise FewsightError("The method distil and a teacher go together. Give both, or neither.")
        uses_labels = parse_method(request.method)[0].needs_labels
        if tuned and settings.get("distil.label_weight"):
            raise FewsightError(
                "Nothing can be tuned beside distil.label_weight, which trains on the validation labels too."
            )
        holds_out, task = bool(tuned) and uses_labels, named_task(options.data)
        pool = split and cell_training.usable_pool(split, request, holds_out)
        whole = len(pool) if pool else options.images or (task and task.train) or 0
        images = (
            len(cell_training.baseline_rows(pool, options, request, 0)) if pool else options.subset or whole
        )
        images = images if pool else round(images * getattr(request.method_config(), "label_fraction", 1))
        facts = self._facts_of(options, split, whole)
        sized, versions = self._sized(arm, options, request, split, facts)
        recipe, flops_each = self._with_budget(sized, budget, replace(facts, images=images or facts.images))
        count = images or facts.images
        branches = [] if options.encoder else branches_of(recipe, count, options.branches)
        points = [] if options.encoder else [*cell_training.checkpoint_steps(options, recipe, count)]
        points += [*(cell_training.branch_point(branch.budget) for branch in branches), END]
        resolved = self._resolved(recipe, options, settings)
        versions |= self._frozen_versions(options, recipe) if split else {}
        scorings = [
            self._scoring(evaluation, options, recipe, settings, bool(tuned) and not place, missing)
            for place, evaluation in enumerate(arm.evaluations)
        ]
        if not missing:
            self._check_told_apart(scorings, options)
        decisive = {key: value for key, value in resolved.items() if _decides(key, options)}
        identity = {
            "settings": decisive
            | options.model_dump(mode="json", exclude=_NOT_IDENTITY)
            | {"holds_out": holds_out},
            "data": {"images": split and split.pool.fingerprint(), **versions},
            "code": "" if options.encoder else code_version(recipe.method),
        }
        identity |= {"plugins": plugins} if (plugins := plugin_versions(decisive)) else {}
        job = self._job(identity, options, resolved, points, scorings, holds_out)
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
        whole = recipe.model_dump(mode="json")
        if options.selection == "balanced":
            whole["curation"] = cell_training.curation_of(options, settings, self.sources).model_dump(
                mode="json"
            )
        resolved = {key: value for key, value in flatten(whole).items() if value is not None}
        resolved = {key: value for key, value in resolved.items() if key not in _BY_THE_MACHINE}
        return resolved | {key: settings[key] for key in _BY_THE_MACHINE if key in settings}

    def _frozen_versions(self, options: CellOptions, recipe: Recipe) -> dict[str, str]:
        names = {
            "encoder": options.encoder,
            "curate_by": options.curate_by * (options.selection == "balanced"),
            "diversity": recipe.probe.diversity * (not options.encoder),
        }
        return {
            role: encoder_version(self.sources.file_or_name(name))
            for role, name in names.items()
            if name not in ("", "default")
        }

    def _check_told_apart(self, scorings: list[Scoring], options: CellOptions) -> None:
        """Scores that the table cannot tell apart would be averaged as if they were seeds."""
        counts = Counter(
            (split.test.name, protocol, fraction)
            for each in (scoring.evaluation for scoring in scorings)
            for split in self.sources.scored_splits(each, options)
            for protocol in each.protocol
            for fraction in each.label_fractions
        )
        for name, protocol, _ in (key for key, count in counts.items() if count > 1):
            raise FewsightError(
                f"Two [[evaluate]] tables score a set named {name} by {protocol}. Drop one, rename a folder, "
                "or make their difference an axis."
            )

    def _options_and_settings(self, arm: Arm, tuned: dict[str, Any]) -> tuple[CellOptions, dict[str, Any]]:
        given = arm.settings | tuned
        options = checked(
            CellOptions,
            {key: value for key, value in given.items() if key in CellOptions.model_fields},
            "The cell",
        )
        settings = {key: value for key, value in given.items() if key not in CellOptions.model_fields}
        recipe = recipe_with_plugins(self.sources.file_or_name(options.recipe)) if options.recipe else {}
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
            "method" in other.own for other in self.arms if other.experiment is arm.experiment
        )
        is_mixed = is_mixed or len({other.settings.get("method") for other in self.arms}) > 1
        return options, {
            key: value
            for key, value in settings.items()
            if key in arm.own or key in tuned or key.partition(".")[0] not in foreign or not is_mixed
        }

    def _facts_of(self, options: CellOptions, split: Split[ImageSet] | None, expected: int) -> DataFacts:
        if split is None:
            return DataFacts(expected or options.subset or _NOMINAL_IMAGES, 224, 3, is_framed=True)
        if (options.data, options.test) not in self._facts:
            self._facts[options.data, options.test] = DataFacts.of(split.pool, PixelScaling.fit(split.pool))
        return self._facts[options.data, options.test]

    def _sized(
        self,
        arm: Arm,
        options: CellOptions,
        request: Request,
        split: Split[ImageSet] | None,
        facts: DataFacts,
    ) -> tuple[Request, dict[str, Any]]:
        """With the defaults for the whole data at the study's first budget, so that no axis moves them."""
        first = str(self.arms[0].settings.get("budget", _NOMINAL_BUDGET))
        with suppress(FewsightError):
            request = replace(request, budget=Budget.parse(_NOMINAL_BUDGET))
            request = request if Budget.parse(first).is_time else replace(request, budget=Budget.parse(first))
        versions = {}
        if request.auto and not options.init:
            request = replace(
                request, settings=self._shared_backbone(arm.experiment, request, facts) | request.settings
            )
        if split is not None and (options.init or options.teacher):
            # A login node may lack the GPU that the jobs will have.
            here = (
                torch.device("cpu")
                if self.device.type == "cuda" and not torch.cuda.is_available()
                else self.device
            )
            training = cell_training.training_on(
                split.pool, split.classes, options, request, 0, self.sources, here
            )
            request, facts = training.request, training.facts
            versions = {
                name: each.fingerprint()
                for name, each in (("init", training.init), ("teacher", training.teacher))
                if each
            }
        return Request.read(
            overrides=resolve(request, facts, self.device).model_dump(exclude_none=True)
        ), versions

    def _shared_backbone(self, experiment: Experiment, request: Request, facts: DataFacts) -> dict[str, Any]:
        """The same for every method, so that all arms start from the same weights."""
        given = {key: value for key, value in request.settings.items() if key.startswith("backbone.")}
        methods = {
            str(arm.settings.get("method", "dino")) for arm in self.arms if arm.experiment is experiment
        }
        needs_vit = any(name in method_names() and parse_method(name)[0].needs_vit for name in methods)
        given = {"backbone.kind": "vit"} | given if needs_vit and "backbone.stages" not in given else given
        backbone = resolve(Request("dino", request.budget, True, given), facts, self.device).backbone
        used = {"vit": set(_SIZES) - {"stages"}, "conv": set(_SIZES[:3])}.get(backbone.kind, set(_SIZES[:2]))
        return flatten({"backbone": backbone.model_dump(include=used)})

    def _with_budget(self, sized: Request, budget: str, facts: DataFacts) -> tuple[Recipe, float]:
        """Also the FLOPs for each image of a step."""
        in_flops = _FLOPS.fullmatch(budget)
        recipe = resolve(
            replace(sized, budget=Budget.parse(_NOMINAL_BUDGET if in_flops else budget)), facts, self.device
        )
        with torch.device("meta"):
            each = 2 * recipe.build_method(build_backbone(recipe.backbone, facts.bands, 0), 10, 0).macs()
        if in_flops:
            try:
                flops = float(in_flops[1]) * 1000 ** ("kmgtpez".find(in_flops[2] or "?") + 1)
            except ValueError:
                raise FewsightError(
                    f"The budget '{budget}' is not a number of FLOPs. Write it like 2e15flops."
                ) from None
            if not (steps := round(flops / each / recipe.optim.batch_size)):
                raise FewsightError(
                    f"{budget} does not buy one step, which takes {each * recipe.optim.batch_size:.2g} FLOPs."
                )
            recipe = recipe.model_copy(update={"budget": f"{steps}steps"})
        return recipe, each

    def _scoring(
        self,
        evaluation: Evaluation,
        options: CellOptions,
        recipe: Recipe,
        settings: dict[str, Any],
        validates: bool,
        missing: list[str],
    ) -> Scoring:
        suite, data = None, []
        with _noting(missing):
            suite = self.sources.suite(evaluation)
            for split in self.sources.scored_splits(evaluation, options):
                if not len(split.test):
                    raise FewsightError(
                        f"{split.pool.name} has too few labels to score on. Name labelled data in "
                        f"[[evaluate]]."
                    )
                data += [
                    split.test.name,
                    *(part.fingerprint() for part in (split.bank, split.validation, split.test)),
                ]
        protocols = evaluation.protocol or [suite[0].protocol if suite else recipe.method_type.judged_by]
        checked_protocols([name for name in protocols if name != "head"])
        if "head" in protocols and (
            options.encoder or evaluation.data or suite or not recipe.method_type.needs_labels
        ):
            raise FewsightError(
                "The protocol head scores a supervised cell on its own data. Use knn or linear."
            )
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
        key = digest([evaluation.model_dump(exclude={"data", "test", "suite"}), data, validates])
        return Scoring(key=key, evaluation=evaluation, validates=validates)

    def _comparison(self, options: CellOptions, settings: dict[str, Any]) -> Plan:
        build_config(CompareSettings if options.task == "compare" else SensitivitySettings, settings)
        chosen_probes(options.probes)
        missing, data = list[str](), dict[str, Any]()
        for name in filter(None, (options.data, options.edited)):
            with _noting(missing):
                data[f"images {len(data)}"] = load_images(self.sources.path(name)).fingerprint()
        for name in () if missing else options.encoders:
            try:
                data[name] = encoder_version(self.sources.file_or_name(name))
            except FewsightError as error:
                missing.append(str(error))
        identity = {
            "settings": settings | options.model_dump(mode="json", exclude=_NOT_IDENTITY),
            "data": data,
            "code": "",
        }
        scorings = [Scoring(key=options.task, evaluation=Evaluation(), validates=False)]
        return Plan(
            self._job(identity, options, settings, [END], scorings, False),
            options.task,
            missing=tuple(missing),
        )

    def _job(
        self,
        identity: dict[str, Any],
        options: CellOptions,
        settings: dict[str, Any],
        points: list[str],
        scorings: list[Scoring],
        holds_out: bool,
    ) -> Job:
        home, data_root = (folder and str(folder) for folder in (self.sources.home, self.sources.data_root))
        return Job(
            identity=identity,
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


@contextmanager
def _noting(missing: list[str]) -> Iterator[None]:
    try:
        yield
    except MissingData as error:
        missing += error.lines


def _decides(key: str, options: CellOptions) -> bool:
    """Whether a setting bears on the encoder. Probes are part of a scoring's own key."""
    if options.encoder:
        return options.encoder == "random" and (key.startswith("backbone.") or key == "whiten")
    return key == "probe.diversity" or not key.startswith(("speed.", "probe."))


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
