"""Turns the user's settings into a whole recipe that is known to work, or says why there is none."""

from typing import Any

import torch

from fewsight.core import distributed
from fewsight.core.config import build_config, flatten
from fewsight.core.devices import has_fast_bf16
from fewsight.core.errors import FewsightError
from fewsight.core.extras import require_extra
from fewsight.core.messages import notify
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.evaluation.settings import ProbeConfig
from fewsight.methods.base import Method
from fewsight.nn.backbone import NETWORKS, STAGED_KINDS, BackboneConfig
from fewsight.training.defaults import DataFacts, sized_settings
from fewsight.training.recipe import Recipe, UserSettings, recipe_type

_OF_THE_PATCHNET = ("stride", "readout", "features")
_NOT_OF_THE_VIT = {"kind", "size", "normalise", "stages", "name", "last_stage", "ignores", *_OF_THE_PATCHNET}
_VIT_KEYS = {f"backbone.{name}" for name in BackboneConfig.model_fields.keys() - _NOT_OF_THE_VIT}
_STEPS_UNTIL_TIMED = 1000
# The size of the tokens that a micro-batch may hold: in a CPU's cache, or in an accelerator's memory.
_BYTES_IN_A_MICRO_BATCH = {"cpu": 2**21, "mps": 2**25, "cuda": 2**26}


def resolve(
    user_settings: UserSettings, facts: DataFacts, device: torch.device, timed_steps: int | None = None
) -> Recipe:
    """Return the recipe with every default filled in. ``timed_steps`` is what a time budget buys."""
    if facts.images < 2:
        raise FewsightError(f"Training needs at least 2 images, and there are {facts.images}. Add more.")
    # Some defaults depend on the number of steps, which depends on the batch size, itself a default.
    steps = timed_steps or _STEPS_UNTIL_TIMED
    wanted = _with_defaults(user_settings, facts, device, steps).optim.batch_size
    batch_size = _possible_batch_size(wanted, facts.images)
    if not user_settings.budget.is_time:
        steps = user_settings.budget.steps(facts.images, batch_size)
    budget = str(user_settings.budget) if timed_steps is None else f"{timed_steps}steps"
    decided = user_settings.with_settings({"optim.batch_size": batch_size, "budget": budget})
    recipe = _with_defaults(decided, facts, device, steps)

    view_size = recipe.views.global_size or recipe.backbone.size
    _check_settings(recipe, view_size)
    method = recipe.meta_method(facts.bands, classes=2)
    if recipe.sgc_config is not None and min(method.student.token_grid(view_size, view_size)) < 2:
        raise FewsightError(
            "SGC needs a token map of at least 2×2 to build a graph on. Raise backbone.size, or use a "
            "smaller backbone.patch or fewer backbone.stages."
        )
    source_size = recipe.views.source_size or max(recipe.backbone.size, min(facts.side, 2 * view_size))
    symmetries = [key for key in ("flip", "quarter_turns") if getattr(recipe.views, key)]
    return recipe.changed(
        {
            "backbone.ignores": symmetries if recipe.backbone.kind == "patchnet" else (),
            "views.source_size": source_size,
            "optim.precision": _precision(recipe, device),
            "optim.accumulate": _micro_batches(recipe, method, device),
        }
    )


def probe_settings(user_settings: UserSettings) -> ProbeConfig:
    """Return the part of a recipe that is needed before the data are split."""
    probe = {key: value for key, value in user_settings.settings.items() if key.startswith("probe.")}
    return build_config(Recipe, probe).probe


def untrained_backbone(
    user_settings: UserSettings, images: ImageDataset, scaling: PixelScaling, device: torch.device
) -> BackboneConfig:
    """Return the backbone that these settings would train on these images."""
    return _with_defaults(user_settings, DataFacts.of(images, scaling), device, _STEPS_UNTIL_TIMED).backbone


def _with_defaults(user_settings: UserSettings, facts: DataFacts, device: torch.device, steps: int) -> Recipe:
    """Layer the settings. Later ones win: sized defaults, the method's, the user's, and what it requires."""
    method = user_settings.method_type
    given = user_settings.settings | {"backbone.kind": _backbone_kind(user_settings)}
    defaults = []
    if user_settings.auto:
        defaults.append(sized_settings(facts, device, user_settings.budget, given, method.has_fixed_targets))
        defaults.append(method.small_data_settings(facts.images, steps))
    # With auto off, a stored recipe means the same whatever the defaults come to be.
    settled = {"method": user_settings.method, "auto": False}
    recipe = build_config(recipe_type(user_settings.method), *defaults, given, settled)
    required = flatten({"backbone": method.backbone_settings(recipe.method_config)})
    for key, value in required.items():
        if given.get(key, value) != value:
            raise FewsightError(f"{method.name} needs {key} = {value}, not {given[key]}. Leave it unset.")
    return recipe.changed(required) if required else recipe


def _backbone_kind(user_settings: UserSettings) -> Any:
    """Return the kind that was asked for, or else the one that the method and the other settings imply."""
    method = user_settings.method_type
    given = user_settings.settings
    vit_keys = sorted(_VIT_KEYS & given.keys())
    prefers_vit = method.needs_vit or vit_keys or not user_settings.auto
    kind = given.get("backbone.kind", "vit" if prefers_vit and "backbone.stages" not in given else "conv")
    if method.needs_vit and kind in (*STAGED_KINDS, "timm", *NETWORKS):
        built_in = dict.fromkeys(STAGED_KINDS, "a convolutional backbone")
        built_in["timm"] = f"timm's {given.get('backbone.name')}"
        what = built_in.get(kind, f"the backbone {kind}")
        raise FewsightError(f"{method.name} cannot train {what}: {method.needs_vit}. Choose a plain ViT.")
    # A stored recipe spells out every key, of all kinds.
    if len(vit_keys) < len(_VIT_KEYS):
        _notify_of_unused_keys(kind, given)
    return kind


def _notify_of_unused_keys(kind: Any, given: dict[str, Any]) -> None:
    keys_by_kind = {"vit": sorted(_VIT_KEYS & given.keys())}
    keys_by_kind["patchnet"] = sorted({f"backbone.{key}" for key in _OF_THE_PATCHNET} & given.keys())
    keys_by_kind["conv"] = [] if kind in STAGED_KINDS else list({"backbone.stages"} & given.keys())
    keys_by_kind["timm"] = [] if given.get("backbone.last_stage", True) else ["backbone.last_stage"]
    for name in NETWORKS:
        keys_by_kind[name] = [key for key in given if key.startswith(f"backbone.{name}.")]
    unused = [key for owner, keys in keys_by_kind.items() if owner != kind for key in keys]
    if unused:
        notify(
            f"A {kind} backbone does not use {', '.join(unused)}.",
            kind="settings not used",
            count=len(unused),
        )


def _possible_batch_size(batch_size: int, images: int) -> int:
    """Cut the batch size to the number of images, and to a multiple of the number of processes."""
    if batch_size > images:
        notify(
            f"The batch size was cut from {batch_size} to {images}, the number of training images.",
            kind="batch size cut",
        )
        batch_size = images
    if batch_size < distributed.size():
        raise FewsightError(
            f"A batch of {batch_size} cannot be shared by {distributed.size()} processes. Start fewer."
        )
    spare = batch_size % distributed.size()
    if spare:
        notify(
            f"The batch size was cut from {batch_size} to {batch_size - spare}, to share it evenly.",
            kind="batch size cut",
        )
    return batch_size - spare


def _check_settings(recipe: Recipe, view_size: int) -> None:
    if recipe.speed.tensorboard:
        require_extra("tensorboard", "speed.tensorboard")
    reason = recipe.method_type.refusal(recipe.method_config, recipe.backbone, recipe.views)
    if reason:
        raise FewsightError(f"{recipe.method} cannot train with these settings: {reason}.")
    if recipe.backbone.kind == "vit" and view_size != recipe.backbone.size:
        raise FewsightError(
            "A ViT trains at backbone.size. Set views.global_size=0, or change backbone.size."
        )


def _precision(recipe: Recipe, device: torch.device) -> str:
    if recipe.optim.precision == "auto":
        return "bf16" if has_fast_bf16(device) else "fp32"
    return recipe.optim.precision


def _micro_batches(recipe: Recipe, method: Method[Any], device: torch.device) -> int:
    """Return how many micro-batches a batch is split into. It is split only if its gradient stays exact."""
    coupling = method.couples_batch()
    asked = recipe.optim.accumulate
    if coupling and asked > 1:
        raise FewsightError(
            f"optim.accumulate={asked} would change the gradient, because {coupling} ties the images of a "
            "batch together. Set optim.accumulate=1, and lower the batch size if memory is short."
        )
    if coupling or asked:
        return max(1, asked)
    tokens = sum(method.student.token_count(view.output_size) for view in method.views)
    images = recipe.optim.batch_size // distributed.size()
    value_bytes = 2 if _precision(recipe, device) == "bf16" else 4
    count = images * tokens * method.student.width * value_bytes // _BYTES_IN_A_MICRO_BATCH[device.type]
    count = min(max(1, count), recipe.optim.batch_size)
    if recipe.speed.compile == "off":
        return count
    # Micro-batches of two sizes would have every part of the network compiled twice.
    return next((even for even in range(count, 2 * count + 1) if images % even == 0), count)
