"""A raster of classes, read by nearest neighbour on the grid of another raster."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.extras import require_extra
from fewsight.data.rasters.class_attribute import MOST_CLASSES
from fewsight.data.rasters.georeference import Georeference
from fewsight.data.rasters.legends import read_legend
from fewsight.data.rasters.opening import gdal_source, place_by_gdal

ToMask = Callable[[np.ndarray], np.ndarray]
"""Converts [..., 2] columns and rows of a scene to those of its mask."""

NO_CODE = np.iinfo(np.int64).min
COLOUR = 1 << 40
"""Added to a colour's 24 bits, to tell its code from a value."""
_PIXELS_AT_ONCE = 2**21
_NODE_SPACING = 32
"""Only every so many pixels are reprojected. Over that distance a projection bends by far less than one."""


@dataclass(frozen=True)
class ClassRaster:
    """An open raster whose pixels are codes: the stored values or palette indices, or else colours."""

    path: Path
    source: Any
    place: Georeference | None

    def legend(self) -> dict[int, str]:
        """Return the names that it gives its values."""
        return read_legend(self.path, self.source.tags().get("TIFFTAG_IMAGEDESCRIPTION", ""))

    def read(self, top: int, left: int, height: int, width: int) -> np.ndarray:
        """Return the codes of a window, with ``NO_CODE`` where it has no data."""
        from rasterio.windows import Window

        window = Window(left, top, width, height)
        values = self.source.read([1, 2, 3] if self.source.count > 2 else [1], window=window)
        has_data = self.source.dataset_mask(window=window) > 0
        if values.dtype.kind == "f":
            has_data &= np.isfinite(values[0])
            values = np.where(has_data, values, 0)
            if (values % 1).any():
                raise self._holds_no_classes("has fractions")
        codes = values[0].astype(np.int64)
        if len(values) > 1:
            red, green, blue = values.astype(np.int64)
            is_grey = (red == green) & (red == blue)
            codes = np.where(is_grey, codes, COLOUR + (red << 16) + (green << 8) + blue)
        codes[~has_data] = NO_CODE
        return codes

    def codes_under(self, to_mask: ToMask, height: int, width: int) -> set[int]:
        """Return the codes that occur around a scene of this size, which may be a small part of it."""
        nodes = np.meshgrid(np.linspace(0, width, 33), np.linspace(0, height, 33))
        points = to_mask(np.stack(nodes, axis=-1))
        box = self._box(points[..., 0], points[..., 1], margin=1)
        if box is None:
            return set()
        top, left, high, wide = box
        step = max(1, _PIXELS_AT_ONCE // wide)
        found: set[int] = set()
        for start in range(top, top + high, step):
            codes = self.read(start, left, min(step, top + high - start), wide).ravel()
            # Classes come in runs, and it is much quicker to sort only the start of each.
            found |= {int(codes[0]), *np.unique(codes[1:][codes[1:] != codes[:-1]]).tolist()}
            found.discard(NO_CODE)
            if len(found) > MOST_CLASSES:
                raise self._holds_no_classes(f"has over {MOST_CLASSES} different values")
        if self.source.driver == "JPEG" and len(found) > 2:
            raise FewsightError(f"{self.path.name} is a JPEG, which blurs its classes. Export it as a PNG.")
        return found

    def warped(self, to_mask: ToMask, top: int, left: int, height: int, width: int) -> np.ndarray:
        """Return the code under the centre of each pixel in a window of the scene."""
        if height * width <= _PIXELS_AT_ONCE:
            columns, rows = _positions(to_mask, top, left, height, width)
            box = self._box(columns, rows)
            if box is None:
                return np.full((height, width), NO_CODE)
            if box[2] * box[3] <= 4 * _PIXELS_AT_ONCE:
                # A border without codes takes the pixels that lie beyond the mask.
                codes = np.pad(self.read(*box), 1, constant_values=NO_CODE)
                return codes[_padded(rows, box[0], box[2]), _padded(columns, box[1], box[3])]
        # A mask that is much finer, or turned, would not fit in memory under the whole window.
        if height > width:
            parts = [(top, left, height // 2, width), (top + height // 2, left, height - height // 2, width)]
        else:
            parts = [(top, left, height, width // 2), (top, left + width // 2, height, width - width // 2)]
        return np.concatenate([self.warped(to_mask, *part) for part in parts], axis=int(height <= width))

    def _box(
        self, columns: np.ndarray, rows: np.ndarray, margin: int = 0
    ) -> tuple[int, int, int, int] | None:
        """Return the top, left, height and width of the part that holds these points, if any does."""
        least = np.floor([np.fmin.reduce(each, axis=None) for each in (rows, columns)]) - margin
        most = np.floor([np.fmax.reduce(each, axis=None) for each in (rows, columns)]) + margin + 1
        least, most = np.maximum(least, 0), np.minimum(most, self.source.shape)
        if not (least < most).all():
            return None
        return int(least[0]), int(least[1]), int(most[0] - least[0]), int(most[1] - least[1])

    def _holds_no_classes(self, cause: str) -> FewsightError:
        return FewsightError(
            f"{self.path.name} {cause}, so it is no mask of classes. Give --masks a raster with one whole "
            "number or colour for each class, or give --masks none."
        )


@contextmanager
def open_class_raster(path: Path) -> Iterator[ClassRaster]:
    """Open a mask of any format that GDAL reads."""
    require_extra("geo", f"Reading {path.name} as a mask")
    from rasterio.errors import RasterioIOError

    try:
        with ExitStack() as cleanup:
            source = gdal_source(path, cleanup)
            if source.count > 4 or (source.count > 2 and source.dtypes[0] != "uint8"):
                raise FewsightError(
                    f"{path.name} has {source.count} bands of {source.dtypes[0]}. A mask has one band, or "
                    "8-bit colours. Give --masks another file."
                )
            place = place_by_gdal(source)
            yield ClassRaster(path, source, place if place and place.has_extent else None)
    except RasterioIOError as error:
        raise FewsightError(f"Cannot read the mask {path} ({error}). Export it again as a GeoTIFF.") from None


def _positions(to_mask: ToMask, top: int, left: int, height: int, width: int) -> list[np.ndarray]:
    """Return the mask's columns and rows under a window's pixels. They broadcast to [height, width]."""
    down, across = (np.arange(length // _NODE_SPACING + 2) * _NODE_SPACING for length in (height, width))
    nodes = to_mask(np.stack(np.meshgrid(left + across + 0.5, top + down + 0.5), axis=-1))
    columns, rows = nodes[..., 0], nodes[..., 1]
    if (columns == columns[:1]).all() and (rows == rows[:, :1]).all():
        return [_between(columns[0], width)[None], _between(rows[:, 0], height)[:, None]]
    return [_between(_between(each.T, width).T, height) for each in (columns, rows)]


def _between(nodes: np.ndarray, length: int) -> np.ndarray:
    """Interpolate along the first axis, from the nodes to every pixel."""
    before, past = np.divmod(np.arange(length), _NODE_SPACING)
    shares = (past / _NODE_SPACING).reshape(-1, *[1] * (nodes.ndim - 1))
    return nodes[before] + shares * np.diff(nodes, axis=0)[before]


def _padded(positions: np.ndarray, first: int, length: int) -> np.ndarray:
    return np.nan_to_num(np.floor(positions) - first + 1).clip(0, length + 1).astype(np.intp)
