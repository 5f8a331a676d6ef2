"""Fits a fixed linear map that evens out the variances of features."""

import numpy as np
import torch
from torch import nn

# Directions with less than this share of the mean variance hold mostly rounding, and are not stretched more.
_FLOOR = 1e-3
_IMAGES_FOR_A_DIRECTION = 10


def fit_whitening(features: np.ndarray, power: float) -> nn.Linear:
    """Return x ↦ (C + εI)^(−power/2) (x − mean), for the covariance C of ``features`` [n, D].

    A few strong directions, such as brightness, otherwise decide every cosine. With few rows the weak
    directions are badly estimated, so the floor ε rises.
    """
    count, width = features.shape
    values = torch.tensor(features, dtype=torch.float64)
    mean = values.mean(dim=0)
    variances, directions = torch.linalg.eigh((values - mean).T @ (values - mean) / count)
    typical = float(variances.mean()) if variances.mean() > 1e-12 else 1.0
    floor = _FLOOR * max(1.0, (_IMAGES_FOR_A_DIRECTION * width / count) ** 2)
    stretch = (variances.clamp(min=0) / typical + floor) ** (-power / 2) / typical**0.5
    weight = directions * stretch @ directions.T
    layer = blank_whitening(width)
    layer.load_state_dict({"weight": weight, "bias": -weight @ mean})
    return layer


def blank_whitening(width: int) -> nn.Linear:
    """Return a frozen layer to load a whitening into. It draws no random numbers."""
    return nn.Linear(width, width, device="meta").to_empty(device="cpu").requires_grad_(False)
