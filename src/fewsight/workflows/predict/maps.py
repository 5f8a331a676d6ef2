"""The classes of a scene's tiles as one georeferenced raster.

``predict --map``: the classes of tiles, put back on their scenes.
"""

import colorsys
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify
from fewsight.core.records import read_record
from fewsight.core.wording import counted
from fewsight.data.decoding.gdal_metadata import BandMetadata
from fewsight.data.feature_dataset import FeatureDataset
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.io.assembly import assemble
from fewsight.data.io.listing import Files, Listing
from fewsight.data.loading import Data, concatenate
from fewsight.data.rasters.scenes import SCENES, TABLE, Scene, Tiling, tile_at
from fewsight.data.rasters.writing import write_image


def write_class_map(
    path: Path,
    tiling: Tiling,
    scene: Scene,
    corners: Sequence[tuple[int, int]],
    probabilities: np.ndarray,
    classes: Sequence[str],
) -> None:
    """One cell for each stride. It holds 1 + the likeliest class of the tiles over its centre, or else 0."""
    step = tiling.stride
    down, across = (
        np.minimum(np.arange(0, length, step) + step / 2, length - 0.5)
        for length in (scene.height, scene.width)
    )
    votes = np.zeros((len(down), len(across), len(classes)), np.float32)
    for (top, left), shares in zip(corners, probabilities, strict=True):
        rows, columns = (
            down.searchsorted([top, top + tiling.size]),
            across.searchsorted([left, left + tiling.size]),
        )
        votes[slice(*rows), slice(*columns)] += shares
    dtype = np.uint8 if len(classes) < 256 else np.uint16
    codes = np.where(votes.any(axis=2), votes.argmax(axis=2) + 1, 0).astype(dtype)
    palette = np.zeros((3, np.iinfo(dtype).max + 1), np.uint16)
    for code in range(len(classes)):
        # Steps of the golden ratio keep any number of hues apart.
        palette[:, code + 1] = 65535 * np.array(
            colorsys.hsv_to_rgb(code * 0.618 % 1, 0.65, 0.9 - code % 2 / 5)
        )
    legend = json.dumps(dict(enumerate(classes, start=1)))
    place = scene.place and scene.place.window(0, 0, step)
    zero_is_no_tile = BandMetadata(scales=(1,), offsets=(0,), names=("",), no_data=(0,))
    write_image(
        path,
        codes[..., None],
        place,
        zero_is_no_tile,
        photometric="palette",
        colormap=palette,
        description=legend,
    )


@dataclass(frozen=True)
class Mapper:
    out: Path
    tiling: Tiling
    folder: Path
    is_whole: bool
    """Whether DATA is all of the tiles, and not a table of some."""

    @classmethod
    def of(cls, out: str | Path, data: Data) -> "Mapper":
        path = Path(out).expanduser()
        if path.suffix.lower() not in (".tif", ".tiff") or path.is_dir():
            raise FewsightError(f"A class map is a .tif file, and {path} is not one. Try --map classes.tif.")
        given = Path(data).expanduser().absolute() if isinstance(data, str | Path) else None
        folder = given and (given if given.is_dir() else given.parent)
        if folder is None or not (folder / SCENES).exists():
            raise FewsightError(
                "--map needs tiles. Cut the scenes with `fewsight tile`, at the size that was trained on, "
                f"and name its --out or its {TABLE} as DATA."
            )
        mapper = cls(path, read_record(folder / SCENES, Tiling), folder, given in (folder, folder / TABLE))
        sources = {Path(scene.source).resolve() for scene in mapper.tiling.scenes}
        for file in (path, *mapper.files):
            if file.resolve() in sources:
                raise FewsightError(f"--map would overwrite the scene {file}. Name another file.")
        return mapper

    @property
    def files(self) -> list[Path]:
        """Every file that :meth:`write` may make."""
        return [self._file_of(scene) for scene in self.tiling.scenes]

    def _file_of(self, scene: Scene) -> Path:
        return (
            self.out if len(self.tiling.scenes) == 1 else self.out.with_stem(f"{self.out.stem}-{scene.name}")
        )

    def with_border_tiles(self, items: ImageDataset | FeatureDataset) -> ImageDataset | FeatureDataset:
        """DATA and the tiles that its table leaves out, without which the maps would have gaps."""
        names = sorted(set(self.tiling.border_tiles) - set(items.paths))
        if not (names and self.is_whole and isinstance(items, ImageDataset)):
            return items
        files = Files(self.folder, names, str(self.folder / SCENES))
        return concatenate([items, assemble(items.name, Listing(files, names))])

    def write(self, paths: Sequence[str], probabilities: np.ndarray, classes: Sequence[str]) -> list[Path]:
        """One file for each scene that has tiles among ``paths``."""
        corners: dict[str, dict[int, tuple[int, int]]] = {scene.name: {} for scene in self.tiling.scenes}
        strays = []
        for row, path in enumerate(paths):
            found = tile_at(path)
            if found and found[0] in corners:
                corners[found[0]][row] = found[1:]
            else:
                strays.append(path)
        if strays:
            notify(
                f"{counted(len(strays), 'image')} did not come from these scenes, and are on no map",
                kind="images on no map",
                count=len(strays),
                examples=strays,
            )
        scenes = [scene for scene in self.tiling.scenes if corners[scene.name]]
        for scene in scenes:
            own = corners[scene.name]
            write_class_map(
                self._file_of(scene),
                self.tiling,
                scene,
                list(own.values()),
                probabilities[list(own)],
                classes,
            )
        if unplaced := [scene.name for scene in scenes if scene.place is None]:
            notify(
                "A scene that had no georeferencing has a map with none",
                kind="maps without georeferencing",
                count=len(unplaced),
                examples=unplaced,
            )
        return [self._file_of(scene) for scene in scenes]
