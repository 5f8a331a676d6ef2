"""Multiply-adds of one forward pass on one image, from the sizes alone. Only matrix work counts."""

from functools import cache

import torch
from torch import nn

from fewsight.nn import plugin_net
from fewsight.nn.backbone import Backbone, BackboneConfig
from fewsight.nn.build import build_backbone
from fewsight.nn.projectors import Prototypes


def block_macs(width: int, tokens: int) -> float:
    return 12 * tokens * width**2 + 2 * tokens**2 * width


def head_macs(head: nn.Module) -> float:
    """For one vector through every linear map in ``head``."""
    linear = sum(layer.weight.numel() for layer in head.modules() if isinstance(layer, nn.Linear))
    return linear + sum(layer.directions.numel() for layer in head.modules() if isinstance(layer, Prototypes))


def input_layer_macs(backbone: Backbone, size: int) -> float:
    config = backbone.config
    if config.kind == "timm" or config.is_plugin:
        return 0.0
    if config.kind == "conv":
        return ((size + 1) // 2) ** 2 * 9 * backbone.bands * config.stages[0][0]
    return (size // config.patch) ** 2 * config.patch**2 * backbone.bands * config.width


def backbone_macs(
    backbone: Backbone, size: int, *, pooled_only: bool = False, kept: int | None = None
) -> float:
    """``kept`` is the number of patches that a ViT is given, if not all."""
    config = backbone.config
    if config.is_plugin:
        return plugin_net.measure(config, size, backbone.bands).macs
    if config.kind == "timm":
        from fewsight.nn.timm_net import measure

        return measure(config.name, config.size, size, backbone.bands).macs
    if config.kind == "conv":
        macs, before = 0.0, backbone.bands
        for width, layers in config.stages:
            size = (size + 1) // 2
            macs += size**2 * 9 * width * (before + (layers - 1) * width)
            before = width
        return macs
    width, tokens = config.width, (kept or (size // config.patch) ** 2) + config.cls_token + config.registers
    blocks = [block_macs(width, tokens)] * config.depth
    if pooled_only and config.pool == "cls":
        blocks[-1] = (2 * tokens + 10) * width**2 + 2 * tokens * width
    # On average, drop path skips this share of each block.
    skipped = [getattr(block, "drop_path", 0.0) for block in backbone.get_submodule("blocks").children()]
    return input_layer_macs(backbone, size) + sum(m * (1 - s) for m, s in zip(blocks, skipped, strict=True))


@cache
def inference_flops(config: BackboneConfig, bands: int) -> float:
    """For the features of one whole image."""
    with torch.device("meta"):
        return 2 * backbone_macs(build_backbone(config, bands, 0), config.size, pooled_only=True)


def trained_backbone_macs(
    backbone: Backbone, size: int, *, pooled_only: bool = False, kept: int | None = None
) -> float:
    """Forward and backward: three times the forward pass, but the pixels need no gradient."""
    return 3 * backbone_macs(backbone, size, pooled_only=pooled_only, kept=kept) - input_layer_macs(
        backbone, size
    )
