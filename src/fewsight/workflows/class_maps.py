"""``predict --map``: the classes of tiles, put back on their scenes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify
from fewsight.data.loading import Data
from fewsight.data.rasters.class_map import write_class_map
from fewsight.data.rasters.scenes import SCENES, TABLE, Tiling, tile_at
from fewsight.data.wording import counted
from fewsight.reporting.stored import read_record


@dataclass(frozen=True)
class Mapper:
    out: Path
    tiling: Tiling

    @classmethod
    def of(cls, out: str | Path, data: Data) -> "Mapper":
        path = Path(out).expanduser()
        if path.suffix.lower() not in (".tif", ".tiff") or path.is_dir():
            raise FewsightError(f"A class map is a .tif file, and {path} is not one. Try --map classes.tif.")
        given = Path(data).expanduser() if isinstance(data, str | Path) else None
        folder = given and (given if given.is_dir() else given.parent)
        if folder is None or not (folder / SCENES).exists():
            raise FewsightError(
                "--map needs tiles. Cut the scenes with `fewsight tile`, at the size that was trained on, "
                f"and name its --out or its {TABLE} as DATA."
            )
        tiling = read_record(folder / SCENES, Tiling)
        if any(path.resolve() == Path(scene.source).resolve() for scene in tiling.scenes):
            raise FewsightError(f"--map would overwrite the scene {path}. Name another file.")
        return cls(path, tiling)

    def write(self, paths: Sequence[str], probabilities: np.ndarray, classes: Sequence[str]) -> list[Path]:
        """One file for each scene that has tiles among ``paths``."""
        corners: dict[str, dict[int, tuple[int, int]]] = {scene.name: {} for scene in self.tiling.scenes}
        for row, found in enumerate(map(tile_at, paths)):
            if found and found[0] in corners:
                corners[found[0]][row] = found[1:]
        if strays := len(paths) - sum(map(len, corners.values())):
            notify(f"{counted(strays, 'image')} did not come from these scenes, and are on no map.")
        written = []
        for scene in (scene for scene in self.tiling.scenes if corners[scene.name]):
            own = corners[scene.name]
            written.append(
                self.out if len(corners) == 1 else self.out.with_stem(f"{self.out.stem}-{scene.name}")
            )
            write_class_map(
                written[-1], self.tiling, scene, list(own.values()), probabilities[list(own)], classes
            )
            if scene.place is None:
                notify(f"{scene.name} had no georeferencing, so its map has none.")
        return written
