"""Finds the scenes among the files that ``tile`` is given."""

import os
import re
import sqlite3
from collections.abc import Collection, Sequence
from contextlib import closing, suppress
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
from fewsight.data.layouts.masks import looks_like_mask, masks_among
from fewsight.data.layouts.table import list_table
from fewsight.data.layouts.walk import children, walk
from fewsight.data.names import words_of
from fewsight.data.rasters.legends import legend_files
from fewsight.data.rasters.opening import GDAL_SUFFIXES, open_raster, sidecars_of
from fewsight.data.rasters.scenes import Scene
from fewsight.data.rasters.stacking import open_scene
from fewsight.data.rasters.vectors import SHAPEFILE_PARTS, is_vector_file
from fewsight.data.tables.sheets import is_table_name
from fewsight.workflows.tile.cutting import content_digest
from fewsight.workflows.tile.inheritance import Inherited, described_scenes
from fewsight.workflows.tile.pairing import name_without_role

_MASK = "a mask, not imagery"
_CLASS_MAP_WORD = re.compile(
    r"landcover|landuse|cover|lulc|lc|classes|classification|worldcover|nlcd|cdl|clc"
)
_WILDCARDS = re.compile(r"[_. -]?[A-Za-z]{0,4}\*m?")
_SAMPLES_A_SIDE = 3
_SAMPLED_SIDE = 256


class FoundScenes(NamedTuple):
    """The scenes that can be cut, and the rasters that cannot."""

    scenes: list[Scene]
    inherited: dict[str, Inherited]
    """By the scenes' names."""
    skipped: list[Skipped]
    imagery: set[Path]
    """The resolved paths of the rasters that are no masks."""
    vectors: list[Path]
    masks: list[Path]
    neighbours: set[Path]
    """Those of the vector files and masks that were not given, and only lie beside a scene that was."""

    def without_masks(self, used: Collection[str]) -> list[Skipped]:
        """Return what is skipped, but for the masks of these names, which were put to use."""
        return [each for each in self.skipped if each.reason != _MASK or Path(each.path).name not in used]


def find_scenes(
    rasters: str | Path | Sequence[str | Path],
    size: int,
    findings: Findings,
    label_files: Sequence[Path] = (),
    earlier: Collection[str] = (),
) -> FoundScenes:
    """Find the scenes that can be cut into tiles of ``size``, with what folders and tables say of them.

    Args:
        label_files: Those of ``--masks``, which are no scenes unless that would leave none.
        earlier: The names of the scenes in the output folder. Once, ``landcover`` suggested no mask.
    """
    rasters = [rasters] if isinstance(rasters, str | Path) else rasters
    files, tables, vectors, skipped = _files(rasters, findings.encoding)
    labels = {file.resolve() for file in label_files}
    masks = {file for file in files if file.resolve() in labels}
    masks = set() if len(masks) == len(files) else masks
    masks |= _masks([file for file in files if file not in masks], earlier)
    skipped += [Skipped(path=str(file), reason=_MASK) for file in files if file in masks]
    files = [file for file in files if file not in masks]
    near_vectors, near_masks = _neighbours(files, {*vectors, *masks}, rasters)
    found = FoundScenes(
        [],
        {},
        skipped,
        {file.resolve() for file in files},
        [*vectors, *near_vectors],
        [*sorted(masks), *near_masks],
        {*near_vectors, *near_masks},
    )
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
    rasters: Sequence[str | Path], encoding: str | None
) -> tuple[list[Path], list[Path], list[Path], list[Skipped]]:
    """Return the files that may be rasters, the tables, the vector files, and what cannot be opened."""
    files: list[Path] = []
    others: list[Path] = []
    skipped: list[Skipped] = []
    for given in rasters:
        path = Path(given).expanduser().absolute()
        if not path.exists():
            raise FewsightError(f"'{given}' does not exist. Name raster files, or a folder of them.")
        if path.is_dir():
            names, unopened = walk(path)
            skipped += unopened
            for name in names:
                (files if is_raster_name(name) else others).append(path / name)
        elif is_table_name(path):
            others.append(path)
        else:
            (others if is_vector_file(path) and holds_features(path) else files).append(path)
    tables = list(dict.fromkeys(filter(is_table_name, others)))
    if not files and not any(Path(given).expanduser().is_dir() for given in rasters):
        for listing in (list_table(table, encoding) for table in tables):
            assert isinstance(listing.source, Files)
            files += [Path(listing.source.path(row)) for row in range(len(listing.paths))]
    sidecars = {sidecar for file in files for sidecar in sidecars_of(file)}
    known = {*sidecars, *tables, *files}
    others = [file for file in dict.fromkeys(others) if file not in known]
    vectors = [file for file in others if is_vector_file(file) and holds_features(file)]
    known = {*vectors, *(file.with_suffix(suffix) for file in vectors for suffix in SHAPEFILE_PARTS)}
    known |= {legend for file in files for legend in legend_files(file)} if others else set()
    if unknown := [file.name for file in others if file not in known]:
        notify(
            "Some files are not taken as rasters. To cut one, name it by itself",
            kind="files not taken as rasters",
            examples=unknown,
        )
    return [file for file in dict.fromkeys(files) if file not in sidecars], tables, vectors, skipped


def is_raster_name(name: str) -> bool:
    """Tell whether a file in a folder is taken as a raster."""
    return has_image_suffix(name) or name.lower().endswith((*GDAL_SUFFIXES, ".btf"))


def holds_features(path: Path) -> bool:
    """Tell whether a file that may be a vector file is one. A GeoPackage may hold a raster instead."""
    if path.suffix.lower() == ".gpkg":
        address = f"{path.absolute().as_uri()}?immutable=1"
        with suppress(sqlite3.Error), closing(sqlite3.connect(address, uri=True)) as package:
            return ("features",) in package.execute("SELECT data_type FROM gpkg_contents").fetchall()
    return True


def _neighbours(
    files: Sequence[Path], known: Collection[Path], given: Sequence[str | Path]
) -> tuple[list[Path], list[Path]]:
    """Return the vector files beside the scenes that were given one by one, and masks named after them."""
    named = {Path(each).expanduser().absolute() for each in given}
    scenes = [file for file in files if file in named]
    folders = sorted({file.parent for file in scenes})
    beside = [folder / name for folder in folders for name in children(folder)[1]]
    taken = {*known, *files}
    beside = [file for file in beside if file not in taken]
    names = {name_without_role(file.stem) for file in scenes}
    namesakes = [
        file for file in beside if is_raster_name(file.name) and name_without_role(file.stem) in names
    ]
    masks = _masks([*scenes, *namesakes]) if namesakes else set()
    vectors = [file for file in beside if is_vector_file(file) and holds_features(file)]
    return vectors, [file for file in namesakes if file in masks]


def _masks(files: Sequence[Path], earlier: Collection[str] = ()) -> set[Path]:
    """Return the files that are masks. Those named one by one are judged as if their folder had been."""
    names = {file.as_posix(): file for file in files}
    parts = [name.split("/")[:-1] for name in names]
    depth = len(os.path.commonprefix(parts))  # noqa: RUF071  # Of lists, so it compares whole names.
    relative = {"/".join(name.split("/")[depth:]): file for name, file in names.items()}
    masks = {relative[name] for name in masks_among(list(relative), lambda name: _sample(relative[name]))}
    suspects = [file for file in files if any(map(_CLASS_MAP_WORD.fullmatch, words_of(file.stem)))]
    suspects = [file for file in suspects if _unique_name(file, set()) not in earlier]
    class_maps = {file for file in suspects if (own := _sample(file)) is not None and looks_like_mask(own)}
    return masks | class_maps if len(masks | class_maps) < len(files) else masks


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
