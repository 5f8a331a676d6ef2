"""The control that knows nothing: standard normal noise in place of features."""

import numpy as np

from fewsight.core.seeds import numpy_generator
from fewsight.data.dataset import Dataset

WIDTH = 768


class GaussianEncoder:
    """An image's draw depends on its content and the seed alone, so duplicates stay duplicates."""

    name = "gaussian"
    parameter_count = 0

    def __init__(self, seed: int = 0) -> None:
        self.seed = seed

    def fingerprint(self) -> None:
        """Drawing again is quicker than reading a cache."""

    def embed(self, images: Dataset) -> np.ndarray:
        features = np.empty((len(images), WIDTH), dtype=np.float32)
        for row, digest in zip(features, images.content_hashes.tolist(), strict=True):
            numpy_generator(self.seed, "gaussian", digest).standard_normal(out=row, dtype=np.float32)
        return features
