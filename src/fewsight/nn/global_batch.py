"""Computes sums and statistics over the whole batch of a step, when each process holds a shard of it.

Outside :func:`sharded`, each of these is the plain operation. Losses follow one rule: the
mean of the processes' losses is the loss of the whole batch, so their gradients are averaged.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fewsight.core import distributed
from fewsight.core.generators import current_generator

_own_images: ContextVar[int] = ContextVar("images_of_this_process", default=0)


@contextmanager
def sharded(own_images: int) -> Iterator[None]:
    """Say that, within the block, this process holds ``own_images`` of each batch."""
    token = _own_images.set(own_images if distributed.size() > 1 else 0)
    try:
        yield
    finally:
        _own_images.reset(token)


def is_distributed() -> bool:
    """Return whether other processes hold shards of the current batch."""
    return bool(_own_images.get())


class _AllReduce(torch.autograd.Function):
    """An all-reduce with a gradient.

    PyTorch has deprecated its own, in ``torch.distributed.nn.functional``, in favour of a private module.
    """

    @staticmethod
    def forward(context: Any, x: torch.Tensor) -> torch.Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=distributed.group_for(total.device))
        return total

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> torch.Tensor:
        return _AllReduce.forward(context, gradients[0])


def all_reduce_sum(x: torch.Tensor) -> torch.Tensor:
    """Return the sum of ``x`` over the processes, with its gradient."""
    return _AllReduce.apply(x) if is_distributed() else x


def gathered(x: torch.Tensor, dim: int = 0) -> torch.Tensor:
    """Return every process's ``x``, joined along ``dim`` in order, with the gradient: an all-gather."""
    if not is_distributed():
        return x
    # PyTorch's all-gather has no gradient, and a sum of shards that are padded with zeros has.
    parts = [x if rank == distributed.rank() else torch.zeros_like(x) for rank in range(distributed.size())]
    return all_reduce_sum(torch.cat(parts, dim))


def log_softmax_over_batch(x: torch.Tensor) -> torch.Tensor:
    """Return the log-softmax down all processes' rows of [n, K], without a gradient. Some may have none."""
    if not is_distributed():
        shifted = x - x.amax(dim=0)
        return shifted.sub_(shifted.clamp(min=-50).exp_().sum(dim=0).log_())
    return x - gathered(x.logsumexp(dim=0, keepdim=True).clamp(min=-1e30)).logsumexp(dim=0)


def uniform_rows(count: int) -> torch.Tensor:
    """Draw a number for each of V·B rows: the same that one process with the whole batch would draw."""
    own = _own_images.get()
    if not own:
        return torch.rand(count, generator=current_generator())
    draws = torch.rand(count // own, distributed.size(), own, generator=current_generator())
    return draws[:, distributed.rank()].flatten()


def all_reduce_mean_(tensors: Sequence[torch.Tensor]) -> None:
    """Replace each tensor by its mean over the processes, in one all-reduce."""
    if not is_distributed():
        return
    flat = all_reduce_sum(torch.cat([tensor.reshape(-1) for tensor in tensors])).div_(distributed.size())
    for tensor, mean in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(mean.view(tensor.shape))


def _batch_norm(
    x: torch.Tensor,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    momentum: float,
    eps: float,
    **_: Any,
) -> torch.Tensor:
    axes = [0, *range(2, x.ndim)]
    shape = [-1, *[1] * (x.ndim - 2)]
    values = x.float()
    # The count travels as one more entry after the channels' sums.
    totals = all_reduce_sum(functional.pad(values.sum(axes), (0, 1), value=x.numel() / x.shape[1]))
    count = totals[-1].detach()
    mean = totals[:-1] / count
    centred = values - mean.view(shape)
    variance = all_reduce_sum(centred.square().sum(axes)) / count
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(mean.detach(), momentum)
        running_var.lerp_(variance.detach() * count / (count - 1).clamp(min=1), momentum)
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    return (centred * scale.view(shape) + (0 if bias is None else bias.view(shape))).to(x.dtype)


class GlobalBatchNorm(TorchFunctionMode):
    """Makes every batch norm, timm's own kinds included, use the whole batch. SyncBatchNorm needs a GPU."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is functional.batch_norm and kwargs and kwargs["training"]:
            return _batch_norm(*args, **kwargs)
        return func(*args, **(kwargs or {}))
