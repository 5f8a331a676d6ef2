"""A raster's place on Earth as GeoTIFF tags, and the distances and positions that follow from it.

Tiles carry the raster's coordinate system along unchanged.
"""

import io
import math
from functools import lru_cache
from typing import Any

import numpy as np

from fewsight.core.extras import require_extra
from fewsight.core.results import Record

# The codes of GeoTIFF's tags.
_SCALE = 33550
_TIEPOINTS = 33922
_MATRIX = 34264
_KEYS = 34735
_DOUBLES = 34736
_TEXT = 34737

# The codes of its keys, each followed by a value that it can take.
_RASTER_TYPE = 1025
_PIXEL_IS_POINT = 2
_MODEL_TYPE = 1024
_GEOGRAPHIC_MODEL = 2
_GEOGRAPHIC_CODE = 2048
_PROJECTED_CODE = 3072
_USER_DEFINED = 32767

_LINEAR_UNITS = 3076
_METRES_IN_UNIT = {9002: 0.3048, 9003: 1200 / 3937, 9036: 1000.0}
"""By EPSG code: the foot, the US survey foot and the kilometre."""
_MERCATORS = (3857, 3395, 3785)
_EARTH_RADIUS = 6_378_137.0
LONGITUDE_AND_LATITUDE = "EPSG:4326"


class Georeference(Record):
    """The GeoTIFF tags that give a raster's place and its coordinate system."""

    transform: tuple[float, float, float, float, float, float] | None = None
    """x = a·column + b·row + c, and y = d·column + e·row + f."""
    tiepoints: tuple[float, ...] = ()
    """Control points of six numbers each, for a raster that has no transform."""
    keys: tuple[int, ...] = ()
    doubles: tuple[float, ...] = ()
    text: str = ""

    @classmethod
    def of_tags(cls, tags: Any) -> "Georeference | None":
        """Read the tags of a ``TiffPage``, or return ``None`` if they give no place."""

        def numbers(code: int) -> tuple[Any, ...]:
            return tuple(np.ravel(tags.valueof(code, ())).tolist())

        matrix = numbers(_MATRIX)
        scale = numbers(_SCALE)
        ties = numbers(_TIEPOINTS)
        transform = None
        if len(matrix) == 16:
            transform = (matrix[0], matrix[1], matrix[3], matrix[4], matrix[5], matrix[7])
        elif len(scale) >= 2 and len(ties) >= 6:
            left = ties[3] - ties[0] * scale[0]
            top = ties[4] + ties[1] * scale[1]
            transform = (scale[0], 0, left, 0, -scale[1], top)
        elif not ties:
            return None
        return cls(
            transform=transform,
            tiepoints=() if transform else ties,
            keys=numbers(_KEYS),
            doubles=numbers(_DOUBLES),
            text=tags.valueof(_TEXT, ""),
        )

    def key(self, code: int) -> int | None:
        """Return the value of a GeoTIFF key that holds one whole number."""
        for key, location, _, value in self._entries():
            if key == code and location == 0:
                return value
        return None

    def _entries(self) -> list[list[int]]:
        return np.reshape(self.keys[: len(self.keys) // 4 * 4], (-1, 4))[1:].tolist()

    @property
    def is_geographic(self) -> bool:
        """Whether x and y are longitude and latitude."""
        return self.key(_MODEL_TYPE) == _GEOGRAPHIC_MODEL

    @property
    def system(self) -> int | tuple[object, ...] | None:
        """The coordinate system: its EPSG code, or else the numbers that define it. ``None`` if unstated."""
        code = self.key(_GEOGRAPHIC_CODE if self.is_geographic else _PROJECTED_CODE)
        if code and code != _USER_DEFINED:
            return code
        defining = [tuple(entry) for entry in self._entries() if entry[0] >= _GEOGRAPHIC_CODE]
        numbers = [entry for entry in defining if entry[1] != _TEXT]
        return (*numbers, *self.doubles) if numbers else None

    def _to_stored(self) -> np.ndarray:
        """Return the [3, 3] matrix from pixels counted from the outer corner to the tags' own count."""
        inset = 0.5 if self.key(_RASTER_TYPE) == _PIXEL_IS_POINT else 0.0
        return np.array([[1, 0, -inset], [0, 1, -inset], [0, 0, 1]])

    def matrix(self) -> np.ndarray:
        """Return the [3, 3] matrix from (column, row, 1), counted from the outer corner, to (x, y, 1).

        For control points it is their least-squares fit, which is only near the truth.
        """
        if self.transform is None:
            ties = np.reshape(self.tiepoints, (-1, 6))
            pixels = np.column_stack([ties[:, :2], np.ones(len(ties))])
            rows = np.linalg.lstsq(pixels, ties[:, 3:5], rcond=None)[0].T
        else:
            rows = np.reshape(self.transform, (2, 3))
        return np.vstack([rows, [0, 0, 1]]) @ self._to_stored()

    @property
    def has_extent(self) -> bool:
        """Whether pixels have a size, which one or two control points do not give them."""
        if self.transform is None and (len(self.tiepoints) < 18 or len(self.tiepoints) % 6):
            return False
        area = np.linalg.det(self.matrix())
        return bool(np.isfinite(area) and area != 0)

    def position(self, row: float, column: float) -> tuple[float, float]:
        """Return the x and y of a point, where row 0 and column 0 are the raster's outer corner."""
        x, y, _ = (self.matrix() @ [column, row, 1]).tolist()
        return x, y

    def window(self, top: int, left: int, step: int = 1) -> "Georeference":
        """Return the place of a raster that starts at this pixel, with pixels ``step`` times as wide."""
        return self.remapped(np.array([[step, 0, left], [0, step, top], [0, 0, 1]]))

    def remapped(self, to_these: np.ndarray) -> "Georeference":
        """Return the place of a raster whose (column, row, 1) ``to_these`` [3, 3] takes to this one's."""
        change = self._to_stored() @ to_these @ np.linalg.inv(self._to_stored())
        if self.transform is None:
            ties = np.reshape(self.tiepoints, (-1, 6)).astype(float)
            ties[:, :2] = (ties[:, :2] - change[:2, 2]) @ np.linalg.inv(change[:2, :2]).T
            return self.model_copy(update={"tiepoints": tuple(ties.ravel().tolist())})
        transform = np.reshape(self.transform, (2, 3)) @ change
        return self.model_copy(update={"transform": tuple(transform.ravel().tolist())})

    def tags(self) -> list[tuple[int, str, int, Any, bool]]:
        """Return the tags in the form that tifffile writes."""
        values: dict[int, Any] = {_TIEPOINTS: self.tiepoints, _KEYS: self.keys, _DOUBLES: self.doubles}
        if self.transform is not None:
            a, b, c, d, e, f = self.transform
            if b == d == 0 and a > 0 > e:
                values |= {_SCALE: (a, -e, 0), _TIEPOINTS: (0, 0, 0, c, f, 0)}
            else:
                values[_MATRIX] = (a, b, 0, c, d, e, 0, f, *(0,) * 7, 1)
        tags = [
            (code, "H" if code == _KEYS else "d", len(own), own, True) for code, own in values.items() if own
        ]
        if self.text:
            tags.append((_TEXT, "s", 0, self.text.encode(), True))
        return tags


def pixel_side(place: Georeference, row: float = 0, column: float = 0) -> float:
    """Return the side of a square with the ground area of this pixel.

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
    """Convert [..., 2] columns and rows of the raster at ``place`` to those of the raster at ``target``."""
    positions = _applied(place.matrix(), points)
    if place.system != target.system:
        positions = _reprojected(positions, _crs_of(place), _crs_of(target))
        if target.is_geographic:
            positions[..., 0] = _nearest_turn(positions[..., 0], target.position(0, 0)[0])
    return _applied(np.linalg.inv(target.matrix()), positions)


def to_pixels(place: Georeference, positions: np.ndarray, crs: Any = None) -> np.ndarray:
    """Convert [..., 2] x and y in ``crs``, or else in the raster's own system, to its columns and rows."""
    if crs is not None:
        positions = _reprojected(positions, crs, _crs_of(place))
        if place.is_geographic:
            positions[..., 0] = _nearest_turn(positions[..., 0], place.position(0, 0)[0])
    return _applied(np.linalg.inv(place.matrix()), positions)


def to_positions(place: Georeference, points: np.ndarray, crs: Any = None) -> np.ndarray:
    """Convert [..., 2] columns and rows of a raster to x and y in ``crs``, or else in its own system."""
    positions = _applied(place.matrix(), points)
    return positions if crs is None else _reprojected(positions, _crs_of(place), crs)


def bounds(place: Georeference, height: int, width: int, in_degrees: bool = False) -> np.ndarray:
    """Return the least x and y of a raster, then the greatest, in its own system or in degrees."""
    # A straight edge is curved in another system, so the corners alone would not do.
    grid = np.meshgrid(np.linspace(0, width, 9), np.linspace(0, height, 9))
    positions = _applied(place.matrix(), np.stack(grid, axis=-1).reshape(-1, 2))
    if in_degrees:
        positions = _reprojected(positions, _crs_of(place), LONGITUDE_AND_LATITUDE)
        positions[:, 0] = _nearest_turn(positions[:, 0], positions[len(positions) // 2, 0])
    return np.concatenate([positions.min(axis=0), positions.max(axis=0)])


def _nearest_turn(longitudes: np.ndarray, reference: float) -> np.ndarray:
    """Return the same longitudes, with no jump at the antimeridian."""
    return longitudes - 360 * np.round((longitudes - reference) / 360)


def _applied(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    return points @ matrix[:2, :2].T + matrix[:2, 2]


def _reprojected(positions: np.ndarray, source: Any, target: Any) -> np.ndarray:
    """Convert [..., 2] x and y. A position that the other system does not reach becomes NaN."""
    from rasterio._err import CPLE_BaseError
    from rasterio.warp import transform

    flat = positions.reshape(-1, 2)
    try:
        moved = np.column_stack(transform(source, target, flat[:, 0], flat[:, 1]))
    except CPLE_BaseError:
        # GDAL refuses all for the sake of one.
        halves = np.array_split(flat, 2) if len(flat) > 1 else []
        moved = np.concatenate([_reprojected(half, source, target) for half in halves] or [flat * np.nan])
    return np.where(np.isfinite(moved), moved, np.nan).reshape(positions.shape)


def _crs_of(place: Georeference) -> Any:
    """Return the coordinate system as GDAL's."""
    require_extra("geo", "Telling whether scenes in different coordinate systems show the same ground")
    return _read_crs(place)


@lru_cache(maxsize=64)
def _read_crs(place: Georeference) -> Any:
    """Let GDAL read the keys from a TIFF of one pixel."""
    import rasterio
    import tifffile

    content = io.BytesIO()
    keys_alone = place.model_copy(update={"transform": (2, 0, 0, 0, -2, 0), "tiepoints": ()})
    tifffile.imwrite(content, np.zeros((1, 1), np.uint8), extratags=keys_alone.tags())
    with rasterio.MemoryFile(content.getvalue()) as memory, memory.open() as file:
        return file.crs
