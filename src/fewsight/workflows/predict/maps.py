"""``predict --map``: the classes of tiles, put back on their scenes as georeferenced rasters."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.files import check_writable
from fewsight.core.messages import counted, notify
from fewsight.core.records import read_record
from fewsight.data.decoding.gdal_metadata import BandMetadata
from fewsight.data.feature_dataset import FeatureDataset
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.io.assembly import assemble
from fewsight.data.io.listing import Files, Listing
from fewsight.data.loading import Data, concatenate
from fewsight.data.rasters.scenes import SCENES, TABLE, Scene, Tiling, tile_at
from fewsight.data.rasters.writing import write_image
from fewsight.predictor.predictor import Answers, Predictor
from fewsight.reporting.overlays import distinct_colours
from fewsight.stats.classification import predicted_shares
from fewsight.targets.classes import Classes

_ZERO_IS_NO_TILE = BandMetadata(scales=(1,), offsets=(0,), names=("",), no_data=(0,))
_NEEDS_TILES = (
    "For this model, --map needs tiles. Cut the scenes with `fewsight tile`, at the size that was trained "
    f"on, and name its --out or its {TABLE} as DATA."
)


def map_path(out: str | Path) -> Path:
    """Return the file that ``--map`` names, if a map can go there."""
    path = Path(out).expanduser()
    check_writable(path.parent)
    if path.suffix.lower() not in (".tif", ".tiff") or path.is_dir():
        raise FewsightError(f"A class map is a .tif file, and {path} is not one. Try --map classes.tif.")
    return path


@dataclass(frozen=True)
class MapWriter:
    """Writes a class map for each scene that one output of ``tile`` was cut from."""

    out: Path
    tiling: Tiling
    tiles_folder: Path
    has_all_tiles: bool
    """Whether DATA is the whole output of ``tile``, and not a table of some of its tiles."""

    @classmethod
    def of(cls, out: str | Path, data: Data) -> "MapWriter":
        """Check, before any slow work, that ``data`` are tiles and that their maps can go to ``out``."""
        path = map_path(out)
        if not isinstance(data, str | Path):
            raise FewsightError(_NEEDS_TILES)
        given = Path(data).expanduser().absolute()
        folder = given if given.is_dir() else given.parent
        if not (folder / SCENES).exists():
            raise FewsightError(_NEEDS_TILES)
        tiling = read_record(folder / SCENES, Tiling)
        writer = cls(path, tiling, folder, has_all_tiles=given in (folder, folder / TABLE))
        scene_files = {Path(scene.source).resolve() for scene in tiling.scenes}
        for file in (path, *writer.files):
            if file.resolve() in scene_files:
                raise FewsightError(f"--map would overwrite the scene {file}. Name another file.")
        return writer

    @property
    def files(self) -> list[Path]:
        """Return every file that :meth:`write` may make."""
        return [self._file_of(scene) for scene in self.tiling.scenes]

    def _file_of(self, scene: Scene) -> Path:
        if len(self.tiling.scenes) == 1:
            return self.out
        return self.out.with_stem(f"{self.out.stem}-{scene.name}")

    def with_border_tiles(self, tiles: ImageDataset | FeatureDataset) -> ImageDataset | FeatureDataset:
        """Add the tiles that the table of ``tile`` leaves out, without which the maps would have gaps."""
        names = sorted(set(self.tiling.border_tiles) - set(tiles.paths))
        if not (names and self.has_all_tiles and isinstance(tiles, ImageDataset)):
            return tiles
        files = Files(self.tiles_folder, names)
        return concatenate([tiles, assemble(tiles.name, Listing(files, names))])

    def write_pixels(self, tiles: ImageDataset | FeatureDataset, predictor: Predictor) -> list[Path]:
        """Write a model of masks' map of each scene that has tiles among these, and return the files."""
        from fewsight.workflows.predict.pixel_maps import SceneMap  # It imports PyTorch.

        assert isinstance(tiles, ImageDataset)
        corners_by_scene = self._corners_by_scene(tiles.paths)
        scenes = [scene for scene in self.tiling.scenes if corners_by_scene[scene.name]]
        for scene in scenes:
            corners = corners_by_scene[scene.name]
            own = tiles.subset(list(corners))
            SceneMap(predictor, scene.name).of_tiles(own, list(corners.values()), scene, self._file_of(scene))
        if self.tiling.stride >= self.tiling.size:
            notify(
                "These tiles do not overlap, so their edges may show in the map. Name the scene itself as "
                "DATA for a map without seams.",
                kind="a map from tiles that do not overlap",
            )
        return [self._file_of(scene) for scene in scenes]

    def write(self, paths: Sequence[str], answers: Answers, predictor: Predictor) -> list[Path]:
        """Write a map for each scene that has tiles among ``paths``, and return the files."""
        target = predictor.target
        calibration = predictor.rule.calibration
        if not target.labels_are_names:
            raise FewsightError(
                f"--map needs one class for each tile, and this model's target is '{target.kind}'. "
                "Leave --map out."
            )
        decided = target.decision_scores(answers.scores, calibration)
        probabilities = target.probabilities(decided, calibration)
        if target.kind != Classes.kind or probabilities is None:
            # The likeliest grade is not always the one that is answered.
            probabilities = predicted_shares(decided)
        is_unfamiliar = np.array(answers.columns["unfamiliar"], bool)
        corners_by_scene = self._corners_by_scene(paths)
        scenes = [scene for scene in self.tiling.scenes if corners_by_scene[scene.name]]
        for scene in scenes:
            corners = corners_by_scene[scene.name]
            rows = list(corners)
            cells = self._cells(scene, list(corners.values()), probabilities[rows], is_unfamiliar[rows])
            self._write_map(scene, cells, target.names)
        unplaced = [scene.name for scene in scenes if scene.place is None]
        if unplaced:
            notify(
                "A scene that had no georeferencing has a map with none",
                kind="maps without georeferencing",
                count=len(unplaced),
                examples=unplaced,
            )
        return [self._file_of(scene) for scene in scenes]

    def _corners_by_scene(self, paths: Sequence[str]) -> dict[str, dict[int, tuple[int, int]]]:
        """Return, for each scene, the top and left of its tiles by their rows in ``paths``."""
        corners: dict[str, dict[int, tuple[int, int]]] = {scene.name: {} for scene in self.tiling.scenes}
        strays = []
        for row, path in enumerate(paths):
            tile = tile_at(path)
            if tile is not None and tile[0] in corners:
                scene_name, top, left = tile
                corners[scene_name][row] = (top, left)
            else:
                strays.append(path)
        if strays:
            notify(
                f"{counted(len(strays), 'image')} did not come from these scenes, and are on no map",
                kind="images on no map",
                count=len(strays),
                examples=strays,
            )
        return corners

    def _cells(
        self,
        scene: Scene,
        corners: Sequence[tuple[int, int]],
        probabilities: np.ndarray,
        is_unfamiliar: np.ndarray,
    ) -> np.ndarray:
        """Return a code of :func:`legend_of` for each stride, by the tiles over its centre, or else 0.

        A cell is unfamiliar if at least half of them are. Otherwise it has the others' likeliest class.
        """
        classes = probabilities.shape[1]
        size = self.tiling.size
        row_centres = _cell_centres(scene.height, self.tiling.stride)
        column_centres = _cell_centres(scene.width, self.tiling.stride)
        votes = np.zeros((len(row_centres), len(column_centres), classes), np.float32)
        familiar_tiles = np.zeros(votes.shape[:2], np.int32)
        unfamiliar_tiles = np.zeros_like(familiar_tiles)
        for (top, left), shares, is_flagged in zip(corners, probabilities, is_unfamiliar, strict=True):
            rows = slice(*row_centres.searchsorted([top, top + size]))
            columns = slice(*column_centres.searchsorted([left, left + size]))
            if is_flagged:
                unfamiliar_tiles[rows, columns] += 1
            else:
                familiar_tiles[rows, columns] += 1
                votes[rows, columns] += shares
        codes = np.where(familiar_tiles > unfamiliar_tiles, votes.argmax(axis=2) + 1, classes + 1)
        return np.where(familiar_tiles + unfamiliar_tiles > 0, codes, 0)

    def _write_map(self, scene: Scene, cells: np.ndarray, classes: Sequence[str]) -> None:
        legend = legend_of(classes)
        dtype = np.uint8 if max(legend) < 256 else np.uint16
        write_image(
            self._file_of(scene),
            cells[..., None].astype(dtype),
            None if scene.place is None else scene.place.window(0, 0, self.tiling.stride),
            _ZERO_IS_NO_TILE,
            photometric="palette",
            colormap=_palette(len(classes), entries=np.iinfo(dtype).max + 1),
            description=json.dumps(legend),
        )


def legend_of(classes: Sequence[str]) -> dict[int, str]:
    """Return what each code of a map stands for, besides 0 for no tile."""
    return dict(enumerate([*classes, "(unfamiliar)"], start=1))


def _cell_centres(length: int, stride: int) -> np.ndarray:
    """Return the cells' centres along one side of a scene. The last is kept inside the scene."""
    return np.minimum(np.arange(0, length, stride) + stride / 2, length - 0.5)


def _palette(classes: int, entries: int) -> np.ndarray:
    """Return a TIFF colour map [3, entries]: black for no tile, the classes' colours, and grey."""
    palette = np.zeros((3, entries), np.uint16)
    palette[:, 1 : classes + 1] = 257 * distinct_colours(classes).T.astype(np.uint16)
    palette[:, classes + 1] = 65535 // 2
    return palette
