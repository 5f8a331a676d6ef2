"""Wraps any timm architecture as a backbone."""

from contextlib import suppress
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

import timm
import torch
from timm.models import group_parameters
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from fewsight.core.errors import FewsightError
from fewsight.nn.backbone import Backbone, BackboneConfig, Encoded, Footprint
from fewsight.nn.ops.memory_format import for_convolution

_MOST_MAPS = 5
"""A ResNet has so many stages. A transformer shows every block."""


def timm_arguments(name: str, size: int, bands: int) -> dict[str, Any]:
    """Return the arguments of ``timm.create_model`` for this input, or refuse an unknown name."""
    if not timm.is_model(name) or ":" in name:
        nearest = get_close_matches(name, timm.list_models(), n=1)
        hint = f"Did you mean '{nearest[0]}'?" if nearest else "timm.list_models() has the names."
        raise FewsightError(f"timm has no architecture '{name}'. {hint}")
    pretrained = timm.get_pretrained_cfg(name)
    sized = {"img_size": size} if pretrained is not None and pretrained.fixed_input_size else {}
    return {"in_chans": bands, "num_classes": 0, **sized}


class TimmNet(Backbone):
    """The timm architecture that ``backbone.name`` names, without its classifier."""

    version = 1

    def __init__(self, config: BackboneConfig, bands: int) -> None:
        super().__init__()
        self.config = config
        self.bands = bands
        self.width = self._footprint(config.size, config.size).width
        self.net: Any = _create(config.name, config.size, bands, config.last_stage)

    @classmethod
    def describe(cls, config: BackboneConfig) -> str:
        return f"timm's {config.name}" + ("" if config.last_stage else " without its last stage")

    @property
    def token_width(self) -> int:
        return self._footprint(self.config.size, self.config.size).token_width

    def token_grid(self, height: int, width: int) -> tuple[int, int]:
        return self._footprint(height, width).grid

    def forward(self, images: torch.Tensor) -> Encoded:
        return _read_out(self.net, self.net.forward_features(for_convolution(images)))

    @property
    def inner_widths(self) -> tuple[int, ...]:
        return _inner_widths(self.config.name, self.config.size, self.bands) if self.config.last_stage else ()

    def multilayer(self, images: torch.Tensor) -> torch.Tensor:
        if not self.inner_widths:
            return self.pooled(images)
        return torch.cat(_pooled_and_inner(self.net, images), dim=1)

    def feature_maps(self, images: torch.Tensor, first: int | None = None) -> list[torch.Tensor]:
        if not self.inner_widths:
            return super().feature_maps(images)
        stages = len(self.net.feature_info)
        indices = list(range(stages))[:first][-_MOST_MAPS:]
        return self.net.forward_intermediates(
            for_convolution(images), indices=indices, stop_early=True, intermediates_only=True
        )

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

    def macs(self, size: int, *, pooled_only: bool = False, kept: int | None = None) -> float:
        return self._footprint(size, size).macs

    def timm_model(self) -> tuple[str, dict[str, Any], dict[str, torch.Tensor]]:
        name = self.config.name
        if not self.config.last_stage:
            raise FewsightError(f"timm cannot load {name} without its last stage. Use --format onnx.")
        return name, timm_arguments(name, self.config.size, self.bands), self.net.state_dict()

    def _footprint(self, height: int, width: int) -> Footprint:
        config = self.config
        return _measure(config.name, config.size, self.bands, config.last_stage, height, width)


def _create(name: str, size: int, bands: int, last_stage: bool = True) -> nn.Module:
    net: Any = timm.create_model(name, **timm_arguments(name, size, bands))
    if not last_stage:
        if not has_stages_to_drop(net):
            raise FewsightError(
                f"backbone.last_stage=false is for ResNets, and {name} is none. Leave it unset."
            )
        net.layer4 = nn.Sequential()
    return net.to(memory_format=torch.channels_last)


def has_stages_to_drop(net: nn.Module) -> bool:
    """Tell whether the network still pools a sound map once its last stage is emptied."""
    return type(net) is timm.models.ResNet


def _is_channels_last(net: nn.Module) -> bool:
    return getattr(net, "output_fmt", "") == "NHWC"


def _read_out(net: Any, states: torch.Tensor) -> Encoded:
    """Return the pooled feature and the tokens, from what ``forward_features`` gave."""
    if states.ndim == 3:
        tokens = states[:, getattr(net, "num_prefix_tokens", 0) :]
    else:
        tokens = states.flatten(1, 2) if _is_channels_last(net) else states.flatten(2).mT
    return Encoded(net.forward_head(states, pre_logits=True), tokens)


def _pooled_and_inner(net: Any, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the pooled feature, and the mean of the last stage but one."""
    states, (before_last, _) = net.forward_intermediates(for_convolution(images), indices=2)
    return _read_out(net, states).pooled, before_last.mean(dim=(2, 3))


@lru_cache(maxsize=64)
def _inner_widths(name: str, size: int, bands: int) -> tuple[int, ...]:
    """Return the width of the last stage but one, if timm shows the stages of this architecture."""
    with suppress(AssertionError, AttributeError, RuntimeError, TypeError, ValueError), torch.device("meta"):
        net = _create(name, size, bands).eval().requires_grad_(False)
        _, inner = _pooled_and_inner(net, torch.empty(1, bands, size, size))
        return (inner.shape[1],)
    return ()


@lru_cache(maxsize=64)
def _measure(name: str, size: int, bands: int, last_stage: bool, height: int, width: int) -> Footprint:
    """Measure the architecture that is built for ``size``, by a pass that computes nothing."""
    try:
        with torch.device("meta"), torch.no_grad(), FlopCounterMode(display=False) as counter:
            net: Any = _create(name, size, bands, last_stage).eval().requires_grad_(False)
            states = net.forward_features(for_convolution(torch.empty(1, bands, height, width)))
            pooled, tokens = _read_out(net, states)
    except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        sides = height if height == width else f"{height}×{width}"
        raise FewsightError(
            f"timm's {name} cannot take {sides}-pixel images of {bands} bands ({error}). Change "
            "backbone.size, use views of one size, or choose another architecture."
        ) from error
    _, count, token_width = tokens.shape
    if states.ndim == 3:
        # A sequence does not show its grid, which has the proportions of the input.
        rows = round((count * height / width) ** 0.5)
    else:
        rows = states.shape[1 if _is_channels_last(net) else 2]
    return Footprint(pooled.shape[1], token_width, (rows, count // rows), counter.get_total_flops() / 2)


def plain_vit_settings(name: str) -> dict[str, Any] | None:
    """Return the backbone settings with which our own ViT is this architecture, if there are any."""
    with torch.device("meta"):
        net: Any = timm.create_model(name, **timm_arguments(name, 224, 3))
    if type(net) is not timm.models.VisionTransformer or type(net.patch_embed) is not timm.layers.PatchEmbed:
        return None
    block = net.blocks[0]
    width = net.embed_dim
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
