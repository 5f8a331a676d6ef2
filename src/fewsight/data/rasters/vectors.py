"""Reading the polygons and points of a vector file, with their attributes."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.extras import require_extra
from fewsight.core.messages import counted, notify
from fewsight.core.threads import ignoring_warnings
from fewsight.data.names import as_text

VECTOR_SUFFIXES = (".geojson", ".geojsonl", ".shp", ".gpkg", ".kml", ".kmz", ".gml", ".fgb")
SHAPEFILE_PARTS = (".dbf", ".shx", ".prj", ".cpg", ".qix", ".sbn", ".sbx", ".qmd")
_FEATURES = re.compile(rb'"type"\s*:\s*"Feature(Collection)?"')
_BYTES_SNIFFED = 4096

# shapely's codes for the types of geometry. Those from the last on hold others.
POINT = 0
POLYGON = 3
_FIRST_COLLECTION = 4


@dataclass(frozen=True, eq=False)
class VectorLayer:
    """The features of one layer, taken apart into valid polygons and points."""

    path: Path
    title: str
    """The layer's name in a file of several, and otherwise the file's stem."""
    crs: str | None
    shapes: np.ndarray
    features: np.ndarray
    """For each shape, the row of its feature."""
    attributes: Mapping[str, list[str | None]]
    """By title, a cell for each feature."""

    @property
    def name(self) -> str:
        """What messages call it."""
        return self.path.name if self.title == self.path.stem else f"{self.path.name} ({self.title})"

    @property
    def are_points(self) -> np.ndarray:
        """Which shapes are points. The others are polygons."""
        import shapely

        return shapely.get_type_id(self.shapes) == POINT


def is_vector_file(path: Path) -> bool:
    """Tell by its name, or for ``.json`` by its start, whether a file may hold polygons or points."""
    if path.suffix.lower() == ".json" and path.is_file():
        with suppress(OSError), path.open("rb") as file:
            return bool(_FEATURES.search(file.read(_BYTES_SNIFFED)))
    return path.suffix.lower() in VECTOR_SUFFIXES


def read_layers(path: Path) -> list[VectorLayer]:
    """Read each layer that has polygons or points, and say what is left out of it."""
    require_extra("geo", f"Reading {path.name}")
    import pyogrio
    from pyogrio.errors import DataLayerError, DataSourceError

    try:
        # GDAL warns of open rings and the like, which are repaired and counted here.
        with ignoring_warnings(RuntimeWarning), ignoring_warnings(UserWarning):
            names = [name for name, kind in pyogrio.list_layers(path) if kind]
            contents = [
                pyogrio.raw.read(path, layer=name, force_2d=True, datetime_as_string=True) for name in names
            ]
    except (DataLayerError, DataSourceError, UnicodeError) as error:
        fix = "Keep its .shx and .dbf beside it" if path.suffix.lower() == ".shp" else "Export it again"
        raise FewsightError(
            f"Cannot read {path.name} as polygons or points ({str(error).partition(';')[0]}). {fix}, or "
            "save it as a GeoPackage."
        ) from None
    layers = [
        _layer(path, name if len(names) > 1 else path.stem, described, geometries, cells)
        for name, (described, _, geometries, cells) in zip(names, contents, strict=True)
    ]
    return [layer for layer in layers if len(layer.shapes)]


def _layer(path: Path, title: str, described: Any, geometries: np.ndarray, cells: Any) -> VectorLayer:
    import shapely

    shapes, features = single_shapes(shapely.from_wkb(geometries, on_invalid="fix"))
    broken = np.flatnonzero(~shapely.is_valid(shapes) & (shapely.get_type_id(shapes) == POLYGON))
    if len(broken):
        notify(
            f"In {path.name}, {counted(len(broken), 'polygon')} had crossing or stray rings, and had to be "
            "repaired.",
            kind="polygons repaired",
            count=len(broken),
        )
        shapes[broken] = [_repaired(polygon) for polygon in shapes[broken]]
        shapes, rows = single_shapes(shapes)
        features = features[rows]
    if lost := len(geometries) - len(np.unique(features)):
        notify(
            f"Left out of {path.name}, for being lines or having no geometry: {counted(lost, 'feature')}. "
            "To use lines, buffer them into polygons.",
            kind="features that are no polygons or points",
            count=lost,
        )
    attributes = {
        str(field): list(map(_cell, column.tolist()))
        for field, column in zip(described["fields"], cells, strict=True)
    }
    return VectorLayer(path, title, _crs(described["crs"], shapes), shapes, features, attributes)


def single_shapes(geometries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the polygons and points within some geometries, and the index of the one that each was in."""
    import shapely

    shapes, rows = geometries, np.arange(len(geometries))
    while (shapely.get_type_id(shapes) >= _FIRST_COLLECTION).any():
        shapes, holders = shapely.get_parts(shapes, return_index=True)
        rows = rows[holders]
    is_kept = np.isin(shapely.get_type_id(shapes), (POINT, POLYGON))
    is_kept &= np.isfinite(shapely.bounds(shapes)).all(axis=1)
    return shapes[is_kept], rows[is_kept]


def _repaired(polygon: Any) -> Any:
    """Return the first ring's area without the others'. ``make_valid`` would fill in a hole that strays."""
    import shapely

    # By structure, ground that a ring goes round twice is inside it.
    rings = shapely.polygons(shapely.get_rings(polygon))
    shell, *holes = shapely.make_valid(rings, method="structure", keep_collapsed=False)
    return shapely.difference(shell, shapely.union_all(holes))


def _crs(stated: str | None, shapes: np.ndarray) -> str | None:
    """Return the coordinate system. GeoJSON that states none passes for degrees, whatever its numbers."""
    import rasterio
    import shapely

    if not stated or not len(shapes):
        return None
    crs = rasterio.CRS.from_user_input(stated)
    if crs.is_geographic:
        return stated if could_be_degrees(shapely.total_bounds(shapes)) else None
    return stated if crs.is_projected else None


def could_be_degrees(extent: np.ndarray) -> bool:
    """Tell whether the least x and y, and then the greatest, are within longitude's and latitude's range."""
    return bool((np.abs(extent) <= (360, 90, 360, 90)).all())


def _cell(value: object) -> str | None:
    if isinstance(value, str) and value.startswith("{"):
        with suppress(ValueError):
            value = json.loads(value)
    # QuPath writes a class as an object, with its name and its colour.
    return as_text(value.get("name") if isinstance(value, dict) else value)
