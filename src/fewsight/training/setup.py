"""Planning and running one training in an output folder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from fewsight.core import distributed
from fewsight.core.config import build_config
from fewsight.core.files import read_json
from fewsight.core.memory import keep_freed_memory
from fewsight.core.messages import say
from fewsight.core.outputs import write_json
from fewsight.core.recipe_files import write_recipe
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.encoders.base import Encoder
from fewsight.encoders.network import NetworkEncoder, input_scaling
from fewsight.methods.distil import Distil
from fewsight.nn.backbone import Backbone
from fewsight.nn.build import build_backbone
from fewsight.training.batches import BatchFeed
from fewsight.training.checkpoint import TrainingState
from fewsight.training.defaults import DataFacts
from fewsight.training.finetuning import finetuning_settings
from fewsight.training.loop import Milestone, train
from fewsight.training.pacing import seconds_per_step, trial_timeline
from fewsight.training.recipe import Recipe, UserSettings, recipe_type
from fewsight.training.resolving import resolve
from fewsight.training.step import Trainer
from fewsight.training.teacher import lend, outside_weights, taught_images

PLAN, RECIPE = "plan.json", "recipe.toml"
_SHARE_FOR_TIMING, _MOST_SECONDS_FOR_TIMING = 0.01, 10.0
_LEAST_SHARE_FOR_TRAINING = 0.08
_SHARE_FOR_IMAGES = 0.2
"""Of a GPU's free memory."""


@dataclass(frozen=True)
class Training:
    request: UserSettings
    images: ImageDataset
    classes: list[str]
    scaling: PixelScaling
    seed: int
    device: torch.device
    init: NetworkEncoder | None = None
    teacher: Encoder | None = None
    data_seed: int | None = None
    """For the order of the images and their views, if it is not ``seed``."""

    @classmethod
    def of(
        cls,
        request: UserSettings,
        images: ImageDataset,
        classes: list[str],
        seed: int,
        device: torch.device,
        init: NetworkEncoder | None = None,
        teacher: Encoder | None = None,
    ) -> "Training":
        if init is not None:
            request, images = (
                finetuning_settings(request, init),
                init.scaling.adapt(images).with_bands(init.backbone.bands),
            )
        scaling = PixelScaling.fit(images) if init is None else init.scaling
        return cls(request, images, classes, scaling, seed, device, init, teacher).taught()

    def taught(self) -> "Training":
        """With only the images that a teacher has time for."""
        count = self.teacher and self.request.method_config().images
        return replace(self, images=taught_images(self.images, count)) if count else self

    @cached_property
    def facts(self) -> DataFacts:
        return DataFacts.of(self.images, self.scaling)

    def recipe(self, timed_steps: int | None = None) -> Recipe:
        return resolve(self.request, self.facts, self.device, timed_steps)

    def starting_backbone(self, recipe: Recipe) -> Backbone:
        backbone = build_backbone(recipe.backbone, self.images.bands, self.seed)
        if self.init is not None:
            backbone.load_state_dict(self.init.backbone.state_dict())
        return backbone

    def start(self, recipe: Recipe) -> NetworkEncoder:
        """Before any step, but whitened as the trained encoder will be, so that only training is compared."""
        backbone = self.starting_backbone(recipe)
        scaling = input_scaling(self.scaling, backbone.config)
        start = NetworkEncoder("start", backbone, scaling, self.device)
        if self.init is not None:
            start = replace(self.init, name="start", backbone=backbone, scaling=scaling)
        return start.whitened(self.images, recipe.whiten) if recipe.whiten else start

    def encoder(self, name: str, backbone: Backbone, recipe: Recipe) -> NetworkEncoder:
        """The trained encoder. What its start or teacher had seen or derived from counts for it too."""
        sources = [source for source in (self.init, self.teacher) if source is not None]
        seen = [
            self.images.content_hashes,
            *(source.seen for source in sources if isinstance(source, NetworkEncoder)),
        ]
        outside = tuple(dict.fromkeys(model for source in sources for model in outside_weights(source)))
        used_labels = (
            recipe.method_type.needs_labels
            or bool(recipe.model_dump().get("distil", {}).get("label_weight"))
            or any(source.used_labels for source in sources if isinstance(source, NetworkEncoder))
        )
        scaling = input_scaling(self.scaling, backbone.config)
        encoder = NetworkEncoder(
            name,
            backbone,
            scaling,
            self.device,
            np.unique(np.concatenate(seen)),
            outside=outside,
            used_labels=used_labels,
        )
        return encoder.whitened(self.images, recipe.whiten)

    def trainer(self, recipe: Recipe) -> Trainer:
        keep_freed_memory()
        method = recipe.build_method(self.starting_backbone(recipe), len(self.classes), self.seed)
        labels = self.images.codes([] if method.classifier() is None else self.classes)
        store = self.images.store(recipe.views.source_size)
        scaling = input_scaling(self.scaling, recipe.backbone)
        if isinstance(method, Distil):
            assert self.teacher is not None
            is_bf16 = recipe.optim.precision == "bf16"
            method.teacher = lend(self.teacher, self.images, method.config, scaling, is_bf16, self.device)
        data_seed = self.seed if self.data_seed is None else self.data_seed
        dtype = torch.bfloat16 if recipe.optim.precision == "bf16" else torch.float32
        feed = BatchFeed(store, labels, scaling, recipe.optim.batch_size, data_seed, self.device, dtype)
        # Only now, so that whatever can be refused has been, and the caches are filled for the others.
        distributed.broadcast_message("trainer", recipe.model_dump())
        if self.device.type == "cuda":
            feed.make_resident(_SHARE_FOR_IMAGES * torch.cuda.mem_get_info(self.device)[0])
        trainer = Trainer(method, feed, recipe.optim, self.seed)
        trainer.compilation = recipe.speed.compile
        return trainer

    def rehearse(self) -> None:
        """A step to throw away, so that a slip in a plugin shows before a folder is tied to its code."""
        trainer = self.trainer(self.recipe())
        trainer.prepare()
        trainer.step(trial_timeline(trainer).at(0))

    def run(
        self, folder: Path, seconds_left: Callable[[], float], milestones: Sequence[Milestone] = ()
    ) -> tuple[Trainer, Recipe, TrainingState]:
        """Train, or carry on. ``seconds_left`` is what a time budget can still give to training."""
        recipe, seconds = self._plan(folder, seconds_left)
        say(describe(recipe, len(self.images), self.device))
        trainer = self.trainer(recipe)
        state = train(trainer, recipe.timeline(len(self.images)), folder, recipe.speed, seconds, milestones)
        if seconds is not None:
            outcome = {"budget": f"{state.steps}steps", "optim.replanned": state.replanned}
            recipe = build_config(type(recipe), recipe.model_dump(), outcome)
        write_recipe(folder / RECIPE, recipe.model_dump(exclude_none=True))
        return trainer, recipe, state

    def _plan(self, folder: Path, seconds_left: Callable[[], float]) -> tuple[Recipe, float | None]:
        """Made once and stored, so that a run carries on with the settings that it began with."""
        recipe, budget, seconds = self.recipe(), self.request.budget, None
        if (folder / PLAN).exists():
            plan = read_json(folder / PLAN)
            speed = {"speed": recipe.speed.model_dump()}
            return build_config(recipe_type(recipe.method), plan["recipe"], speed), plan["seconds"]
        if budget.is_time:
            trial = min(_MOST_SECONDS_FOR_TIMING, _SHARE_FOR_TIMING * budget.amount)
            per_step = seconds_per_step(self.trainer(recipe), trial)
            seconds = max(seconds_left(), _LEAST_SHARE_FOR_TRAINING * budget.amount)
            recipe = self.recipe(timed_steps=max(1, int(seconds / per_step)))
        write_json(folder / PLAN, {"recipe": recipe.model_dump(), "seconds": seconds})
        return recipe, seconds


def describe(recipe: Recipe, images: int, device: torch.device) -> str:
    """What was chosen, in a sentence."""
    backbone, optim, steps = recipe.backbone, recipe.optim, recipe.timeline(images).steps
    if backbone.kind == "vit":
        network = f"a ViT (patch {backbone.patch}, width {backbone.width}, depth {backbone.depth})"
    elif backbone.is_plugin:
        network = f"the backbone {backbone.kind}"
    elif backbone.kind == "timm":
        network = f"timm's {backbone.name}"
    else:
        network = f"a convolutional net (widths {'-'.join(str(width) for width, _ in backbone.stages)})"
    crops = f", trained on {recipe.views.global_size}-px crops" if recipe.views.global_size else ""
    own = recipe.method_config.model_dump()
    chosen = "".join(f", {key} {own[key]}" for key in ("prototypes", "momentum") if key in own)
    return (
        f"{recipe.method} on {network} at {backbone.size} px{crops}: {steps} steps of {optim.batch_size} "
        f"images ({steps * optim.batch_size / images:.1f} epochs of {images}), "
        f"peak rate {optim.peak_lr:.2g}{chosen}; {device.type}, {optim.precision}."
    )
