"""Writing pixels to a file, without loss, and with their meaning in the tags that GDAL reads."""

from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from fewsight.core.outputs import output_path
from fewsight.data.decoding.gdal_metadata import METADATA_TAG, NO_DATA_TAG, BandMetadata
from fewsight.data.decoding.picture import full_scale
from fewsight.data.decoding.tiff import looks_like_mask
from fewsight.data.rasters.georeference import Georeference
from fewsight.data.rasters.raster import Raster

_MASK_SUBFILE = 4


def image_suffix(values: np.ndarray, needs_tags: bool = False) -> str:
    """Choose PNG, which anything opens, where it can hold everything, and otherwise TIFF."""
    is_plain = values.dtype == np.uint8 and values.shape[2] in (1, 3) and not needs_tags
    return ".png" if is_plain else ".tif"


def write_image(
    path: Path,
    values: np.ndarray,
    place: Georeference | None = None,
    metadata: BandMetadata | None = None,
    *,
    mask: np.ndarray | None = None,
    alpha: str | None = None,
    profile: bytes | None = None,
    are_channels: bool = False,
    **tiff: Any,
) -> None:
    """Write ``values`` [H, W, bands] as a PNG or a TIFF, as the name says. A PNG keeps only ``profile``.

    Args:
        mask: [H, W], false where there is no data.
        alpha: ``straight`` or ``premultiplied``, if the last band is opacity.
        are_channels: Whether three bands are other than red, green and blue.
        tiff: Further arguments of ``TiffWriter.write``.
    """
    flat = values[..., 0] if values.shape[2] == 1 else values
    with output_path(path, durable=False) as scratch:
        if path.suffix == ".png":
            Image.fromarray(flat).save(scratch, format="PNG", compress_level=1, icc_profile=profile)
            return
        import tifffile

        tags = [] if place is None else place.tags()
        if metadata is not None:
            tags += gdal_tags(metadata)
        # As grey with further samples, a fourth band cannot be mistaken for transparency.
        is_colour = values.shape[2] == (4 if alpha else 3) and not are_channels
        extra_samples = ["unspecified"] * (values.shape[2] - (3 if is_colour else 1))
        if alpha:
            extra_samples[-1] = "assocalpha" if alpha == "premultiplied" else "unassalpha"
        packing = {"compression": "zlib", "compressionargs": {"level": 1}, "metadata": None, "maxworkers": 1}
        options = {
            "photometric": "rgb" if is_colour else "minisblack",
            "planarconfig": "contig" if flat.ndim == 3 else None,
            "extrasamples": extra_samples or None,
            "predictor": values.dtype.kind in "iu" and values.itemsize < 8,
            "iccprofile": profile,
        }
        with tifffile.TiffWriter(scratch) as writer:
            writer.write(flat, extratags=tags, **packing | options | tiff)
            if mask is not None:
                writer.write(mask, photometric="mask", subfiletype=_MASK_SUBFILE, **packing)


def write_window(
    path: Path, raster: Raster, values: np.ndarray, mask: np.ndarray, place: Georeference | None
) -> None:
    """Write a window of a raster, with all that gives its values their meaning."""
    alpha = raster.alpha
    if alpha == "straight" and not looks_like_mask(values[..., -1]):
        # Judged by this window alone, the band would pass for a measurement. Premultiplied, it cannot.
        values, alpha = _premultiplied(values), "premultiplied"
    write_image(
        path,
        values,
        place,
        raster.metadata,
        mask=None if raster.mask is None else mask,
        alpha=alpha,
        profile=raster.profile,
        are_channels=raster.are_channels,
    )


def _premultiplied(values: np.ndarray) -> np.ndarray:
    colour = values[..., :-1] * (values[..., -1:] / full_scale(values.dtype))
    colour = colour if values.dtype.kind == "f" else colour.round()
    return np.concatenate([colour.astype(values.dtype), values[..., -1:]], axis=2)


def gdal_tags(metadata: BandMetadata) -> list[tuple[int, str, int, Any, bool]]:
    """Return the tags of scale, offset, band names and no-data for tifffile. Defaults need none."""
    items = ElementTree.Element("GDALMetadata")

    def add(role: str, band: int, text: str) -> None:
        ElementTree.SubElement(items, "Item", name=role.upper(), sample=str(band), role=role).text = text

    markers = ["" if marker is None else f"{marker:.17g}" for marker in metadata.no_data]
    has_one_marker = len(set(markers)) == 1
    for band, name in enumerate(metadata.names):
        if metadata.is_calibrated:
            add("offset", band, repr(metadata.offsets[band]))
            add("scale", band, repr(metadata.scales[band]))
        if name:
            add("description", band, name)
        if markers[band] and not has_one_marker:
            # The standard tag holds one value for all bands. fewsight reads these items, and GDAL does not.
            add("nodata", band, markers[band])
    tags: list[tuple[int, str, int, Any, bool]] = []
    if len(items):
        tags.append((METADATA_TAG, "s", 0, ElementTree.tostring(items, encoding="unicode").encode(), True))
    if has_one_marker and markers[0]:
        tags.append((NO_DATA_TAG, "s", 0, markers[0], True))
    return tags
