"""Finds the scenes among the files that ``tile`` is given."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify, progress
from fewsight.core.results import Skipped
from fewsight.data.decoding.files import has_image_suffix
from fewsight.data.decoding.picture import Unreadable
from fewsight.data.layouts.masks import masks_among
from fewsight.data.layouts.walk import walk
from fewsight.data.rasters.opening import GDAL_SUFFIXES, open_raster, sidecars_of
from fewsight.data.rasters.scenes import Scene
from fewsight.workflows.tile.cutting import content_digest

_POLYGON_SUFFIXES = (".geojson", ".geojsonl", ".shp", ".gpkg", ".kml", ".kmz", ".gml", ".fgb")
_SAMPLES_A_SIDE = 3
_SAMPLED_SIDE = 256


def find_scenes(rasters: str | Path | Sequence[str | Path], size: int) -> tuple[list[Scene], list[Skipped]]:
    """Return the scenes that can be cut into tiles of ``size``, and the rasters that cannot."""
    files, skipped = _files(rasters)
    masks = _masks(files)
    scenes = []
    names: set[str] = set()
    with progress("Reading scenes", len(files)) as advance:
        for file in files:
            try:
                if file in masks:
                    raise Unreadable("a mask, not imagery; masks are not read as labels")
                scenes.append(_scene(file, _unique_name(file, names), size))
                names.add(scenes[-1].name.casefold())
            except Unreadable as reason:
                skipped.append(Skipped(path=str(file), reason=str(reason)))
            advance(1)
    return scenes, skipped


def _files(rasters: str | Path | Sequence[str | Path]) -> tuple[list[Path], list[Skipped]]:
    """Return the files that may be rasters, and the folders that cannot be opened."""
    files: list[Path] = []
    others: list[Path] = []
    skipped: list[Skipped] = []
    if isinstance(rasters, str | Path):
        rasters = [rasters]
    for given in rasters:
        path = Path(given).expanduser().absolute()
        if not path.exists():
            raise FewsightError(f"'{given}' does not exist. Name raster files, or a folder of them.")
        if path.is_dir():
            names, unopened = walk(path)
            skipped += unopened
            for name in names:
                is_raster = has_image_suffix(name) or name.lower().endswith((*GDAL_SUFFIXES, ".btf"))
                (files if is_raster else others).append(path / name)
        else:
            # A GeoPackage may hold a raster.
            is_polygons = path.suffix.lower() in _POLYGON_SUFFIXES and path.suffix.lower() != ".gpkg"
            (others if is_polygons else files).append(path)
    sidecars = {sidecar for file in files for sidecar in sidecars_of(file)}
    others = [file for file in others if file not in sidecars and file not in files]
    if polygons := [file.name for file in others if file.suffix.lower() in _POLYGON_SUFFIXES]:
        notify(
            "Polygons are not read, so they give the tiles no labels. Write labels in tiles.csv, whose x "
            "and y are each tile's centre. Not read",
            kind="polygons not read",
            examples=polygons,
        )
    if unknown := [file.name for file in others if file.suffix.lower() not in _POLYGON_SUFFIXES]:
        notify(
            "Some files are not taken as rasters. To cut one, name it by itself",
            kind="files not taken as rasters",
            examples=unknown,
        )
    return [file for file in dict.fromkeys(files) if file not in sidecars], skipped


def _masks(files: Sequence[Path]) -> set[Path]:
    """Return the files that are masks. Those named one by one are judged as if their folder had been."""
    names = {file.as_posix(): file for file in files}
    parts = [name.split("/")[:-1] for name in names]
    depth = len(os.path.commonprefix(parts))  # noqa: RUF071  # Of lists, so it compares whole names.
    relative = {"/".join(name.split("/")[depth:]): file for name, file in names.items()}
    return {relative[name] for name in masks_among(list(relative), lambda name: _sample(relative[name]))}


def _sample(file: Path) -> np.ndarray | None:
    """Return windows from all over a raster, one under another, as it may be too large to read whole."""
    try:
        with open_raster(file) as raster:
            high, wide = min(_SAMPLED_SIDE, raster.height), min(_SAMPLED_SIDE, raster.width)
            tops = np.unique(np.linspace(0, raster.height - high, _SAMPLES_A_SIDE, dtype=int)).tolist()
            lefts = np.unique(np.linspace(0, raster.width - wide, _SAMPLES_A_SIDE, dtype=int)).tolist()
            return np.concatenate([raster.read(top, left, high, wide) for top in tops for left in lefts])
    except Unreadable:
        return None


def _scene(file: Path, name: str, size: int) -> Scene:
    with open_raster(file) as raster:
        if min(raster.height, raster.width) < size:
            raise Unreadable(
                f"at {raster.width} x {raster.height}, it is smaller than one tile; lower --size"
            )
        return Scene(
            name=name,
            source=str(file),
            height=raster.height,
            width=raster.width,
            place=raster.place,
            digest=content_digest(raster),
        )


def _unique_name(file: Path, taken: set[str]) -> str:
    """Return a name for the scene's folder of tiles, which any file system takes."""
    stem = re.sub(r"[^\w-]+", "_", file.stem).strip("_-")[:60] or "scene"
    if os.name == "nt" and re.fullmatch(r"con|prn|aux|nul|(com|lpt)\d", stem, re.IGNORECASE):
        stem = f"{stem}-scene"  # These name devices there.
    name, copy = stem, 1
    while name.casefold() in taken:
        copy += 1
        name = f"{stem}-{copy}"
    return name
