"""Models of timm, with the preprocessing in their pretrained config."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import timm
import torch
from PIL import Image
from torch import Tensor, nn

from fewsight.core.errors import FewsightError
from fewsight.encoders.hub.frozen import FrozenNet, HiddenStates
from fewsight.encoders.hub.source import ModelSource, NotTrainableError, unfitting_weights
from fewsight.encoders.preprocessing import Crop, LibraryProcessor
from fewsight.nn.ops.memory_format import for_convolution
from fewsight.nn.timm_net import _read_out, plain_vit_settings

_USUAL_SIZE = 224
# Saving a model records these arguments even when they are the architecture's own.
_USUAL_ARGUMENTS = {"in_chans": (3,), "global_pool": ("avg", "token")}


def timm_backbone_settings(source: ModelSource) -> dict[str, Any]:
    """Return the settings of the backbone of ours that holds this model."""
    name = source.config["architecture"]
    bands, size, _ = source.config.get("pretrained_cfg", {}).get("input_size", (3, _USUAL_SIZE, 0))
    is_changed = any(
        key != "num_classes" and value not in _USUAL_ARGUMENTS.get(key, ())
        for key, value in source.config.get("model_args", {}).items()
    )
    if is_changed or bands != 3:
        raise NotTrainableError(
            f"'{source.name}' is not timm's {name} as published, so it can only be used frozen. "
            "Name another model."
        )
    settings = plain_vit_settings(name) or {"kind": "timm", "name": name}
    return settings | {"size": size}


class FrozenTimmNet(FrozenNet):
    """Reads a timm model as ``nn.timm_net`` does, whatever arguments it was built with."""

    def hidden_states(self, pixel_values: Tensor, **others: Tensor) -> HiddenStates:
        if self.pooling == "cls" and getattr(self.model, "cls_token", None) is not None:
            states = self.model.forward_features(pixel_values)
            return HiddenStates(states[:, getattr(self.model, "num_prefix_tokens", 1) :], states[:, 0], None)
        pooled, patches = _read_out(self.model, self.model.forward_features(for_convolution(pixel_values)))
        return HiddenStates(patches, None, pooled)


def load_timm(source: ModelSource) -> tuple[FrozenNet, LibraryProcessor]:
    """Return the model without its classifier, and its own preprocessing."""
    with _missing_keys() as missing:
        model = timm.create_model(source.location, pretrained=True, num_classes=0)
    if missing:
        raise unfitting_weights(source.name, sorted(missing), len(model.state_dict()))
    settings = timm.data.resolve_model_data_config(model)
    channels, height, width = settings["input_size"]
    if channels not in (1, 3):
        raise FewsightError(
            f"The encoder '{source.name}' takes {channels} bands. Name one for grey or colour."
        )
    transform = timm.data.create_transform(**settings, is_training=False)
    mean = tuple(settings["mean"])
    std = tuple(settings["std"])
    processor = LibraryProcessor(
        apply=partial(_transformed, transform, "RGB" if channels == 3 else "L"),
        size=(height, width),
        mean=mean,
        std=std,
        settings=(mean, std, settings),
        crop=_crop_of(settings),
    )
    return FrozenTimmNet(model, "head", channels, source.config), processor


def _crop_of(settings: dict[str, Any]) -> Crop | None:
    _, height, width = settings["input_size"]
    side = math.floor(height / settings["crop_pct"])
    is_usual = (
        height == width <= side
        and settings["crop_mode"] in ("center", "squash")
        and settings["interpolation"] in ("bilinear", "bicubic")
    )
    if not is_usual:
        return None
    resized = (side, side) if settings["crop_mode"] == "squash" else side
    return Crop(resized=resized, interpolation=settings["interpolation"], library="timm")


def _transformed(
    transform: Callable[[Image.Image], Tensor], mode: str, pictures: Sequence[Image.Image]
) -> dict[str, Tensor]:
    return {"pixel_values": torch.stack([transform(picture.convert(mode)) for picture in pictures])}


@contextmanager
def _missing_keys() -> Iterator[set[str]]:
    """Collect the names of the tensors that are left unloaded in models built inside the block.

    Without its classifier timm loads loosely, and only logs what was missing.
    """
    missing: set[str] = set()
    with ExitStack() as hooks:

        def watch(parent: nn.Module, _name: str, _child: nn.Module) -> None:
            hooks.enter_context(
                parent.register_load_state_dict_post_hook(lambda _, keys: missing.update(keys.missing_keys))
            )

        hooks.enter_context(nn.modules.module.register_module_module_registration_hook(watch))
        yield missing
