"""The tiles that a folder holds already: whether they still show their scenes, and which may go."""

import hashlib
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import numpy as np

from fewsight.core.ledger import Ledger, file_hash
from fewsight.data.decoding.picture import Unreadable
from fewsight.data.rasters.opening import open_raster
from fewsight.data.rasters.raster import Raster
from fewsight.data.rasters.scenes import Scene, tile_at
from fewsight.workflows.tile.cutting import Cutter, strips, tile_suffix


def content_digest(raster: Raster) -> str:
    """Of every byte, since a scene can be replaced by another of the same size and time."""
    return hashlib.sha256("".join(map(file_hash, raster.files)).encode()).hexdigest()


def is_as_written(path: Path, ledger: Ledger) -> bool:
    versions = ledger.versions(path)
    return bool(versions) and path.is_file() and file_hash(path) in versions


def remove_tiles(folder: Path, wanted: Collection[str]) -> None:
    """Remove the tiles that are not ``wanted``, if we wrote them and nobody has changed them."""
    ledger = Ledger.inside(folder)
    for file in folder.glob("tiles/*/*"):
        if file.relative_to(folder).as_posix() not in wanted and is_as_written(file, ledger):
            file.unlink()


def shows_the_same(cutter: Cutter, before: Scene, now: Scene) -> bool:
    """Whether a scene still gives the pixels of its tiles, as it does if it was only saved again."""
    if before.digest == now.digest:
        return True
    if (before.height, before.width) != (now.height, now.width) or not _is_one_place(before, now):
        return False
    files = {
        found[1:]: file
        for file in (cutter.folder / "tiles" / now.name).glob("*")
        if (found := tile_at(str(file)))
    }
    recorded = cutter.recorded(before)
    if not files and any(cut.path for cut in recorded):
        return False
    rows = defaultdict(set)
    for top, left in (*files, *((cut.top, cut.left) for cut in recorded if not cut.path)):
        rows[top].add(left)
    with suppress(Unreadable), open_raster(Path(now.source)) as raster:
        suffix = tile_suffix(raster)
        for strip in (each for top in rows for each in strips(raster, cutter.size, top, sorted(rows[top]))):
            for left in strip.lefts:
                file, (values, mask) = files.get((strip.top, left)), strip.tile(left)
                is_kept = cutter.outcome(raster, values, mask) == "kept"
                is_cut_alike = (is_kept and file.suffix == suffix) if file else not is_kept
                # Tiles from before scenes had digests are kept as they are, so only their pixels count.
                if (before.digest and not is_cut_alike) or (file and not _holds(file, raster, values, mask)):
                    return False
        return True
    return False


def _is_one_place(before: Scene, now: Scene) -> bool:
    if before.place is None or now.place is None:
        return before.place is None
    is_same_grid = np.allclose(before.place.matrix(), now.place.matrix(), rtol=1e-9, atol=0)
    return is_same_grid and before.place.system == now.place.system


def _holds(file: Path, raster: Raster, values: np.ndarray, mask: np.ndarray) -> bool:
    with open_raster(file) as tile:
        stored = tile.read(0, 0, tile.height, tile.width)
    if stored.shape[:2] != values.shape[:2]:
        return False
    known = ~raster.absent(values, mask)
    if raster.alpha:
        # Where a tile is partly transparent, its colours may have been premultiplied.
        known &= values[..., -1] == values[..., -1].max()
    bands = min(stored.shape[2], values.shape[2])
    return np.array_equal(stored[known, :bands], values[known, :bands], equal_nan=True)
