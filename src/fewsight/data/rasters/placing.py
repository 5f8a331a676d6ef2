"""Where the coordinates of labels fall in a raster's pixels, whichever system they are in."""

from dataclasses import dataclass

import numpy as np

from fewsight.data.rasters.georeference import LONGITUDE_AND_LATITUDE, Georeference, to_pixels, to_positions
from fewsight.data.rasters.vectors import could_be_degrees

_NODES_A_SIDE = 17
_MARGIN = 0.05
_WIDEST_DEGREES = 2
"""Labels that span less, in the range of degrees, are not taken for pixels."""


@dataclass(frozen=True)
class Placement:
    """One way to read coordinates on a raster."""

    place: Georeference | None
    """Without one, x and y are columns and rows."""
    crs: str | None = None
    """That of the coordinates, if it is not the raster's own."""
    assumption: str = ""
    """What the coordinates are taken to be, where the files do not say."""
    y_sign: int = 1

    def pixels(self, positions: np.ndarray) -> np.ndarray:
        """Convert [n, 2] x and y to columns and rows."""
        if self.place is None:
            return positions * (1, self.y_sign)
        return to_pixels(self.place, positions, self.crs)

    def extent(self, height: int, width: int) -> np.ndarray:
        """Return the least x and y of the raster in these coordinates, and then the greatest."""
        # A straight edge is curved in another system, so the corners alone would not do.
        nodes = np.meshgrid(np.linspace(0, width, _NODES_A_SIDE), np.linspace(0, height, _NODES_A_SIDE))
        points = np.stack(nodes, axis=-1).reshape(-1, 2)
        positions = self.pixels(points) if self.place is None else to_positions(self.place, points, self.crs)
        return np.concatenate([np.fmin.reduce(positions), np.fmax.reduce(positions)])

    def surroundings(self, height: int, width: int) -> np.ndarray:
        """Return the :meth:`extent` with a margin, so that it surely holds all of the raster."""
        extent = self.extent(height, width)
        margin = _MARGIN * (extent[2:] - extent[:2])
        return extent + np.concatenate([-margin, margin])


def placements(crs: str | None, extent: np.ndarray, place: Georeference | None) -> list[Placement]:
    """Return the ways to read coordinates in ``crs`` that span ``extent``, with the likeliest first."""
    if place is None or not place.has_extent:
        if crs and could_be_degrees(extent) and (extent[2:] - extent[:2]).max() < _WIDEST_DEGREES:
            return []
        # A GIS shows an image without georeferencing below the x axis.
        y_sign = -1 if extent[1] + extent[3] < 0 else 1
        return [Placement(None, assumption="pixels, counted from the top left corner", y_sign=y_sign)]
    if crs and place.system:
        return [Placement(place, crs)]
    ways = [Placement(place, assumption="in the raster's own coordinate system")]
    if place.system and could_be_degrees(extent):
        ways.append(Placement(place, LONGITUDE_AND_LATITUDE, "longitude and latitude"))
    return ways


def extent_in_words(extent: np.ndarray, system: object = None) -> str:
    """Return an extent for a message, with the name of its coordinate system if that is short."""
    left, bottom, right, top = (f"{value:.8g}" for value in extent)
    name = f"EPSG:{system}" if isinstance(system, int) else system
    named = f" in {name}" if isinstance(name, str) and name.startswith("EPSG:") else ""
    return f"x {left} to {right} and y {bottom} to {top}{named}"


def raster_in_words(place: Georeference | None, height: int, width: int, crs: str | None = None) -> str:
    """Return a raster's extent for a message, in ``crs`` if it can be."""
    if place is None or not place.has_extent:
        return f"{width:,} x {height:,} pixels without georeferencing"
    crs = crs if place.system else None
    return extent_in_words(Placement(place, crs).extent(height, width), crs or place.system)
