"""Embedding a set in shares, one for each process."""

from functools import partial

import numpy as np

from fewsight.core.division import divided, process_count, shares_of
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.io.large_arrays import row_pieces, stacked
from fewsight.encoders.base import Encoder

EMBED = "embed"


def divided_features(encoder: Encoder, images: ImageDataset) -> np.ndarray:
    """Return ``encoder.features(images)``. Any followers must have :func:`features_of_share` as ``EMBED``."""
    if process_count() == 1:
        return encoder.features(images)
    work = partial(features_of_share, encoder, images)
    return stacked(divided(EMBED, work, shares_of(range(len(images)))), len(images))


def features_of_share(encoder: Encoder, images: ImageDataset, rows: range) -> list[np.ndarray]:
    """Embed a stretch of the images, and return its features in pieces."""
    if not rows:
        return []
    return list(row_pieces(encoder.features(images.subset(np.arange(rows.start, rows.stop)))))
