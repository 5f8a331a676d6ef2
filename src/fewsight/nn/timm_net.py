"""Any timm architecture as a backbone."""

from difflib import get_close_matches
from functools import lru_cache
from typing import Any, NamedTuple

import timm
import torch
from timm.models import group_parameters
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from fewsight.core.errors import FewsightError
from fewsight.nn.backbone import Backbone, BackboneConfig, Encoded
from fewsight.nn.ops.memory_format import for_convolution


def timm_arguments(name: str, size: int, bands: int) -> dict[str, Any]:
    if not timm.is_model(name) or ":" in name:
        nearest = get_close_matches(name, timm.list_models(), n=1)
        hint = f"Did you mean '{nearest[0]}'?" if nearest else "timm.list_models() has the names."
        raise FewsightError(f"timm has no architecture '{name}'. {hint}")
    released = timm.get_pretrained_cfg(name)
    sized = {"img_size": size} if released is not None and released.fixed_input_size else {}
    return {"in_chans": bands, "num_classes": 0, **sized}


class TimmNet(Backbone):
    version = 1

    def __init__(self, config: BackboneConfig, bands: int) -> None:
        super().__init__()
        self.config, self.bands = config, bands
        self.width = measure(config.name, config.size, config.size, bands).width
        self.net: Any = _create(config.name, config.size, bands)

    @property
    def token_width(self) -> int:
        return measure(self.config.name, self.config.size, self.config.size, self.bands).token_width

    def forward(self, images: torch.Tensor) -> Encoded:
        return _encode(self.net, images)

    def saliency(self, images: torch.Tensor) -> torch.Tensor:
        return self(images).tokens.norm(dim=-1)

    def last_pooled(self, images: torch.Tensor, blocks: int) -> torch.Tensor:
        if not hasattr(self.net, "forward_intermediates"):
            raise FewsightError(f"timm does not show the blocks of {self.config.name}. Use another protocol.")
        maps = self.net.forward_intermediates(images, indices=blocks, intermediates_only=True)
        return torch.cat([stage.mean(dim=(2, 3)) for stage in maps], dim=1)

    def layers(self) -> list[list[nn.Parameter]]:
        if not hasattr(self.net, "group_matcher"):
            return [list(self.parameters())]
        groups = group_parameters(self.net, self.net.group_matcher(coarse=False), return_values=True)
        return [list(groups[depth]) for depth in sorted(groups)]

    def timm_model(self) -> tuple[str, dict[str, Any], dict[str, torch.Tensor]]:
        name = self.config.name
        return name, timm_arguments(name, self.config.size, self.bands), self.net.state_dict()


def _create(name: str, size: int, bands: int) -> nn.Module:
    net = timm.create_model(name, **timm_arguments(name, size, bands))
    return net.to(memory_format=torch.channels_last)


def _encode(net: Any, images: torch.Tensor) -> Encoded:
    states = net.forward_features(for_convolution(images))
    if states.ndim == 3:
        tokens = states[:, getattr(net, "num_prefix_tokens", 0) :]
    else:
        tokens = states.flatten(1, 2) if getattr(net, "output_fmt", "") == "NHWC" else states.flatten(2).mT
    return Encoded(net.forward_head(states, pre_logits=True), tokens)


class Shape(NamedTuple):
    width: int
    token_width: int
    grid: int
    macs: float
    parameters: int


@lru_cache(maxsize=64)
def measure(name: str, size: int, input_size: int, bands: int = 3) -> Shape:
    """Of the architecture built for ``size`` and given ``input_size``, from a pass that computes nothing."""
    try:
        with torch.device("meta"), torch.no_grad(), FlopCounterMode(display=False) as counter:
            net = _create(name, size, bands).eval().requires_grad_(False)
            pooled, tokens = _encode(net, torch.empty(1, bands, input_size, input_size))
    except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise FewsightError(
            f"timm's {name} cannot take {input_size}-pixel images of {bands} bands ({error}). Change "
            "backbone.size, use views of one size, or choose another architecture."
        ) from error
    parameters = sum(parameter.numel() for parameter in net.parameters())
    grid = round(tokens.shape[1] ** 0.5)
    return Shape(pooled.shape[1], tokens.shape[2], grid, counter.get_total_flops() / 2, parameters)


def plain_vit_settings(name: str) -> dict[str, Any] | None:
    """Backbone settings with which our own ViT is this architecture, if there are any."""
    with torch.device("meta"):
        net: Any = timm.create_model(name, **timm_arguments(name, 224, 3))
    if type(net) is not timm.models.VisionTransformer or type(net.patch_embed) is not timm.layers.PatchEmbed:
        return None
    block, width = net.blocks[0], net.embed_dim
    is_plain = (
        type(block) is timm.models.vision_transformer.Block
        and type(block.mlp) is timm.layers.Mlp
        and type(net.norm) is timm.layers.LayerNorm
        and (net.global_pool, net.reg_token, net.no_embed_class) == ("token", None, False)
        and (block.mlp.fc1.out_features, type(block.mlp.act)) == (4 * width, nn.GELU)
        and block.attn.qkv.bias is not None
        and not any(isinstance(part, nn.LayerNorm) for part in (net.norm_pre, block.attn.q_norm, net.fc_norm))
    )
    if not is_plain:
        return None
    return {
        "kind": "vit",
        "patch": net.patch_embed.patch_size[0],
        "width": width,
        "depth": len(net.blocks),
        "heads": block.attn.num_heads,
        "layer_scale": 0.0 if isinstance(block.ls1, nn.Identity) else 1e-5,
        "norm_eps": net.norm.eps,
    }
