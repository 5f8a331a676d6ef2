"""The handcrafted control of "Pretraining Objective Matters in Extreme Low-Data FGVC".

A row holds the mean and standard deviation of saturation and of value, grey-level co-occurrence
homogeneity and entropy across and down, and then histograms of saturation and value. The histograms
are not features yet: ``probes.reference_distances`` turns them into distances to each class's
reference, which needs labels and so happens inside each fold.
"""

from collections.abc import Sequence

import numpy as np
from PIL import Image
from skimage.feature import graycomatrix, graycoprops

from fewsight.data.bands import to_rgb8
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.io.parallel import map_rows
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.encoders.reference_distances import HISTOGRAM_BINS

_SIDE = 128
"""Texture depends on scale, so every image is measured at one size."""
_GREY_LEVELS = 32


def describe(picture: np.ndarray) -> np.ndarray:
    """The row for one [H, W, 3] uint8 picture. Every entry lies in 0-1."""
    image = Image.fromarray(picture)
    channels = np.asarray(image.convert("HSV"))[..., 1:].reshape(-1, 2).T
    colour = np.column_stack([channels.mean(1), channels.std(1)]).ravel() / 255
    grey = np.asarray(image.convert("L")) // (256 // _GREY_LEVELS)
    pairs = graycomatrix(grey, [1], [0, np.pi / 2], levels=_GREY_LEVELS, symmetric=True, normed=True)
    homogeneity = graycoprops(pairs, "homogeneity")[0]
    entropy = graycoprops(pairs, "entropy")[0] / np.log(_GREY_LEVELS**2)
    histograms = [np.histogram(values, HISTOGRAM_BINS, (0, 256))[0] / len(values) for values in channels]
    return np.concatenate([colour, homogeneity, entropy, *histograms]).astype(np.float32)


class ClassicalEncoder:
    name = "classical"
    parameter_count = 0

    def __init__(self, scaling: PixelScaling, bands: Sequence[int] | None = None) -> None:
        self.scaling, self.bands = scaling, None if bands is None else tuple(bands)

    def fingerprint(self) -> str:
        return f"classical 1 {self.scaling.low} {self.scaling.high} {self.bands}"

    def embed(self, images: ImageDataset) -> np.ndarray:
        store = self.scaling.adapt(images).store(_SIDE)

        def measure(row: int) -> np.ndarray:
            return describe(to_rgb8(store.take([row])[0], self.scaling, self.bands))

        return np.stack(list(map_rows("Measuring colour and texture", measure, range(len(images)))))
