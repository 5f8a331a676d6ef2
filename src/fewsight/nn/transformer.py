"""Defines the pre-norm transformer block, with timm's key names."""

import torch
from torch import nn
from torch.nn import functional

from fewsight.nn.global_batch import uniform_rows
from fewsight.nn.ops.compiling import compilable, is_compiled
from fewsight.nn.ops.matmul import Linear, linear

NORM_EPS = 1e-6
_MOST_TOKENS_FOR_ALL_HEADS = 700


class Attention(nn.Module):
    """Multi-head self-attention."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = Linear(width, 3 * width)
        self.proj = Linear(width, width)

    def _split_heads(self, x: torch.Tensor, parts: int) -> tuple[torch.Tensor, ...]:
        """Cut [B, N, parts · D] into ``parts`` tensors [B, heads, N, D / heads]."""
        split = x.unflatten(-1, (parts, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return (split.contiguous() if _is_cpu_bfloat16(x) else split).unbind(0)

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None, first_only: bool) -> torch.Tensor:
        if first_only:
            width = x.shape[-1]
            weight, bias = self.qkv.weight, self.qkv.bias
            (query,) = self._split_heads(linear(x[:, :1], weight[:width], bias[:width]), 1)
            key, value = self._split_heads(linear(x, weight[width:], bias[width:]), 2)
        else:
            query, key, value = self._split_heads(self.qkv(x), 3)
        return self.proj(_attend(query, key, value, mask).transpose(1, 2).flatten(2))

    def first_token_attention(self, x: torch.Tensor) -> torch.Tensor:
        """Return [B, tokens]: the first token's attention, averaged over heads."""
        query, key, _ = self._split_heads(self.qkv(x), 3)
        return (query[:, :, :1] @ key.mT * key.shape[-1] ** -0.5).softmax(dim=-1).mean(dim=(1, 2))


def _is_cpu_bfloat16(x: torch.Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.bfloat16


def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None
) -> torch.Tensor:
    """Attend by PyTorch's fused kernel, but in bfloat16 on a CPU by plain products, 3 to 9 times faster."""
    if not _is_cpu_bfloat16(query):
        return functional.scaled_dot_product_attention(query, key, value, mask)
    if mask is None and query.shape[1] > 1 and query.shape[2] > _MOST_TOKENS_FOR_ALL_HEADS:
        # The scores of all heads would be too large for the allocator to keep, and fault in page by page.
        heads = zip(query.split(1, dim=1), key.split(1, dim=1), value.split(1, dim=1), strict=True)
        return torch.cat([_attend(*each, None) for each in heads], dim=1)
    scores = torch.baddbmm(
        query.new_empty(()), query.flatten(0, 1), key.flatten(0, 1).mT, beta=0, alpha=key.shape[-1] ** -0.5
    )
    scores = scores.unflatten(0, query.shape[:2])
    return (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).softmax(dim=-1) @ value


class Mlp(nn.Module):
    """Two linear layers with a GELU between them."""

    def __init__(self, width: int, hidden: int, out: int | None = None) -> None:
        super().__init__()
        self.fc1 = Linear(width, hidden)
        self.fc2 = Linear(hidden, out or width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.fc2(functional.gelu(self.fc1(x)))


class LayerScale(nn.Module):
    """A learned factor for each channel of a residual branch."""

    def __init__(self, width: int, start: float) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.full((width,), start))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.gamma


class Block(nn.Module):
    """Attention and an MLP, each a residual branch that drop path may skip."""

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
        """Transform tokens [B, N, D]. ``mask`` is [N, N] or [B, 1, N, N], true where a query may see a key.

        With ``first_only``, and no mask, only the first token's output is computed: [B, 1, D].
        """
        if not self.training or not self.drop_path:
            return self._forward_all(x, mask, first_only, None)
        survives = torch.stack([uniform_rows(len(x)) for _ in range(2)]) >= self.drop_path
        if x.is_cpu and not is_compiled():
            attending, mixing = (each.nonzero()[:, 0] for each in survives)
            return self._forward_survivors(x, mask, first_only, attending, mixing)
        gains = (survives / (1 - self.drop_path))[..., None, None]
        if x.is_cuda:
            gains = gains.pin_memory()
        return self._forward_all(x, mask, first_only, gains.to(x.device, non_blocking=x.is_cuda))

    @compilable
    def _forward_all(
        self, x: torch.Tensor, mask: torch.Tensor | None, first_only: bool, gains: torch.Tensor | None
    ) -> torch.Tensor:
        """Scale each branch by ``gains`` [2, B, 1, 1]. Shapes stay fixed, which an accelerator needs."""
        attended = self.ls1(self.attn(self.norm1(x), mask, first_only))
        x = (x[:, :1] if first_only else x) + (attended if gains is None else attended * gains[0])
        mixed = self.ls2(self.mlp(self.norm2(x)))
        return x + (mixed if gains is None else mixed * gains[1])

    def _forward_survivors(
        self,
        x: torch.Tensor,
        mask: torch.Tensor | None,
        first_only: bool,
        attending: torch.Tensor,
        mixing: torch.Tensor,
    ) -> torch.Tensor:
        """Run each branch on its surviving rows alone, which saves the work of those that are dropped."""
        mask = mask[attending] if mask is not None and mask.ndim == 4 else mask
        attended = self.ls1(self.attn(self.norm1(_take(x, attending)), mask, first_only))
        x = self._add(x[:, :1] if first_only else x, attended, attending)
        return self._add(x, self.ls2(self.mlp(self.norm2(_take(x, mixing)))), mixing)

    def _add(self, x: torch.Tensor, branch: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        gain = 1 / (1 - self.drop_path)
        if len(rows) == len(x):
            return x.add(branch, alpha=gain)
        return x.index_add(0, rows, branch.to(x.dtype), alpha=gain)


def _take(x: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return x if len(rows) == len(x) else x.index_select(0, rows)


def block_macs(width: int, tokens: int) -> float:
    """Return the multiply-adds of one image going through a :class:`Block`."""
    return 12 * tokens * width**2 + 2 * tokens**2 * width


def initialise_linears(module: nn.Module) -> None:
    """Give every linear layer in ``module`` weights from N(0, 0.02²) and zero biases."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            nn.init.normal_(layer.weight, std=0.02)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
