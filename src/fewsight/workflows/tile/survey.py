"""Where somebody who drew polygons of one class plausibly looked, so that the rest there is background."""

import math
from dataclasses import dataclass

import numpy as np

from fewsight.core.threads import ignoring_warnings

_CELLS_A_SIDE = 512
_WHOLE_SHARE = 2 / 3
_WHOLE_SPAN = 0.9


@dataclass(frozen=True)
class SurveyedGround:
    """A coarse grid over a scene, which is true where it was looked at."""

    cells: np.ndarray
    step: int
    """The side of a cell, in pixels."""

    @classmethod
    def of(cls, polygons: np.ndarray, height: int, width: int) -> "SurveyedGround":
        """Take the ground among the polygons, or the whole scene if they are spread all over it.

        That ground is their convex hull, with a margin of one polygon's side, and without the gaps that are
        much wider than is usual between them.
        """
        import shapely
        from rasterio import Affine
        from rasterio.errors import NotGeoreferencedWarning
        from rasterio.features import rasterize
        from scipy.ndimage import distance_transform_edt
        from scipy.spatial import KDTree

        step = math.ceil(max(height, width) / _CELLS_A_SIDE)
        grid = {"out_shape": (math.ceil(height / step), math.ceil(width / step)), "all_touched": True}
        grid |= {"transform": Affine(step, 0, 0, 0, step, 0), "dtype": "uint8"}
        side = math.sqrt(np.median(shapely.area(polygons)))
        hull = shapely.buffer(shapely.convex_hull(shapely.geometrycollections(polygons)), side)
        centres = shapely.get_coordinates(shapely.centroid(polygons))
        gaps = KDTree(centres).query(centres, k=2)[0][:, 1] if len(centres) > 1 else [0]
        reach = max(2 * side, 3 * float(np.quantile(gaps, 0.9)))
        with ignoring_warnings(NotGeoreferencedWarning):
            drawn, within = (rasterize(shapes, **grid) > 0 for shapes in (polygons, [hull]))
        cells = within & (step * distance_transform_edt(~drawn) <= reach)
        span = min(cells.any(axis=0).mean(), cells.any(axis=1).mean())
        is_whole = cells.mean() >= _WHOLE_SHARE and span >= _WHOLE_SPAN
        return cls(cells | is_whole, step)

    def window(self, top: int, left: int, height: int, width: int) -> np.ndarray:
        """Return [height, width], which is true where the scene was looked at."""
        rows, columns = np.arange(top, top + height), np.arange(left, left + width)
        return self.cells[rows // self.step][:, columns // self.step]
