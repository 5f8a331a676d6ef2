"""Sets a training up from the user's settings and images, and runs it in a folder.

``pretrain``, ``run``, ``study`` and ``cost`` all begin with :func:`set_up_training`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from fewsight.core.errors import FewsightError
from fewsight.core.files import read_json
from fewsight.core.memory import keep_freed_memory
from fewsight.core.messages import notify, say
from fewsight.core.numbers import bytes_in_words
from fewsight.core.outputs import write_json
from fewsight.core.recipe_files import write_recipe
from fewsight.data import splits_0_1
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.image_table import ImageTable
from fewsight.data.io.room import LIMIT_VARIABLE, lack_of_room
from fewsight.data.io.store import ImageStore, allow_any_order
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.data.transforms.resizing import Fit
from fewsight.encoders.base import Encoder
from fewsight.encoders.fitted_layers import fit_input
from fewsight.encoders.network import NetworkEncoder, input_scaling
from fewsight.encoders.preprocessing import Preprocessing, checked_fit
from fewsight.heads.base import Head
from fewsight.heads.registry import head_of_layer
from fewsight.nn.backbone import Backbone
from fewsight.nn.build import backbone_type, build_backbone
from fewsight.nn.running_statistics import statistics_of
from fewsight.targets.base import Target
from fewsight.targets.classes import UNKNOWN, Classes
from fewsight.training.batches import BatchFeed
from fewsight.training.branching import Branch, start_from_fork
from fewsight.training.checkpoint import TrainingState
from fewsight.training.defaults import DataFacts
from fewsight.training.finetuning import (
    load_init,
    with_affordable_probes,
    with_backbone_of,
    with_finetuning_defaults,
)
from fewsight.training.followers import SharedTrainer, announce_trainer
from fewsight.training.loop import Milestone, train
from fewsight.training.pacing import seconds_per_step, trial_timeline
from fewsight.training.recipe import Recipe, UserSettings, stored_recipe
from fewsight.training.resolving import resolve
from fewsight.training.step import Trainer
from fewsight.training.teacher import (
    images_for_teacher,
    load_teacher,
    teacher_targets,
    with_pseudo_labels,
    with_teacher_settings,
)

PLAN = "plan.json"
RECIPE = "recipe.toml"
_SHARE_FOR_TIMING = 0.01
_MOST_SECONDS_FOR_TIMING = 10.0
_LEAST_SHARE_FOR_TRAINING = 0.08
_SHARE_OF_FREE_GPU_MEMORY_FOR_IMAGES = 0.2


class FinishedTraining(NamedTuple):
    """What :meth:`Training.run` leaves."""

    trainer: Trainer
    recipe: Recipe
    """The recipe that repeats it exactly: a time budget has become a count of steps."""
    state: TrainingState


@dataclass(frozen=True)
class Training:
    """A training that is ready to run. :func:`set_up_training` makes it."""

    user_settings: UserSettings
    images: ImageDataset
    target: Target
    """What the labels mean. It matters only to a method that uses them."""
    scaling: PixelScaling
    seed: int
    device: torch.device
    init: NetworkEncoder | None = None
    teacher: Encoder | None = None
    data_seed: int | None = None
    """The seed of the images' order and views, if it is not ``seed``."""
    fit: Fit = "stretch"
    fixed_recipe: Recipe | None = None
    """A recipe to train by as it is, in place of one resolved from the user's settings."""
    fork: Path | None = None
    """For a branch: where its trunk left the checkpoint to start from."""

    def __post_init__(self) -> None:
        if self.fit == "windows":
            raise FewsightError(
                "No network is trained with --fit windows. Cut large images with fewsight tile, or use --fit "
                "pad."
            )

    @cached_property
    def facts(self) -> DataFacts:
        """What the defaults need to know of the images."""
        return DataFacts.of(self.images, self.scaling)

    @cached_property
    def recipe(self) -> Recipe:
        """Every setting. Asking for it refuses what cannot work. A time budget is still a time here."""
        return self.fixed_recipe or resolve(self.user_settings, self.facts, self.device)

    def with_settings(self, settings: dict[str, Any]) -> "Training":
        """Return the same training with these dotted keys set. The defaults follow them."""
        return replace(self, user_settings=self.user_settings.with_settings(settings))

    def with_recipe(self, recipe: Recipe) -> "Training":
        """Return the training of the same images by exactly this recipe, such as a stored one."""
        return replace(self, user_settings=UserSettings.of(recipe), fixed_recipe=recipe)

    def continued_from(self, encoder: NetworkEncoder) -> "Training":
        """Return the same training, with the same rates, from the weights that a short trial of it gave."""
        init = encoder.unwhitened()
        return replace(self, user_settings=with_backbone_of(self.user_settings, init), init=init)

    def branch(self, branch: Branch, trunk: Path) -> "Training":
        """Return the training of a branch, once this one has run in ``trunk`` with it among ``branches``."""
        return replace(self.with_recipe(branch.recipe), fork=branch.fork_folder(trunk))

    def run(
        self,
        folder: Path,
        seconds_left: Callable[[], float] | None = None,
        milestones: Sequence[Milestone] = (),
        branches: Sequence[Branch] = (),
    ) -> FinishedTraining:
        """Train in ``folder``, or resume there.

        ``seconds_left`` tells what a time budget can still give to training; without it, all of the budget.
        A checkpoint is left for each of ``branches``.
        """
        if self.fork is not None:
            start_from_fork(self.fork, folder)
        recipe, seconds = self._plan(folder, seconds_left)
        say(describe(recipe, len(self.images), self.device))
        trainer = self.trainer(recipe)
        _say_how_images_are_kept(trainer.feed.store)
        milestones = [*milestones, *(branch.fork_milestone(folder) for branch in branches)]
        state = train(trainer, recipe.timeline(len(self.images)), folder, recipe.speed, seconds, milestones)
        if seconds is not None:
            recipe = recipe.changed({"budget": f"{state.steps}steps", "optim.replanned": state.replanned})
        write_recipe(folder / RECIPE, recipe.model_dump(exclude_none=True))
        return FinishedTraining(trainer, recipe, state)

    def trainer(self, recipe: Recipe | None = None) -> Trainer:
        """Build a trainer at step 0: by ``recipe``, if that is not this training's own."""
        recipe = recipe or self.recipe
        keep_freed_memory()
        scaling = input_scaling(self.scaling, recipe.backbone)
        is_bf16 = recipe.optim.precision == "bf16"
        teacher = None
        if self.teacher is not None:
            teacher = teacher_targets(
                self.teacher, self.images, recipe.method_config, scaling, is_bf16, self.device
            )
            if recipe.method_type.needs_pseudo_labels:
                teacher = with_pseudo_labels(
                    teacher, self.teacher, self.images, self.target, is_bf16, self.seed
                )
        backbone = self.starting_backbone(recipe)
        method = recipe.build_method(backbone, self.target.outputs, self.seed, teacher, self.target)
        labels = np.full(len(self.images), UNKNOWN)
        if recipe.uses_labels:
            labels = self.target.training_labels(self.images.y(self.target))
        store = self.images.store(recipe.views.source_size, self.fit)
        allow_any_order(store.streamed_parts)
        feed = BatchFeed(
            store=store,
            labels=labels,
            scaling=scaling,
            batch_size=recipe.optim.batch_size,
            seed=self.seed if self.data_seed is None else self.data_seed,
            device=self.device,
            dtype=torch.bfloat16 if is_bf16 else torch.float32,
        )
        # By now whatever can be refused has been, and the caches are filled for the other processes.
        announce_trainer(recipe)
        if self.device.type == "cuda":
            free_bytes, _ = torch.cuda.mem_get_info(self.device)
            feed.make_resident(_SHARE_OF_FREE_GPU_MEMORY_FOR_IMAGES * free_bytes)
        return SharedTrainer(method, feed, recipe.optim, self.seed, recipe.speed.compile)

    def rehearse(self) -> None:
        """Take a step to throw away, so that a plugin's slip shows before a folder is tied to its code."""
        trainer = self.trainer()
        trainer.prepare()
        trainer.step(trial_timeline(trainer).at(0))

    def start_encoder(self) -> NetworkEncoder:
        """Return what the training would give if no weight changed.

        Its batch-norm statistics and its whitening are fitted as the trained encoder's will be.
        """
        start = self._unfitted_start().with_fitted_statistics(self.images, self.recipe.optim.train_blocks)
        return start.whitened(self.images, self.recipe.whiten)

    def given_encoder(self) -> NetworkEncoder:
        """Return ``init`` with its own statistics, and its own whitening unless the recipe has another."""
        given = self._unfitted_start().renamed("init")
        if given.whitening_power == self.recipe.whiten:
            return given
        return given.whitened(self.images, self.recipe.whiten)

    def _unfitted_start(self) -> NetworkEncoder:
        backbone = self.starting_backbone(self.recipe)
        preprocessing = self._preprocessing(backbone)
        if self.init is None:
            return NetworkEncoder("start", backbone, preprocessing, self.device)
        table = self.init.image_table.inherited("start")
        return replace(
            self.init, name="start", backbone=backbone, preprocessing=preprocessing, image_table=table
        )

    def trained_encoder(self, backbone: Backbone, name: str = "trained") -> NetworkEncoder:
        """Return the encoder of a trained backbone. What its start or teacher had seen counts for it too."""
        if backbone.config.readout != self.recipe.backbone.readout:
            whole = self.starting_backbone(self.recipe)
            whole.trunk().load_state_dict(backbone.state_dict())
            backbone = whole
        tables = [self._own_image_table]
        pretrained_sources: list[str] = []
        if self.init is not None:
            tables.append(self.init.image_table.inherited("start"))
            pretrained_sources += self.init.pretrained_sources
        if self.teacher is not None:
            tables.append(self.teacher.image_table.inherited("teacher"))
            pretrained_sources += self.teacher.pretrained_sources
        encoder = NetworkEncoder(
            name,
            backbone,
            self._preprocessing(backbone),
            self.device,
            image_table=ImageTable.joined(*tables),
            pretrained_sources=tuple(dict.fromkeys(pretrained_sources)),
        )
        # Training leaves the statistics of its last few batches of views, which are not those of whole
        # images. A folder of release 0.1.0 keeps them, and so does a backbone that stayed frozen.
        has_moved = self.init is None or statistics_of(backbone) != statistics_of(self.init.backbone)
        if has_moved and not splits_0_1.in_force():
            encoder = encoder.with_fitted_statistics(self.images, self.recipe.optim.train_blocks)
        return encoder.whitened(self.images, self.recipe.whiten)

    def trained_head(self, trainer: Trainer, encoder: Encoder) -> Head | None:
        """Return the layer that the method trained on the labels, if any, as a head of ``encoder``."""
        layer = trainer.method.classifier()
        # A layer on the trunk cannot read the features of a readout.
        if layer is None or self.recipe.backbone.readout:
            return None
        head = head_of_layer(
            layer.weight.detach().cpu().numpy(), layer.bias.detach().cpu().numpy(), self.target
        )
        # The layer was trained on the features as they were before any whitening.
        inverse = encoder.inverse_whitening()
        return head if inverse is None else head.after_affine(*inverse)

    @cached_property
    def _own_image_table(self) -> ImageTable:
        images = self.images
        is_label_used = images.is_labelled & self.recipe.uses_labels
        return ImageTable.of(
            {
                "labelled": images.subset(np.flatnonzero(is_label_used)),
                "unlabelled": images.subset(np.flatnonzero(~is_label_used)),
            }
        )

    def _preprocessing(self, backbone: Backbone) -> Preprocessing:
        config = backbone.config
        crop = None if self.init is None else self.init.preprocessing.crop
        return Preprocessing(
            (config.size, config.size), input_scaling(self.scaling, config), self.fit, crop=crop
        )

    def starting_backbone(self, recipe: Recipe) -> Backbone:
        """Build the backbone with the weights of ``init``, or else with those that the seed gives."""
        backbone = build_backbone(recipe.backbone, self.images.bands, self.seed)
        if self.init is not None:
            backbone.load_state_dict(self.init.backbone.state_dict())
        fit_input(backbone, self._preprocessing(backbone), self.images)
        return backbone

    def _plan(self, folder: Path, seconds_left: Callable[[], float] | None) -> tuple[Recipe, float | None]:
        """Return the recipe in steps, and any seconds to keep to. They are stored, so a run resumes alike."""
        recipe = self.recipe
        if (folder / PLAN).exists():
            plan = read_json(folder / PLAN)
            return stored_recipe(plan["recipe"] | {"speed": recipe.speed.model_dump()}), plan["seconds"]
        budget = self.user_settings.budget
        seconds = None
        if budget.is_time:
            seconds_for_timing = min(_MOST_SECONDS_FOR_TIMING, _SHARE_FOR_TIMING * budget.amount)
            per_step = seconds_per_step(self.trainer(), seconds_for_timing)
            available = budget.amount if seconds_left is None else seconds_left()
            seconds = max(available, _LEAST_SHARE_FOR_TRAINING * budget.amount)
            # Some defaults, such as an EMA teacher's momentum, depend on the number of steps.
            recipe = resolve(self.user_settings, self.facts, self.device, max(1, int(seconds / per_step)))
        write_json(folder / PLAN, {"recipe": recipe.model_dump(), "seconds": seconds})
        return recipe, seconds


def set_up_training(
    user_settings: UserSettings,
    images: ImageDataset,
    target: Target | None,
    *,
    seed: int,
    device: torch.device,
    init: str | Path | NetworkEncoder | None = None,
    teacher: str | Path | Encoder | None = None,
    teacher_images: int = 0,
    bands: Sequence[int] | None = None,
    fit: str | None = None,
    scaling: PixelScaling | None = None,
    data_seed: int | None = None,
    test_images: int = 0,
) -> Training:
    """Return the training of ``images`` that these settings ask for.

    ``target`` is what the labels mean, or ``None`` without any. ``init`` and ``teacher`` are each a name to
    load, at an input size that a time budget can afford, or an encoder that the caller has sized itself;
    ``teacher_images`` is then how many images that teacher has time for. ``bands`` are the ones that a
    pretrained model is to read as colours. ``scaling`` is fitted on ``images`` unless it is given or comes
    with ``init``, which also keeps its own ``fit``. ``test_images`` is how many the same budget also has to
    score.
    """
    user_settings.check_teacher(teacher is not None)
    if target is None:
        target = Classes()
    if user_settings.uses_labels and not target.is_known(images.y(target)).any():
        cause = ", ".join(user_settings.method_type.label_settings) or user_settings.method
        raise FewsightError(f"{cause} needs labels in DATA itself. Add some, or train without it.")
    if user_settings.uses_labels or user_settings.method_type.needs_pseudo_labels:
        _check_method(user_settings, target)
        user_settings = user_settings.with_defaults(target.training_defaults if user_settings.auto else {})
    scaling = scaling or PixelScaling.fit(images)
    chosen_fit = checked_fit(fit)
    if isinstance(init, str | Path):
        init = load_init(init, user_settings, len(images), test_images, scaling, bands, fit, device)
        user_settings = with_affordable_probes(user_settings, init, device)
    if isinstance(teacher, str | Path):
        teacher, teacher_images = load_teacher(teacher, user_settings, images, scaling, bands, fit, device)
    if teacher is not None:
        user_settings = with_teacher_settings(user_settings, teacher, images, teacher_images)
    if init is not None:
        user_settings = with_finetuning_defaults(with_backbone_of(user_settings, init), init)
        images = init.preprocessing.adapt(images)
        scaling = init.preprocessing.scaling
        chosen_fit = init.preprocessing.fit
    if teacher is not None:
        images = images_for_teacher(images, user_settings.method_config().images)
    return Training(
        user_settings, images, target, scaling, seed, device, init, teacher, data_seed, chosen_fit
    )


def _check_method(user_settings: UserSettings, target: Target) -> None:
    if target.kind != Classes.kind and user_settings.method != target.supervised_method:
        raise FewsightError(
            f"{user_settings.method} learns only from classes, and these labels are for {target.kind}. Use "
            "--method supervised, or a method that needs no labels."
        )


def _say_how_images_are_kept(store: ImageStore) -> None:
    size = len(store) * store.image_bytes
    subject = f"At {store.size[0]} px the training images"
    if store.streamed_parts:
        notify(
            f"{subject} {lack_of_room(size)}. So they are decoded at every step, which changes only the "
            f"speed. {LIMIT_VARIABLE} sets the cache's limit.",
            kind="training images streamed",
        )
    else:
        say(f"{subject} take {bytes_in_words(size)}, which the cache has room for.")


def describe(recipe: Recipe, images: int, device: torch.device) -> str:
    """Say in a sentence what a recipe trains, and for how long."""
    backbone = recipe.backbone
    optim = recipe.optim
    steps = recipe.timeline(images).steps
    network = backbone_type(backbone.kind).describe(backbone)
    crops = f", trained on {recipe.views.global_size}-px crops" if recipe.views.global_size else ""
    own = recipe.method_config.model_dump()
    sized = "".join(f", {key} {own[key]}" for key in ("prototypes", "momentum") if key in own)
    return (
        f"{recipe.method} on {network} at {backbone.size} px{crops}: {steps} steps of {optim.batch_size} "
        f"images ({steps * optim.batch_size / images:.1f} epochs of {images}), "
        f"peak rate {optim.peak_lr:.2g}{sized}; {device.type}, {optim.precision}."
    )
