"""One pass of an encoder and a head over images, which gives each its features, its scores and its map."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch

from fewsight.core.errors import FewsightError
from fewsight.core.messages import progress
from fewsight.data.dataset import Dataset
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.transforms.windows import mosaic
from fewsight.encoders.patches import PatchEncoder, pooled_of
from fewsight.evaluation.outputs import MapTaker, Outputs
from fewsight.heads.map_head import MapHead
from fewsight.heads.nearest_patches import image_score
from fewsight.stats.segmentation import count_pixels
from fewsight.targets.base import Target
from fewsight.targets.masks import Masks

T = TypeVar("T")

_VALUES_AT_ONCE = 2**24


@dataclass(frozen=True)
class ImageMaps:
    """What a head gave for the windows of one image."""

    features: np.ndarray
    """[D]"""
    windows: np.ndarray
    """[n, K, h, w]"""
    shape: tuple[int, int]
    encoder: PatchEncoder

    def bands(self) -> Iterator[np.ndarray]:
        """Yield the scores at the image's own size, a few rows at a time: [K, rows, W]."""
        size, fit = self.encoder.preprocessing.size, self.encoder.preprocessing.fit
        joined = torch.from_numpy(mosaic(self.windows, self.shape, size, fit))
        rows, columns = map(
            torch.from_numpy, self.encoder.preprocessing.ways_back(self.shape, self.windows.shape[-2:])
        )
        for band in rows.split(max(1, _VALUES_AT_ONCE // (len(joined) * self.shape[1]))):
            yield (band @ joined @ columns.T).numpy()

    def classes(self) -> np.ndarray:
        """Return [H, W] uint8: the class with the highest score at each pixel."""
        return np.concatenate([highest(band) for band in self.bands()])

    def distances(self) -> np.ndarray:
        """Return [H, W]: the one score at each pixel."""
        return np.concatenate([band[0] for band in self.bands()])


def highest(scores: np.ndarray) -> np.ndarray:
    """Return ``scores.argmax(axis=0)`` as uint8, several times as quickly."""
    best = scores.max(axis=0)
    classes = np.zeros(best.shape, np.uint8)
    for index in range(len(scores) - 1, 0, -1):
        classes[scores[index] == best] = index
    classes[scores[0] == best] = 0
    return classes


@dataclass(frozen=True)
class Mapper:
    """An encoder with a fitted head on its maps."""

    encoder: PatchEncoder
    head: MapHead
    target: Target

    def each_map(self, images: ImageDataset, finish: Callable[[int, ImageMaps], T]) -> Iterator[T]:
        """Yield what ``finish`` makes of each image's row and maps, in the thread that made those."""
        shapes = images.sizes.tolist()
        self.head.network_on(self.encoder.device)

        def work(item: tuple[int, np.ndarray]) -> T:
            row, windows = item
            return finish(row, self._maps_of(windows, (shapes[row][0], shapes[row][1])))

        return self.encoder.for_each(work, enumerate(self.encoder.windows(images)))

    def _maps_of(self, windows: np.ndarray, shape: tuple[int, int]) -> ImageMaps:
        network = self.head.network_on(self.encoder.device)
        pooled = []
        scores = []
        for maps in self.encoder.maps(windows):
            pooled.append(pooled_of(maps))
            with torch.no_grad():
                scores.append(network(maps).cpu().numpy())
        if not all(np.isfinite(each).all() for each in scores):
            raise FewsightError(
                f"{self.encoder.name} gives features that are not finite. Use --precision fp32."
            )
        return ImageMaps(np.concatenate(pooled).mean(axis=0), np.concatenate(scores), shape, self.encoder)

    def outputs(self, images: Dataset, take_map: MapTaker | None = None) -> Outputs:
        """Return the images' features and scores. A mask is scored against any that its image has."""
        if not isinstance(images, ImageDataset):
            raise FewsightError(
                f"{images.name} holds pooled features, and a model for {self.target.kind} looks at every "
                "patch. Give the images."
            )

        def finish(row: int, maps: ImageMaps) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
            if isinstance(self.target, Masks):
                classes = maps.classes()
                true = None if images.labels[row] is None else self.target.indices(images.labels[row])
                return maps.features, count_pixels(classes, true, len(self.target.names)), classes
            heat = None if take_map is None else maps.distances()
            return maps.features, np.array([image_score(maps.windows)]), heat

        features = []
        scores = []
        with progress(f"Looking with {self.encoder.name}", len(images)) as advance:
            for row, found in enumerate(self.each_map(images, finish)):
                features.append(found[0])
                scores.append(found[1])
                if take_map is not None and found[2] is not None:
                    take_map(row, found[2])
                advance(1)
        return Outputs(np.stack(features), np.stack(scores))
