"""An encoder that embeds no image twice, however the images are later regrouped."""

import numpy as np

from fewsight.data.image_dataset import ImageDataset
from fewsight.encoders.base import Encoder
from fewsight.encoders.cache import features
from fewsight.encoders.network import NetworkEncoder

_CACHED_AT_ONCE = 1000


class RememberingEncoder(Encoder):
    """Images to learn from go through the quick copy. Those given to :meth:`embed_exactly` do not."""

    def __init__(self, name: str, encoder: NetworkEncoder, is_quick: bool) -> None:
        self.name, self.encoder, self.parameter_count = name, encoder, encoder.parameter_count
        self._quick = encoder.quick() if is_quick else encoder
        self._rows: dict[tuple[int, str], np.ndarray] = {}

    def features(self, images, layer="pooled"):
        return self.embed(images)

    def fingerprint(self) -> None:
        return None

    def embed(self, images: ImageDataset) -> np.ndarray:
        return self._through(self._quick, images)

    def embed_exactly(self, images: ImageDataset) -> np.ndarray:
        """As ``predict`` and ``embed`` would, provided that these images are new to it."""
        return self._through(self.encoder, images)

    def _through(self, encoder: NetworkEncoder, images: ImageDataset) -> np.ndarray:
        keys = list(zip(images.content_hashes.tolist(), images.paths, strict=True))
        missing = [row for row, key in enumerate(keys) if key not in self._rows]
        for start in range(0, len(missing), _CACHED_AT_ONCE):
            rows = missing[start : start + _CACHED_AT_ONCE]
            self._rows |= zip(
                (keys[row] for row in rows), features(encoder, images.subset(rows)), strict=True
            )
        return np.array([self._rows[key] for key in keys]).reshape(len(keys), encoder.backbone.width)
