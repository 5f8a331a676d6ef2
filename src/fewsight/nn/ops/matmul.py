"""Computes linear maps by the quicker of PyTorch's two CPU libraries."""

import torch
from torch import nn
from torch.nn import functional

# MKL, behind ``linear``, uses AVX-512 only on Intel's processors; oneDNN, behind ``conv2d``, uses it on all.
# With AVX2 alone, MKL is the quicker. The choice rests on the hardware and not on a timing, so that equal
# commands give equal results.
_ONEDNN_IS_FASTER = (
    torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "AMD" in str(torch.cpu.get_capabilities().get("cpu_name"))
    and torch.backends.mkl.is_available()
    and torch.backends.mkldnn.is_available()
)
_FEWEST_ROWS = 256


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Return ``functional.linear(x, weight, bias)``, as a 1×1 convolution where that is faster."""
    is_plain_cpu = x.is_cpu and not torch.is_autocast_enabled("cpu") and not torch.compiler.is_compiling()
    if not (_ONEDNN_IS_FASTER and is_plain_cpu and x.numel() >= _FEWEST_ROWS * x.shape[-1]):
        return functional.linear(x, weight, bias)
    as_pixels = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
    # On one thread PyTorch hands a plain 1×1 convolution back to MKL. A dilation only prevents that.
    dilation = 2 if torch.get_num_threads() == 1 else 1
    mapped = functional.conv2d(as_pixels, weight[:, :, None, None], bias, dilation=dilation)
    return mapped.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


class Linear(nn.Linear):
    """A linear layer that goes through :func:`linear`."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return linear(x, self.weight, self.bias)
