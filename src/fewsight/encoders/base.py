"""The protocol behind which every frozen encoder sits."""

from typing import Protocol

import numpy as np

from fewsight.data.image_dataset import ImageDataset

BASELINES = ("random", "pixels", "gaussian", "classical")


class Encoder(Protocol):
    @property
    def name(self) -> str:
        """As shown in result rows."""

    @property
    def parameter_count(self) -> int: ...

    def fingerprint(self) -> str | None:
        """Changes with anything but the images that changes the features. ``None``: do not cache."""

    def embed(self, images: ImageDataset) -> np.ndarray:
        """[n, D] float32 features."""
