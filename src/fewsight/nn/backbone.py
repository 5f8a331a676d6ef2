"""Defines what every trainable backbone offers, and the settings that choose one."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import nn

from fewsight.core.config import ADDED_LATER, Config, ExtensibleConfig
from fewsight.core.plugins import Registry
from fewsight.nn.ops.memory_format import lay_out_filters

BUILT_IN_KINDS = ("vit", "conv", "patchnet", "timm")
STAGED_KINDS = ("conv", "patchnet")
"""The kinds that ``stages`` shapes."""


class Network(nn.Module):
    """A user's backbone, built as ``Network(config, bands)``. Its pooled feature is the mean of its map."""

    name: ClassVar[str]
    """What ``backbone.kind`` takes. Its settings are in the table ``backbone.NAME``."""
    config_type: ClassVar[type[Config]] = Config

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Turn standardised images [B, C, S, S] into a map [B, D, H, W], for any S that the views have."""
        raise NotImplementedError

    def layers(self) -> list[list[nn.Parameter]]:
        """Return every parameter, by depth, for ``optim.layer_decay`` and ``optim.train_blocks``."""
        return [list(self.parameters())]


NETWORKS: Registry[type[Network]] = Registry("backbone")


def map_sides(size: int, stride: int, stages: int) -> list[int]:
    """Return the side of each stage's map in a ``patchnet``."""
    return [math.ceil(size // stride / 2**stage) for stage in range(stages)]


class BackboneConfig(ExtensibleConfig):
    """The table ``backbone`` of a recipe. From ``patch`` on, the keys are those of the ViT."""

    kind: str = "vit"
    """``vit``, ``conv``, ``patchnet``, ``timm`` or a plugin's name."""
    size: int = Field(64, ge=8)
    """The side of the input, in pixels."""
    normalise: Literal["data", "imagenet"] = "data"
    """Whose per-band mean and deviation the input is standardised with."""

    stages: tuple[tuple[PositiveInt, PositiveInt], ...] = Field(((32, 1), (64, 1), (128, 2)), min_length=2)
    """``conv``, ``patchnet``: the width and number of layers of each stage, which halves the resolution."""
    stride: Annotated[Literal[1, 2], ADDED_LATER] = 2
    """``patchnet``: of its first layer. 1 keeps fine texture, at four times the cost."""
    readout: Annotated[tuple[NonNegativeInt, ...], ADDED_LATER] = ()
    """``patchnet``: for each stage, the cells a side that it is averaged over to give features; 0 is none."""
    features: Annotated[PositiveInt, ADDED_LATER] = 512
    """``patchnet``: a readout with more is projected to so many."""
    ignores: Annotated[tuple[Literal["flip", "quarter_turns"], ...], ADDED_LATER] = ()
    """``patchnet``: which of these views the features are to ignore. It follows the recipe's."""

    name: str = ""
    """``timm``: the architecture, such as ``resnet18``."""
    last_stage: Annotated[bool, ADDED_LATER] = True
    """``timm``: false leaves the last stage out, which has most of the weights."""

    patch: PositiveInt = 8
    width: PositiveInt = 192
    depth: PositiveInt = 12
    heads: PositiveInt = 3
    pool: Literal["cls", "mean"] = "cls"
    cls_token: bool = True
    registers: int = Field(0, ge=0)
    layer_scale: float = Field(0.0, ge=0)
    """The starting value of LayerScale; 0 leaves it out."""
    positions: Literal["learned", "sincos"] = "learned"
    causal_block: int = Field(0, ge=0)
    """Above 0, a patch sees only blocks of this many patches a side up to its own, in raster order."""
    drop_path: float = Field(0.0, ge=0, lt=1)
    norm_eps: float = Field(1e-6, gt=0)

    @property
    def is_plugin(self) -> bool:
        """Whether ``kind`` names a user's :class:`Network`."""
        return self.kind not in BUILT_IN_KINDS

    @property
    def grid(self) -> int:
        """A ViT's patches a side. For any other kind, ask :meth:`Backbone.token_grid`."""
        return self.size // self.patch

    @classmethod
    def table_types(cls) -> Mapping[str, type[Config]]:
        return {name: network.config_type for name, network in NETWORKS.items()}

    @model_validator(mode="before")
    @classmethod
    def _keep_own_plugin_table(cls, given: Any) -> Any:
        """Add the table of the plugin that ``kind`` names, and drop those of other plugins."""
        kind = given.get("kind", "vit") if isinstance(given, Mapping) else None
        if not isinstance(kind, str):
            return given
        if kind not in BUILT_IN_KINDS:
            if kind not in NETWORKS:
                raise NETWORKS.unknown(kind, [*BUILT_IN_KINDS, *NETWORKS])
            given = {kind: {}, **given}
        checked = cls.with_checked_tables(given)
        return {key: value for key, value in checked.items() if key in cls.model_fields or key == kind}

    @model_validator(mode="after")
    def _check_readout(self) -> Self:
        if self.kind != "patchnet" or not self.readout:
            return self
        if len(self.readout) != len(self.stages) or not any(self.readout):
            raise ValueError(f"readout needs a number for each of the {len(self.stages)} stages, not all 0")
        sides = map_sides(self.size, self.stride, len(self.stages))
        if any(cells > side for cells, side in zip(self.readout, sides, strict=True)):
            raise ValueError(f"readout has more cells than a stage has places at size {self.size}")
        return self

    @model_validator(mode="after")
    def _check_vit_sizes(self) -> Self:
        if self.kind != "vit":
            return self
        if self.size % self.patch:
            raise ValueError(f"size ({self.size}) must be a multiple of patch ({self.patch})")
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        if self.positions == "sincos" and self.width % 4:
            raise ValueError(f"sincos positions need a width ({self.width}) that is a multiple of 4")
        if self.pool == "cls" and not self.cls_token:
            raise ValueError("pool = 'cls' needs cls_token = true")
        if self.causal_block and (self.cls_token or self.registers):
            raise ValueError("causal_block needs cls_token = false and no registers")
        if self.causal_block and self.grid % self.causal_block:
            raise ValueError(f"causal_block must divide the {self.grid} patches a side")
        return self


class Encoded(NamedTuple):
    """What a backbone gives for a batch of images."""

    pooled: torch.Tensor
    """[B, D]"""
    tokens: torch.Tensor
    """[B, N, D], without CLS or registers, in raster order on the backbone's ``token_grid``."""


class Backbone(nn.Module):
    """A network from standardised images to features, built as ``Backbone(config, bands)``.

    Costs are in multiply-adds (MACs) for one image, and only matrix work counts.
    """

    version: ClassVar[int]
    """Raise it whenever the same settings and weights, or the same seed, come to give other results."""
    is_own_code: ClassVar[bool] = False
    """Whether all of its code is fewsight's, so that it can be seeded without the global generator."""
    config: BackboneConfig
    bands: int
    width: int
    code: Mapping[str, str] = {}
    """For a plugin, the version of its code, on which features depend as they do on weights."""

    @classmethod
    def describe(cls, config: BackboneConfig) -> str:
        """Name the architecture, for use in a sentence."""
        raise NotImplementedError

    @property
    def token_width(self) -> int:
        """The width of a token, which may differ from that of the pooled feature."""
        return self.width

    @property
    def saliency_kind(self) -> str:
        """What :meth:`saliency` shows: ``attention`` or ``activation``."""
        return "activation"

    def token_grid(self, height: int, width: int) -> tuple[int, int]:
        """Return the rows and columns of tokens for an input of this many pixels."""
        raise NotImplementedError

    def token_count(self, size: int) -> int:
        """Return the number of tokens for a square input of this side."""
        return math.prod(self.token_grid(size, size))

    def forward(self, images: torch.Tensor) -> Encoded:
        """Encode standardised images [B, C, H, W]."""
        raise NotImplementedError

    def trunk(self) -> Self:
        """Return the part that is trained, with the same parameters. Mostly that is all of it."""
        return self

    def pooled(self, images: torch.Tensor) -> torch.Tensor:
        """Return the pooled feature [B, D] alone, which may cost less."""
        return self(images).pooled

    @property
    def inner_widths(self) -> tuple[int, ...]:
        """The widths of the earlier layers that :meth:`multilayer` shows."""
        return ()

    def multilayer(self, images: torch.Tensor) -> torch.Tensor:
        """Return the pooled feature and, after it, the mean of each of a few earlier layers.

        Those hold the colour and texture that the last layer has learned to ignore.
        """
        return self.pooled(images)

    def multilayer_maps(self, images: torch.Tensor) -> list[torch.Tensor]:
        """Return the last map [B, D, h, w], and then each whose mean :meth:`multilayer` shows."""
        maps = self.feature_maps(images)
        return maps[::-1][: 1 + len(self.inner_widths)]

    def feature_maps(self, images: torch.Tensor, first: int | None = None) -> list[torch.Tensor]:
        """Return maps [B, D, h, w] from shallow to deep, or only the ``first`` so many."""
        tokens = self(images).tokens
        rows = round(math.sqrt(tokens.shape[1] * images.shape[2] / images.shape[3]))
        return [tokens.mT.unflatten(2, (rows, -1))]

    def last_pooled(self, images: torch.Tensor, blocks: int) -> torch.Tensor:
        """Return the pooled features of the last ``blocks`` blocks or stages, side by side."""
        raise NotImplementedError

    def probe_tokens(self, images: torch.Tensor) -> torch.Tensor:
        """Return the tokens [B, N, D] that an attentive probe reads."""
        return self(images).tokens

    def saliency(self, images: torch.Tensor) -> torch.Tensor:
        """Return [B, N]: how strongly the network responds at each place."""
        return self(images).tokens.norm(dim=-1)

    def layers(self) -> list[list[nn.Parameter]]:
        """Return every parameter, by depth: the input layer's, then each block's."""
        raise NotImplementedError

    def macs(self, size: int, *, pooled_only: bool = False, kept: int | None = None) -> float:
        """Return the cost of a forward pass on a square input. ``kept`` is the patches given, if not all."""
        raise NotImplementedError

    def input_layer_macs(self, size: int) -> float:
        """Return the first layer's part of :meth:`macs`, or 0 where that is not known."""
        return 0.0

    def training_macs(self, size: int, *, pooled_only: bool = False, kept: int | None = None) -> float:
        """Return the cost forward and backward: three forward passes, but the pixels need no gradient."""
        return 3 * self.macs(size, pooled_only=pooled_only, kept=kept) - self.input_layer_macs(size)

    def timm_model(self) -> tuple[str, dict[str, Any], dict[str, torch.Tensor]]:
        """Return an architecture of timm, its arguments, and weights that give the same features."""
        raise NotImplementedError

    def _apply(self, *arguments: Any, **options: Any) -> Self:
        # Every move to a device comes through here, also that of a module which holds this one.
        super()._apply(*arguments, **options)
        lay_out_filters(self)
        return self


class Footprint(NamedTuple):
    """What one pass shows of a network whose code is not ours."""

    width: int
    token_width: int
    grid: tuple[int, int]
    macs: float
