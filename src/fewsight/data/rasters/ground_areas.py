"""The true area on the ground of a raster's pixels, which in most coordinate systems varies across it."""

from dataclasses import dataclass

import numpy as np

from fewsight.core.extras import has_extra, install_command
from fewsight.core.messages import notify
from fewsight.data.rasters.georeference import LONGITUDE_AND_LATITUDE, Georeference, pixel_side, to_positions

_NODES_A_SIDE = 129
_NODES_WITHOUT_GDAL = 17
# The ellipsoid of WGS 84.
_RADIUS = 6_378_137.0
_ECCENTRICITY_SQUARED = 0.00669437999014
_EDGE_MIDDLES = np.array([[0, 0.5], [1, 0.5], [0.5, 0], [0.5, 1]])


@dataclass(frozen=True)
class PixelAreas:
    """Square metres, measured at a grid of pixels and interpolated between them."""

    rows: np.ndarray
    areas: np.ndarray
    """[rows, width]."""

    @classmethod
    def of(cls, place: Georeference, height: int, width: int) -> "PixelAreas":
        """Measure a raster whose coordinate system is stated."""
        is_exact = has_extra("geo")
        nodes = _NODES_A_SIDE if is_exact else _NODES_WITHOUT_GDAL
        rows, columns = (np.linspace(0, length - 1, min(length, nodes)) for length in (height, width))
        if is_exact:
            areas = _on_the_ellipsoid(place, np.stack(np.meshgrid(columns, rows), axis=-1))
        else:
            notify(
                "Areas take the Earth for a sphere, and any projection but Mercator's to keep areas. For "
                f"exact ones: {install_command('geo')}",
                kind="approximate areas",
            )
            areas = np.square([[pixel_side(place, y + 0.5, x + 0.5) for x in columns] for y in rows])
        return cls(rows, np.array([_along(width, columns, line) for line in areas]))

    def of_rows(self, top: int, height: int) -> np.ndarray:
        """Return the area of each pixel in some whole rows, as [height, width]."""
        places = np.interp(np.arange(top, top + height), self.rows, np.arange(len(self.rows)))
        before = places.astype(int)
        after = np.minimum(before + 1, len(self.rows) - 1)
        return self.areas[before] + (places - before)[:, None] * (self.areas[after] - self.areas[before])


def _along(width: int, columns: np.ndarray, areas: np.ndarray) -> np.ndarray:
    # The corners of a map of the world may lie off the Earth.
    is_known = np.isfinite(areas)
    if not is_known.any():
        return np.zeros(width)
    return np.interp(np.arange(width), columns[is_known], areas[is_known])


def _on_the_ellipsoid(place: Georeference, corners: np.ndarray) -> np.ndarray:
    """Return the areas of the pixels at ``corners`` [..., 2], from the lines that cross them in space."""
    degrees = to_positions(place, corners[..., None, :] + _EDGE_MIDDLES, LONGITUDE_AND_LATITUDE)
    longitude, latitude = np.moveaxis(np.radians(degrees), -1, 0)
    normal = _RADIUS / np.sqrt(1 - _ECCENTRICITY_SQUARED * np.sin(latitude) ** 2)
    from_axis = normal * np.cos(latitude)
    above_equator = normal * (1 - _ECCENTRICITY_SQUARED) * np.sin(latitude)
    points = np.stack([from_axis * np.cos(longitude), from_axis * np.sin(longitude), above_equator], axis=-1)
    left, right, top, bottom = np.moveaxis(points, -2, 0)
    return np.linalg.norm(np.cross(right - left, bottom - top), axis=-1)
