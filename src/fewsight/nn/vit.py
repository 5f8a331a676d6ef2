"""Defines the vision transformer that every method trains, and that pretrained ViTs are loaded into."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from fewsight.nn.backbone import Backbone, BackboneConfig, Encoded
from fewsight.nn.ops.matmul import linear
from fewsight.nn.patches import block_causal_mask, patchify, position_resampler, sincos_positions
from fewsight.nn.transformer import Block, block_macs, initialise_linears

_ATTENTIVE_BLOCKS = 6
_INNER_SHARES_OF_DEPTH = (1 / 3, 2 / 3, 11 / 12)
_MAPPED_SHARES_OF_DEPTH = (1 / 2, 3 / 4, 1)


def _small_random(*shape: int) -> nn.Parameter:
    values = torch.randn(*shape)
    return nn.Parameter(values if values.is_meta else 0.02 * values)


class PatchEmbed(nn.Module):
    """Projects each patch. The weights have the shape of timm's convolution, but a product applies them."""

    def __init__(self, bands: int, patch: int, width: int) -> None:
        super().__init__()
        self.proj = nn.Conv2d(bands, width, patch, stride=patch)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        patches = patchify(images, self.proj.stride[0])
        return linear(patches, self.proj.weight.flatten(1), self.proj.bias)


class VisionTransformer(Backbone):
    """A pre-norm ViT with timm's key names, for inputs of any height and width."""

    version = 1
    is_own_code = True

    def __init__(self, config: BackboneConfig, bands: int) -> None:
        super().__init__()
        self.config = config
        self.bands = bands
        self.width = width = config.width
        self.prefix_length = config.cls_token + config.registers
        self.patch_embed = PatchEmbed(bands, config.patch, width)
        self.cls_token = _small_random(1, 1, width) if config.cls_token else None
        self.reg_token = _small_random(1, config.registers, width) if config.registers else None
        if config.positions == "learned":
            self.pos_embed = _small_random(1, self.prefix_length + config.grid**2, width)
        else:
            fixed = functional.pad(sincos_positions(config.grid, width), (0, 0, self.prefix_length, 0))
            self.pos_embed = nn.Parameter(fixed[None], requires_grad=False)
        rates = [config.drop_path * index / max(1, config.depth - 1) for index in range(config.depth)]
        self.blocks = nn.ModuleList(
            Block(width, config.heads, config.layer_scale, rate, config.norm_eps) for rate in rates
        )
        self.norm = nn.LayerNorm(width, eps=config.norm_eps)
        initialise_linears(self)

    @classmethod
    def describe(cls, config: BackboneConfig) -> str:
        return f"a ViT (patch {config.patch}, width {config.width}, depth {config.depth})"

    @property
    def saliency_kind(self) -> str:
        return "attention" if self.config.pool == "cls" else "activation"

    def token_grid(self, height: int, width: int) -> tuple[int, int]:
        return height // self.config.patch, width // self.config.patch

    def forward(
        self,
        images: torch.Tensor,
        keep: torch.Tensor | None = None,
        replace: tuple[torch.Tensor, torch.Tensor] | None = None,
        attention: torch.Tensor | None = None,
    ) -> Encoded:
        """Encode ``images`` [B, C, H, W].

        ``keep`` [B, M] lists the only patches to encode. ``replace`` is a mask [B, N] and the vector
        [D] that stands in for those patches. ``attention`` is a mask over all tokens, true where a
        query may see a key.
        """
        x = self.input_tokens(images, keep, replace)
        attention = self._own_mask(images) if attention is None else attention
        for block in self.blocks:
            x = block(x, attention)
        x = self.norm(x)
        return Encoded(self._pool(x), x[:, self.prefix_length :])

    def pooled(self, images: torch.Tensor) -> torch.Tensor:
        if self.config.pool != "cls":
            return self(images).pooled
        return self.norm(self.blocks[-1](self._before_last_block(images), first_only=True))[:, 0]

    @property
    def inner_depths(self) -> list[int]:
        """After how many blocks each of the earlier layers lies that :meth:`multilayer` shows."""
        depth = self.config.depth
        return sorted({round(share * depth) for share in _INNER_SHARES_OF_DEPTH} - {0, depth})

    @property
    def inner_widths(self) -> tuple[int, ...]:
        return (self.width,) * len(self.inner_depths)

    def multilayer(self, images: torch.Tensor) -> torch.Tensor:
        x = self.input_tokens(images)
        attention = self._own_mask(images)
        inner = []
        for depth, block in enumerate(self.blocks[:-1], 1):
            x = block(x, attention)
            if depth in self.inner_depths:
                inner.append(self.norm(x[:, self.prefix_length :]).mean(dim=1))
        x = self.blocks[-1](x, attention, first_only=self.config.pool == "cls")
        return torch.cat([self._pool(self.norm(x)), *inner], dim=1)

    def multilayer_maps(self, images: torch.Tensor) -> list[torch.Tensor]:
        *inner, last = self._maps_at(images, [*self.inner_depths, self.config.depth])
        return [last, *inner]

    def feature_maps(self, images: torch.Tensor, first: int | None = None) -> list[torch.Tensor]:
        depths = sorted({math.ceil(share * self.config.depth) for share in _MAPPED_SHARES_OF_DEPTH})
        return self._maps_at(images, depths[:first])

    def _maps_at(self, images: torch.Tensor, depths: Sequence[int]) -> list[torch.Tensor]:
        outputs = islice(self._last_outputs(images, self.config.depth), depths[-1])
        patches = [
            self.norm(x[:, self.prefix_length :]) for depth, x in enumerate(outputs, 1) if depth in depths
        ]
        return [each.unflatten(1, self._grid(images)).permute(0, 3, 1, 2) for each in patches]

    def last_pooled(self, images: torch.Tensor, blocks: int) -> torch.Tensor:
        return torch.cat([self._pool(self.norm(x)) for x in self._last_outputs(images, blocks)], dim=1)

    def probe_tokens(self, images: torch.Tensor) -> torch.Tensor:
        """Return the mean token map of the last six blocks, without the final norm, as in AIM and XTRA."""
        outputs = list(self._last_outputs(images, _ATTENTIVE_BLOCKS))
        return torch.stack(outputs).mean(dim=0)[:, self.prefix_length :]

    def saliency(self, images: torch.Tensor) -> torch.Tensor:
        """Return the class token's attention or, without one, each token's part in the pooled feature."""
        if self.config.pool != "cls":
            pooled, tokens = self(images)
            return (tokens @ pooled[..., None]).squeeze(-1)
        last: Any = self.blocks[-1]
        attention = last.attn.first_token_attention(last.norm1(self._before_last_block(images)))
        return attention[:, self.prefix_length :]

    def layers(self) -> list[list[nn.Parameter]]:
        layers = [[*self.parameters(recurse=False), *self.patch_embed.parameters()]]
        layers += [list(block.parameters()) for block in self.blocks]
        layers[-1] += self.norm.parameters()
        return layers

    def macs(self, size: int, *, pooled_only: bool = False, kept: int | None = None) -> float:
        tokens = (kept or self.token_count(size)) + self.prefix_length
        costs = [block_macs(self.width, tokens)] * self.config.depth
        if pooled_only and self.config.pool == "cls":
            # The last block makes keys and values for all tokens, and the rest for the class token alone.
            costs[-1] = (2 * tokens + 10) * self.width**2 + 2 * tokens * self.width
        blocks: Any = self.blocks
        # On average, drop path skips its share of each block.
        expected = sum(cost * (1 - block.drop_path) for cost, block in zip(costs, blocks, strict=True))
        return self.input_layer_macs(size) + expected

    def input_layer_macs(self, size: int) -> float:
        return self.token_count(size) * self.config.patch**2 * self.bands * self.width

    def timm_model(self) -> tuple[str, dict[str, Any], dict[str, torch.Tensor]]:
        config = self.config
        arguments = {
            "img_size": config.size,
            "patch_size": config.patch,
            "in_chans": self.bands,
            "num_classes": 0,
            "embed_dim": config.width,
            "depth": config.depth,
            "num_heads": config.heads,
            "class_token": config.cls_token,
            "reg_tokens": config.registers,
            "init_values": config.layer_scale or None,
            "global_pool": "token" if config.pool == "cls" else "avg",
            "fc_norm": False,
        }
        return "vit_tiny_patch16_224", arguments, self.state_dict()

    def input_tokens(
        self,
        images: torch.Tensor,
        keep: torch.Tensor | None = None,
        replace: tuple[torch.Tensor, torch.Tensor] | None = None,
    ) -> torch.Tensor:
        """Return the tokens [B, N, D] that enter the first block. The arguments are those of ``forward``."""
        x = self.patch_embed(images)
        if replace is not None:
            is_replaced, stand_in = replace
            x = torch.where(is_replaced[..., None], stand_in, x)
        positions = self.pos_embed[:, self.prefix_length :]
        grid = self._grid(images)
        if grid != (self.config.grid, self.config.grid):
            positions = position_resampler(self.config.grid, *grid, x.device).to(positions.dtype) @ positions
        x = x + positions
        if keep is not None:
            x = x.take_along_dim(keep[..., None], dim=1)
        if not self.prefix_length:
            return x
        prefix = torch.cat([token for token in (self.cls_token, self.reg_token) if token is not None], dim=1)
        prefix = prefix + self.pos_embed[:, : self.prefix_length]
        # With len(x), an exported graph would be tied to one batch size.
        return torch.cat([prefix.expand(x.shape[0], -1, -1), x], dim=1)

    def _grid(self, images: torch.Tensor) -> tuple[int, int]:
        return self.token_grid(images.shape[-2], images.shape[-1])

    def _own_mask(self, images: torch.Tensor) -> torch.Tensor | None:
        if not self.config.causal_block:
            return None
        return block_causal_mask(*self._grid(images), self.config.causal_block, images.device)

    def _pool(self, x: torch.Tensor) -> torch.Tensor:
        return x[:, 0] if self.config.pool == "cls" else x[:, self.prefix_length :].mean(dim=1)

    def _before_last_block(self, images: torch.Tensor) -> torch.Tensor:
        x = self.input_tokens(images)
        for block in self.blocks[:-1]:
            x = block(x)
        return x

    def _last_outputs(self, images: torch.Tensor, blocks: int) -> Iterator[torch.Tensor]:
        x = self.input_tokens(images)
        attention = self._own_mask(images)
        for index, block in enumerate(self.blocks):
            x = block(x, attention)
            if index >= len(self.blocks) - blocks:
                yield x
