"""A model of masks on whole scenes, which are read, painted and written a strip at a time."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify, once_of_each_kind, progress, without_progress
from fewsight.data.decoding.picture import Unreadable
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.io.assembly import assemble
from fewsight.data.io.cache import without_cache
from fewsight.data.io.listing import Files, Listing
from fewsight.data.masks.writing import write_pixel_map
from fewsight.data.rasters.georeference import pixel_side
from fewsight.data.rasters.opening import open_raster
from fewsight.data.rasters.raster import Raster
from fewsight.data.rasters.scenes import Scene
from fewsight.data.rasters.writing import write_window
from fewsight.data.transforms.windows import window_starts
from fewsight.evaluation.patches.mapping import ImageMaps
from fewsight.predictor.ground_size import TOLERANCE
from fewsight.predictor.predictor import Predictor
from fewsight.workflows.predict.blending import ScoredWindow, blended

_MOST_COARSENESS = 4.0
_PIXELS_AT_ONCE = 2**22
_MOST_WINDOWS_AT_ONCE = 16


@dataclass
class SceneMap:
    """The map of one scene, with what is found while it is written."""

    predictor: Predictor
    name: str
    pixels: np.ndarray = field(init=False)
    """[C] how many each class was given."""
    windows: int = 0
    unfamiliar: int = 0

    def __post_init__(self) -> None:
        self.pixels = np.zeros(len(self.predictor.target.names), np.int64)

    def of_raster(self, scene: Path, out: Path) -> None:
        """Map a scene in overlapping windows that cover as much ground as a training image did."""
        try:
            with open_raster(scene) as raster:
                size = self._window_size(raster)
                self._write(out, self._windows_of(raster, size), raster, size[0])
        except Unreadable as error:
            raise FewsightError(f"Cannot read the scene {scene}: {error}.") from None

    def of_tiles(
        self, tiles: ImageDataset, corners: Sequence[tuple[int, int]], scene: Scene, out: Path
    ) -> None:
        """Map a scene from those of its tiles that have these corners."""
        order = sorted(range(len(corners)), key=corners.__getitem__)

        def windows() -> Iterator[ScoredWindow]:
            with progress(f"Mapping {self.name}", len(order)) as advance:
                for row, scores in zip(order, self._scores_of(tiles.subset(order)), strict=True):
                    is_absent = np.isnan(tiles.read(row)).all(axis=2) if tiles.dtype.kind == "f" else None
                    yield ScoredWindow(*corners[row], scores, is_absent)
                    advance(1)

        self._write(out, windows(), scene, int(tiles.sizes[:, 0].max()))

    def _write(self, out: Path, windows: Iterator[ScoredWindow], scene: Raster | Scene, side: int) -> None:
        shape = scene.height, scene.width

        def counted() -> Iterator[np.ndarray]:
            for band in blended(windows, shape, len(self.pixels), side):
                self.pixels += np.bincount(band.ravel() + 1, minlength=len(self.pixels) + 1)[1:]
                yield band

        assert self.predictor.legend is not None
        write_pixel_map(out, counted(), shape, self.predictor.legend, scene.place)
        if self.unfamiliar:
            notify(
                f"Of the {self.windows:,} windows of {self.name}, {self.unfamiliar:,} are unlike anything "
                "seen in training, and the map cannot be trusted there.",
                kind="windows unlike anything seen in training",
                count=self.unfamiliar,
            )

    def _scores_of(self, images: ImageDataset) -> Iterator[np.ndarray]:
        """Yield [C, H, W] for each image."""

        def finish(_: int, maps: ImageMaps) -> tuple[np.ndarray, np.ndarray]:
            return maps.features, np.concatenate(list(maps.bands()), axis=1)

        for features, scores in self.predictor.mapper().each_map(images, finish):
            self.windows += 1
            self.unfamiliar += int(self.predictor.rule.flags(features[None])[0])
            yield scores

    def _window_size(self, raster: Raster) -> tuple[int, int]:
        encoder = self.predictor.mapper().encoder
        height, width = encoder.image_size
        ground = self.predictor.ground_size
        place = raster.place
        has_metres = place is not None and bool(place.system or place.is_geographic)
        if ground is None or place is None or not place.has_extent or has_metres != (ground.unit == "m"):
            notify(
                f"It is not known whether a pixel of {self.name} covers as much ground as one of the "
                "training images did. It is taken to, and otherwise the map is wrong.",
                kind="ground size not checked",
            )
            return height, width
        scale = (
            ground.usual / pixel_side(place, raster.height / 2, raster.width / 2) / math.sqrt(height * width)
        )
        if 1 / TOLERANCE <= scale <= TOLERANCE:
            return round(height * scale), round(width * scale)
        ratio = f"A pixel of {self.name} is {1 / scale:.3g} times as large on the ground as in training"
        if encoder.preprocessing.fit == "windows" or scale < 1 / _MOST_COARSENESS:
            raise FewsightError(
                f"{ratio}, so the map would be wrong. Give a scene of the training resolution."
            )
        notify(
            f"{ratio}. It is resampled, but the model's score does not hold for it.", kind="a scene resampled"
        )
        return max(2, round(height * scale)), max(2, round(width * scale))

    def _windows_of(self, raster: Raster, size: tuple[int, int]) -> Iterator[ScoredWindow]:
        tops, lefts = (
            window_starts(length, side).tolist()
            for length, side in zip((raster.height, raster.width), size, strict=True)
        )
        at_once = int(np.clip(_PIXELS_AT_ONCE // math.prod(size), 2, _MOST_WINDOWS_AT_ONCE))
        said: set[str] = set()
        with progress(f"Mapping {self.name}", len(tops) * len(lefts)) as advance:
            for top in tops:
                for first in range(0, len(lefts), at_once):
                    some = lefts[first : first + at_once]
                    with once_of_each_kind(said), without_cache(), without_progress():
                        found = self._scored(raster, top, some, size)
                    yield from found
                    advance(len(some))

    def _scored(
        self, raster: Raster, top: int, lefts: Sequence[int], size: tuple[int, int]
    ) -> list[ScoredWindow]:
        """Score some windows. They pass through files, and so are read exactly as the training tiles were."""
        gaps = {}
        with tempfile.TemporaryDirectory() as folder:
            for left in lefts:
                box = top, left, min(size[0], raster.height), min(size[1], raster.width)
                values, mask = raster.read(*box), raster.read_mask(*box)
                # A scene that is smaller than a window must not be stretched to another scale.
                margins = [(0, side - length) for side, length in zip(size, mask.shape, strict=True)]
                values, mask = (
                    np.pad(values, [*margins, (0, 0)], "symmetric"),
                    np.pad(mask, margins, "symmetric"),
                )
                if not (is_absent := raster.absent(values, mask)).all():
                    write_window(Path(folder, f"{left}.tif"), raster, values, mask, None)
                    gaps[f"{left}.tif"] = left, is_absent
            if not gaps:
                return []
            images = assemble(self.name, Listing(Files(Path(folder), list(gaps)), list(gaps)))
            return [
                ScoredWindow(top, gaps[name][0], scores, gaps[name][1])
                for name, scores in zip(images.paths, self._scores_of(images), strict=True)
            ]
