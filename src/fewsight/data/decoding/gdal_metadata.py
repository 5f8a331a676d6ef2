"""What GDAL's tags and sidecar files say about the bands of an image. No pixel is decoded here."""

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from fewsight.data.decoding.picture import Picture, Unreadable

METADATA_TAG = 42112
NO_DATA_TAG = 42113
METADATA_SUFFIX = ".aux.xml"
MASK_SUFFIX = ".msk"
SIDECAR_SUFFIXES = (METADATA_SUFFIX, MASK_SUFFIX, ".ovr")

_SIDECAR_ROLES = {"Scale": "scale", "Offset": "offset", "Description": "description", "NoDataValue": "nodata"}


@dataclass(frozen=True)
class BandMetadata:
    """One entry for each band. A measurement is the stored value times the scale, plus the offset."""

    scales: tuple[float, ...]
    offsets: tuple[float, ...]
    names: tuple[str, ...]
    """Empty text for a band without a name."""
    no_data: tuple[float | None, ...]
    """The stored value that marks a pixel as having no data."""

    @property
    def is_calibrated(self) -> bool:
        """Whether any band has a scale or an offset."""
        return any(scale != 1 for scale in self.scales) or any(self.offsets)


def band_metadata(bands: int, page: Any = None, sidecar: str | Path | None = None) -> BandMetadata:
    """Read the tags of a ``TiffPage`` and an ``.aux.xml`` file. As in GDAL, the file overrides the tags.

    Raises ``Unreadable`` if either is damaged, as the values could then be in any units.
    """
    entries: dict[tuple[int, str], str] = {}
    try:
        if page is not None:
            entries |= _tag_entries(page, bands)
        if sidecar is not None:
            entries |= _sidecar_entries(Path(sidecar))
        scales = tuple(float(entries.get((band, "scale"), 1)) for band in range(bands))
        offsets = tuple(float(entries.get((band, "offset"), 0)) for band in range(bands))
    except (ElementTree.ParseError, ValueError) as error:
        raise Unreadable(f"its GDAL metadata are damaged ({error})") from None
    if not all(map(math.isfinite, scales + offsets)):
        raise Unreadable("its GDAL metadata give a scale or an offset that is not a finite number")
    return BandMetadata(
        # Some programs write a scale of 0 for none.
        scales=tuple(scale or 1.0 for scale in scales),
        offsets=offsets,
        names=tuple(entries.get((band, "description"), "") for band in range(bands)),
        no_data=tuple(_marker(entries.get((band, "nodata"))) for band in range(bands)),
    )


def metadata_sidecar(path: str | Path) -> Path | None:
    """Return the ``.aux.xml`` file of an image, if it has one."""
    return _existing(f"{path}{METADATA_SUFFIX}")


def mask_sidecar(path: str | Path) -> Path | None:
    """Return the ``.msk`` file of an image, if it has one. It is a TIFF in which 0 marks no data."""
    return _existing(f"{path}{MASK_SUFFIX}")


def _existing(path: str) -> Path | None:
    return Path(path) if os.path.isfile(path) else None  # noqa: PTH113  # Much quicker than a Path.


def mask_page(tiff: Any, image_page: Any) -> Any | None:
    """Return the page of a ``TiffFile`` that is the full-size mask of its image, where 0 marks no data."""
    size = (image_page.imagelength, image_page.imagewidth)
    for page in tiff.pages:
        key = page.keyframe
        if key.is_mask and (key.imagelength, key.imagewidth) == size:
            return page
    return None


def described(picture: Picture, metadata: BandMetadata, mask: np.ndarray | None) -> Picture:
    """Add the metadata, and a mask that is true where there is no data, to the layers of a picture."""
    layers = picture.layers
    assert layers is not None
    colour = layers.colour
    bands = colour.shape[2]
    masks = [each for each in (layers.masked, mask) if each is not None]
    if any(each.shape[:2] != colour.shape[:2] for each in masks):
        raise Unreadable("its mask has another size than the image")
    if any(marker is not None for marker in metadata.no_data):
        markers = [np.nan if marker is None else marker for marker in metadata.no_data[:bands]]
        with np.errstate(over="ignore"):
            marked = colour == np.array(markers, colour.dtype if colour.dtype.kind == "f" else float)
        if colour.dtype == np.uint8:
            # With so few levels, one band of a true colour often has the marker's value.
            masks.append(marked.all(axis=2, keepdims=True))
        elif layers.missing is None or (marked & ~layers.missing).any():
            masks.append(marked)
    masked = np.zeros(colour.shape, bool)
    for each in masks:
        masked |= each[..., :bands]
    if masked.any() and layers.alpha is not None:
        masked |= layers.alpha == 0
    calibration = (metadata.scales[:bands], metadata.offsets[:bands]) if metadata.is_calibrated else None
    layers = replace(layers, masked=masked if masked.any() else None, calibration=calibration)
    layers = replace(layers, no_data=metadata.no_data[:bands])
    return replace(picture, layers=layers, band_names=metadata.names[:bands])


def _tag_entries(page: Any, bands: int) -> dict[tuple[int, str], str]:
    entries: dict[tuple[int, str], str] = {}
    marker = page.tags.valueof(NO_DATA_TAG)
    if marker is not None:
        entries = {(band, "nodata"): str(marker) for band in range(bands)}
    text = page.tags.valueof(METADATA_TAG)
    if text:
        for item in ElementTree.fromstring(text).iter("Item"):
            if "sample" in item.attrib and "role" in item.attrib and item.text:
                entries[int(item.attrib["sample"]), item.attrib["role"]] = item.text.strip()
    return entries


def _sidecar_entries(sidecar: Path) -> dict[tuple[int, str], str]:
    entries = {}
    for element in ElementTree.parse(sidecar).iter("PAMRasterBand"):
        band = int(element.get("band", "1")) - 1
        for tag, role in _SIDECAR_ROLES.items():
            text = element.findtext(tag)
            if text:
                entries[band, role] = text.strip()
    return entries


def _marker(text: str | None) -> float | None:
    try:
        return None if text is None else float(text.replace(",", "."))
    except ValueError:
        return None
