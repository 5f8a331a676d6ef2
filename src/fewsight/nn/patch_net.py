"""Defines the convolutional net that ``run`` trains from scratch: whitened patches in, several stages out."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import nn
from torch.nn import functional

from fewsight.nn.backbone import BackboneConfig, Encoded, map_sides
from fewsight.nn.ops.compiling import compilable
from fewsight.nn.ops.memory_format import for_convolution
from fewsight.nn.staged import StagedNet

# In standardised pixels. Weaker directions of a patch hold mostly noise, and are not stretched further.
_PATCH_FLOOR = 0.03
# Odd, so that the patches sampled do not line up with the blocks of a JPEG.
_PATCH_SPACING = 5


class WhitenedConv(nn.Conv2d):
    """A first layer that learns from whitened patches, in which fine detail weighs as much as colour."""

    whitening: torch.Tensor

    def __init__(self, bands: int, width: int, stride: int) -> None:
        super().__init__(bands, width, stride + 2, stride, padding=1, bias=False)
        self.register_buffer("whitening", torch.eye(bands * (stride + 2) ** 2))

    def filters(self) -> torch.Tensor:
        """Return the filters that apply to the pixels as they are."""
        return (self.weight.flatten(1) @ self.whitening).view(self.weight.shape)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return functional.conv2d(images, self.filters(), None, self.stride, self.padding)

    @torch.no_grad()
    def fit(self, images: torch.Tensor) -> None:
        """Set the ZCA whitening from standardised ``images``, unless it has been set before."""
        if not torch.equal(self.whitening.cpu(), torch.eye(len(self.whitening))):
            return
        patches = functional.unfold(images.cpu().double(), self.kernel_size, stride=_PATCH_SPACING)
        patches = patches.mT.flatten(0, 1)
        variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))
        self.whitening.copy_((directions * (variances + _PATCH_FLOOR) ** -0.5 @ directions.T).float())


def _stage(first: Sequence[nn.Module], width: int, layers: int) -> nn.Sequential:
    stage = nn.Sequential(*first, nn.BatchNorm2d(width), nn.ReLU(True))
    for _ in range(layers - 1):
        stage.extend([nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU(True)])
    return stage


class _Stages(nn.ModuleList):
    @compilable
    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        """Return the map of each stage."""
        maps = [for_convolution(images)]
        for stage in self:
            maps.append(stage(maps[-1]))
        return maps[1:]


def cell_window(side: int, cells: int) -> tuple[int, int]:
    """Return the size and the stride of ``cells`` equal windows that cover a side."""
    stride = side // cells
    return side - (cells - 1) * stride, stride


class PatchNet(StagedNet):
    """Convolutions on whitened patches, with max pooling between the stages.

    Training reads the mean of the last stage, through :meth:`trunk`. With ``readout``, the features are the
    means of every stage over a grid. If those are too many, a fitted ``projection`` reduces them. Where
    flips are to be ignored, those of an image and of its mirror image are averaged.
    """

    version = 1
    is_own_code = True

    def __init__(self, config: BackboneConfig, bands: int) -> None:
        super().__init__()
        self.config = config
        self.bands = bands
        widths = [width for width, _ in config.stages]
        self.net = _Stages([_stage([WhitenedConv(bands, widths[0], config.stride)], *config.stages[0])])
        for before, (width, layers) in zip(widths, config.stages[1:], strict=False):
            first = [nn.MaxPool2d(2, ceil_mode=True), nn.Conv2d(before, width, 3, 1, 1, bias=False)]
            self.net.append(_stage(first, width, layers))
        for layer in self.net.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.normal_(layer.weight, std=(2 / (9 * layer.out_channels)) ** 0.5)
        self.net.to(memory_format=torch.channels_last)

        self.grids = config.readout or (*[0] * (len(widths) - 1), 1)
        self.is_mirrored = "flip" in config.ignores and max(self.grids) > 1
        read = sum(width * cells**2 for width, cells in zip(widths, self.grids, strict=True))
        self.width = min(read, config.features) if config.readout else read
        self.projection = nn.Linear(read, self.width).requires_grad_(False) if self.width < read else None

    @classmethod
    def describe(cls, config: BackboneConfig) -> str:
        widths = "-".join(str(width) for width, _ in config.stages)
        return f"a convolutional net on whitened patches (widths {widths})"

    @property
    def token_width(self) -> int:
        return self.config.stages[-1][0]

    def token_grid(self, height: int, width: int) -> tuple[int, int]:
        return self.sides(height)[-1], self.sides(width)[-1]

    def sides(self, size: int) -> list[int]:
        """Return the side of each stage's map, for an input of this side."""
        return map_sides(size, self.config.stride, len(self.config.stages))

    def trunk(self) -> Self:
        if not self.config.readout:
            return self
        with torch.device("meta"):
            trunk = type(self)(self.config.model_copy(update={"readout": ()}), self.bands)
        trunk.net = self.net
        return trunk

    def fit_input(self, images: torch.Tensor) -> None:
        """Whiten the first layer's patches by these standardised images, unless that has been done."""
        next(layer for layer in self.modules() if isinstance(layer, WhitenedConv)).fit(images)

    def unprojected(self, images: torch.Tensor) -> torch.Tensor:
        """Return [B, R]: the means over each stage's grid, side by side, of the images as they are."""
        return self._read(self.net(images))

    def _read(self, maps: Sequence[torch.Tensor]) -> torch.Tensor:
        means = []
        for stage, cells in zip(maps, self.grids, strict=True):
            if cells == 1:
                # With the channels last, the gradient comes back in the layout that the stage has.
                means.append(stage.flatten(2).mT.mean(dim=1))
            elif cells:
                sizes, strides = zip(
                    *(cell_window(int(side), cells) for side in stage.shape[2:]), strict=True
                )
                means.append(functional.avg_pool2d(stage, sizes, strides).flatten(1))
        return torch.cat(means, dim=1)

    def forward(self, images: torch.Tensor) -> Encoded:
        maps = self.net(images)
        read = self._read(maps)
        if self.is_mirrored:
            read = (read + self.unprojected(images.flip(3))) / 2
        return Encoded(read if self.projection is None else self.projection(read), maps[-1].flatten(2).mT)

    def layers(self) -> list[list[nn.Parameter]]:
        layers: list[list[nn.Parameter]] = []
        for module in self.net.modules():
            if isinstance(module, nn.Conv2d):
                layers.append([])
            if own := list(module.parameters(recurse=False)):
                layers[-1] += own
        return layers

    def macs(self, size: int, *, pooled_only: bool = False, kept: int | None = None) -> float:
        projecting = 0 if self.projection is None else self.projection.weight.numel()
        return (1 + self.is_mirrored) * self.stage_macs(size) + projecting

    def stage_macs(self, size: int) -> float:
        """Return the multiply-adds of one pass through the stages."""
        macs = 0.0
        inputs = (self.config.stride + 2) ** 2 * self.bands
        for (width, layers), side in zip(self.config.stages, self.sides(size), strict=True):
            macs += side**2 * width * (inputs + 9 * (layers - 1) * width)
            inputs = 9 * width
        return macs

    def input_layer_macs(self, size: int) -> float:
        return (self.sides(size)[0] * (self.config.stride + 2)) ** 2 * self.bands * self.config.stages[0][0]
