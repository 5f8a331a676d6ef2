"""Opening the files of a scene's bands as one raster, on the grid of the finest."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from fewsight.data.band_names import are_colours
from fewsight.data.decoding.gdal_metadata import BandMetadata
from fewsight.data.decoding.picture import Unreadable
from fewsight.data.decoding.stacks import band_names_of, finest_size, nearest_pixels
from fewsight.data.rasters.georeference import in_pixels_of
from fewsight.data.rasters.opening import open_raster
from fewsight.data.rasters.raster import Raster, WindowReader


@contextmanager
def open_scene(source: str, bands: Sequence[tuple[str, str]]) -> Iterator[Raster]:
    """Open the file ``source`` or, if there are any, the named files of its ``bands``."""
    with ExitStack() as cleanup:
        rasters = [cleanup.enter_context(open_raster(Path(file))) for _, file in bands or [("", source)]]
        yield _stacked(rasters, [name for name, _ in bands]) if bands else rasters[0]


def _stacked(rasters: Sequence[Raster], channels: Sequence[str]) -> Raster:
    size = finest_size([(each.height, each.width) for each in rasters], channels)
    finest = next(each for each in rasters if (each.height, each.width) == size)
    for name, raster in zip(channels, rasters, strict=True):
        _check_same_ground(name, raster, finest)
    windows = [_on_grid(each.window, each, finest) for each in rasters]
    masks = [_on_grid(each.mask, each, finest) for each in rasters if each.mask]
    described = [each.metadata for each in rasters]
    names = band_names_of(channels, [len(each.names) for each in described])
    return Raster(
        *size,
        lambda *box: np.concatenate([window(*box) for window in windows], axis=2),
        BandMetadata(
            scales=tuple(scale for each in described for scale in each.scales),
            offsets=tuple(offset for each in described for offset in each.offsets),
            names=names,
            no_data=tuple(marker for each in described for marker in each.no_data),
        ),
        finest.place,
        mask=(lambda *box: np.all([mask(*box) for mask in masks], axis=0)) if masks else None,
        files=tuple(file for each in rasters for file in each.files),
        are_channels=not are_colours(names),
    )


def _check_same_ground(name: str, raster: Raster, finest: Raster) -> None:
    """Refuse a band whose corners lie more than one of its pixels from those of the finest."""
    if not (raster.place and raster.place.has_extent and finest.place and finest.place.has_extent):
        return
    corners = in_pixels_of(raster.place, finest.place, np.array([[0, 0], [finest.width, finest.height]]))
    if not np.allclose(corners, [[0, 0], [raster.width, raster.height]], rtol=0, atol=1):
        raise Unreadable(f"its band {name} covers other ground than the rest; crop them all alike")


def _on_grid(read: WindowReader, own: Raster, finest: Raster) -> WindowReader:
    if (own.height, own.width) == (finest.height, finest.width):
        return read

    def read_enlarged(top: int, left: int, height: int, width: int) -> np.ndarray:
        rows = nearest_pixels(top, height, finest.height, own.height)
        columns = nearest_pixels(left, width, finest.width, own.width)
        window = read(int(rows[0]), int(columns[0]), int(np.ptp(rows)) + 1, int(np.ptp(columns)) + 1)
        return window[np.ix_(rows - rows[0], columns - columns[0])]

    return read_enlarged
