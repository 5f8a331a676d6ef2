"""Cutting one scene into tiles, a window at a time, with a journal to carry on from."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from fewsight.core.files import unwritable
from fewsight.core.messages import progress
from fewsight.data.parallel import map_rows
from fewsight.data.rasters.grid import Stop
from fewsight.data.rasters.opening import Raster
from fewsight.data.rasters.scenes import Scene
from fewsight.data.rasters.writing import image_suffix, write_image

_BYTES_IN_A_WINDOW = 2**27


class Cut(NamedTuple):
    top: int
    left: int
    outcome: Literal["kept", "blank", "no data"]
    path: str
    bytes: int


@dataclass(frozen=True)
class Cutter:
    folder: Path
    size: int
    most_no_data: float
    keeps_blank: bool

    def cut(self, raster: Raster, scene: Scene, rows: Sequence[Stop], columns: Sequence[Stop]) -> list[Cut]:
        journal = self.folder / "journal" / f"{scene.name}.jsonl"
        done = {(cut.top, cut.left): cut for cut in self._recorded(journal)}
        most_columns = _BYTES_IN_A_WINDOW // (self.size * raster.read(0, 0, 1, 1).nbytes)
        try:
            journal.parent.mkdir(exist_ok=True)
            with (
                journal.open("a", encoding="ascii") as log,
                progress(f"Cutting {scene.name}", len(rows)) as advance,
            ):
                for top, _ in rows:
                    lefts = [left for left, _ in columns if (top, left) not in done]
                    while lefts:
                        run = [
                            left
                            for left in lefts
                            if left == lefts[0] or left + self.size - lefts[0] <= most_columns
                        ]
                        cuts, lefts = self._cut_window(raster, scene, top, run), lefts[len(run) :]
                        # Starting on a new line leaves one that a kill cut short by itself.
                        print(f"\n{json.dumps(cuts)}", file=log, flush=True)
                        done |= {(cut.top, cut.left): cut for cut in cuts}
                    advance(1)
        except OSError as error:
            raise unwritable(journal, error) from error
        return [done[top, left] for top, _ in rows for left, _ in columns]

    def _recorded(self, journal: Path) -> Iterator[Cut]:
        for line in journal.read_text("ascii", "replace").splitlines() if journal.exists() else ():
            with suppress(ValueError, TypeError):
                for cut in [Cut(*fields) for fields in json.loads(line)]:
                    with suppress(OSError):
                        if not cut.path or (self.folder / cut.path).stat().st_size == cut.bytes:
                            yield cut

    def _cut_window(self, raster: Raster, scene: Scene, top: int, lefts: list[int]) -> list[Cut]:
        window = raster.read(top, lefts[0], self.size, lefts[-1] + self.size - lefts[0])

        def cut_at(left: int) -> Cut:
            values, absent, marker = raster.separated(window[:, left - lefts[0] :][:, : self.size])
            if absent.all() or absent.mean() > self.most_no_data:
                return Cut(top, left, "no data", "", 0)
            known = values[~absent][None] if absent.any() else values
            if not self.keeps_blank and all((line == known[0, 0]).all() for line in known):
                return Cut(top, left, "blank", "", 0)
            path = scene.tile_path(top, left, image_suffix(values, scene.place is not None))
            write_image(self.folder / path, values, scene.place and scene.place.window(top, left), marker)
            return Cut(top, left, "kept", path, (self.folder / path).stat().st_size)

        return list(map_rows(None, cut_at, lefts))
