"""Cutting one scene into tiles, a window at a time, with a journal to carry on from."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.files import unwritable
from fewsight.core.messages import progress
from fewsight.data.decoding.picture import full_scale
from fewsight.data.decoding.tiff import looks_like_mask
from fewsight.data.io.parallel import map_rows
from fewsight.data.rasters.raster import Raster, is_flat
from fewsight.data.rasters.scenes import Scene
from fewsight.data.rasters.writing import gdal_tags, image_suffix, write_image

_BYTES_IN_A_WINDOW = 2**27

_JOURNAL = re.compile(rb"[0-9a-f]*(?:\s*+\[.*+)*+[\s\0]*")
"""A digest, and then a list for each row of tiles. A kill may have cut the last one off."""


class Cut(NamedTuple):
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
        start = left - self.lefts[0]
        columns = slice(start, start + len(self.values))
        return self.values[:, columns], self.mask[:, columns]


def strips(raster: Raster, size: int, top: int, lefts: Sequence[int]) -> Iterator[Strip]:
    """The tiles of one row, whose ``lefts`` are in order, in as few reads as bounded memory allows."""
    most_columns = _BYTES_IN_A_WINDOW // (size * raster.read(0, 0, 1, 1).nbytes) if lefts else 0
    while lefts:
        run = [left for left in lefts if left == lefts[0] or left + size - lefts[0] <= most_columns]
        box = (top, run[0], size, run[-1] + size - run[0])
        yield Strip(top, run, raster.read(*box), raster.read_mask(*box))
        lefts = lefts[len(run) :]


@dataclass(frozen=True)
class Cutter:
    folder: Path
    size: int
    most_no_data: float
    keeps_blank: bool

    def cut(self, raster: Raster, scene: Scene, tops: Sequence[int], lefts: Sequence[int]) -> list[Cut]:
        """Cut at each of ``tops`` and ``lefts``, except where the journal has a tile of this very scene."""
        journal = self._journal(scene)
        done = {(cut.top, cut.left): cut for cut in self.recorded(scene) if self._is_whole(cut)}
        if not done and journal.exists() and not _JOURNAL.fullmatch(journal.read_bytes()):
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
        """What the journal holds, if its first line is this scene's digest."""
        journal = self._journal(scene)
        lines = journal.read_text("ascii", "replace").splitlines() if journal.exists() else []
        cuts = []
        for line in lines[1:] if lines[:1] == [scene.digest] else ():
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
        absent = raster.absent(values, mask)
        if absent.all() or absent.mean() > self.most_no_data:
            return "no data"
        return "blank" if not self.keeps_blank and is_flat(values, absent) else "kept"

    def _cut_strip(self, raster: Raster, scene: Scene, strip: Strip) -> list[Cut]:
        suffix = tile_suffix(raster)

        def cut_at(left: int) -> Cut:
            values, mask = strip.tile(left)
            outcome = self.outcome(raster, values, mask)
            if outcome != "kept":
                return Cut(strip.top, left, outcome, "", 0)
            alpha = raster.alpha
            if alpha == "straight" and not looks_like_mask(values[..., -1]):
                # Judged by this tile alone, the band would pass for a measurement. Premultiplied, it cannot.
                values, alpha = _premultiplied(values), "premultiplied"
            path = scene.tile_path(strip.top, left, suffix)
            write_image(
                self.folder / path,
                values,
                scene.place and scene.place.window(strip.top, left),
                raster.metadata,
                mask=None if raster.mask is None else mask,
                alpha=alpha,
                profile=raster.profile,
            )
            return Cut(strip.top, left, "kept", path, (self.folder / path).stat().st_size)

        return list(map_rows(None, cut_at, strip.lefts))


def tile_suffix(raster: Raster) -> str:
    needs_tags = bool(raster.place or raster.mask or raster.alpha or gdal_tags(raster.metadata))
    return image_suffix(raster.window(0, 0, 1, 1), needs_tags)


def _premultiplied(values: np.ndarray) -> np.ndarray:
    colour = values[..., :-1] * (values[..., -1:] / full_scale(values.dtype))
    colour = colour if values.dtype.kind == "f" else colour.round()
    return np.concatenate([colour.astype(values.dtype), values[..., -1:]], axis=2)
