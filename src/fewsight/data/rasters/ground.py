"""Distances on the ground, and positions in one raster's pixels of points in another's."""

import io
import math
from typing import Any

import numpy as np

from fewsight.core.extras import require_extra
from fewsight.data.rasters.georeference import Georeference

_LINEAR_UNITS = 3076
_METRES_IN_UNIT = {9002: 0.3048, 9003: 1200 / 3937, 9036: 1000.0}
"""By EPSG code: the foot, the US survey foot and the kilometre."""
_MERCATORS = (3857, 3395, 3785)
_EARTH_RADIUS = 6_378_137.0
_LONGITUDE_AND_LATITUDE = "EPSG:4326"


def pixel_side(place: Georeference, row: float = 0, column: float = 0) -> float:
    """The side of a square with the ground area of this pixel.

    It is in metres, or in the map's own units where no coordinate system is stated.
    """
    side = math.sqrt(abs(np.linalg.det(place.matrix())))
    _, y = place.position(row, column)
    if place.is_geographic:
        # Meridians draw together towards the poles.
        return math.radians(side) * _EARTH_RADIUS * math.sqrt(abs(math.cos(math.radians(y))))
    if place.system in _MERCATORS:
        # Mercator's metres are true only at the equator.
        return side / math.cosh(min(abs(y) / _EARTH_RADIUS, 2 * math.pi))
    return side * _METRES_IN_UNIT.get(place.key(_LINEAR_UNITS) or 0, 1.0)


def in_pixels_of(target: Georeference, place: Georeference, points: np.ndarray) -> np.ndarray:
    """[..., 2] columns and rows of the raster at ``place``, as columns and rows of that at ``target``."""
    positions = _applied(place.matrix(), points)
    if place.system != target.system:
        positions = _reprojected(positions, _crs_of(place), _crs_of(target))
        if target.is_geographic:
            positions[..., 0] = _nearest_turn(positions[..., 0], target.position(0, 0)[0])
    return _applied(np.linalg.inv(target.matrix()), positions)


def bounds(place: Georeference, height: int, width: int, in_degrees: bool = False) -> np.ndarray:
    """The least x and y of a raster, then the greatest: in its own system, or as longitude and latitude."""
    # A straight edge is curved in another system, so the corners alone would not do.
    grid = np.meshgrid(np.linspace(0, width, 9), np.linspace(0, height, 9))
    positions = _applied(place.matrix(), np.stack(grid, axis=-1).reshape(-1, 2))
    if in_degrees:
        positions = _reprojected(positions, _crs_of(place), _LONGITUDE_AND_LATITUDE)
        positions[:, 0] = _nearest_turn(positions[:, 0], positions[len(positions) // 2, 0])
    return np.concatenate([positions.min(axis=0), positions.max(axis=0)])


def _nearest_turn(longitudes: np.ndarray, reference: float) -> np.ndarray:
    """The same longitudes, with no jump at the antimeridian."""
    return longitudes - 360 * np.round((longitudes - reference) / 360)


def _applied(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    return points @ matrix[:2, :2].T + matrix[:2, 2]


def _reprojected(positions: np.ndarray, source: Any, target: Any) -> np.ndarray:
    from rasterio.warp import transform

    flat = positions.reshape(-1, 2)
    return np.column_stack(transform(source, target, flat[:, 0], flat[:, 1])).reshape(positions.shape)


def _crs_of(place: Georeference) -> Any:
    """GDAL reads the keys from a TIFF of one pixel."""
    require_extra("geo", "Telling whether scenes in different coordinate systems show the same ground")
    import rasterio
    import tifffile

    content = io.BytesIO()
    keys_alone = place.model_copy(update={"transform": (2, 0, 0, 0, -2, 0), "tiepoints": ()})
    tifffile.imwrite(content, np.zeros((1, 1), np.uint8), extratags=keys_alone.tags())
    with rasterio.MemoryFile(content.getvalue()) as memory, memory.open() as file:
        return file.crs
