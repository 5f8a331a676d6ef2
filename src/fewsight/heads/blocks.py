"""Puts features that are joined from several layers on one scale, and weighs the layers.

No one weighting suits all images. Objects are told apart by a network's last layer, and land, leaves and
metal by its earlier ones. So a head tries a few, and trusts each as far as the labels bear it out.
"""

from collections.abc import Sequence

import numpy as np

from fewsight.core.feature_blocks import FeatureBlock

_EMPHASES = (1 / 4, 1, 4)
"""Factors on the weights of the semantic blocks."""
# A feature that barely varies in a few images is not blown up beyond this share of its block's usual spread.
_LEAST_SPREAD = 0.1


def weightings(blocks: Sequence[FeatureBlock], width: int) -> list[tuple[FeatureBlock, ...]]:
    """Return the weightings to try, with the given one in the middle."""
    if len({block.is_semantic for block in blocks}) < 2:
        return [usual_weighting(blocks, width)]
    return [
        tuple(
            block._replace(weight=block.weight * (emphasis if block.is_semantic else 1)) for block in blocks
        )
        for emphasis in _EMPHASES
    ]


def weightings_of_channels(blocks: Sequence[FeatureBlock], width: int) -> list[tuple[FeatureBlock, ...]]:
    """Return each weighting of each channel alone. What is in one stain would be lost among the others."""
    channels = dict.fromkeys(block.channel for block in blocks if block.channel is not None)
    return [
        tuple(block._replace(weight=block.weight * (block.channel == channel)) for block in weighting)
        for channel in channels
        for weighting in weightings(blocks, width)
    ]


def usual_weighting(blocks: Sequence[FeatureBlock], width: int) -> tuple[FeatureBlock, ...]:
    """Return the blocks as they are given. Without any, all columns are one."""
    return tuple(blocks) or (FeatureBlock(width),)


def column_factors(spread: np.ndarray, blocks: Sequence[FeatureBlock]) -> np.ndarray:
    """Return [D] factors that standardise columns of this ``spread``, and give each block its weight.

    The scaled columns' variances add up to 1. A block that does not vary gets zeros.
    """
    factors = []
    total = sum(block.weight for block in blocks)
    for block, own in zip(
        blocks, np.split(spread, np.cumsum([each.width for each in blocks])[:-1]), strict=True
    ):
        if not own.any():
            factors.append(np.zeros(len(own)))
            continue
        standardising = 1 / (own + _LEAST_SPREAD * own.mean())
        factors.append(standardising * np.sqrt(block.weight / total) / np.linalg.norm(own * standardising))
    return np.concatenate(factors)


def mean_and_spread(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and deviation. A deviation that is only rounding error counts as 0."""
    mean = features.mean(axis=0, dtype=np.float64)
    spread = features.std(axis=0, dtype=np.float64)
    return mean, np.where(spread > 1e-6 * np.abs(mean), spread, 0.0)


def principal_axes(centred: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the strongest axes [D, d] of the rows, and the deviation along each."""
    # This is slow to import, and `compare` never comes here.
    from scipy import linalg

    is_wide = len(centred) < centred.shape[1]
    products = centred @ centred.T if is_wide else centred.T @ centred
    size = len(products)
    values, vectors = linalg.eigh(products, subset_by_index=(max(0, size - most), size - 1))
    # The floor keeps one axis for features that are all alike.
    values = np.maximum(values[::-1], 1e-20)
    is_real = values >= 1e-5 * values[0]
    values = values[is_real].astype(np.float64)
    vectors = vectors[:, ::-1][:, is_real]
    axes = centred.T @ vectors / np.sqrt(values) if is_wide else vectors
    return axes, np.sqrt(values / len(centred))
