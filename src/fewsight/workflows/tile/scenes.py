"""Finds the scenes among the files that ``tile`` is given."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify, progress
from fewsight.core.results import Skipped
from fewsight.data import splits_0_1
from fewsight.data.decoding.files import has_image_suffix
from fewsight.data.decoding.picture import Unreadable
from fewsight.data.findings import Findings
from fewsight.data.io.file_names import as_unicode
from fewsight.data.io.listing import Files, Listing
from fewsight.data.layouts.masks import masks_among
from fewsight.data.layouts.table import list_table
from fewsight.data.layouts.walk import walk
from fewsight.data.rasters.opening import GDAL_SUFFIXES, open_raster, sidecars_of
from fewsight.data.rasters.scenes import Scene
from fewsight.data.rasters.stacking import open_scene
from fewsight.data.tables.sheets import is_table_name
from fewsight.workflows.tile.cutting import content_digest
from fewsight.workflows.tile.inheritance import Inherited, described_scenes

_POLYGON_SUFFIXES = (".geojson", ".geojsonl", ".shp", ".gpkg", ".kml", ".kmz", ".gml", ".fgb")
_MASK = "a mask, not imagery; masks are not read as labels"
_WILDCARDS = re.compile(r"[_. -]?[A-Za-z]{0,4}\*m?")
_SAMPLES_A_SIDE = 3
_SAMPLED_SIDE = 256


class FoundScenes(NamedTuple):
    """The scenes that can be cut, and the rasters that cannot."""

    scenes: list[Scene]
    inherited: dict[str, Inherited]
    """By the scenes' names."""
    skipped: list[Skipped]


def find_scenes(rasters: str | Path | Sequence[str | Path], size: int, findings: Findings) -> FoundScenes:
    """Find the scenes that can be cut into tiles of ``size``, with what folders and tables say of them."""
    files, tables, skipped = _files(rasters, findings.encoding)
    masks = _masks(files)
    skipped += [Skipped(path=str(file), reason=_MASK) for file in files if file in masks]
    files = [file for file in files if file not in masks]
    found = FoundScenes([], {}, skipped)
    if not files:
        return found
    root, listing = _listed(files, tables)
    inherited: list[Inherited] = [{} for _ in files]
    if root is not None and not splits_0_1.in_force():
        listing, inherited = described_scenes(root, listing, tables, findings)
        skipped += listing.skipped
    source = listing.source
    assert isinstance(source, Files)
    names: set[str] = set()
    with progress("Reading scenes", len(listing.paths)) as advance:
        for row, path in enumerate(listing.paths):
            file, channels = source.anchored(row)
            try:
                if any(len(own) > 1 for _, own in channels):
                    raise Unreadable("a z-stack of files, which is not cut; project it first")
                name = _unique_name(Path(_WILDCARDS.sub("", path) if channels else file), names)
                found.scenes.append(_scene(file, [(band, own[0]) for band, own in channels], name, size))
                found.inherited[name] = inherited[row]
                names.add(name.casefold())
            except Unreadable as reason:
                skipped.append(Skipped(path=file, reason=str(reason)))
            advance(1)
    return found


def _listed(files: Sequence[Path], tables: Sequence[Path]) -> tuple[Path | None, Listing]:
    """List the rasters from the folder that holds them and the tables, if they are on one drive."""
    root = None
    with suppress(ValueError):
        root = Path(os.path.commonpath([file.parent for file in (*files, *tables)]))
    names = [(file.relative_to(root) if root else file).as_posix() for file in files]
    return root, Listing(Files(root or Path(), names), [*map(as_unicode, names)])


def _files(
    rasters: str | Path | Sequence[str | Path], encoding: str | None
) -> tuple[list[Path], list[Path], list[Skipped]]:
    """Return the files that may be rasters, the tables, and what cannot be opened."""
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
        elif is_table_name(path):
            others.append(path)
        else:
            # A GeoPackage may hold a raster.
            is_polygons = path.suffix.lower() in _POLYGON_SUFFIXES and path.suffix.lower() != ".gpkg"
            (others if is_polygons else files).append(path)
    tables = list(dict.fromkeys(filter(is_table_name, others)))
    if not files and not any(Path(given).expanduser().is_dir() for given in rasters):
        for listing in (list_table(table, encoding) for table in tables):
            assert isinstance(listing.source, Files)
            files += [Path(listing.source.path(row)) for row in range(len(listing.paths))]
    sidecars = {sidecar for file in files for sidecar in sidecars_of(file)}
    known = {*sidecars, *tables, *files}
    others = [file for file in others if file not in known]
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
    return [file for file in dict.fromkeys(files) if file not in sidecars], tables, skipped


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


def _scene(file: str, bands: Sequence[tuple[str, str]], name: str, size: int) -> Scene:
    with open_scene(file, bands) as raster:
        if min(raster.height, raster.width) < size:
            raise Unreadable(
                f"at {raster.width} x {raster.height}, it is smaller than one tile; lower --size"
            )
        return Scene(
            name=name,
            source=file,
            height=raster.height,
            width=raster.width,
            place=raster.place,
            digest=content_digest(raster),
            bands=tuple(bands),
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
