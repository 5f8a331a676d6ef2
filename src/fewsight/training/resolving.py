"""From a request to a whole recipe that is known to work, or to the reason why it cannot."""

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
from fewsight.methods.registry import parse_method
from fewsight.nn.backbone import NETWORKS, BackboneConfig
from fewsight.nn.build import build_backbone
from fewsight.training.defaults import DataFacts, sized_settings
from fewsight.training.recipe import Recipe, UserSettings, recipe_type

_SHARED_BY_BACKBONES = {"kind", "size", "normalise"}
_VIT_KEYS = {
    f"backbone.{name}"
    for name in BackboneConfig.model_fields.keys() - _SHARED_BY_BACKBONES - {"stages", "name"}
}
_STEPS_UNTIL_TIMED = 1000
# The size of the tokens that one piece of a batch may hold: in a CPU's cache, or in an accelerator's memory.
_BYTES_IN_A_PIECE = {"cpu": 2**21, "mps": 2**25, "cuda": 2**26}


def resolve(
    request: UserSettings, facts: DataFacts, device: torch.device, timed_steps: int | None = None
) -> Recipe:
    """``timed_steps`` is what a time budget was measured to buy."""
    if facts.images < 2:
        raise FewsightError(f"Training needs at least 2 images, and there are {facts.images}. Add more.")
    steps = timed_steps or _STEPS_UNTIL_TIMED
    batch_size = _layered(request, facts, device, steps, {}).optim.batch_size
    if batch_size > facts.images:
        notify(
            f"The batch size was cut from {batch_size} to {facts.images}, the number of training images.",
            kind="batch size cut",
        )
        batch_size = facts.images
    if spare := batch_size % distributed.size():
        if batch_size == spare:
            raise FewsightError(
                f"A batch of {batch_size} cannot be shared by {distributed.size()} processes. Start fewer."
            )
        notify(
            f"The batch size was cut from {batch_size} to {batch_size - spare}, to share it evenly.",
            kind="batch size cut",
        )
        batch_size -= spare
    if not request.budget.is_time:
        steps = request.budget.steps(facts.images, batch_size)
    budget = str(request.budget) if timed_steps is None else f"{timed_steps}steps"
    recipe = _layered(request, facts, device, steps, {"optim.batch_size": batch_size, "budget": budget})
    kind, method = type(recipe), recipe.method_type
    if recipe.speed.tensorboard:
        require_extra("tensorboard", "speed.tensorboard")
    if reason := method.refusal(recipe.method_config, recipe.backbone, recipe.views):
        raise FewsightError(f"{request.method} cannot train with these settings: {reason}.")
    view_size = recipe.views.global_size or recipe.backbone.size
    if recipe.backbone.kind == "vit" and view_size != recipe.backbone.size:
        raise FewsightError(
            "A ViT trains at backbone.size. Set views.global_size=0, or change backbone.size."
        )
    if "sgc" in kind.model_fields and recipe.backbone.token_grid(view_size) < 2:
        raise FewsightError(
            "SGC needs a token map of at least 2×2 to build a graph on. Raise backbone.size, or use a "
            "smaller backbone.patch or fewer backbone.stages."
        )
    size = recipe.backbone.size
    decided = {
        "views.source_size": recipe.views.source_size or max(size, min(facts.side, 2 * view_size)),
        "optim.precision": _precision(recipe, device),
        "optim.accumulate": _pieces(recipe, facts, device),
    }
    return build_config(kind, recipe.model_dump(), decided)


def _layered(
    request: UserSettings, facts: DataFacts, device: torch.device, steps: int, last: dict[str, Any]
) -> Recipe:
    """Later layers win: sized defaults, the method's own, the user's, and what the method requires."""
    kind, method = recipe_type(request.method), parse_method(request.method)[0]
    given = request.settings | {"backbone.kind": _backbone_kind(request)}
    defaults = []
    if request.auto:
        defaults = [
            sized_settings(facts, device, request.budget, given, method.has_fixed_targets),
            method.small_data_settings(facts.images, steps),
        ]
    recipe = build_config(kind, *defaults, given, {"method": request.method, "auto": False}, last)
    required = flatten({"backbone": method.backbone_settings(recipe.method_config)})
    for key, value in required.items():
        if given.get(key, value) != value:
            raise FewsightError(f"{method.name} needs {key} = {value}, not {given[key]}. Leave it unset.")
    return build_config(kind, recipe.model_dump(), required)


def _backbone_kind(request: UserSettings) -> Any:
    method, given = parse_method(request.method)[0], request.settings
    vit_keys = sorted(_VIT_KEYS & given.keys())
    prefers_vit = method.needs_vit or vit_keys or not request.auto
    kind = given.get("backbone.kind", "vit" if prefers_vit and "backbone.stages" not in given else "conv")
    if kind in ("conv", "timm", *NETWORKS) and method.needs_vit:
        known = {"conv": "a convolutional backbone", "timm": f"timm's {given.get('backbone.name')}"}
        what = known.get(kind, f"the backbone {kind}")
        raise FewsightError(f"{method.name} cannot train {what}: {method.needs_vit}. Choose a plain ViT.")
    unused = vit_keys if kind != "vit" else []
    unused = unused + [key for key in given if key == "backbone.stages" and kind != "conv"]
    unused += [
        key for key in given for name in NETWORKS if key.startswith(f"backbone.{name}.") and name != kind
    ]
    # A stored recipe spells out every key, of both kinds.
    if unused and len(vit_keys) < len(_VIT_KEYS):
        notify(
            f"A {kind} backbone does not use {', '.join(unused)}.",
            kind="settings not used",
            count=len(unused),
        )
    return kind


def _precision(recipe: Recipe, device: torch.device) -> str:
    if recipe.optim.precision == "auto":
        return "bf16" if has_fast_bf16(device) else "fp32"
    return recipe.optim.precision


def _pieces(recipe: Recipe, facts: DataFacts, device: torch.device) -> int:
    # On the meta device the method has its structure but costs no memory.
    with torch.device("meta"):
        method = recipe.build_method(build_backbone(recipe.backbone, facts.bands, 0), classes=2, seed=0)
    coupling, asked = method.couples_batch(), recipe.optim.accumulate
    if coupling and asked > 1:
        raise FewsightError(
            f"optim.accumulate={asked} would change the gradient, because {coupling} ties the images of a "
            "batch together. Set optim.accumulate=1, and lower the batch size if memory is short."
        )
    if coupling or asked:
        return max(1, asked)
    tokens = sum(recipe.backbone.token_grid(view.output_size) ** 2 for view in method.views)
    images = recipe.optim.batch_size // distributed.size()
    values = images * tokens * method.student.width
    pieces = values * (2 if _precision(recipe, device) == "bf16" else 4) // _BYTES_IN_A_PIECE[device.type]
    pieces = min(max(1, pieces), recipe.optim.batch_size)
    if recipe.speed.compile == "off":
        return pieces
    # Pieces of two sizes would have every part of the network compiled twice.
    return next((count for count in range(pieces, 2 * pieces + 1) if images % count == 0), pieces)


def probe_settings(request: UserSettings) -> ProbeConfig:
    """The part of a recipe that is needed before the data are split."""
    probe = {key: value for key, value in request.settings.items() if key.startswith("probe.")}
    return build_config(Recipe, probe).probe


def untrained_backbone(
    request: UserSettings, images: ImageDataset, scaling: PixelScaling, device: torch.device
) -> BackboneConfig:
    """The backbone that this request would train on these images."""
    return _layered(request, DataFacts.of(images, scaling), device, _STEPS_UNTIL_TIMED, {}).backbone
