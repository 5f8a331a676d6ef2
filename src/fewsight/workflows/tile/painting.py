"""Gives each tile its mask and its class, a row of tiles at a time. A journal lets a stopped call resume."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.files import unwritable
from fewsight.core.messages import counted, examples, notify, progress
from fewsight.core.outputs import write_text
from fewsight.data.rasters.raster import Raster
from fewsight.data.rasters.scenes import CLASSES, Scene
from fewsight.data.rasters.stacking import open_scene
from fewsight.data.rasters.writing import write_image
from fewsight.workflows.tile.cutting import JOURNAL, Cut, strips
from fewsight.workflows.tile.labels import BACKGROUND, CONTESTED, UNSAID, USUAL_VOID, Paint, SceneLabels

MASKS = "masks"
_DOMINANT_SHARE = 0.75
_PIXELS_AT_ONCE = 2**23


class TileLabels(NamedTuple):
    """The labels of the tile at ``path``. Either of ``label`` and ``mask`` may be empty."""

    path: str
    label: str = ""
    mask: str = ""
    bytes: int = 0
    values: Sequence[int] = ()
    """The classes that it has."""
    contested: int = 0
    """How many of its pixels were given two classes."""


@dataclass(frozen=True)
class TilePainter:
    """Writes the masks of tiles of one size into their folder."""

    folder: Path
    size: int
    labels: SceneLabels

    def paint(
        self, scenes: Sequence[Scene], cuts: Mapping[str, Sequence[Cut]], listed: Collection[str]
    ) -> dict[str, TileLabels]:
        """Label the tiles whose paths are ``listed``, write the classes, and say what came of it."""
        painted: dict[str, TileLabels] = {}
        for scene in scenes:
            if scene.name in self.labels.painters:
                painted |= self._paint_scene(scene, [cut for cut in cuts[scene.name] if cut.path in listed])
        present = {value for each in painted.values() for value in each.values}
        if any(each.mask for each in painted.values()):
            names = {value: self.labels.names[value] for value in present}
            names |= {self.labels.void: "void"} if self.labels.void != USUAL_VOID else {}
            write_text(
                self.folder / CLASSES, "".join(f"{value}: {names[value]}\n" for value in sorted(names))
            )
        self._notify(painted.values(), present)
        return painted

    def _paint_scene(self, scene: Scene, cuts: Sequence[Cut]) -> dict[str, TileLabels]:
        journal = self.folder / "journal" / f"{scene.name}.labels.jsonl"
        # The files of labels are those of the request, but which classes occur follows from the scenes.
        digest = hashlib.sha256(f"{scene.digest} {sorted(self.labels.names.items())}".encode()).hexdigest()
        done = {each.path: each for each in _recorded(journal, digest) if self._is_whole(each)}
        if not done and journal.exists() and not JOURNAL.fullmatch(journal.read_bytes()):
            raise FewsightError(f"{journal} has changed since fewsight wrote it. Move or delete it.")
        runs = list(self._runs([cut for cut in cuts if cut.path not in done]))
        points = self.labels.painters[scene.name].points
        try:
            with (
                journal.open("a" if done else "w", encoding="ascii") as log,
                open_scene(scene.source, scene.bands) as raster,
                self.labels.painters[scene.name].opened() as paint,
                progress(f"Labelling {scene.name}", len(runs)) as advance,
            ):
                if not done:
                    print(digest, file=log, flush=True)
                for run in runs:
                    painted = self._paint_run(raster, paint, points, run)
                    print(f"\n{json.dumps(painted)}", file=log, flush=True)
                    done |= {each.path: each for each in painted}
                    advance(1)
        except OSError as error:
            raise unwritable(journal, error) from error
        return {cut.path: done[cut.path] for cut in cuts}

    def _runs(self, cuts: Sequence[Cut]) -> Iterator[list[Cut]]:
        """Yield tiles of one row, which together span no more than memory allows."""
        runs = defaultdict(list)
        for cut in cuts:
            runs[cut.top, cut.left * self.size // _PIXELS_AT_ONCE].append(cut)
        yield from runs.values()

    def _is_whole(self, painted: TileLabels) -> bool:
        try:
            return not painted.mask or (self.folder / painted.mask).stat().st_size == painted.bytes
        except OSError:
            return False

    def _paint_run(
        self, raster: Raster, paint: Paint, points: np.ndarray, run: Sequence[Cut]
    ) -> list[TileLabels]:
        size, top, first = self.size, run[0].top, run[0].left
        canvas = paint(top, first, size, run[-1].left + size - first)
        windows = {cut.left: canvas[:, cut.left - first :][:, :size] for cut in run}
        painted = {cut.left: TileLabels(cut.path) for cut in run}
        points = points[(points[:, 0] >= top) & (points[:, 0] < top + size)]
        # The scene is read only to learn where it has no data, so only under labels.
        labelled = [left for left, window in windows.items() if (window != UNSAID).any()]
        for strip in strips(raster, size, top, labelled):
            for left in strip.lefts:
                own = points[(points[:, 1] >= left) & (points[:, 1] < left + size)] - (top, left, 0)
                absent = raster.absent(*strip.tile(left))
                painted[left] = self._paint_tile(painted[left].path, windows[left], absent, own)
        return list(painted.values())

    def _paint_tile(
        self, path: str, canvas: np.ndarray, absent: np.ndarray, points: np.ndarray
    ) -> TileLabels:
        is_labelled = (canvas >= 0) & ~absent
        counts = np.bincount(canvas[is_labelled], minlength=1)
        marked = set(points[~absent[points[:, 0], points[:, 1]], 2].tolist())
        dominant = int(counts.argmax())
        # Small things never cover much of a tile, which is still no example of their absence.
        has_things = (marked or counts.sum() > counts.max()) and self.labels.is_background(dominant)
        if counts.max() >= _DOMINANT_SHARE * (~absent).sum() and not has_things:
            marked.add(dominant)
        painted = TileLabels(
            path,
            self.labels.names[marked.pop()] if len(marked) == 1 else "",
            values=np.flatnonzero(counts).tolist(),
            contested=int((canvas == CONTESTED).sum()),
        )
        if not (self.labels.has_masks and is_labelled.any()):
            return painted
        mask = str(PurePosixPath(MASKS, *PurePosixPath(path).parts[1:]).with_suffix(".png"))
        write_image(
            self.folder / mask, np.where(is_labelled, canvas, self.labels.void).astype(np.uint8)[..., None]
        )
        return painted._replace(mask=mask, bytes=(self.folder / mask).stat().st_size)

    def _notify(self, painted: Collection[TileLabels], present: Collection[int]) -> None:
        names = self.labels.names
        if contested := sum(each.contested for each in painted):
            notify(
                f"{counted(contested, 'pixel')} of the tiles were given two classes, and so have none.",
                kind="pixels of two classes",
                count=contested,
            )
        if absent := [name for value, name in names.items() if value not in present]:
            notify("Some classes are on no tile", kind="classes on no tile", examples=absent)
        if len(present) == 1 and self.labels.has_masks:
            notify(
                f"The masks have only one class, '{names[next(iter(present))]}', so nothing can be told from "
                f"it. If the rest is '{BACKGROUND}', give --outside {BACKGROUND} and a new --out.",
                kind="masks of one class",
            )


def notify_of_tile_classes(painted: Collection[TileLabels]) -> None:
    """Say by which rule tiles got a class, and how many did."""
    counts = Counter(each.label for each in painted if each.label)
    found = examples([f"{count:,} '{name}'" for name, count in counts.most_common()], 6) or "none"
    notify(
        f"A tile's label is the class that covers {_DOMINANT_SHARE:.0%} of it or more, or on which its "
        f"points agree. It is the background only if it has nothing else. Tiles with a label: {found}.",
        kind="tiles labelled by their masks or points",
        count=counts.total(),
    )


def _recorded(journal: Path, digest: str) -> list[TileLabels]:
    lines = journal.read_text("ascii", "replace").splitlines() if journal.exists() else []
    painted = []
    for line in lines[1:] if lines[:1] == [digest] else ():
        with suppress(ValueError, TypeError):
            painted += [TileLabels(*fields) for fields in json.loads(line)]
    return painted
