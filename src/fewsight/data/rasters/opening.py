"""Any raster file behind one way of reading windows."""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from fewsight.core.extras import has_extra, install_command
from fewsight.core.messages import notify
from fewsight.data.decoding.files import (
    TIFF_STARTS,
    as_unreadable,
    has_image_suffix,
    quiet_decoders,
    read_file,
)
from fewsight.data.decoding.picture import USUAL_NO_DATA, Unreadable, saved_values
from fewsight.data.decoding.tiff import (
    checked_series,
    declared_no_data,
    is_plain,
    looks_like_mask,
    plain_values,
)
from fewsight.data.rasters.georeference import Georeference
from fewsight.data.rasters.tiff_windows import PageWindows

_EXTRA = install_command("geo")
_MAY_HOLD_A_PLACE = (".jp2", ".j2k")
_SAMPLED_SIDE = 256


@dataclass(frozen=True)
class Raster:
    height: int
    width: int
    window: Callable[[int, int, int, int], np.ndarray]
    """Takes top, left, height and width, and gives [height, width, bands] as stored."""
    no_data: float | None = None
    place: Georeference | None = None
    has_mask: bool = False
    """Whether the last band only says which pixels hold data."""

    def read(self, top: int, left: int, height: int, width: int) -> np.ndarray:
        with as_unreadable():
            return self.window(top, left, height, width)

    def separated(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, float | None]:
        """The measured bands of a window; [H, W], true where none has data; and the value that marks that."""
        bands = values[..., :-1] if self.has_mask else values
        markers = [self.no_data, *(USUAL_NO_DATA if values.dtype.kind in "if" else ())]
        missing = ~np.isfinite(bands) if values.dtype.kind == "f" else np.zeros(bands.shape, bool)
        with np.errstate(over="ignore"):
            for marker in markers:
                missing |= marker is not None and bands == marker
        # Reducing over a short last axis is many times slower than this.
        absent = np.logical_and.reduce([missing[..., band] for band in range(bands.shape[2])])
        if not (self.has_mask and (hidden := values[..., -1] == 0).any()):
            return bands, absent, self.no_data
        marker = self.no_data
        if marker is None:
            marker = np.nan if values.dtype.kind == "f" else 0
        return np.where(hidden[..., None], np.array(marker, values.dtype), bands), absent | hidden, marker


@contextmanager
def open_raster(path: Path) -> Iterator[Raster]:
    """Raises ``Unreadable``."""
    with ExitStack() as cleanup:
        with as_unreadable(), quiet_decoders():
            raster = _opened(path, cleanup)
        yield raster


def _opened(path: Path, cleanup: ExitStack) -> Raster:
    if not path.is_file():
        raise Unreadable("not a regular file")
    with path.open("rb") as file:
        raster = _tiff(path, cleanup) if file.read(4) in TIFF_STARTS else None
    has_gdal = has_extra("geo")
    may_have_place = path.suffix.lower() in _MAY_HOLD_A_PLACE or any(map(Path.exists, _sidecars(path)))
    if may_have_place and not (raster and raster.place):
        if has_gdal:
            return _through_gdal(path, cleanup)
        notify(f"Any georeferencing of {path.name} is lost, because reading it needs an extra: {_EXTRA}.")
    if raster is not None:
        return raster
    try:
        picture = read_file(str(path))
    except Unreadable as reason:
        if has_image_suffix(path.name) and "too large" not in str(reason):
            raise
        if has_gdal:
            return _through_gdal(path, cleanup)
        raise Unreadable(f"only TIFF is read in windows, unless an extra is installed: {_EXTRA}") from None
    values = saved_values(picture.pixels, picture.depth)
    return Raster(len(values), values.shape[1], lambda y, x, high, wide: values[y : y + high, x : x + wide])


def _sidecars(path: Path) -> list[Path]:
    suffix = path.suffix or ".tif"
    world_files = (f"{suffix[:2]}{suffix[-1]}w", f"{suffix}w", ".wld")
    return [*map(path.with_suffix, world_files), path.with_name(f"{path.name}.aux.xml")]


def _tiff(path: Path, cleanup: ExitStack) -> Raster | None:
    """``None`` for colour spaces that only a reader of whole images converts."""
    series, _ = checked_series(cleanup.enter_context(tifffile.TiffFile(path)))
    key = series.keyframe
    if not is_plain(key):
        return None
    if key.dtype is None or key.dtype.kind not in "buif":
        raise Unreadable("its values are not real numbers")
    pages = [PageWindows(page, cleanup) for page in series.pages]

    def window(*box: int) -> np.ndarray:
        parts = [page.read(*box) for page in pages]
        return plain_values(parts[0] if len(parts) == 1 else np.concatenate(parts, axis=2), key)

    no_data = None if key.photometric == PHOTOMETRIC.PALETTE else declared_no_data(key)
    raster = Raster(key.imagelength, key.imagewidth, window, no_data, Georeference.of_tags(key.tags))
    has_alpha = key.extrasamples and key.extrasamples[-1] != EXTRASAMPLE.UNSPECIFIED
    return _with_mask_if_it_is_one(raster, path) if has_alpha else raster


def _with_mask_if_it_is_one(raster: Raster, path: Path) -> Raster:
    """Decided once for a scene, so that all of its tiles have the same bands."""
    high, wide = min(_SAMPLED_SIDE, raster.height), min(_SAMPLED_SIDE, raster.width)
    corners = (
        np.outer([0.1, 0.3, 0.5, 0.7, 0.9], [raster.height - high, raster.width - wide]).astype(int).tolist()
    )
    if looks_like_mask(np.stack([raster.window(top, left, high, wide)[..., -1] for top, left in corners])):
        return replace(raster, has_mask=True)
    notify(
        f"The last band of {path.name} is tagged as transparency but looks like a measurement, so it is kept."
    )
    return raster


def _through_gdal(path: Path, cleanup: ExitStack) -> Raster:
    import rasterio
    from rasterio.enums import ColorInterp
    from rasterio.windows import Window

    cleanup.enter_context(rasterio.Env(GDAL_CACHEMAX=128))
    cleanup.enter_context(
        warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning)
    )
    source, place, palette = cleanup.enter_context(rasterio.open(path.resolve())), None, None
    if not source.transform.is_identity:
        # GDAL knows how to spell any coordinate system as GeoTIFF keys.
        with rasterio.MemoryFile() as memory:
            memory.open("GTiff", 1, 1, 1, source.crs, source.transform, "uint8").close()
            with tifffile.TiffFile(io.BytesIO(memory.read())) as tiff:
                place = Georeference.of_tags(tiff.pages.first.tags)
    if source.colorinterp[0] == ColorInterp.palette:
        palette = np.array([colour[:3] for _, colour in sorted(source.colormap(1).items())], np.uint8)

    def window(top: int, left: int, height: int, width: int) -> np.ndarray:
        values = np.moveaxis(source.read(window=Window(left, top, width, height)), 0, 2)
        return values if palette is None else palette[values[..., 0]]

    raster = Raster(source.height, source.width, window, source.nodata if palette is None else None, place)
    return _with_mask_if_it_is_one(raster, path) if source.colorinterp[-1] == ColorInterp.alpha else raster
