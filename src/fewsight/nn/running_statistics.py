"""The running means and variances of batch norm, which follow the data even when no weight changes."""

from collections.abc import Iterable, Sequence

import torch
from torch.nn.modules.batchnorm import _NormBase

from fewsight.nn.backbone import Backbone


def norms_of(backbone: Backbone, blocks: int = 0) -> list[_NormBase]:
    """Return the layers that keep running statistics: those of the last ``blocks`` blocks, or all at 0."""
    wanted = {parameter for layer in backbone.layers()[-blocks:] for parameter in layer}
    norms = [module for module in backbone.modules() if isinstance(module, _NormBase)]
    return [norm for norm in norms if norm.track_running_stats and (not norm.affine or norm.weight in wanted)]


@torch.no_grad()
def fit_statistics(backbone: Backbone, norms: Sequence[_NormBase], batches: Iterable[torch.Tensor]) -> None:
    """Set the statistics of these layers to their mean over ``batches``, and change nothing else.

    This is "precise BN". Unlike ``torch.optim.swa_utils.update_bn``, it leaves dropout off and other layers
    as they are.
    """
    backbone.eval()
    momenta = [norm.momentum for norm in norms]
    for count, batch in enumerate(batches, start=1):
        for norm in norms:
            norm.train()
            norm.momentum = 1 / count
        backbone.pooled(batch)
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.eval()
        norm.momentum = momentum
        # Fingerprints cover this counter, and should depend on the statistics alone.
        norm.get_buffer("num_batches_tracked").zero_()


def statistics_of(backbone: Backbone) -> list[float]:
    """Return every running mean and variance, as one list."""
    return [value for buffer in _buffers(backbone) for value in buffer.tolist()]


def load_statistics(backbone: Backbone, values: Sequence[float]) -> None:
    """Restore what :func:`statistics_of` gave."""
    buffers = _buffers(backbone)
    parts = torch.tensor(values).split([len(buffer) for buffer in buffers])
    for buffer, part in zip(buffers, parts, strict=True):
        buffer.copy_(part)


def _buffers(backbone: Backbone) -> list[torch.Tensor]:
    return [norm.get_buffer(name) for norm in norms_of(backbone) for name in ("running_mean", "running_var")]
