"""The columns of the classical encoder's rows, for code that must not pay for importing it.

The label-dependent half of the classical features: distances to each class's reference specimens.

The classical encoder's rows hold eight statistics, then a histogram of saturation and one of value.
A class's reference is the pooled histogram of its training specimens. Held-out images never enter it,
or their labels would leak into their own features.
"""

import numpy as np

STATISTICS = 8
HISTOGRAM_BINS = 32


def reference_histograms(train_features: np.ndarray, train_labels: np.ndarray, classes: int) -> np.ndarray:
    """[..., C, 2 × bins] from labels [..., m]. A class without specimens gets zeros."""
    members = train_labels[..., None, :] == np.arange(classes)[:, None]
    return members / np.maximum(members.sum(-1, keepdims=True), 1) @ train_features[:, STATISTICS:]


def distances_to(references: np.ndarray, features: np.ndarray) -> np.ndarray:
    """[..., n, 8 + 2C]: the statistics, then Bhattacharyya distances in the bounded form √(1 - Σ√pq)."""
    roots, reference_roots = np.sqrt(features[:, STATISTICS:].astype(np.float64)), np.sqrt(references)
    channels = (slice(None, HISTOGRAM_BINS), slice(HISTOGRAM_BINS, None))
    overlaps = [roots[:, bins] @ reference_roots[..., bins].mT for bins in channels]
    distances = np.sqrt(np.maximum(1 - np.concatenate(overlaps, axis=-1), 0))
    statistics = np.broadcast_to(features[:, :STATISTICS], (*distances.shape[:-1], STATISTICS))
    return np.concatenate([statistics, distances], axis=-1)


def with_reference_distances(
    train_features: np.ndarray, train_labels: np.ndarray, features: np.ndarray
) -> np.ndarray:
    """The finished classical features (14 for three classes), with references from the training rows."""
    references = reference_histograms(train_features, train_labels, int(train_labels.max()) + 1)
    return distances_to(references, features).astype(np.float32)
