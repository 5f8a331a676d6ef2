"""Finds, without labels, the directions of features that tell images apart and that views do not move."""

from collections.abc import Iterable

import torch

# As a share of the mean variance between views. Without it, directions that barely vary would win.
_RIDGE = 0.1
_LEAST_CORRELATION = 0.05
_POWER = 3


def invariant_projection(
    pairs: Iterable[tuple[torch.Tensor, torch.Tensor]], width: int
) -> dict[str, torch.Tensor]:
    """Return the ``weight`` and ``bias`` of a linear map, from batches of the features of two views.

    This is Fisher's discriminant analysis with each image as a class. Each direction is scaled by a power of
    its correlation between the views, so that a cosine rests on the steady ones.
    """
    count = 0
    sums = between = within = torch.zeros(())
    for first, second in pairs:
        mean = (first + second) / 2
        half_gap = (first - second) / 2
        count += len(mean)
        sums = sums + mean.sum(dim=0)
        between = between + mean.T @ mean
        within = within + half_gap.T @ half_gap
    centre = sums.cpu() / count
    between = between.cpu() / count - torch.outer(centre, centre)
    within = within.cpu() / count
    # Identical views, as of flat images, leave nothing to scale by.
    ridge = _RIDGE * within.diagonal().mean() + 1e-6 * (1 + between.diagonal().mean())
    root = torch.linalg.cholesky(within + ridge * torch.eye(len(within)))

    def divided(matrix: torch.Tensor) -> torch.Tensor:
        return torch.linalg.solve_triangular(root, matrix, upper=False)

    ratios, directions = torch.linalg.eigh(divided(divided(between).T))
    ratios = ratios[-width:].flip(0).clamp(min=0)
    directions = torch.linalg.solve_triangular(root.T, directions[:, -width:].flip(1), upper=True)
    correlations = ((ratios - 1) / (ratios + 1)).clamp(min=_LEAST_CORRELATION)
    # Heads standardise each feature. That would undo the scaling, unless every feature mixes all directions.
    weight = _hartley(width) @ (directions * correlations**_POWER / (ratios + 1).sqrt()).T
    return {"weight": weight, "bias": -weight @ centre}


def _hartley(size: int) -> torch.Tensor:
    """Return the discrete Hartley transform: a rotation whose entries are all small."""
    angles = 2 * torch.pi / size * (torch.outer(torch.arange(size), torch.arange(size)) % size)
    return (angles.cos() + angles.sin()) / size**0.5
