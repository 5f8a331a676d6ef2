"""The baselines that are not networks: noise, pixels, and handcrafted colour and texture."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from fewsight.core.messages import without_progress
from fewsight.core.records import read_record
from fewsight.core.results import Record
from fewsight.core.run_folder import ENCODER_FILE
from fewsight.core.seeds import numpy_generator
from fewsight.data.bands import to_rgb8
from fewsight.data.dataset import Dataset
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.io.parallel import map_rows
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.encoders.base import ENCODERS, Encoder
from fewsight.encoders.preprocessing import Preprocessing, batch_rows

BASELINE_VERSION = 2
"""Of the baselines behind a verdict. In 1, that of release 0.1.0, no batch-norm statistics were fitted."""

_BATCH_SIZE = 256
_PIXELS_SIZE = (16, 16)
# Texture depends on scale, so every image is measured at one size.
_CLASSICAL_SIZE = (128, 128)
_GREY_LEVELS = 32
_STATISTICS = 8
_HISTOGRAM_BINS = 32


class _StoredNoise(Record):
    kind: str
    seed: int


class _StoredScaling(Record):
    kind: str
    scaling: PixelScaling
    bands: tuple[int, ...] | None = None


class GaussianEncoder(Encoder):
    """Standard normal noise, drawn from the seed and the image's content, so duplicates stay duplicates."""

    kind = "gaussian"
    name = "gaussian"
    width = 768
    is_baseline = True
    is_cached = False

    def __init__(self, seed: int = 0) -> None:
        self.seed = seed

    def fingerprint(self) -> str:
        return f"gaussian {self.seed}"

    def batches(
        self, images: Dataset, layers: Sequence[str] = ("pooled",)
    ) -> Iterator[dict[str, np.ndarray]]:
        for rows in batch_rows(len(images), _BATCH_SIZE):
            noise = [
                numpy_generator(self.seed, "gaussian", content).standard_normal(self.width, dtype=np.float32)
                for content in images.content_hashes[rows].tolist()
            ]
            yield {"pooled": np.stack(noise)}

    def features(self, dataset: Dataset, layer: str = "pooled") -> np.ndarray:
        """Return noise for each row, also where the rows are features and not images."""
        return self.embed(dataset, layer)  # type: ignore[arg-type]

    def settings(self) -> dict[str, Any]:
        return {"seed": self.seed}

    @classmethod
    def load(cls, folder: Path, device: object) -> Self:
        return cls(read_record(folder / ENCODER_FILE, _StoredNoise).seed)


class PixelEncoder(Encoder):
    """The image in 0..1, shrunk to 16×16 and flattened."""

    kind = "pixels"
    name = "pixels"
    preprocessing: Preprocessing
    is_baseline = True
    is_cached = False
    needs_centring = True

    def __init__(self, scaling: PixelScaling) -> None:
        self.preprocessing = Preprocessing(_PIXELS_SIZE, scaling)
        self.width = _PIXELS_SIZE[0] * _PIXELS_SIZE[1] * scaling.bands

    def fingerprint(self) -> str:
        scaling = self.preprocessing.scaling
        return f"pixels {scaling.low} {scaling.high}"

    def batches(
        self, images: ImageDataset, layers: Sequence[str] = ("pooled",)
    ) -> Iterator[dict[str, np.ndarray]]:
        for pixels in self.preprocessing.pixels(self.preprocessing.adapt(images), _BATCH_SIZE):
            yield {"pooled": self.preprocessing.scaling.to_unit(pixels).reshape(len(pixels), -1)}

    def settings(self) -> dict[str, Any]:
        return {"scaling": self.preprocessing.scaling.model_dump(mode="json")}

    @classmethod
    def load(cls, folder: Path, device: object) -> Self:
        return cls(read_record(folder / ENCODER_FILE, _StoredScaling).scaling)


class ClassicalEncoder(Encoder):
    """The handcrafted baseline of "Pretraining Objective Matters in Extreme Low-Data FGVC".

    Its rows are those of :func:`colour_and_texture`. Their histograms are not features yet: a head turns
    them into distances to each class's reference, which needs labels and so happens inside each fold.
    """

    kind = "classical"
    name = "classical"
    width = _STATISTICS + 2 * _HISTOGRAM_BINS
    preprocessing: Preprocessing
    is_baseline = True
    needs_centring = True
    needs_references = True

    def __init__(self, scaling: PixelScaling, bands: Sequence[int] | None = None) -> None:
        self.preprocessing = Preprocessing(
            _CLASSICAL_SIZE, scaling, bands=None if bands is None else tuple(bands)
        )

    def fingerprint(self) -> str:
        return self._fingerprint(repeats=1)

    def _stamped_fingerprint(self) -> str:
        # A grey image gets the same features whether or not its set also holds colour.
        return self._fingerprint(repeats=3 if self.preprocessing.scaling.bands == 1 else 1)

    def _fingerprint(self, repeats: int) -> str:
        scaling = self.preprocessing.scaling
        return f"classical 1 {scaling.low * repeats} {scaling.high * repeats} {self.preprocessing.bands}"

    def batches(
        self, images: ImageDataset, layers: Sequence[str] = ("pooled",)
    ) -> Iterator[dict[str, np.ndarray]]:
        for pixels in self.preprocessing.pixels(self.preprocessing.adapt(images), _BATCH_SIZE):
            yield {"pooled": self._measure(pixels)}

    def _measure(self, pixels: np.ndarray) -> np.ndarray:
        pictures = to_rgb8(pixels, self.preprocessing.scaling, self.preprocessing.bands)
        with without_progress():
            rows = map_rows("Measuring", lambda row: colour_and_texture(pictures[row]), range(len(pictures)))
            return np.stack(list(rows))

    def settings(self) -> dict[str, Any]:
        scaling = self.preprocessing.scaling.model_dump(mode="json")
        return {"scaling": scaling, "bands": self.preprocessing.bands}

    @classmethod
    def load(cls, folder: Path, device: object) -> Self:
        stored = read_record(folder / ENCODER_FILE, _StoredScaling)
        return cls(stored.scaling, stored.bands)


def colour_and_texture(picture: np.ndarray) -> np.ndarray:
    """Return eight statistics and two histograms of a uint8 picture [H, W, 3], all in 0..1.

    The statistics are the mean and standard deviation of saturation and of value, and the homogeneity and
    entropy of grey-level co-occurrence, across and down. The histograms are of saturation and of value.
    """
    from skimage.feature import graycomatrix, graycoprops

    image = Image.fromarray(picture)
    channels = np.asarray(image.convert("HSV"))[..., 1:].reshape(-1, 2).T
    colour = np.column_stack([channels.mean(1), channels.std(1)]).ravel() / 255
    grey = np.asarray(image.convert("L")) // (256 // _GREY_LEVELS)
    pairs = graycomatrix(grey, [1], [0, np.pi / 2], levels=_GREY_LEVELS, symmetric=True, normed=True)
    homogeneity = graycoprops(pairs, "homogeneity")[0]
    entropy = graycoprops(pairs, "entropy")[0] / np.log(_GREY_LEVELS**2)
    histograms = [np.histogram(values, _HISTOGRAM_BINS, (0, 256))[0] / len(values) for values in channels]
    return np.concatenate([colour, homogeneity, entropy, *histograms]).astype(np.float32)


ENCODERS.update(gaussian=GaussianEncoder, pixels=PixelEncoder, classical=ClassicalEncoder)
