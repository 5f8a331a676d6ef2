"""What every trainable backbone offers, and its settings."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import nn

from fewsight.core.config import Config, ExtensibleConfig
from fewsight.core.plugins import Registry
from fewsight.nn.ops.memory_format import lay_out_filters

BUILT_IN_KINDS = ("vit", "conv", "timm")


class Network(nn.Module):
    """A user's backbone, built as ``Network(config, bands)``. Its pooled feature is the mean of its map."""

    name: ClassVar[str]
    """For ``backbone.kind``, and of the table ``backbone.NAME`` that holds its settings."""
    config_type: ClassVar[type[Config]] = Config

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Standardised [B, C, S, S] to a map [B, D, H, W], for any S that the views have."""
        raise NotImplementedError

    def layers(self) -> list[list[nn.Parameter]]:
        """Every parameter, by depth, for ``optim.layer_decay`` and ``optim.train_blocks``."""
        return [list(self.parameters())]


NETWORKS: Registry[type[Network]] = Registry("backbone")


class BackboneConfig(ExtensibleConfig):
    kind: str = "vit"
    """``vit``, ``conv``, ``timm`` or a plugin's name."""
    size: int = Field(64, ge=8)
    """The side of the input, in pixels."""
    normalise: Literal["data", "imagenet"] = "data"
    """Whose per-band mean and deviation the input is standardised with."""

    stages: tuple[tuple[PositiveInt, PositiveInt], ...] = Field(((32, 1), (64, 1), (128, 2)), min_length=2)
    """``conv``: the width and number of 3×3 layers of each stage. A stage halves the resolution."""

    name: str = ""
    """``timm``: the architecture, such as ``resnet18``."""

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
        return self.kind not in BUILT_IN_KINDS

    @property
    def is_own_network(self) -> bool:
        """Whether all of its code is fewsight's, and none timm's or a plugin's."""
        return self.kind in ("vit", "conv")

    @property
    def grid(self) -> int:
        return self.token_grid(self.size)

    def token_grid(self, size: int) -> int:
        """Tokens a side, for an input of this size."""
        if self.is_plugin:
            from fewsight.nn import plugin_net

            return plugin_net.measure(self, size).grid
        if self.kind == "timm":
            from fewsight.nn.timm_net import measure

            return measure(self.name, self.size, size).grid
        return size // self.patch if self.kind == "vit" else -(-size // 2 ** len(self.stages))

    @classmethod
    def table_types(cls) -> Mapping[str, type[Config]]:
        return {name: network.config_type for name, network in NETWORKS.items()}

    @model_validator(mode="before")
    @classmethod
    def _plugins(cls, given: Any) -> Any:
        """Of the plugins' tables, exactly that of its own kind is kept."""
        if not isinstance(given, Mapping) or not isinstance(kind := given.get("kind", "vit"), str):
            return given
        if kind not in BUILT_IN_KINDS:
            if kind not in NETWORKS:
                raise NETWORKS.unknown(kind, [*BUILT_IN_KINDS, *NETWORKS])
            given = {kind: {}, **given}
        checked = cls.with_checked_tables(given)
        return {key: value for key, value in checked.items() if key in cls.model_fields or key == kind}

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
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
    pooled: torch.Tensor
    """[B, D]"""
    tokens: torch.Tensor
    """[B, N, D], in raster order, without CLS or registers."""


class Backbone(nn.Module):
    version: ClassVar[int]
    """Raise it whenever the same settings and weights, or the same seed, come to give other results."""
    config: BackboneConfig
    bands: int
    width: int
    code: Mapping[str, str] = {}
    """For a plugin, the version of its code, on which features depend as they do on weights."""

    @property
    def is_own_code(self) -> bool:
        return self.config.is_own_network

    @property
    def token_width(self) -> int:
        return self.width

    def forward(self, images: torch.Tensor) -> Encoded:
        raise NotImplementedError

    def _apply(self, *arguments: Any, **options: Any) -> Self:
        """Every move to a device comes through here, also that of a module which holds this one."""
        super()._apply(*arguments, **options)
        lay_out_filters(self)
        return self

    def pooled(self, images: torch.Tensor) -> torch.Tensor:
        """[B, D]: the pooled feature alone, which may cost less."""
        return self(images).pooled

    def last_pooled(self, images: torch.Tensor, blocks: int) -> torch.Tensor:
        """The pooled features of the last ``blocks`` blocks or stages, side by side."""
        raise NotImplementedError

    def probe_tokens(self, images: torch.Tensor) -> torch.Tensor:
        """[B, N, D]: the token map that an attentive probe reads."""
        return self(images).tokens

    def saliency(self, images: torch.Tensor) -> torch.Tensor:
        """[B, N]: how much each place contributes to the pooled feature."""
        pooled, tokens = self(images)
        return (tokens @ pooled[..., None]).squeeze(-1)

    def layers(self) -> list[list[nn.Parameter]]:
        """Every parameter, by depth: the input layer's, then each block's."""
        raise NotImplementedError

    def timm_model(self) -> tuple[str, dict[str, Any], dict[str, torch.Tensor]]:
        """timm's class or architecture, its arguments, and weights that give the same features."""
        raise NotImplementedError
