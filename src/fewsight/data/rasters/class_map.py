"""A finished map of classes, read in blocks of rows with the ground area of each pixel."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import tifffile

from fewsight.core.errors import FewsightError
from fewsight.data.decoding.files import as_unreadable
from fewsight.data.decoding.picture import Unreadable
from fewsight.data.rasters.georeference import Georeference
from fewsight.data.rasters.ground_areas import PixelAreas
from fewsight.data.rasters.tiff_windows import PageWindows

_PIXELS_AT_ONCE = 2**21


@dataclass(frozen=True)
class ClassMap:
    """An open TIFF of one band. A pixel's class is the index of its stored value in ``values``."""

    windows: PageWindows
    place: Georeference | None
    values: Sequence[int]

    @property
    def shape(self) -> tuple[int, int]:
        """Its height and width."""
        return self.windows.height, self.windows.width

    @cached_property
    def pixel_areas(self) -> PixelAreas | None:
        """``None`` unless it has a place in a stated coordinate system."""
        return PixelAreas.of(self.place, *self.shape) if self.place and self.place.system else None

    @property
    def tops(self) -> range:
        """The first row of each block."""
        return range(0, self.shape[0], max(1, _PIXELS_AT_ONCE // self.shape[1]))

    def classes(self, top: int) -> np.ndarray:
        """Return the classes of a block. A pixel of none has the index after the last."""
        with as_unreadable():
            stored = self.windows.read(top, 0, min(self.tops.step, self.shape[0] - top), self.shape[1])
        order = np.argsort(self.values)
        values = np.array(self.values)[order]
        places = values.searchsorted(stored[..., 0]).clip(max=len(values) - 1)
        return np.where(values[places] == stored[..., 0], order[places], len(values))

    def areas(self, top: int, height: int) -> np.ndarray:
        """Return the square metres of each pixel in some rows, or ones where they are not known."""
        if self.pixel_areas is None:
            return np.ones((height, self.shape[1]))
        return self.pixel_areas.of_rows(top, height)

    def totals(self, top: int, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return how many pixels, and how much area, each class has in a block."""
        count = len(self.values)
        weights = self.areas(top, len(classes)).ravel()
        return (
            np.bincount(classes.ravel(), minlength=count)[:count],
            np.bincount(classes.ravel(), weights, minlength=count)[:count],
        )


@contextmanager
def open_class_map(path: Path, values: Sequence[int]) -> Iterator[ClassMap]:
    """Open a map whose classes have these stored ``values``."""
    try:
        with ExitStack() as cleanup:
            with as_unreadable():
                page = cleanup.enter_context(tifffile.TiffFile(path)).pages.first
                place = Georeference.of_tags(page.tags)
            if page.samplesperpixel != 1:
                raise Unreadable("it has several bands")
            yield ClassMap(PageWindows(page, cleanup), place if place and place.has_extent else None, values)
    except Unreadable as reason:
        raise FewsightError(f"Cannot read {path} as a map of classes: {reason}. Make it again.") from None
