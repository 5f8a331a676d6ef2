"""``--init``: the weights to start from, and settings that are gentle with them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from fewsight.core.config import flatten
from fewsight.core.errors import FewsightError
from fewsight.data import splits_0_1
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.encoders.loading import load_trainable
from fewsight.encoders.model_facts import describe_if_resizable
from fewsight.encoders.network import NetworkEncoder
from fewsight.nn.build import empty_backbone
from fewsight.training.cost_model import affordable_flops_to_fine_tune, probe_label_limit_for
from fewsight.training.recipe import UserSettings

# These change how a ViT is trained or read out, but not its weights.
_FREE_WITH_INIT = {"backbone.drop_path", "backbone.pool", "backbone.ignores"}


def load_init(
    spec: str | Path,
    user_settings: UserSettings,
    images: int,
    test_images: int,
    scaling: PixelScaling,
    bands: Sequence[int] | None,
    fit: str | None,
    device: torch.device,
) -> NetworkEncoder:
    """Load the start. A pretrained model gets ``backbone.size``, or the largest that there is time for."""
    size = None
    model = describe_if_resizable(spec, fit)
    if model is not None:
        size = user_settings.settings.get("backbone.size")
    if model is not None and size is None and user_settings.is_sized_to_time:
        flops = affordable_flops_to_fine_tune(images, test_images, device, user_settings.budget)
        size = model.largest_size_within(flops)
    return load_trainable(spec, scaling=scaling, device=device, bands=bands, fit=fit, size=size)


def without_last_stage(init: NetworkEncoder) -> NetworkEncoder:
    """Return a ResNet that ends a stage sooner, or any other network as it is."""
    from fewsight.nn.timm_net import TimmNet, has_stages_to_drop

    whole = init.backbone
    if not isinstance(whole, TimmNet) or not has_stages_to_drop(whole.net):
        return init
    backbone = empty_backbone(whole.config.model_copy(update={"last_stage": False}), whole.bands)
    weights = whole.state_dict()
    backbone.load_state_dict({key: weights[key] for key in backbone.state_dict()})
    return init.with_backbone(backbone)


def with_affordable_probes(
    user_settings: UserSettings, init: NetworkEncoder, device: torch.device
) -> UserSettings:
    """Limit the probes' labels to what ``init`` has time for. The usual limit suits a small network."""
    if not user_settings.is_sized_to_time:
        return user_settings
    limit = probe_label_limit_for(init.flops, device, user_settings.budget)
    return user_settings.with_defaults({"probe.bank_limit": limit})


def with_backbone_of(user_settings: UserSettings, init: NetworkEncoder) -> UserSettings:
    """Set the backbone to that of ``init``, or refuse settings or a method that its weights do not fit."""
    config = init.backbone.config
    fixed = flatten({"backbone": config.model_dump()})
    for key, value in user_settings.settings.items():
        asked = tuple(map(tuple, value)) if key == "backbone.stages" and isinstance(value, list) else value
        asked = tuple(asked) if isinstance(asked, list) else asked
        if key in fixed and key not in _FREE_WITH_INIT and asked != fixed[key]:
            raise FewsightError(
                f"The backbone of --init has {key} = {fixed[key]}, not {value}. Leave it unset."
            )
    method = user_settings.method_type
    needed = method.backbone_settings(user_settings.method_config())
    for key, value in needed.items():
        if key not in ("pool", "causal_block") and getattr(config, key) != value:
            raise FewsightError(
                f"{method.name} needs backbone.{key} = {value}, and the weights of --init were made with "
                f"{getattr(config, key)}. Choose another method, such as dino, mae or supervised."
            )
    return user_settings.with_defaults(fixed | flatten({"backbone": needed}))


def with_finetuning_defaults(user_settings: UserSettings, init: NetworkEncoder) -> UserSettings:
    """Set rates that keep what ``init`` knows: new heads learn first, and the backbone follows slowly."""
    if not user_settings.auto:
        return user_settings
    config = init.backbone.config
    has_labels = user_settings.method_type.needs_labels or user_settings.method_type.needs_pseudo_labels
    if config.kind == "vit":
        rate, scale, decay = (2e-3, 0.03, 0.9) if has_labels else (2e-3, 0.01, 0.8)
    else:
        rate, scale, decay = (6e-3, 0.3, 0.95) if has_labels else (2e-3, 0.1, 0.9)
    settings: dict[str, Any] = {
        "optim.name": "adamw",
        "optim.lr": rate,
        "optim.backbone_lr_scale": scale,
        "optim.layer_decay": decay,
        "optim.freeze_backbone": "5%" if has_labels else "10%",
        "optim.warmup": "10%" if has_labels else "15%",
    }
    # A folder of release 0.1.0 goes on as it began, without the whitening.
    if init.whitening_power and not splits_0_1.in_force():
        settings["whiten"] = init.whitening_power
    if init.pretrained_sources:
        settings |= {"optim.batch_size": 32, "optim.clip": 1.0, "optim.clip_kind": "global"}
        if init.backbone.bands > 3:
            settings["optim.input_lr_scale"] = 0.1
    return user_settings.with_defaults(settings)
