"""The one vision transformer."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from fewsight.nn.backbone import Backbone, BackboneConfig, Encoded
from fewsight.nn.ops.matmul import linear
from fewsight.nn.patches import block_causal_mask, patchify, position_resampler, sincos_positions
from fewsight.nn.transformer import Block, initialise_linears

_ATTENTIVE_BLOCKS = 6


class PatchEmbed(nn.Module):
    def __init__(self, bands: int, patch: int, width: int) -> None:
        super().__init__()
        self.proj = nn.Conv2d(bands, width, patch, stride=patch)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        patches = patchify(images, self.proj.stride[0])
        return linear(patches, self.proj.weight.flatten(1), self.proj.bias)


class VisionTransformer(Backbone):
    """A pre-norm ViT with timm's key names, for inputs of any height and width."""

    version = 1

    def __init__(self, config: BackboneConfig, bands: int) -> None:
        super().__init__()
        self.config, self.bands, self.width = config, bands, config.width
        width = config.width
        self.prefix_length = config.cls_token + config.registers
        self.patch_embed = PatchEmbed(bands, config.patch, width)
        self.cls_token = nn.Parameter(0.02 * torch.randn(1, 1, width)) if config.cls_token else None
        self.reg_token = (
            nn.Parameter(0.02 * torch.randn(1, config.registers, width)) if config.registers else None
        )
        if config.positions == "learned":
            self.pos_embed = nn.Parameter(0.02 * torch.randn(1, self.prefix_length + config.grid**2, width))
        else:
            fixed = functional.pad(sincos_positions(config.grid, width), (0, 0, self.prefix_length, 0))
            self.pos_embed = nn.Parameter(fixed[None], requires_grad=False)
        rates = [config.drop_path * index / max(1, config.depth - 1) for index in range(config.depth)]
        self.blocks = nn.ModuleList(
            Block(width, config.heads, config.layer_scale, rate, config.norm_eps) for rate in rates
        )
        self.norm = nn.LayerNorm(width, eps=config.norm_eps)
        initialise_linears(self)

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
        x = self._embed(images, keep, replace)
        attention = self._own_mask(images) if attention is None else attention
        for block in self.blocks:
            x = block(x, attention)
        x = self.norm(x)
        return Encoded(self._pool(x), x[:, self.prefix_length :])

    def pooled(self, images: torch.Tensor) -> torch.Tensor:
        if self.config.pool != "cls":
            return self(images).pooled
        return self.norm(self.blocks[-1](self._before_last_block(images), first_only=True))[:, 0]

    def last_pooled(self, images: torch.Tensor, blocks: int) -> torch.Tensor:
        return torch.cat([self._pool(self.norm(x)) for x in self._last_outputs(images, blocks)], dim=1)

    def probe_tokens(self, images: torch.Tensor) -> torch.Tensor:
        """The mean token map of the last six blocks, without the final norm, as in AIM and XTRA."""
        outputs = list(self._last_outputs(images, _ATTENTIVE_BLOCKS))
        return torch.stack(outputs).mean(dim=0)[:, self.prefix_length :]

    def saliency(self, images: torch.Tensor) -> torch.Tensor:
        if self.config.pool != "cls":
            return super().saliency(images)
        last: Any = self.blocks[-1]
        attention = last.attn.first_token_attention(last.norm1(self._before_last_block(images)))
        return attention[:, self.prefix_length :]

    def layers(self) -> list[list[nn.Parameter]]:
        layers = [[*self.parameters(recurse=False), *self.patch_embed.parameters()]]
        layers += [list(block.parameters()) for block in self.blocks]
        layers[-1] += self.norm.parameters()
        return layers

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
        return "VisionTransformer", arguments, self.state_dict()

    def _embed(
        self,
        images: torch.Tensor,
        keep: torch.Tensor | None = None,
        replace: tuple[torch.Tensor, torch.Tensor] | None = None,
    ) -> torch.Tensor:
        x = self.patch_embed(images)
        if replace is not None:
            x = torch.where(replace[0][..., None], replace[1], x)
        positions, grid = self.pos_embed[:, self.prefix_length :], self._grid(images)
        if grid != (self.config.grid, self.config.grid):
            positions = position_resampler(self.config.grid, *grid, x.device) @ positions
        x = x + positions
        if keep is not None:
            x = x.take_along_dim(keep[..., None], dim=1)
        if not self.prefix_length:
            return x
        prefix = torch.cat([token for token in (self.cls_token, self.reg_token) if token is not None], dim=1)
        prefix = prefix + self.pos_embed[:, : self.prefix_length]
        return torch.cat([prefix.expand(len(x), -1, -1), x], dim=1)

    def _grid(self, images: torch.Tensor) -> tuple[int, int]:
        return images.shape[-2] // self.config.patch, images.shape[-1] // self.config.patch

    def _own_mask(self, images: torch.Tensor) -> torch.Tensor | None:
        if not self.config.causal_block:
            return None
        return block_causal_mask(*self._grid(images), self.config.causal_block, images.device)

    def _pool(self, x: torch.Tensor) -> torch.Tensor:
        return x[:, 0] if self.config.pool == "cls" else x[:, self.prefix_length :].mean(dim=1)

    def _before_last_block(self, images: torch.Tensor) -> torch.Tensor:
        x = self._embed(images)
        for block in self.blocks[:-1]:
            x = block(x)
        return x

    def _last_outputs(self, images: torch.Tensor, blocks: int) -> Iterator[torch.Tensor]:
        x, attention = self._embed(images), self._own_mask(images)
        for index, block in enumerate(self.blocks):
            x = block(x, attention)
            if index >= len(self.blocks) - blocks:
                yield x
