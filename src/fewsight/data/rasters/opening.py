"""Opening any raster file, with the sidecar files that belong to it, to be read in windows."""

import base64
import io
import math
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from fewsight.core.extras import has_extra, install_command, require_extra
from fewsight.core.messages import notify
from fewsight.core.threads import ignoring_warnings
from fewsight.data.decoding.dicom.recognition import PREAMBLE_BYTES, is_dicom
from fewsight.data.decoding.files import (
    TIFF_STARTS,
    as_unreadable,
    has_image_suffix,
    quiet_decoders,
    read_file,
)
from fewsight.data.decoding.gdal_metadata import (
    BandMetadata,
    band_metadata,
    mask_page,
    mask_sidecar,
    metadata_sidecar,
)
from fewsight.data.decoding.picture import Unreadable
from fewsight.data.decoding.rendering import UnusableProfile, to_srgb
from fewsight.data.decoding.tiff import (
    checked_series,
    declared_no_data,
    holds_channels,
    is_plain,
    looks_like_mask,
    plain_values,
    tiff_metadata,
)
from fewsight.data.rasters.georeference import Georeference
from fewsight.data.rasters.raster import Raster, WindowReader
from fewsight.data.rasters.tiff_windows import PageWindows, series_windows

GDAL_SUFFIXES = (".vrt", ".img", ".ntf")
_ORIENTATION_TAG = 274
_PROFILE_TAG = 34675
_SAMPLED_SIDE = 256

_PLACE_IN_METADATA = re.compile(rb"<(GeoTransform|GCPList|SRS)\b")
_JP2_SIGNATURE = b"\0\0\0\x0cjP  "
_GEOJP2_UUID = bytes.fromhex("b14bf8bd083d4b43a5ae8cd7d5a6ce03")
_MOST_BOXES = 1000


@contextmanager
def open_raster(path: Path) -> Iterator[Raster]:
    """Open a raster. Raise ``Unreadable``, or ``FewsightError`` if it or its place needs a missing extra."""
    with ExitStack() as cleanup:
        with quiet_decoders():
            raster = _opened(path, cleanup)
        files = dict.fromkeys([path, *sidecars_of(path), *raster.files])
        yield replace(raster, files=tuple(files))


def _opened(path: Path, cleanup: ExitStack) -> Raster:
    if not path.is_file():
        raise Unreadable("not a regular file")
    with as_unreadable():
        with path.open("rb") as file:
            head = file.read(PREAMBLE_BYTES)
        is_tiff = head.startswith(TIFF_STARTS) and not is_dicom(head)
        tiff = cleanup.enter_context(tifffile.TiffFile(path)) if is_tiff else None
        series = checked_series(tiff)[0] if is_tiff else None
        place = Georeference.of_tags(series.keyframe.tags) if series is not None else None
        needs_gdal = place_needs_gdal(path, place is not None)
    if needs_gdal or path.suffix.lower() in GDAL_SUFFIXES:
        require_extra("geo", f"Reading {path.name} with its place on Earth")
        with as_unreadable():
            if series is None:
                return _through_gdal(path, cleanup)
            place = place_by_gdal(gdal_source(path, cleanup))
    if series is None:
        return _whole(path, cleanup)
    if not is_plain(series.keyframe):
        # Only a reader of whole images converts other colour spaces.
        return replace(_whole(path, cleanup), place=place)
    with as_unreadable():
        raster = replace(_tiff(path, tiff, series, cleanup), place=place)
        return raster.upright(series.keyframe.tags.valueof(_ORIENTATION_TAG))


def _whole(path: Path, cleanup: ExitStack) -> Raster:
    """Decode a raster at once. Leave to GDAL what is too large for that, or of an unknown format."""
    try:
        picture = read_file(str(path))
    except Unreadable as reason:
        if has_image_suffix(path.name) and "too large" not in str(reason):
            raise
        if not has_extra("geo") and not has_image_suffix(path.name):
            raise Unreadable(f"{reason}; GDAL may read it: {install_command('geo')}") from None
        require_extra("geo", f"Reading {path.name} in windows, as it is too large to read whole,")
        with as_unreadable():
            return _through_gdal(path, cleanup)
    layers = picture.layers
    assert layers is not None
    values = layers.colour
    profile = layers.profile
    if layers.inks is not None and profile:
        # Tiles are RGB, to which a profile of inks does not apply.
        with suppress(UnusableProfile):
            values = to_srgb(layers.inks, profile)
        profile = None
    if layers.alpha is not None:
        values = np.concatenate([values, layers.alpha], axis=2)
    raster = Raster(
        values.shape[0],
        values.shape[1],
        _slices_of(values),
        band_metadata(values.shape[2], sidecar=metadata_sidecar(path)),
        mask=None if layers.masked is None else _slices_of(np.any(~layers.masked, axis=2)),
        alpha=None if layers.alpha is None else "straight",
        profile=profile,
    )
    return raster.upright(picture.orientation)


def _slices_of(values: np.ndarray) -> WindowReader:
    return lambda top, left, height, width: values[top : top + height, left : left + width]


def _tiff(path: Path, tiff: Any, series: Any, cleanup: ExitStack) -> Raster:
    key = series.keyframe
    if key.dtype is None or key.dtype.kind not in "buif":
        raise Unreadable("its values are not real numbers")
    height, width = key.imagelength, key.imagewidth
    stored = series_windows(series, cleanup)
    metadata = tiff_metadata(tiff, key, math.prod(series.shape) // (height * width), path)
    mask = _tiff_mask(path, tiff, key, cleanup)

    def window(*box: int) -> np.ndarray:
        return plain_values(stored(*box), key)

    if key.photometric == PHOTOMETRIC.PALETTE:
        # Tiles hold colours, so the index that marks no data becomes a mask.
        mask = mask or _mask_of_marker(stored, declared_no_data(key))
        metadata = band_metadata(window(0, 0, 1, 1).shape[2])
    profile = key.tags.valueof(_PROFILE_TAG)
    profile = profile if isinstance(profile, bytes) else None
    are_channels = len(metadata.names) == 3 and holds_channels(key, 3, metadata.names)
    raster = Raster(height, width, window, metadata, mask=mask, profile=profile, are_channels=are_channels)
    last = key.extrasamples[-1] if key.extrasamples else EXTRASAMPLE.UNSPECIFIED
    if last == EXTRASAMPLE.ASSOCALPHA:
        return replace(raster, alpha="premultiplied")
    return _with_alpha_if_it_is(raster, path) if last == EXTRASAMPLE.UNASSALPHA else raster


def _tiff_mask(path: Path, tiff: Any, key: Any, cleanup: ExitStack) -> WindowReader | None:
    page = mask_page(tiff, key)
    sidecar = mask_sidecar(path)
    if page is None and sidecar:
        page = checked_series(cleanup.enter_context(tifffile.TiffFile(sidecar)))[0].keyframe
        if (page.imagelength, page.imagewidth) != (key.imagelength, key.imagewidth):
            raise Unreadable(f"its mask, {sidecar.name}, is of another size")
    if page is None:
        return None
    windows = PageWindows(page, cleanup)
    return lambda *box: windows.read(*box).max(axis=2) > 0


def _mask_of_marker(stored: WindowReader, marker: float | None) -> WindowReader | None:
    return None if marker is None else lambda *box: stored(*box)[..., 0] != marker


def _with_alpha_if_it_is(raster: Raster, path: Path) -> Raster:
    """Decide whether the last band is opacity, once for a scene, so that its tiles have the same bands."""
    height = min(_SAMPLED_SIDE, raster.height)
    width = min(_SAMPLED_SIDE, raster.width)
    last_corner = [raster.height - height, raster.width - width]
    corners = np.outer([0.1, 0.3, 0.5, 0.7, 0.9], last_corner).astype(int).tolist()
    last_band = np.stack([raster.window(top, left, height, width)[..., -1] for top, left in corners])
    is_evenly_faded = last_band.dtype == np.uint8 and last_band.min() == last_band.max()
    if is_evenly_faded or not last_band.any() or looks_like_mask(last_band):
        return replace(raster, alpha="straight")
    notify(
        f"The last band of {path.name} is tagged as transparency but looks like a measurement. It is kept.",
        kind="transparency read as a band",
    )
    return raster


def gdal_source(path: Path, cleanup: ExitStack) -> Any:
    """Open a raster with rasterio, until ``cleanup`` ends."""
    import rasterio

    cleanup.enter_context(rasterio.Env(GDAL_CACHEMAX=128))
    with ignoring_warnings(category=rasterio.errors.NotGeoreferencedWarning):
        return cleanup.enter_context(rasterio.open(path.resolve()))


def place_by_gdal(source: Any) -> Georeference | None:
    """Return the place of a raster that rasterio has opened."""
    import rasterio

    points, system_of_points = source.gcps
    if not source.transform.is_identity:
        described = {"crs": source.crs, "transform": source.transform}
    elif points:
        described = {"crs": system_of_points or rasterio.CRS(), "gcps": points}
    else:
        return None
    # GDAL knows how to spell any coordinate system as GeoTIFF keys.
    with rasterio.MemoryFile() as memory, ignoring_warnings(category=rasterio.errors.NotGeoreferencedWarning):
        memory.open("GTiff", 1, 1, 1, dtype="uint8", **described).close()
        with tifffile.TiffFile(io.BytesIO(memory.read())) as tiff:
            return Georeference.of_tags(tiff.pages.first.tags)


def _through_gdal(path: Path, cleanup: ExitStack) -> Raster:
    from rasterio.enums import ColorInterp, MaskFlags
    from rasterio.windows import Window

    source = gdal_source(path, cleanup)
    palette = None
    names = tuple(name or "" for name in source.descriptions)
    metadata = BandMetadata(source.scales, source.offsets, names, source.nodatavals)
    has_mask = source.mask_flag_enums[0] == [MaskFlags.per_dataset]
    if source.colorinterp[0] == ColorInterp.palette:
        palette = np.array([colour[:3] for _, colour in sorted(source.colormap(1).items())], np.uint8)
        metadata = band_metadata(3)
        has_mask = has_mask or source.nodata is not None

    def window(top: int, left: int, height: int, width: int) -> np.ndarray:
        values = np.moveaxis(source.read(window=Window(left, top, width, height)), 0, 2)
        return values if palette is None else palette[values[..., 0]]

    def mask(top: int, left: int, height: int, width: int) -> np.ndarray:
        return source.read_masks(1, window=Window(left, top, width, height)) > 0

    profile = source.tags(ns="COLOR_PROFILE").get("SOURCE_ICC_PROFILE")
    raster = Raster(
        source.height,
        source.width,
        window,
        metadata,
        place_by_gdal(source),
        mask=mask if has_mask else None,
        profile=base64.b64decode(profile) if profile else None,
        files=tuple(filter(Path.is_file, map(Path, source.files))),
    )
    return _with_alpha_if_it_is(raster, path) if source.colorinterp[-1] == ColorInterp.alpha else raster


def sidecars_of(path: Path) -> list[Path]:
    """Return the world files, metadata and mask that lie beside a raster."""
    return [*_world_files(path), *filter(None, (metadata_sidecar(path), mask_sidecar(path)))]


def place_needs_gdal(path: Path, has_own_place: bool) -> bool:
    """Tell whether only GDAL can read a raster's place on Earth.

    As in GDAL, an ``.aux.xml`` file overrides a TIFF's own tags, and those override a world file.
    """
    metadata = metadata_sidecar(path)
    if metadata and _PLACE_IN_METADATA.search(metadata.read_bytes()):
        return True
    return not has_own_place and bool(_world_files(path) or _is_georeferenced_jp2(path))


def _world_files(path: Path) -> list[Path]:
    suffix = path.suffix or ".tif"
    suffixes = (f"{suffix[:2]}{suffix[-1]}w", f"{suffix}w", ".wld")
    spellings = (path.with_suffix(each) for own in suffixes for each in (own.lower(), own.upper()))
    return list(filter(Path.is_file, spellings))


def _is_georeferenced_jp2(path: Path) -> bool:
    """Tell whether a JPEG 2000 file has a GeoJP2 box, or GML in an association box."""
    with path.open("rb") as file:
        if file.read(len(_JP2_SIGNATURE)) != _JP2_SIGNATURE:
            return False
        start = 0
        for _ in range(_MOST_BOXES):
            file.seek(start)
            head = file.read(24)
            length = int.from_bytes(head[:4])
            kind = head[4:8]
            if kind == b"asoc" or (kind == b"uuid" and head[8:] == _GEOJP2_UUID):
                return True
            if length == 0:  # The last box, or the end of the file.
                break
            start += int.from_bytes(head[8:16]) if length == 1 else length
    return False
