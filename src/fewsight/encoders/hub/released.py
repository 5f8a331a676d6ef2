"""Released weights in a backbone of ours, at any size and for any bands, so that they can be trained."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import errors, hf_hub_download
from safetensors.torch import load_file

from fewsight.core.config import build_config
from fewsight.core.errors import FewsightError
from fewsight.core.generators import seeded
from fewsight.core.messages import notify
from fewsight.data.bands import check_bands
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.encoders.hub.source import Source, explained, find_source
from fewsight.encoders.network import IMAGENET, NetworkEncoder
from fewsight.encoders.pooling_suffix import split_pooling
from fewsight.nn.backbone import BackboneConfig
from fewsight.nn.build import build_backbone
from fewsight.nn.flops import inference_flops
from fewsight.nn.vit_keys import Weights, from_transformers, resized_positions
from fewsight.nn.weights import load_strictly

_FAMILIES = ("dinov2", "dinov2_with_registers", "vit", "vit_mae")
_USUAL_SIZE = 224
_SIZE_STEPS = (1, 3 / 4, 1 / 2, 7 / 16, 3 / 8, 5 / 16, 1 / 4)
_USUAL_ARGUMENTS = {"in_chans": (3,), "global_pool": ("avg", "token")}


class NotTrainableError(FewsightError):
    """The model may well serve as a frozen encoder, but no backbone of ours can hold it."""


@dataclass(frozen=True)
class Released:
    """Opening reads only the model's description; its weights are fetched when first needed."""

    name: str
    source: Source
    config: BackboneConfig
    """At the size that the model is usually run at."""

    @classmethod
    def open(cls, spec: str) -> "Released":
        name, pooling = split_pooling(spec)
        source = find_source(name)
        with explained(name):
            settings = _timm_settings(source) if source.is_timm else _transformers_settings(source)
        if pooling == "mean" and settings["kind"] == "vit":
            settings["pool"] = "mean"
        elif pooling is not None and (pooling, settings["kind"]) not in (("cls", "vit"), ("head", "timm")):
            raise NotTrainableError(f"'{name}' cannot be trained with @{pooling}. Leave the suffix out.")
        return cls(spec, source, build_config(BackboneConfig, settings))

    @property
    def has_fixed_size(self) -> bool:
        if self.config.kind == "vit":
            return False
        from fewsight.nn.timm_net import timm_arguments

        return "img_size" in timm_arguments(self.config.name, self.config.size, 3)

    def at(self, size: int) -> BackboneConfig:
        """The backbone at the nearest size that it can take."""
        step = self.config.patch if self.config.kind == "vit" else 16
        size = self.config.size if self.has_fixed_size else max(2, round(size / step)) * step
        return self.config.model_copy(update={"size": size})

    def sizes(self) -> list[int]:
        """The input sizes at which it is worth running, largest first. :meth:`at` rounds them."""
        return [round(self.config.size * step) for step in _SIZE_STEPS]

    def largest_size_within(self, flops: float) -> int:
        """The largest size at which a colour image takes no more than ``flops``, or else the smallest."""
        ladder = [self.at(size) for size in self.sizes()]
        return next((config for config in ladder if inference_flops(config, 3) <= flops), ladder[-1]).size

    def encoder(
        self, size: int, scaling: PixelScaling, bands: Sequence[int] | None, device: torch.device
    ) -> NetworkEncoder:
        """For images with ``scaling``. With other than three bands, the first layer is widened to them."""
        config, (weights, statistics) = self.config.model_copy(update={"size": size}), self._contents
        config, weights = build_config(BackboneConfig, config.model_dump()), dict(weights)
        if config.kind == "vit" and "pos_embed" in weights:
            weights["pos_embed"] = resized_positions(
                weights["pos_embed"], 1 + config.registers, config.grid, antialias=bool(config.registers)
            )
        places, scaling = self._placed(scaling, bands, statistics)
        backbone = build_backbone(config, scaling.bands, seed=0)
        first = next(name for name, weight in backbone.named_parameters() if weight.ndim == 4)
        if first in weights and weights[first].shape[1] == 3:
            weights[first] = torch.einsum("ochw,cb->obhw", weights[first], places)
        load_strictly(backbone, weights, self.name, "Download or save the model again.")
        return NetworkEncoder(self.name, backbone, scaling, device, outside=(self.name,))

    def _placed(
        self, scaling: PixelScaling, bands: Sequence[int] | None, statistics: dict[str, Any]
    ) -> tuple[torch.Tensor, PixelScaling]:
        """[3, bands] how much of each colour's filter each band gets, and the scaling to go with it."""
        check_bands(bands, scaling.bands)
        if scaling.bands == 1:
            colour = PixelScaling(
                low=scaling.low * 3, high=scaling.high * 3, reading=scaling.reading, **statistics
            )
            return torch.eye(3), colour
        if bands is None and scaling.bands != 3:
            notify(
                f"{self.name} knows three bands, so its first layer is spread evenly over all "
                f"{scaling.bands}. It starts better if --bands names red, green and blue.",
                kind="a three-band encoder was spread over more bands",
            )
            return torch.full((3, scaling.bands), 1 / scaling.bands), scaling
        chosen = np.resize(bands or (0, 1, 2), 3)
        mean, std = np.array(scaling.mean), np.array(scaling.std)
        mean[chosen], std[chosen] = statistics["mean"], statistics["std"]
        own = scaling.model_copy(update={"mean": tuple(mean.tolist()), "std": tuple(std.tolist())})
        # The other bands start with zero weight, so the first features are the released model's.
        return torch.eye(scaling.bands)[chosen], own

    @cached_property
    def _contents(self) -> tuple[Weights, dict[str, Any]]:
        with explained(self.name), seeded(0, "released"):
            if self.source.is_timm:
                from fewsight.encoders.hub.timm import load_timm

                parts = load_timm(self.source)
                prefix = "net." if self.config.kind == "timm" else ""
                weights = {prefix + key: value for key, value in parts.backbone.model.state_dict().items()}
                return weights, {"mean": parts.preprocessing.mean, "std": parts.preprocessing.std}
            weights = from_transformers(load_file(_file(self.source, "model.safetensors")), self.config)
            return weights, _statistics(self.source)


def _timm_settings(source: Source) -> dict[str, Any]:
    from fewsight.nn.timm_net import plain_vit_settings

    described, name = source.config, source.config["architecture"]
    bands, size, _ = described.get("pretrained_cfg", {}).get("input_size", (3, _USUAL_SIZE, 0))
    changed = dict(described.get("model_args", {}))
    # Saving records these even when they are the architecture's own.
    for key in (
        "num_classes",
        *(key for key, usual in _USUAL_ARGUMENTS.items() if changed.get(key) in usual),
    ):
        changed.pop(key, None)
    if changed or bands != 3:
        raise NotTrainableError(
            f"'{source.name}' is not timm's {name} as published, so it can only be used frozen. "
            "Name another model."
        )
    return (plain_vit_settings(name) or {"kind": "timm", "name": name}) | {"size": size}


def _transformers_settings(source: Source) -> dict[str, Any]:
    described, family = source.config, source.config["model_type"]
    is_dino, width = family.startswith("dinov2"), described.get("hidden_size", 0)
    is_plain = (
        family in _FAMILIES
        and (described.get("mlp_ratio", 4) * width if is_dino else described["intermediate_size"])
        == 4 * width
        and (described.get("hidden_act", "gelu"), described.get("num_channels", 3)) == ("gelu", 3)
        and not described.get("use_swiglu_ffn")
    )
    if not is_plain:
        raise NotTrainableError(
            f"'{source.name}' can only be used frozen. Training can start from DINOv2 (up to large), ViT and "
            "MAE models of transformers, from any timm model, and from fewsight's own folders."
        )
    patch, size = described["patch_size"], described["image_size"]
    return {
        "kind": "vit",
        # DINOv2 stores positions for 518 pixels, but its processor gives it 224.
        "size": min(size, _USUAL_SIZE) // patch * patch if is_dino else size // patch * patch,
        "patch": patch,
        "width": width,
        "depth": described["num_hidden_layers"],
        "heads": described["num_attention_heads"],
        "registers": described.get("num_register_tokens", 0),
        "layer_scale": float(is_dino),
        "norm_eps": described.get("layer_norm_eps", 1e-6 if is_dino else 1e-12),
    }


def _file(source: Source, name: str) -> Path:
    folder = Path(source.location)
    return folder / name if folder.is_dir() else Path(hf_hub_download(source.location, name))


def _statistics(source: Source) -> dict[str, Any]:
    with suppress(errors.RemoteEntryNotFoundError):
        if (path := _file(source, "preprocessor_config.json")).exists():
            described = json.loads(path.read_text("utf-8"))
            if not described.get("do_normalize", True):
                return {"mean": (0.0,) * 3, "std": (1.0,) * 3}
            return {key: tuple(np.resize(described[f"image_{key}"], 3).tolist()) for key in ("mean", "std")}
    usual = {"mean": (0.5,) * 3, "std": (0.5,) * 3} if source.config["model_type"] == "vit" else IMAGENET
    notify(
        f"'{source.name}' has no preprocessor_config.json, so its family's usual statistics apply: {usual}.",
        kind="a model's usual pixel statistics were assumed",
    )
    return usual
