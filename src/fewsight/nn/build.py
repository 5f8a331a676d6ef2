"""From settings to an untrained backbone."""

from fewsight.core.devices import seeded
from fewsight.nn.backbone import Backbone, BackboneConfig
from fewsight.nn.vit import VisionTransformer


def build_backbone(config: BackboneConfig, bands: int, seed: int) -> Backbone:
    """The same seed gives the same weights, whatever method goes on to train them."""
    with seeded(seed, "backbone"):
        if config.kind == "vit":
            return VisionTransformer(config, bands)
        # Importing timm takes seconds, which a ViT need not pay.
        from fewsight.nn.conv import ConvNet

        return ConvNet(config, bands)
