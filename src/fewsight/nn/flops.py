"""Counts the cost of heads and of whole encoders from their sizes. A multiply-add (MAC) is two FLOPs."""

from functools import cache

import torch
from torch import nn

from fewsight.nn.backbone import BackboneConfig
from fewsight.nn.build import build_backbone
from fewsight.nn.projectors import Prototypes


def head_macs(head: nn.Module) -> float:
    """Return the multiply-adds of one vector going through every linear map in ``head``."""
    linear = sum(layer.weight.numel() for layer in head.modules() if isinstance(layer, nn.Linear))
    return linear + sum(layer.directions.numel() for layer in head.modules() if isinstance(layer, Prototypes))


@cache
def inference_flops(config: BackboneConfig, bands: int) -> float:
    """Return the FLOPs that the pooled feature of one whole image takes."""
    with torch.device("meta"):
        return 2 * build_backbone(config, bands, 0).macs(config.size, pooled_only=True)
