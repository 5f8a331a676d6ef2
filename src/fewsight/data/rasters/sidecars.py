"""The files beside a raster that belong to it, and whether only GDAL can read its place on Earth."""

import re
from pathlib import Path

from fewsight.data.decoding.gdal_metadata import mask_sidecar, metadata_sidecar

_PLACE_IN_METADATA = re.compile(rb"<(GeoTransform|GCPList|SRS)\b")
_JP2_SIGNATURE = b"\0\0\0\x0cjP  "
_GEOJP2_UUID = bytes.fromhex("b14bf8bd083d4b43a5ae8cd7d5a6ce03")
_MOST_BOXES = 1000


def sidecars_of(path: Path) -> list[Path]:
    return [*_world_files(path), *filter(None, (metadata_sidecar(path), mask_sidecar(path)))]


def place_needs_gdal(path: Path, has_own_place: bool) -> bool:
    """As in GDAL, an ``.aux.xml`` file overrides a TIFF's own tags, and those override a world file."""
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
    """JPEG 2000 keeps a place in a GeoJP2 box, or as GML in an association box."""
    with path.open("rb") as file:
        if file.read(len(_JP2_SIGNATURE)) != _JP2_SIGNATURE:
            return False
        start = 0
        for _ in range(_MOST_BOXES):
            file.seek(start)
            head = file.read(24)
            length, kind = int.from_bytes(head[:4]), head[4:8]
            if kind == b"asoc" or (kind == b"uuid" and head[8:] == _GEOJP2_UUID):
                return True
            if length == 0:  # The last box, or the end of the file.
                break
            start += int.from_bytes(head[8:16]) if length == 1 else length
    return False
