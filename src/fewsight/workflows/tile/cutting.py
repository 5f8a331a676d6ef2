"""Cuts a scene into tiles, a window at a time, and checks the tiles that an earlier call left.

A journal for each scene lets a stopped call resume.
"""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.files import unwritable
from fewsight.core.messages import progress
from fewsight.core.outputs import Ledger, file_hash
from fewsight.data.decoding.picture import Unreadable
from fewsight.data.io.parallel import map_rows
from fewsight.data.rasters.opening import open_raster
from fewsight.data.rasters.raster import Raster, is_flat, is_glass
from fewsight.data.rasters.scenes import Scene, tile_at
from fewsight.data.rasters.stacking import open_scene
from fewsight.data.rasters.writing import gdal_tags, image_suffix, write_window

_BYTES_IN_A_WINDOW = 2**27

JOURNAL = re.compile(rb"[0-9a-f]*(?:\s*+\[.*+)*+[\s\0]*")
"""A digest, and then a list for each row of tiles. A kill may have cut the last one off."""


class Cut(NamedTuple):
    """What became of the tile at one place. A dropped tile has no ``path``."""

    top: int
    left: int
    outcome: Literal["kept", "blank", "no data"]
    path: str
    bytes: int


class Strip(NamedTuple):
    """A window that is one tile high, and holds the tiles at ``lefts``."""

    top: int
    lefts: list[int]
    values: np.ndarray
    mask: np.ndarray

    def tile(self, left: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the values and the mask of the tile at ``left``."""
        start = left - self.lefts[0]
        columns = slice(start, start + len(self.values))
        return self.values[:, columns], self.mask[:, columns]


def strips(raster: Raster, size: int, top: int, lefts: Sequence[int]) -> Iterator[Strip]:
    """Yield the tiles of one row, whose ``lefts`` are in order, in as few reads as memory allows."""
    most_columns = _BYTES_IN_A_WINDOW // (size * raster.read(0, 0, 1, 1).nbytes) if lefts else 0
    while lefts:
        run = [left for left in lefts if left == lefts[0] or left + size - lefts[0] <= most_columns]
        box = (top, run[0], size, run[-1] + size - run[0])
        yield Strip(top, run, raster.read(*box), raster.read_mask(*box))
        lefts = lefts[len(run) :]


@dataclass(frozen=True)
class Cutter:
    """Writes tiles of one size into a folder, and drops those that are blank or lack data."""

    folder: Path
    size: int
    most_no_data: float
    keeps_blank: bool
    drops_glass: bool = True
    """Release 0.1.0 kept it, and its folders go on as they began."""

    def cut(self, raster: Raster, scene: Scene, tops: Sequence[int], lefts: Sequence[int]) -> list[Cut]:
        """Cut at each of ``tops`` and ``lefts``, except where the journal has a tile of this very scene."""
        journal = self._journal(scene)
        done = {(cut.top, cut.left): cut for cut in self.recorded(scene) if self._is_whole(cut)}
        if not done and journal.exists() and not JOURNAL.fullmatch(journal.read_bytes()):
            raise FewsightError(f"{journal} has changed since fewsight wrote it. Move or delete it.")
        try:
            journal.parent.mkdir(exist_ok=True)
            with (
                journal.open("a" if done else "w", encoding="ascii") as log,
                progress(f"Cutting {scene.name}", len(tops)) as advance,
            ):
                if not done:
                    print(scene.digest, file=log, flush=True)
                for top in tops:
                    missing = [left for left in lefts if (top, left) not in done]
                    for strip in strips(raster, self.size, top, missing):
                        cuts = self._cut_strip(raster, scene, strip)
                        # Starting on a new line leaves one that a kill cut short by itself.
                        print(f"\n{json.dumps(cuts)}", file=log, flush=True)
                        done |= {(cut.top, cut.left): cut for cut in cuts}
                    advance(1)
        except OSError as error:
            raise unwritable(journal, error) from error
        return [done[top, left] for top in tops for left in lefts]

    def recorded(self, scene: Scene) -> list[Cut]:
        """Return the cuts in the scene's journal, if its first line is this scene's digest."""
        journal = self._journal(scene)
        lines = journal.read_text("ascii", "replace").splitlines() if journal.exists() else []
        if lines[:1] != [scene.digest]:
            return []
        cuts = []
        for line in lines[1:]:
            with suppress(ValueError, TypeError):
                cuts += [Cut(*fields) for fields in json.loads(line)]
        return cuts

    def _journal(self, scene: Scene) -> Path:
        return self.folder / "journal" / f"{scene.name}.jsonl"

    def _is_whole(self, cut: Cut) -> bool:
        try:
            return not cut.path or (self.folder / cut.path).stat().st_size == cut.bytes
        except OSError:
            return False

    def outcome(
        self, raster: Raster, values: np.ndarray, mask: np.ndarray
    ) -> Literal["kept", "blank", "no data"]:
        """Return whether a tile is kept, or why it is dropped."""
        absent = raster.absent(values, mask)
        if absent.all() or absent.mean() > self.most_no_data:
            return "no data"
        if self.keeps_blank:
            return "kept"
        is_colour = values.dtype == np.uint8 and values.shape[2] == 3 + bool(raster.alpha)
        # Snow, salt and cloud are bright and flat too, but they are ground.
        may_be_a_slide = self.drops_glass and is_colour and raster.place is None and not raster.are_channels
        return "blank" if is_flat(values, absent) or (may_be_a_slide and is_glass(values)) else "kept"

    def _cut_strip(self, raster: Raster, scene: Scene, strip: Strip) -> list[Cut]:
        suffix = tile_suffix(raster)

        def cut_at(left: int) -> Cut:
            values, mask = strip.tile(left)
            outcome = self.outcome(raster, values, mask)
            if outcome != "kept":
                return Cut(strip.top, left, outcome, "", 0)
            path = scene.tile_path(strip.top, left, suffix)
            write_window(
                self.folder / path, raster, values, mask, scene.place and scene.place.window(strip.top, left)
            )
            return Cut(strip.top, left, "kept", path, (self.folder / path).stat().st_size)

        return list(map_rows(None, cut_at, strip.lefts))


def tile_suffix(raster: Raster) -> str:
    """Return the suffix of a file format that can hold this raster's tiles."""
    needs_tags = bool(
        raster.place or raster.mask or raster.alpha or raster.are_channels or gdal_tags(raster.metadata)
    )
    return image_suffix(raster.window(0, 0, 1, 1), needs_tags)


def content_digest(raster: Raster) -> str:
    """Hash every byte of a raster, since it can be replaced by another of the same size and time."""
    return hashlib.sha256("".join(map(file_hash, raster.files)).encode()).hexdigest()


def is_as_written(path: Path, ledger: Ledger) -> bool:
    """Return whether fewsight wrote this file, and nobody has changed it since."""
    versions = ledger.versions(path)
    return bool(versions) and path.is_file() and file_hash(path) in versions


def remove_tiles(folder: Path, wanted: Collection[str], kind: str = "tiles") -> None:
    """Remove the tiles or masks that are not ``wanted``, if we wrote them and nobody has changed them."""
    ledger = Ledger.inside(folder)
    for file in folder.glob(f"{kind}/*/*"):
        if file.relative_to(folder).as_posix() not in wanted and is_as_written(file, ledger):
            file.unlink()


def shows_the_same(cutter: Cutter, before: Scene, now: Scene) -> bool:
    """Return whether a scene still gives the pixels of its tiles, as it does if it was only resaved."""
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
    with suppress(Unreadable), open_scene(now.source, now.bands) as raster:
        suffix = tile_suffix(raster)
        for strip in (each for top in rows for each in strips(raster, cutter.size, top, sorted(rows[top]))):
            for left in strip.lefts:
                file = files.get((strip.top, left))
                values, mask = strip.tile(left)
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
    """Return whether a tile's file has these values wherever the raster has data."""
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
