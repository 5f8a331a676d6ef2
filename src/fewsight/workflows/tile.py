"""``tile``: huge rasters to tiles, with a table that keeps neighbours together."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from fewsight.core.csv_text import write_csv
from fewsight.core.errors import FewsightError, unknown_name
from fewsight.core.messages import collect_notices, notify
from fewsight.core.results import Result, Skipped
from fewsight.core.run_folder import check_available, claim
from fewsight.data.decoding.files import has_image_suffix
from fewsight.data.decoding.picture import Unreadable
from fewsight.data.layouts.walk import walk
from fewsight.data.rasters.cutting import Cut, Cutter
from fewsight.data.rasters.grid import Stop, default_block, stops_along
from fewsight.data.rasters.opening import open_raster
from fewsight.data.rasters.scenes import SCENES, TABLE, Scene, Tiling
from fewsight.data.wording import counted, examples
from fewsight.reporting.stored import write_record

_EDGES = ("cover", "drop")
_OTHER_RASTERS = (".vrt", ".img", ".ntf", ".btf")
_COLUMNS = ("path", "label", "group", "source", "top", "left", "x", "y")


class TileResult(Result):
    out: Path
    table: Path
    tiles: int
    groups: int
    blank: int
    no_data: int
    """Tiles that were dropped for each reason."""
    uncovered_pixels: int
    skipped: list[Skipped]
    summary: str


def tile(
    rasters: str | Path | Sequence[str | Path],
    size: int,
    out: str | Path,
    *,
    overlap: int = 0,
    edges: str = "cover",
    max_no_data: float = 0.5,
    keep_blank: bool = False,
    block: int | None = None,
) -> TileResult:
    """Cut ``rasters`` (files or folders) into tiles of ``size`` pixels. ``out`` can then be used as DATA.

    Args:
        overlap: The pixels that neighbouring tiles share.
        edges: ``cover`` moves a last tile inwards to reach the edge; ``drop`` leaves the rest uncovered.
        max_no_data: A tile with a larger share of no-data pixels is dropped.
        keep_blank: Keep tiles of one flat colour.
        block: A group is a square of this many tiles a side; 0 is a whole scene. Unset, it follows the data.
    """
    _check_options(size, overlap, edges, max_no_data, block)
    check_available(out, "tile")
    with collect_notices() as notices:
        scenes, skipped = _survey(_files(rasters), size)
        layout = _Layout(size, size - overlap, block, edges == "cover", len(scenes))
        request = {
            "rasters": {scene.name: _stamp(scene) for scene in scenes},
            "options": {"size": size, "overlap": overlap, "edges": edges, "block": block},
            "drops": {"max_no_data": max_no_data, "keep_blank": keep_blank},
        }
        with claim(out, "tile", request) as folder:
            cutter, cuts = Cutter(folder.path, size, max_no_data, keep_blank), dict[str, list[Cut]]()
            for scene in scenes:
                try:
                    with open_raster(Path(scene.source)) as raster:
                        cuts[scene.name] = cutter.cut(raster, scene, *layout.stops(scene))
                except Unreadable as reason:
                    skipped.append(Skipped(path=scene.source, reason=str(reason)))
            scenes = [scene for scene in scenes if scene.name in cuts]
            outcomes = Counter(cut.outcome for own in cuts.values() for cut in own)
            if not outcomes["kept"]:
                raise _no_tiles(skipped, outcomes["blank"], outcomes["no data"])
            rows = _table_rows(scenes, cuts, layout)
            write_record(folder.path / SCENES, Tiling(size=size, stride=layout.stride, scenes=scenes))
            # Once it is there, the table is the user's to fill in.
            if not (folder.path / TABLE).exists():
                write_csv(folder.path / TABLE, _COLUMNS, rows)
        if skipped:
            notify(f"{counted(len(skipped), 'raster')} left out: {_reasons(skipped)}.")
        if uncovered := sum(map(layout.uncovered, scenes)):
            share = uncovered / sum(scene.height * scene.width for scene in scenes)
            notify(
                f"{uncovered:,} pixels at the edges ({share:.1%}) are in no tile. --edges cover reaches them."
            )
    groups = len({row[2] for row in rows})
    return TileResult(
        out=folder.path,
        table=folder.path / TABLE,
        tiles=len(rows),
        groups=groups,
        blank=outcomes["blank"],
        no_data=outcomes["no data"],
        uncovered_pixels=uncovered,
        skipped=skipped,
        summary=f"Cut {counted(len(scenes), 'raster')} into {counted(len(rows), 'tile')} of {size} px, in "
        f"{counted(groups, 'group')}. Dropped: {outcomes['blank']:,} blank and {outcomes['no data']:,} with "
        f"too little data. Use {folder.path} as DATA, and write any labels in its {TABLE}.",
        notices=notices,
    )


def _check_options(size: int, overlap: int, edges: str, max_no_data: float, block: int | None) -> None:
    if edges not in _EDGES:
        raise unknown_name("choice of --edges", edges, _EDGES)
    for is_valid, message in (
        (size >= 2, f"--size cannot be {size}. Give the side of a tile in pixels, such as 256."),
        (0 <= overlap < size, f"--overlap cannot be {overlap}. Give pixels, from 0 to less than --size."),
        (0 <= max_no_data <= 1, f"--max-no-data cannot be {max_no_data}. Give a share from 0 to 1."),
        ((block or 0) >= 0, f"--block cannot be {block}. Give tiles a side, or 0 for whole scenes."),
    ):
        if not is_valid:
            raise FewsightError(message)


@dataclass(frozen=True)
class _Layout:
    size: int
    stride: int
    block: int | None
    covers_edges: bool
    scenes: int

    def stops(self, scene: Scene) -> tuple[list[Stop], list[Stop]]:
        block = self.block
        if block is None:
            block = default_block(scene.height, scene.width, self.size, self.stride, self.scenes)
        rows, columns = (
            stops_along(length, self.size, self.stride, block, self.covers_edges)
            for length in (scene.height, scene.width)
        )
        return rows, columns

    def uncovered(self, scene: Scene) -> int:
        rows, columns = self.stops(scene)
        return scene.height * scene.width - (rows[-1].start + self.size) * (columns[-1].start + self.size)


def _files(rasters: str | Path | Sequence[str | Path]) -> list[Path]:
    files: list[Path] = []
    for given in [rasters] if isinstance(rasters, str | Path) else rasters:
        path = Path(given).expanduser().absolute()
        if not path.exists():
            raise FewsightError(f"'{given}' does not exist. Name raster files, or a folder of them.")
        names = walk(path)[0] if path.is_dir() else [""]
        known = [
            name
            for name in names
            if not name or has_image_suffix(name) or name.lower().endswith(_OTHER_RASTERS)
        ]
        if others := sorted(set(names) - set(known)):
            notify(
                f"In {path.name}, not taken as rasters: {examples(others)}. To cut one, name it by itself."
            )
        files += [path / name for name in known]
    return list(dict.fromkeys(files))


def _survey(files: Sequence[Path], size: int) -> tuple[list[Scene], list[Skipped]]:
    scenes, skipped, names = [], [], set[str]()
    for file in files:
        try:
            with open_raster(file) as raster:
                if min(raster.height, raster.width) < size:
                    raise Unreadable(
                        f"at {raster.width} x {raster.height}, it is smaller than one tile; lower --size"
                    )
        except Unreadable as reason:
            skipped.append(Skipped(path=str(file), reason=str(reason)))
            continue
        name = stem = re.sub(r"[^\w-]+", "_", file.stem).strip("_-")[:60] or "scene"
        if os.name == "nt" and re.fullmatch(r"con|prn|aux|nul|(com|lpt)\d", stem, re.IGNORECASE):
            name = stem = f"{stem}-scene"  # These name devices there.
        for copy in range(2, len(names) + 2):
            name = f"{stem}-{copy}" if name.casefold() in names else name
        names.add(name.casefold())
        scenes.append(
            Scene(name=name, source=str(file), height=raster.height, width=raster.width, place=raster.place)
        )
    if not scenes:
        raise _no_tiles(skipped, 0, 0)
    return scenes, skipped


def _stamp(scene: Scene) -> str:
    status = Path(scene.source).stat()
    return f"{status.st_size} bytes, modified at {status.st_mtime_ns}"


def _reasons(skipped: Sequence[Skipped]) -> str:
    return examples([f"{Path(skip.path).name} ({skip.reason})" for skip in skipped], separator="; ")


def _no_tiles(skipped: Sequence[Skipped], blank: int, no_data: int) -> FewsightError:
    causes = [f"Left out: {_reasons(skipped)}."] if skipped else []
    if blank or no_data:
        causes.append(
            f"{blank:,} were blank and {no_data:,} had too little data; use --keep-blank, a higher "
            "--max-no-data or a smaller --size, with a new --out."
        )
    return FewsightError(f"No tile was made. {' '.join(causes) or 'Name raster files, or a folder of them.'}")


def _table_rows(
    scenes: Sequence[Scene], cuts: dict[str, list[Cut]], layout: _Layout
) -> list[tuple[object, ...]]:
    rows: list[tuple[object, ...]] = []
    for scene, ground in zip(scenes, _grounds(scenes), strict=True):
        down, across = (dict(stops) for stops in layout.stops(scene))
        is_whole = not any([*down.values(), *across.values()])
        for top, left, _, path, _ in (cut for cut in cuts[scene.name] if cut.path):
            group = ground if is_whole else f"{ground} block {down[top]}-{across[left]}"
            middle = top + layout.size / 2, left + layout.size / 2
            centre = scene.place.position(*middle) if scene.place and scene.place.transform else ("", "")
            rows.append((path, "", group, Path(scene.source).name, top, left, *centre))
    return rows


def _grounds(scenes: Sequence[Scene]) -> list[str]:
    """The name that each scene's groups go by. Scenes of the very same ground, as of two dates, share one."""
    firsts: dict[object, Scene] = {}
    grounds = [
        firsts.setdefault((scene.place, scene.height, scene.width) if scene.place else scene.name, scene).name
        for scene in scenes
    ]
    boxes = [(scene, box) for scene in firsts.values() if (box := scene.bounds())]
    overlaps = [
        f"{one.name} and {other.name}"
        for (one, a), (other, b) in combinations(boxes, 2)
        if a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]
        if one.place and other.place and one.place.keys == other.place.keys
    ]
    if overlaps:
        notify(
            f"Some scenes overlap on the ground ({examples(overlaps)}), so tiles of one place may fall "
            f"in two splits. To prevent that, give them one group in {TABLE}; its x and y are each "
            f"tile's centre."
        )
    return grounds
