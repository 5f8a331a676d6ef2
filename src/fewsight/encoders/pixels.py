"""The control that any encoder has to beat."""

import numpy as np

from fewsight.data.image_dataset import ImageDataset
from fewsight.data.pixel_scaling import PixelScaling

_SIDE = 16


class PixelEncoder:
    """The image in 0..1, shrunk to 16×16 and flattened."""

    name = "pixels"
    parameter_count = 0

    def __init__(self, scaling: PixelScaling) -> None:
        self.scaling = scaling

    def fingerprint(self) -> None:
        return None

    def embed(self, images: ImageDataset) -> np.ndarray:
        store = self.scaling.adapt(images).with_bands(self.scaling.bands).store(_SIDE)
        return self.scaling.to_unit(store.take(np.arange(len(store)))).reshape(len(store), -1)
