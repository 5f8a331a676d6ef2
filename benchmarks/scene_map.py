"""``predict --map`` on a scene of 20,000 × 20,000 pixels: its memory, its time, and where GDAL puts the map.

``python -m benchmarks.scene_map``. No data are needed.

The scene has four 16-bit bands, with discs of water on land. The model learns from the tiles of a small scene
like it, labelled by polygons in longitude and latitude.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import shapely
from rasterio.warp import transform_geom
from rasterio.windows import Window

from benchmarks.harness import Ledger, measured_command, timed_command, verdict

SIDE, TILE = 20_000, 1000
_CRS = "EPSG:32633"
_PLACE = rasterio.Affine(2, 0, 480_000, 0, -2, 5_000_000)
_SPACING, _RADIUS = 700, 150


def is_water(top: int, rows: int, columns: int) -> np.ndarray:
    down, across = ((each + 0.5) % _SPACING - _SPACING / 2 for each in np.ogrid[top : top + rows, :columns])
    return down**2 + across**2 < _RADIUS**2


def write_scene(path: Path, side: int) -> Path:
    rng = np.random.default_rng(side)
    with rasterio.open(
        path, "w", "GTiff", side, side, 4, _CRS, _PLACE, "uint16", tiled=True, compress="zstd"
    ) as file:
        for top in range(0, side, 512):
            water = is_water(top, min(512, side - top), side)
            levels = np.where(
                water, *np.uint16([[300, 500, 700, 100], [900, 1100, 800, 2500]])[..., None, None]
            )
            noise = 100 * rng.integers(4, size=water.shape, dtype=np.uint16)
            file.write(levels + noise, window=Window(0, top, side, len(water)))
    return path


def write_polygons(path: Path, side: int) -> Path:
    centres = np.arange(_SPACING / 2, side + _RADIUS, _SPACING)
    discs = [shapely.Point(_PLACE * (x, y)).buffer(_RADIUS * _PLACE.a) for x in centres for y in centres]
    features = [
        {"type": "Feature", "properties": {}, "geometry": transform_geom(_CRS, "EPSG:4326", each)}
        for each in discs
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


def measure() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        small, polygons = (
            write_scene(scratch / "a.tif", 3 * TILE),
            write_polygons(scratch / "water.geojson", 3 * TILE),
        )
        timed_command("tile", small, "--masks", polygons, "--size", TILE, "--out", scratch / "tiles")
        made, _ = timed_command("run", scratch / "tiles", "--budget", "25s", "--out", scratch / "model")
        scene = write_scene(scratch / "b.tif", SIDE)
        _, seconds, peak = measured_command("predict", scratch / "model", scene, "--map", scratch / "map.tif")
        with rasterio.open(scratch / "map.tif") as file:
            is_placed = (file.crs, file.transform, file.shape) == (_CRS, _PLACE, (SIDE, SIDE))
            right = [
                ((file.read(1, window=Window(0, top, SIDE, TILE)) == 1) == is_water(top, TILE, SIDE)).mean()
                for top in range(0, SIDE, TILE)
            ]
    found = {"model": made["winner"], "seconds": seconds, "gibibytes": peak / 2**30}
    return found | {"is placed": is_placed, "right": float(np.mean(right))}


if __name__ == "__main__":
    result = Ledger("scene_map").measure("scene", measure)
    print(result, verdict(result["gibibytes"] < 2 and result["is placed"]))
