"""``--init``: the weights to start from, and settings that are gentle with them."""

from collections.abc import Sequence
from dataclasses import replace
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
from fewsight.methods.registry import parse_method
from fewsight.nn.backbone import BackboneConfig
from fewsight.nn.flops import inference_flops
from fewsight.training.defaults import bank_limit, nominal_flops
from fewsight.training.recipe import UserSettings

# These change how a ViT is trained or read out, but not its weights.
_FREE_WITH_INIT = {"backbone.drop_path", "backbone.pool"}
_PASSES_WANTED = 40
"""Forward passes for each image that a time budget should cover, counting scoring and backward work."""
_MOST_IMAGES_COUNTED = 2000
# An image is scored before and after training, in float32, which may take twice as long.
_PASSES_TO_SCORE, _SHARE_TO_SCORE, _SMALLEST_BANK = 4, 0.2, 500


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
    if request.auto and request.budget.is_time:
        passes = (
            _PASSES_WANTED * min(len(images), _MOST_IMAGES_COUNTED)
            + _PASSES_TO_SCORE * tested / _SHARE_TO_SCORE
        )
        size = released.largest_size_within(nominal_flops(device, request.budget) / passes)
    size = request.settings.get("backbone.size", size)
    return released.encoder(size, PixelScaling.fit(images), bands, device)


def with_affordable_bank(request: UserSettings, init: NetworkEncoder, device: torch.device) -> UserSettings:
    """The default limit on the probes' labels is meant for a small network."""
    if not (request.auto and request.budget.is_time):
        return request
    each = _PASSES_TO_SCORE * inference_flops(init.backbone.config, init.backbone.bands)
    affordable = max(_SMALLEST_BANK, int(_SHARE_TO_SCORE * nominal_flops(device, request.budget) / each))
    return replace(
        request, settings={"probe.bank_limit": min(affordable, bank_limit(request.budget))} | request.settings
    )


def finetuning_settings(request: UserSettings, init: NetworkEncoder, is_gentle: bool = True) -> UserSettings:
    """The request with the backbone of ``init``, and defaults that keep what it knows."""
    config = init.backbone.config
    fixed = flatten({"backbone": config.model_dump()})
    for key, value in request.settings.items():
        asked = tuple(map(tuple, value)) if key == "backbone.stages" and isinstance(value, list) else value
        if key in fixed and key not in _FREE_WITH_INIT and asked != fixed[key]:
            raise FewsightError(
                f"The backbone of --init has {key} = {fixed[key]}, not {value}. Leave it unset."
            )
    method = parse_method(request.method)[0]
    needed = method.backbone_settings(request.method_config())
    for key, value in needed.items():
        if key not in ("pool", "causal_block") and getattr(config, key) != value:
            raise FewsightError(
                f"{method.name} needs backbone.{key} = {value}, and the weights of --init were made with "
                f"{getattr(config, key)}. Choose another method, such as dino, mae or supervised."
            )
    fixed |= flatten({"backbone": needed})
    gentle = _gentle(config, init, method.needs_labels) if is_gentle and request.auto else {}
    return replace(request, settings=gentle | fixed | request.settings)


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


def _gentle(config: BackboneConfig, init: NetworkEncoder, has_labels: bool) -> dict[str, Any]:
    """New heads learn first, and quickly. The backbone follows slowly, and most slowly near its input."""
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
    return settings
