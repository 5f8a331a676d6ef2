"""From a challenger of the policy to a training, within the user's settings and size limit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from fewsight.core.budget import Budget
from fewsight.core.errors import FewsightError
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.encoders.network import NetworkEncoder
from fewsight.methods.registry import METHODS, parse_method
from fewsight.nn.backbone import BackboneConfig
from fewsight.nn.build import parameter_count
from fewsight.training.recipe import UserSettings
from fewsight.training.setup import Training
from fewsight.training.teacher import teacher_width
from fewsight.workflows.run.policy import Challenger, Frozen, Kind

_METHODS: dict[Kind, str] = {
    "fine-tuned": "supervised",
    "adapted": "simclr",
    "distilled": "distil",
    "supervised": "supervised",
    "self-supervised": "simclr",
}
_SETTINGS: dict[Kind, dict[str, Any]] = {
    "fine-tuned": {},
    "adapted": {},
    "distilled": {"whiten": 0.5},
    "supervised": {},
    "self-supervised": {"whiten": 1.0},
}
_LABEL_WEIGHT = 0.5
_NARROWEST = 8


def names_a_method(recipe: str | Path | None, settings: Mapping[str, Any]) -> bool:
    """Whether the user said how to train, which leaves ``run`` no choice of challengers."""
    return recipe is not None or "method" in settings


def read_wishes(recipe: str | Path | None, budget: str | None, settings: Mapping[str, Any]) -> UserSettings:
    """The user's settings, as a request for the method that they name or whose table they use."""
    if "distil.label_weight" in settings:
        raise FewsightError(
            "run decides for itself which labels may be trained on. Leave distil.label_weight unset."
        )
    tables = [table for key in settings if (table := key.partition(".")[0]) in METHODS]
    method = None
    if not names_a_method(recipe, settings):
        method = tables[0] if tables else _METHODS["self-supervised"]
    return UserSettings.read(method, recipe, budget, None, settings)


@dataclass(frozen=True)
class Stable:
    """Makes the training of any challenger."""

    wishes: UserSettings
    pool: ImageDataset
    """Without the validation images."""
    labelled: ImageDataset
    classes: list[str]
    has_validation: bool
    """Only then may a candidate learn from labels, because only then can it still be judged."""
    scaling: PixelScaling
    max_parameters: float
    seed: int
    device: torch.device
    load: Callable[[Frozen], NetworkEncoder]

    def training(self, challenger: Challenger, budget: Budget, taught: int = 0) -> Training:
        kind, source = challenger
        request = self._request(kind, budget)
        needs_labels = parse_method(request.method)[0].needs_labels
        images = self.labelled.with_bands(self.pool.bands) if needs_labels else self.pool
        if source is not None and kind != "distilled":
            return Training.of(request, images, self.classes, self.seed, self.device, self.load(source))
        teacher = None if source is None else self.load(source)
        if source is not None and teacher is not None:
            settings: dict[str, Any] = {"distil.teacher_size": source.size, "distil.images": taught}
            settings |= {"distil.label_weight": _LABEL_WEIGHT, "whiten": 0.0} if self.has_validation else {}
            widths = {"distil.teacher_width": teacher_width(teacher, images, request.method_config())}
            request = replace(request, settings=request.settings | settings | self._wished("distil") | widths)
        training = Training(
            request, images, self.classes, self.scaling, self.seed, self.device, None, teacher
        )
        return self._within_limit(training.taught())

    def _request(self, kind: Kind, budget: Budget) -> UserSettings:
        method, wished = _METHODS[kind], self.wishes.method
        is_label_free = not parse_method(wished)[0].needs_labels and wished != "distil"
        if kind in ("self-supervised", "adapted") and is_label_free:
            method = wished
        settings = self._wished(method)
        if kind in ("fine-tuned", "adapted"):
            settings = {key: value for key, value in settings.items() if not key.startswith("backbone.")}
        own = _SETTINGS[kind] | {"speed.checkpoint_seconds": 30.0} if self.wishes.auto else {}
        return UserSettings(method, budget, self.wishes.auto, own | settings)

    def _wished(self, method: str) -> dict[str, Any]:
        others = {*METHODS, "sgc"} - set(method.split("+"))
        return {
            key: value for key, value in self.wishes.settings.items() if key.partition(".")[0] not in others
        }

    def _within_limit(self, training: Training) -> Training:
        """The default backbone, narrowed until it fits. One that the user set is never changed."""
        recipe, request = training.recipe(), training.request
        config, is_ours = recipe.backbone, not {"backbone.stages", "backbone.width"} & request.settings.keys()
        while (count := parameter_count(config, self.pool.bands, bool(recipe.whiten))) > self.max_parameters:
            narrower = _narrower(config) if is_ours and request.auto else config
            if narrower == config:
                raise FewsightError(
                    f"--max-params is {self.max_parameters:,.0f}, and the "
                    f"{'smallest' if is_ours and request.auto else 'chosen'} backbone has {count:,} "
                    f"parameters. Raise the limit, or set a smaller backbone."
                )
            config = narrower
        if config == recipe.backbone:
            return training
        sized = (
            {"backbone.stages": config.stages} if config.kind == "conv" else {"backbone.width": config.width}
        )
        return replace(training, request=replace(request, settings=request.settings | sized))


def _narrower(config: BackboneConfig) -> BackboneConfig:
    """One step less in the widest stage. Steps of 16 keep vector registers full, for as long as they can."""

    def reduced(width: int) -> int:
        return max(_NARROWEST, width - (16 if width > 32 else _NARROWEST))

    if config.kind == "vit":
        return config.model_copy(update={"width": reduced(config.width), "heads": 1})
    widest = max(width for width, _ in config.stages)
    stages = tuple((reduced(width) if width == widest else width, layers) for width, layers in config.stages)
    return config.model_copy(update={"stages": stages}) if config.kind == "conv" else config
