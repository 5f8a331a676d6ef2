"""Builds an untrained backbone from its settings."""

import torch

from fewsight.core.generators import private_initialisation, seeded
from fewsight.nn.backbone import Backbone, BackboneConfig
from fewsight.nn.conv import ConvNet
from fewsight.nn.patch_net import PatchNet
from fewsight.nn.plugin_net import PluginNet
from fewsight.nn.vit import VisionTransformer


def backbone_type(kind: str) -> type[Backbone]:
    """Return the class that builds backbones of this ``backbone.kind``."""
    if kind == "vit":
        return VisionTransformer
    if kind == "conv":
        return ConvNet
    if kind == "patchnet":
        return PatchNet
    if kind == "timm":
        # Importing timm takes seconds, which our own networks need not pay.
        from fewsight.nn.timm_net import TimmNet

        return TimmNet
    return PluginNet


def build_backbone(config: BackboneConfig, bands: int, seed: int) -> Backbone:
    """Build an untrained backbone. The same seed gives the same weights, whichever method trains them."""
    kind = backbone_type(config.kind)
    seeding = private_initialisation if kind.is_own_code else seeded
    with seeding(seed, "backbone"):
        return kind(config, bands)


def empty_backbone(config: BackboneConfig, bands: int) -> Backbone:
    """Build a backbone to load weights into. A ViT draws none of its own, which takes seconds."""
    if config.kind != "vit":
        return build_backbone(config, bands, seed=0)
    with torch.device("meta"):
        return build_backbone(config, bands, seed=0).to_empty(device="cpu")


def parameter_count(config: BackboneConfig, bands: int, is_whitened: bool = False) -> int:
    """Count the parameters of a backbone, and of its whitening layer, without making them."""
    with torch.device("meta"):
        backbone = build_backbone(config, bands, 0)
    whitening = backbone.width * (backbone.width + 1) if is_whitened else 0
    return sum(parameter.numel() for parameter in backbone.parameters()) + whitening
