"""``--init``: the weights to start from, and settings that are gentle with them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from fewsight.core.config import flatten
from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify
from fewsight.core.run_folder import MANIFEST
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.data.splits import group_keys
from fewsight.encoders.cache import features
from fewsight.encoders.hub.released import Released
from fewsight.encoders.loading import BASELINES
from fewsight.encoders.network import NetworkEncoder
from fewsight.evaluation.splitting import Split
from fewsight.evaluation.validation import HeldOut, cross_validated_probe
from fewsight.heads.linear import fit_linear
from fewsight.nn.flops import inference_flops
from fewsight.training.cost_model import affordable_flops_to_fine_tune, probe_label_limit_for
from fewsight.training.recipe import UserSettings

# These change how a ViT is trained or read out, but not its weights.
_FREE_WITH_INIT = {"backbone.drop_path", "backbone.pool"}


def load_init(
    spec: str | Path,
    request: UserSettings,
    images: ImageDataset,
    tested: int,
    bands: Sequence[int] | None,
    device: torch.device,
) -> NetworkEncoder:
    """Released weights get ``backbone.size``, or else the largest size that a time budget can train."""
    if str(spec) in BASELINES:
        raise FewsightError(f"'{spec}' has no weights to start from. Leave out --init to train from scratch.")
    if (Path(spec).expanduser() / MANIFEST).exists():
        return NetworkEncoder.load(spec, device)
    released = Released.open(str(spec))
    size = released.config.size
    if request.is_sized_to_time:
        flops = affordable_flops_to_fine_tune(len(images), tested, device, request.budget)
        size = released.largest_size_within(flops)
    size = request.settings.get("backbone.size", size)
    return released.encoder(size, PixelScaling.fit(images), bands, device)


def with_affordable_probes(request: UserSettings, init: NetworkEncoder, device: torch.device) -> UserSettings:
    """Limit the probes' labels to what ``init`` has time for. The usual limit suits a small network."""
    if not request.is_sized_to_time:
        return request
    flops = inference_flops(init.backbone.config, init.backbone.bands)
    return request.with_defaults({"probe.bank_limit": probe_label_limit_for(flops, device, request.budget)})


def finetuning_settings(request: UserSettings, init: NetworkEncoder, is_gentle: bool) -> UserSettings:  # OLD
    return with_backbone_of(request, init)


def with_backbone_of(request: UserSettings, init: NetworkEncoder) -> UserSettings:
    """Set the backbone to that of ``init``, or refuse settings or a method that its weights do not fit."""
    config = init.backbone.config
    fixed = flatten({"backbone": config.model_dump()})
    for key, value in request.settings.items():
        asked = tuple(map(tuple, value)) if key == "backbone.stages" and isinstance(value, list) else value
        if key in fixed and key not in _FREE_WITH_INIT and asked != fixed[key]:
            raise FewsightError(
                f"The backbone of --init has {key} = {fixed[key]}, not {value}. Leave it unset."
            )
    method = request.method_type
    needed = method.backbone_settings(request.method_config())
    for key, value in needed.items():
        if key not in ("pool", "causal_block") and getattr(config, key) != value:
            raise FewsightError(
                f"{method.name} needs backbone.{key} = {value}, and the weights of --init were made with "
                f"{getattr(config, key)}. Choose another method, such as dino, mae or supervised."
            )
    return request.with_defaults(fixed | flatten({"backbone": needed}))


def better_of(
    start: NetworkEncoder, trained: NetworkEncoder, split: Split[ImageDataset], used_labels: bool, seed: int
) -> NetworkEncoder:
    """The weights to keep, by a linear probe on labels that training did not use. Never by the test split."""
    bank, held, count = split.train, split.validation, len(split.classes)
    if not len(bank) or (used_labels and not len(held)):
        why = "every label was trained on" if len(bank) else "there are no labels"
        notify(
            f"The trained weights are kept without a check against those of --init, because {why}.",
            kind="the trained weights were not checked against the start",
        )
        return trained
    labels, groups = bank.codes(split.classes), group_keys(bank)

    def held_out(encoder: NetworkEncoder) -> HeldOut:
        known = features(encoder, bank)
        if len(held):
            logits = fit_linear(known, labels, count, groups, seed).logits(features(encoder, held))
            return HeldOut(logits, held.codes(split.classes), held.group_ids())
        return cross_validated_probe(known, labels, groups, count, seed)

    before, after = held_out(start), held_out(trained)
    is_worse = after.errors.mean() > before.errors.mean()
    outcome = "better, so the folder keeps the trained weights."
    if is_worse:
        outcome = "worse, so the folder keeps the weights of --init. The trained ones are in its checkpoint."
    notify(
        f"On {len(before.truth)} held-out training labels, accuracy went from {before.accuracy.value:.1%} to "
        f"{after.accuracy.value:.1%} and the probabilities got {outcome}",
        kind="the trained weights were checked against the start",
    )
    return start if is_worse else trained


def with_finetuning_defaults(request: UserSettings, init: NetworkEncoder) -> UserSettings:
    """Set rates that keep what ``init`` knows: new heads learn first, and the backbone follows slowly."""
    if not request.auto:
        return request
    config = init.backbone.config
    has_labels = request.method_type.needs_labels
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
    if init.outside:
        settings |= {"optim.batch_size": 32, "optim.clip": 1.0, "optim.clip_kind": "global"}
        if init.backbone.bands > 3:
            settings["optim.input_lr_scale"] = 0.1
    return request.with_defaults(settings)
