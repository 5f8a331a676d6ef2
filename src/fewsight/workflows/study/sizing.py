"""Resolves a cell's recipe, with defaults that no axis moves and a budget that may be given in FLOPs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fewsight.core.budget import Budget
from fewsight.core.config import flatten
from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.evaluation.splitting import Split
from fewsight.methods.registry import DEFAULT_METHOD
from fewsight.training.defaults import DataFacts
from fewsight.training.recipe import Recipe, UserSettings
from fewsight.training.resolving import resolve
from fewsight.workflows.study.grid import Arm, needs_vit
from fewsight.workflows.study.sources import StudyData
from fewsight.workflows.study.spec import CellOptions, Experiment
from fewsight.workflows.study.training import training_on

FLOPS_BUDGET = re.compile(r"([\d.]+(?:e\+?\d+)?)\s*([kmgtpez]?)flops?")
NOMINAL_BUDGET = "1000steps"
"""Stands in where a recipe has to be resolved and the budget is not yet a count."""
_NOMINAL_IMAGES = 100_000
_NOMINAL_CLASSES = 10
_SHAPE_KEYS = {
    "vit": ("patch", "width", "depth", "heads"),
    "conv": ("stages",),
    "patchnet": ("stages", "stride", "readout"),
}
"""The keys that give each kind of backbone its shape, beside ``kind`` and ``size``."""


@dataclass
class Sizer:
    """Resolves the recipes of a study's arms."""

    sources: StudyData
    device: torch.device
    arms: list[Arm]
    earlier: Mapping[str, Any]
    """The jobs that the study's folder already knows, by the names of their cells."""
    _facts: dict[tuple[str, str], DataFacts] = field(default_factory=dict)

    def facts_of(self, options: CellOptions, split: Split[ImageDataset] | None, expected: int) -> DataFacts:
        """Describe a cell's whole data. Missing data are taken to be ``expected`` photographs."""
        if split is None:
            return DataFacts(expected or options.subset or _NOMINAL_IMAGES, 224, 3, is_framed=True)
        key = (options.data, options.test)
        if key not in self._facts:
            self._facts[key] = DataFacts.of(split.pool, PixelScaling.fit(split.pool))
        return self._facts[key]

    def with_defaults(
        self,
        arm: Arm,
        options: CellOptions,
        settings: UserSettings,
        split: Split[ImageDataset] | None,
        facts: DataFacts,
    ) -> tuple[UserSettings, dict[str, str]]:
        """Return the settings with every default filled in, and the fingerprints of any init and teacher.

        The defaults are those for the whole data and the study's first budget, so that no axis moves them.
        """
        settings = replace(settings, budget=self._first_budget())
        if settings.auto and not options.init:
            settings = settings.with_defaults(self._shared_backbone(arm.experiment, settings, facts))
        fingerprints = {}
        if split is not None and (options.init or options.teacher):
            # A login node may lack the GPU that the jobs will have.
            lacks_gpu = self.device.type == "cuda" and not torch.cuda.is_available()
            here = torch.device("cpu") if lacks_gpu else self.device
            training = training_on(split.pool, split, options, settings, self.sources, here)
            settings = training.user_settings
            facts = training.facts
            for role, encoder in (("init", training.init), ("teacher", training.teacher)):
                if encoder is not None:
                    fingerprints[role] = encoder.fingerprint()
        return UserSettings.of(resolve(settings, facts, self.device)), fingerprints

    def _first_budget(self) -> Budget:
        """Return the budget of the study's first arm, if that is a count of steps, epochs or images."""
        nominal = Budget.parse(NOMINAL_BUDGET)
        try:
            first = Budget.parse(str(self.arms[0].settings.get("budget", NOMINAL_BUDGET)))
        except FewsightError:
            return nominal
        return nominal if first.is_time else first

    def _shared_backbone(
        self, experiment: Experiment, settings: UserSettings, facts: DataFacts
    ) -> dict[str, Any]:
        """Return one backbone for all methods of an experiment, so that they start from the same weights."""
        given = {key: value for key, value in settings.settings.items() if key.startswith("backbone.")}
        is_open = not {"backbone.stages", "backbone.kind"} & given.keys()
        if is_open and (needs_vit(settings.method) or self._shares_a_vit(experiment)):
            given = {"backbone.kind": "vit"} | given
        usual = UserSettings(DEFAULT_METHOD, settings.budget, auto=True, settings=given)
        backbone = resolve(usual, facts, self.device).backbone
        keys = {"kind", "size", *_SHAPE_KEYS.get(backbone.kind, ())}
        return flatten({"backbone": backbone.model_dump(include=keys)})

    def _shares_a_vit(self, experiment: Experiment) -> bool:
        """Return whether all methods of an experiment get a ViT because one of them needs it.

        Once the others have cells, they keep their backbone, whichever methods are added or taken away.
        """
        arms = [arm for arm in self.arms if arm.experiment is experiment]
        methods = {str(arm.settings.get("method", DEFAULT_METHOD)) for arm in arms}
        cells = [
            job["settings"]
            for name, job in self.earlier.items()
            if name.startswith(f"{experiment.name}: ")
            and "backbone.kind" in job["settings"]
            and not (job["options"]["encoder"] or job["options"]["init"])
        ]
        is_needed = any(map(needs_vit, methods | {cell["method"] for cell in cells}))
        kinds = {cell["backbone.kind"] for cell in cells if not needs_vit(cell["method"])}
        if "vit" in kinds or not kinds:
            return is_needed
        if on_a_vit := sorted(filter(needs_vit, methods)):
            notify(
                f"In {experiment.name}, the earlier methods keep their backbone, which is not the ViT that "
                f"{' and '.join(on_a_vit)} must have. So their differences are partly those of the networks. "
                'To train them all on one, set backbone.kind = "vit".',
                kind="the methods of an experiment have different backbones",
            )
        return False

    def with_budget(self, settings: UserSettings, budget: str, facts: DataFacts) -> tuple[Recipe, float]:
        """Return the recipe for the cell's own budget, and the FLOPs that a step takes for each image."""
        in_flops = FLOPS_BUDGET.fullmatch(budget)
        settings = replace(settings, budget=Budget.parse(NOMINAL_BUDGET if in_flops else budget))
        recipe = resolve(settings, facts, self.device)
        image_flops = 2 * recipe.meta_method(facts.bands, _NOMINAL_CLASSES).macs()
        if not in_flops:
            return recipe, image_flops
        number, prefix = in_flops.groups()
        try:
            flops = float(number) * 1000 ** ("kmgtpez".index(prefix) + 1 if prefix else 0)
        except ValueError:
            raise FewsightError(
                f"The budget '{budget}' is not a number of FLOPs. Write it like 2e15flops."
            ) from None
        steps = round(flops / image_flops / recipe.optim.batch_size)
        if not steps:
            raise FewsightError(
                f"{budget} does not buy one step, which takes "
                f"{image_flops * recipe.optim.batch_size:.2g} FLOPs."
            )
        return recipe.model_copy(update={"budget": f"{steps}steps"}), image_flops
