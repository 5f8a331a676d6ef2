"""Telling whether DATA is scenes, which a model of masks maps in windows, or images that it sees whole."""

import math
from pathlib import Path

from fewsight.core.run_folder import MANIFEST
from fewsight.data.decoding.files import has_image_suffix
from fewsight.data.decoding.picture import Unreadable
from fewsight.data.io.file_names import on_disk
from fewsight.data.layouts.folder import images_in
from fewsight.data.layouts.walk import children
from fewsight.data.limits import PIXELS_PER_IMAGE
from fewsight.data.loading import Data
from fewsight.data.rasters.georeference import pixel_side
from fewsight.predictor.ground_size import TOLERANCE
from fewsight.predictor.predictor import Predictor

_RASTER_SUFFIXES = (".tif", ".tiff", ".jp2", ".vrt", ".img", ".ntf")
_LARGER_THAN_A_TILE = 2.0


def scenes_in(data: Data, predictor: Predictor, is_map_asked: bool) -> dict[str, Path]:
    """Return the scenes by their names in DATA, or none if it is anything else."""
    if predictor.legend is None or not isinstance(data, str | Path):
        return {}
    path = Path(data).expanduser()
    if path.is_file():
        is_raster = path.suffix.lower() in _RASTER_SUFFIXES
        is_scene = (is_map_asked and (is_raster or has_image_suffix(path.name))) or (
            is_raster and _is_scene(path, predictor)
        )
        return {path.name: path} if is_scene else {}
    if not path.is_dir() or (path / MANIFEST).exists():
        return {}
    rasters = sorted(name for name in children(path)[1] if name.lower().endswith(_RASTER_SUFFIXES))
    if not rasters or not (is_map_asked or _is_scene(path / rasters[0], predictor)):
        return {}
    names = dict.fromkeys([*images_in(path).paths, *(name for name in rasters if not has_image_suffix(name))])
    return {name: path / on_disk(name) for name in names}


def _is_scene(file: Path, predictor: Predictor) -> bool:
    """Tell whether a raster covers more ground than a training image did, or is too large to read whole."""
    from fewsight.data.rasters.opening import open_raster  # Slow to import, and most sets have no TIFF.

    try:
        with open_raster(file) as raster:
            place, pixels = raster.place, raster.height * raster.width
    except Unreadable:
        return False  # The usual reader names the cause.
    if place is None or not place.has_extent or pixels > PIXELS_PER_IMAGE:
        return pixels > PIXELS_PER_IMAGE
    if predictor.ground_size is None:
        return pixels > _LARGER_THAN_A_TILE**2 * math.prod(predictor.mapper().encoder.image_size)
    return pixel_side(place) * math.sqrt(pixels) > TOLERANCE * predictor.ground_size.most
