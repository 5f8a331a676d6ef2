"""The pre-norm transformer block, with timm's key names."""

import torch
from torch import nn
from torch.nn import functional

from fewsight.nn.global_batch import uniform_rows
from fewsight.nn.matmul import Linear, linear

NORM_EPS = 1e-6


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = Linear(width, 3 * width)
        self.proj = Linear(width, width)

    def _split_heads(self, x: torch.Tensor, parts: int) -> tuple[torch.Tensor, ...]:
        return tuple(part.transpose(1, 2) for part in x.unflatten(-1, (parts, self.heads, -1)).unbind(2))

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None, first_only: bool) -> torch.Tensor:
        if first_only:
            width, weight, bias = x.shape[-1], self.qkv.weight, self.qkv.bias
            (query,) = self._split_heads(linear(x[:, :1], weight[:width], bias[:width]), 1)
            key, value = self._split_heads(linear(x, weight[width:], bias[width:]), 2)
        else:
            query, key, value = self._split_heads(self.qkv(x), 3)
        mixed = functional.scaled_dot_product_attention(query, key, value, mask)
        return self.proj(mixed.transpose(1, 2).flatten(2))

    def first_token_attention(self, x: torch.Tensor) -> torch.Tensor:
        """[B, tokens]: the first token's attention, averaged over heads."""
        query, key, _ = self._split_heads(self.qkv(x), 3)
        return (query[:, :, :1] @ key.mT * key.shape[-1] ** -0.5).softmax(dim=-1).mean(dim=(1, 2))


class Mlp(nn.Module):
    def __init__(self, width: int, hidden: int, out: int | None = None) -> None:
        super().__init__()
        self.fc1 = Linear(width, hidden)
        self.fc2 = Linear(hidden, out or width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.fc2(functional.gelu(self.fc1(x)))


class LayerScale(nn.Module):
    def __init__(self, width: int, start: float) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.full((width,), start))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.gamma


class Block(nn.Module):
    def __init__(
        self, width: int, heads: int, layer_scale: float = 0.0, drop_path: float = 0.0, eps: float = NORM_EPS
    ) -> None:
        super().__init__()
        self.drop_path = drop_path
        self.norm1 = nn.LayerNorm(width, eps=eps)
        self.attn = Attention(width, heads)
        self.ls1 = LayerScale(width, layer_scale) if layer_scale else nn.Identity()
        self.norm2 = nn.LayerNorm(width, eps=eps)
        self.mlp = Mlp(width, 4 * width)
        self.ls2 = LayerScale(width, layer_scale) if layer_scale else nn.Identity()

    def forward(
        self, x: torch.Tensor, mask: torch.Tensor | None = None, first_only: bool = False
    ) -> torch.Tensor:
        """``mask`` is [N, N] or [B, 1, N, N], true where a query may see a key.

        With ``first_only``, and no mask, only the first token's output is computed: [B, 1, D].
        """
        rows = self._survivors(x)
        if rows is not None and mask is not None and mask.ndim == 4:
            mask = mask[rows]
        attended = self.ls1(self.attn(self.norm1(_take(x, rows)), mask, first_only))
        x = self._add(x[:, :1] if first_only else x, attended, rows)
        rows = self._survivors(x)
        return self._add(x, self.ls2(self.mlp(self.norm2(_take(x, rows)))), rows)

    def _survivors(self, x: torch.Tensor) -> torch.Tensor | None:
        """Drop path. Dropped samples skip the branch, in place of being computed and zeroed."""
        if not self.training or not self.drop_path:
            return None
        return (uniform_rows(len(x)) >= self.drop_path).nonzero().squeeze(1).to(x.device, non_blocking=True)

    def _add(self, x: torch.Tensor, branch: torch.Tensor, rows: torch.Tensor | None) -> torch.Tensor:
        if rows is None:
            return x + branch
        return x.index_add(0, rows, branch.to(x.dtype), alpha=1 / (1 - self.drop_path))


def _take(x: torch.Tensor, rows: torch.Tensor | None) -> torch.Tensor:
    return x if rows is None or len(rows) == len(x) else x.index_select(0, rows)


def initialise_linears(module: nn.Module) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            nn.init.normal_(layer.weight, std=0.02)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
