"""A cell's recipe: defaults that no axis moves, and a budget that may be given in FLOPs."""

import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fewsight.core.budget import Budget
from fewsight.core.config import flatten
from fewsight.core.errors import FewsightError
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.evaluation.splitting import Split
from fewsight.methods.registry import method_names, parse_method
from fewsight.nn.build import build_backbone
from fewsight.training.defaults import DataFacts
from fewsight.training.recipe import Recipe, UserSettings
from fewsight.training.resolving import resolve
from fewsight.workflows.study import training as cell_training
from fewsight.workflows.study.grid import Arm
from fewsight.workflows.study.sources import StudyData
from fewsight.workflows.study.spec import CellOptions, Experiment

FLOPS_BUDGET = re.compile(r"([\d.]+(?:e\+?\d+)?)\s*([kmgtpez]?)flops?")
NOMINAL_BUDGET, _NOMINAL_IMAGES = "1000steps", 100_000
_SIZES = ("kind", "size", "stages", "patch", "width", "depth", "heads")


@dataclass
class Sizer:
    sources: StudyData
    device: torch.device
    arms: list[Arm]
    _facts: dict[tuple[str, str], DataFacts] = field(default_factory=dict)

    def facts_of(self, options: CellOptions, split: Split[ImageDataset] | None, expected: int) -> DataFacts:
        if split is None:
            return DataFacts(expected or options.subset or _NOMINAL_IMAGES, 224, 3, is_framed=True)
        if (options.data, options.test) not in self._facts:
            self._facts[options.data, options.test] = DataFacts.of(split.pool, PixelScaling.fit(split.pool))
        return self._facts[options.data, options.test]

    def sized(
        self,
        arm: Arm,
        options: CellOptions,
        request: UserSettings,
        split: Split[ImageDataset] | None,
        facts: DataFacts,
    ) -> tuple[UserSettings, dict[str, Any]]:
        """With the defaults for the whole data at the study's first budget, so that no axis moves them."""
        first = str(self.arms[0].settings.get("budget", NOMINAL_BUDGET))
        with suppress(FewsightError):
            request = replace(request, budget=Budget.parse(NOMINAL_BUDGET))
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
        resolved = resolve(request, facts, self.device).model_dump(exclude_none=True)
        return UserSettings.read(overrides=resolved), versions

    def _shared_backbone(
        self, experiment: Experiment, request: UserSettings, facts: DataFacts
    ) -> dict[str, Any]:
        """The same for every method, so that all arms start from the same weights."""
        given = {key: value for key, value in request.settings.items() if key.startswith("backbone.")}
        methods = {
            str(arm.settings.get("method", "dino")) for arm in self.arms if arm.experiment is experiment
        }
        needs_vit = any(name in method_names() and parse_method(name)[0].needs_vit for name in methods)
        if needs_vit and "backbone.stages" not in given:
            given = {"backbone.kind": "vit"} | given
        backbone = resolve(UserSettings("dino", request.budget, True, given), facts, self.device).backbone
        used = {"vit": set(_SIZES) - {"stages"}, "conv": set(_SIZES[:3])}.get(backbone.kind, set(_SIZES[:2]))
        return flatten({"backbone": backbone.model_dump(include=used)})

    def with_budget(self, sized: UserSettings, budget: str, facts: DataFacts) -> tuple[Recipe, float]:
        """Also the FLOPs for each image of a step."""
        in_flops = FLOPS_BUDGET.fullmatch(budget)
        recipe = resolve(
            replace(sized, budget=Budget.parse(NOMINAL_BUDGET if in_flops else budget)), facts, self.device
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
