"""What a folder of tiles records of the rasters that they were cut from."""

import re
from pathlib import Path

from fewsight.core.results import Record
from fewsight.data.rasters.georeference import Georeference

TABLE = "tiles.csv"
SCENES = "scenes.json"
CLASSES = "classes.txt"
_TILE = re.compile(r"tiles/(?P<scene>[^/]+)/(?P=scene)_(?P<top>\d+)_(?P<left>\d+)\.\w+")


class Scene(Record):
    """A raster that tiles were cut from."""

    name: str
    """Unique, and safe in a file name."""
    source: str
    height: int
    width: int
    place: Georeference | None
    digest: str = ""
    """A hash of the bytes of the scene's files. Release 0.1.0 kept none."""
    bands: tuple[tuple[str, str], ...] = ()
    """The name and the file of each band, if it has several files. ``source`` is then the first."""

    def tile_path(self, top: int, left: int, suffix: str) -> str:
        """Return the path of the tile at this pixel, relative to the folder of tiles."""
        return f"tiles/{self.name}/{self.name}_{top:06}_{left:06}{suffix}"


class Tiling(Record):
    """How a folder of tiles was cut, and from which scenes."""

    size: int
    stride: int
    scenes: list[Scene]
    border_tiles: tuple[str, ...] = ()
    """Tiles that share ground with two groups. They fill the maps, and are never trained on or scored."""


def tile_at(path: str) -> tuple[str, int, int] | None:
    """Return the scene, top and left that :meth:`Scene.tile_path` wrote."""
    found = _TILE.fullmatch("/".join(Path(path).parts[-3:]))
    return found and (found["scene"], int(found["top"]), int(found["left"]))
