"""Defines a small plain convolutional net, which learns more than a ViT in minutes."""

import math
from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from fewsight.core.errors import FewsightError
from fewsight.nn.backbone import BackboneConfig, Encoded
from fewsight.nn.ops.compiling import compilable
from fewsight.nn.ops.memory_format import for_convolution
from fewsight.nn.staged import StagedNet

_MOST_STAGES_IN_TIMM = 5
# A stored folder names the baseline ``random`` by its seed, and a study compares cells by theirs. So a seed
# must keep giving the weights of timm's builder, which spends this many draws on a layer that it discards.
_SKIPPED_DRAWS = 144


def _conv(before: int, after: int, stride: int) -> nn.Conv2d:
    return nn.Conv2d(before, after, 3, stride, 1, bias=False)


def _rounded_width(width: int) -> int:
    """Round to the nearest multiple of 8 that loses under a tenth, as timm does, so that an export fits."""
    nearest = max(8, (width + 4) // 8 * 8)
    return nearest + 8 if nearest < 0.9 * width else nearest


def _layer(before: int, after: int, stride: int) -> nn.Sequential:
    return nn.Sequential(
        OrderedDict(conv=_conv(before, after, stride), bn1=nn.BatchNorm2d(after), act=nn.ReLU(True))
    )


class _Stack(nn.Module):
    def __init__(self, stages: tuple[tuple[int, int], ...], bands: int) -> None:
        super().__init__()
        (before, layers), *others = [(_rounded_width(width), layers) for width, layers in stages]
        self.conv_stem = _conv(bands, before, 2)
        self.bn1 = nn.BatchNorm2d(before)
        self.blocks = nn.ModuleList()
        torch.rand(_SKIPPED_DRAWS)
        if layers > 1:
            self.blocks.append(nn.Sequential(*(_layer(before, before, 1) for _ in range(layers - 1))))
        for width, layers in others:
            self.blocks.append(
                nn.Sequential(_layer(before, width, 2), *(_layer(width, width, 1) for _ in range(layers - 1)))
            )
            before = width
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.normal_(layer.weight, std=(2 / (9 * layer.out_channels)) ** 0.5)

    @compilable
    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        """Return the map of the stem and of each stage."""
        maps = [self.bn1(self.conv_stem(for_convolution(images))).relu_()]
        for stage in self.blocks:
            maps.append(stage(maps[-1]))
        return maps


class ConvNet(StagedNet):
    """A stack of 3×3 convolutions with batch norm and ReLU.

    It is exported as timm's MobileNetV5, whose entry in ``create_model`` takes a plain stack of layers as
    data, so an export needs no code of ours.
    """

    version = 1
    is_own_code = True

    def __init__(self, config: BackboneConfig, bands: int) -> None:
        super().__init__()
        self.config = config
        self.bands = bands
        self.width = _rounded_width(config.stages[-1][0])
        self.net: Any = _Stack(config.stages, bands)
        self.net.to(memory_format=torch.channels_last)

    @classmethod
    def describe(cls, config: BackboneConfig) -> str:
        return f"a convolutional net (widths {'-'.join(str(width) for width, _ in config.stages)})"

    def token_grid(self, height: int, width: int) -> tuple[int, int]:
        stride = 2 ** len(self.config.stages)
        return math.ceil(height / stride), math.ceil(width / stride)

    def forward(self, images: torch.Tensor) -> Encoded:
        tokens = self.net(images)[-1].flatten(2).mT
        return Encoded(tokens.mean(dim=1), tokens)

    @property
    def inner_widths(self) -> tuple[int, ...]:
        return (_rounded_width(self.config.stages[-2][0]),)

    def multilayer(self, images: torch.Tensor) -> torch.Tensor:
        *_, before_last, last = self.net(images)
        return torch.cat([last.mean(dim=(2, 3)), before_last.mean(dim=(2, 3))], dim=1)

    def layers(self) -> list[list[nn.Parameter]]:
        stem = [*self.net.conv_stem.parameters(), *self.net.bn1.parameters()]
        return [stem, *(list(block.parameters()) for stage in self.net.blocks for block in stage)]

    def macs(self, size: int, *, pooled_only: bool = False, kept: int | None = None) -> float:
        macs = 0.0
        before = self.bands
        for width, layers in self.config.stages:
            size = math.ceil(size / 2)
            macs += size**2 * 9 * width * (before + (layers - 1) * width)
            before = width
        return macs

    def input_layer_macs(self, size: int) -> float:
        return math.ceil(size / 2) ** 2 * 9 * self.bands * self.config.stages[0][0]

    def timm_model(self) -> tuple[str, dict[str, Any], dict[str, torch.Tensor]]:
        from timm.models.efficientnet import decode_arch_def

        if len(self.config.stages) > _MOST_STAGES_IN_TIMM:
            raise FewsightError(
                f"timm holds at most {_MOST_STAGES_IN_TIMM} stages of this net. Use --format onnx."
            )
        (stem_width, stem_layers), *stages = self.config.stages
        layout = [[f"cn_r{stem_layers - 1}_k3_s1_c{stem_width}"]] if stem_layers > 1 else []
        layout += [[f"cn_r{layers}_k3_s2_c{width}"] for width, layers in stages]
        arguments = {
            "block_args": decode_arch_def(layout),
            "stem_size": stem_width,
            "stem_bias": False,
            "norm_layer": "batchnorm2d",
            "act_layer": "relu",
            "use_msfa": False,
            "in_chans": self.bands,
            "num_features": self.width,
            "num_classes": 0,
        }
        weights = {
            **self.net.conv_stem.state_dict(prefix="conv_stem.conv."),
            **self.net.bn1.state_dict(prefix="conv_stem.bn."),
            **self.net.blocks.state_dict(prefix="blocks."),
        }
        # timm adds a convolution, a norm and a ReLU after pooling. These leave features as they are, since
        # none is negative.
        norm = nn.BatchNorm2d(self.width)
        weights |= norm.state_dict(prefix="norm_head.")
        weights["norm_head.running_var"] = torch.full((self.width,), 1 - norm.eps)
        weights["conv_head.weight"] = torch.eye(self.width)[..., None, None]
        return "mobilenetv5_base", arguments, weights
