"""``tile`` cuts large rasters into tiles, with a table whose groups keep neighbours together."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from fewsight.core.csv_text import write_csv
from fewsight.core.errors import FewsightError, unknown_name
from fewsight.core.messages import collect_notices, counted, examples, notify
from fewsight.core.outputs import Ledger
from fewsight.core.records import read_record, write_record
from fewsight.core.results import Result, Skipped
from fewsight.core.run_folder import RunFolder, check_available, claim, format_of
from fewsight.data import splits_0_1
from fewsight.data.decoding.picture import Unreadable
from fewsight.data.findings import Findings, check_named_columns
from fewsight.data.io.assembly import rarest_first
from fewsight.data.io.file_names import as_unicode
from fewsight.data.layouts.own_tables import tables_beside
from fewsight.data.layouts.table import list_table
from fewsight.data.rasters.scenes import SCENES, TABLE, Scene, Tiling
from fewsight.data.rasters.stacking import open_scene
from fewsight.data.saved_labels.files import tables_in
from fewsight.data.structure import GroupColumns, Structure
from fewsight.workflows.tile.cutting import Cut, Cutter, is_as_written, remove_tiles, shows_the_same
from fewsight.workflows.tile.inheritance import SUBJECT, Inherited, is_one_group, notify_of_inheritance
from fewsight.workflows.tile.label_files import LabelOptions, read_labels
from fewsight.workflows.tile.labels import SceneLabels
from fewsight.workflows.tile.painting import MASKS, TileLabels, TilePainter, notify_of_tile_classes
from fewsight.workflows.tile.scenes import find_scenes
from fewsight.workflows.tile.sites import SITES_ENOUGH, Site, divide_sites, find_sites

_EDGES = ("cover", "drop")
_COLUMNS = ("path", "label", "group", "source", "top", "left", "x", "y")
_FEW_GROUPS = 10

Starts = tuple[list[int], list[int]]
"""The tops and the lefts of a scene's tiles."""


class TileResult(Result):
    """Where the tiles are, and how many were kept and dropped."""

    out: Path
    table: Path
    tiles: int
    groups: int
    masks: int = 0
    """How many tiles have a mask."""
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
    masks: str | Path | None = None,
    column: str | None = None,
    outside: str | None = None,
    group: GroupColumns = None,
    channel_pattern: str | None = None,
    encoding: str | None = None,
) -> TileResult:
    """Cut ``rasters`` (files or folders) into tiles of ``size`` pixels. ``out`` can then be used as DATA.

    Tiles inherit the label and the subject that class folders or a table give their scene. Polygons, points
    and mask rasters give each tile a mask, or a label of its own.
    Calling again resumes. A scene that has changed is cut again, unless its tiles may have labels.

    Args:
        overlap: The pixels that neighbouring tiles share.
        edges: ``cover`` moves a last tile inwards to reach the edge; ``drop`` leaves the rest uncovered.
        max_no_data: A tile with a larger share of no-data pixels is dropped.
        keep_blank: Keep tiles of one flat colour, and those of empty glass.
        block: A group is a square of this many tiles a side; 0 is a whole scene. Unset, it follows the data.
        masks: A vector file, a mask raster, a folder of them, or ``none``. Unset, those beside the scenes.
        column: The attribute that holds the class; ``none`` for one class, or ``file`` for one in each file.
        outside: ``background`` or ``unlabelled``, for what no label covers. Unset, it follows the labels.
        group: With ``channel_pattern``, as in :func:`run`, for the scenes.
        encoding: The text encoding of the tables, where the guess is wrong.
    """
    _check_options(size, overlap, edges, max_no_data, block)
    check_available(out, "tile")
    with collect_notices() as notices:
        is_old = format_of(out) == 1
        findings = Findings(Structure.of(group, channel_pattern=channel_pattern), encoding=encoding)
        options = LabelOptions.of(masks, column, outside, out)
        with splits_0_1.applied(is_old):
            found = find_scenes(rasters, size, findings, options.given or (), options.earlier_scenes)
        scenes, inherited = found.scenes, found.inherited
        check_named_columns("--group", findings.group_columns, [findings])
        if not scenes:
            raise _no_tiles(found.skipped, 0, 0)
        labels = read_labels(found, options)
        skipped = found.without_masks({name for name, _ in labels.digests} if labels else ())
        sites = find_sites(scenes, size)
        usable = _usable_shares(scenes) if block is None and len(sites) < SITES_ENOUGH else {}
        sites = divide_sites(
            sites,
            size - overlap,
            block,
            usable,
            {name for name in inherited if is_one_group(inherited[name])},
        )
        notify_of_inheritance(inherited)
        # Release 0.1.0 knew a scene by its size and time, where its tiles are now compared with it.
        stamps = RunFolder.open(out).request.get("rasters", {}) if is_old else {}
        request = {
            "rasters": {scene.name: stamps.get(scene.name, Path(scene.source).name) for scene in scenes},
            "options": {"size": size, "overlap": overlap, "edges": edges, "block": block},
            "drops": {"max_no_data": max_no_data, "keep_blank": keep_blank},
            **options.request(labels),
        }
        with claim(out, "tile", request) as folder:
            cutter = Cutter(folder.path, size, max_no_data, keep_blank, drops_glass=not is_old)
            job = _TilingRun(cutter, size - overlap, edges == "cover", encoding, inherited, labels)
            result = job.run(scenes, sites, skipped)
    return result.model_copy(update={"notices": notices})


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


def _usable_shares(scenes: Sequence[Scene]) -> dict[str, float]:
    """Return the share of each scene that is not empty, since empty blocks make no groups."""
    shares = {}
    for scene in scenes:
        # A damaged scene is reported when it is cut.
        with suppress(Unreadable), open_scene(scene.source, scene.bands) as raster:
            shares[scene.name] = raster.usable_share()
    return shares


@dataclass(frozen=True)
class _TilingRun:
    """One call's work in its output folder, which may hold tiles and labels already."""

    cutter: Cutter
    stride: int
    covers_edges: bool
    encoding: str | None
    inherited: Mapping[str, Inherited]
    labels: SceneLabels | None

    @property
    def folder(self) -> Path:
        return self.cutter.folder

    @property
    def table(self) -> Path:
        return self.folder / TABLE

    def run(self, scenes: list[Scene], sites: Sequence[Site], skipped: list[Skipped]) -> TileResult:
        """Cut what is missing, and write the table unless the user has edited it."""
        is_finished = self.table.exists() and (self.folder / SCENES).exists()
        earlier = read_record(self.folder / SCENES, Tiling).scenes if is_finished else []
        is_users = self.table.exists() and not is_as_written(self.table, Ledger.inside(self.folder))
        self._check_for_replaced_scenes(earlier, scenes, is_users)
        if earlier and not earlier[0].digest:
            return self._as_first_release_cut(earlier, scenes, skipped)
        if not is_users and {each.digest for each in earlier} - {scene.digest for scene in scenes}:
            # Until all tiles are new, the folder must not pass for finished.
            self.table.unlink()

        starts = {
            scene.name: site.starts(scene, self.stride, self.covers_edges)
            for site in sites
            for scene in site.scenes
        }
        cuts = self._cut(scenes, starts, skipped)
        scenes = [scene for scene in scenes if scene.name in cuts]
        groups = {
            path: group
            for site in sites
            for path, group in _groups_by_path(site, cuts, self.inherited).items()
        }
        border_tiles = tuple(path for path, group in groups.items() if group is None)
        tiling = Tiling(size=self.cutter.size, stride=self.stride, scenes=scenes, border_tiles=border_tiles)
        painted = self._paint(scenes, cuts, {path for path, group in groups.items() if group})
        write_record(self.folder / SCENES, tiling)
        # Once the user has saved the table it is theirs, and so are the tiles that it names.
        if not is_users:
            remove_tiles(self.folder, groups)
            remove_tiles(self.folder, {each.mask for each in painted.values()}, MASKS)
            write_csv(self.table, *_table(tiling, cuts, groups, self.inherited, painted))
        group_count = len(set(groups.values()) - {None})
        _notify_of_groups(sites, group_count, border_tiles, any(map(is_one_group, self.inherited.values())))
        tiles = len(groups) - len(border_tiles)
        return self._result(scenes, starts, cuts, tiles, group_count, skipped, painted.values())

    @property
    def _inherits_labels(self) -> bool:
        return any("label" in cells for cells in self.inherited.values())

    def _paint(
        self, scenes: Sequence[Scene], cuts: Mapping[str, list[Cut]], listed: Collection[str]
    ) -> dict[str, TileLabels]:
        """Return the labels of the ``listed`` tiles, by their paths."""
        if self.labels is None:
            return {}
        painted = TilePainter(self.folder, self.cutter.size, self.labels).paint(scenes, cuts, listed)
        if self._inherits_labels:
            # The scenes' classes are not the masks', and one column cannot hold both.
            return {path: each._replace(label="") for path, each in painted.items()}
        notify_of_tile_classes(painted.values())
        return painted

    def _check_for_replaced_scenes(
        self, earlier: Sequence[Scene], scenes: Sequence[Scene], is_users: bool
    ) -> None:
        """Stop rather than put other pixels under labels, which are in the tables of this folder."""
        tables = [*tables_beside(self.table), *(table.name for table in tables_in(self.folder))]
        if is_users:
            tables = [TABLE, *tables]
        if not tables:
            return
        before = {scene.name: scene for scene in earlier}
        for scene in scenes:
            if scene.name in before and not shows_the_same(self.cutter, before[scene.name], scene):
                raise FewsightError(
                    f"{Path(scene.source).name} no longer gives the tiles in {self.folder}, and any labels "
                    f"in {examples(tables)} were given to those tiles, so nothing is replaced. Give --out a "
                    "new folder. If the labels hold for the new tiles too, copy them to its table."
                )

    def _as_first_release_cut(
        self, earlier: Sequence[Scene], scenes: Sequence[Scene], skipped: list[Skipped]
    ) -> TileResult:
        """Keep the tiles and groups of a finished folder of release 0.1.0, and cut only lost tiles again."""
        notify(
            f"The tiles in {self.folder} are kept as fewsight 0.1.0 cut them, without their scenes' scale, "
            "offset, band names or masks, and with its groups. To cut them afresh, give --out a new folder.",
            kind="tiles of an earlier release",
        )
        sources = {scene.name: scene.source for scene in scenes}
        earlier = [scene.model_copy(update={"source": sources[scene.name]}) for scene in earlier]
        starts = {}
        for scene in earlier:
            recorded = self.cutter.recorded(scene)
            starts[scene.name] = sorted({cut.top for cut in recorded}), sorted({cut.left for cut in recorded})
        cuts = self._cut(earlier, starts, skipped)
        listed = list_table(self.table, self.encoding)
        return self._result(earlier, starts, cuts, len(listed.paths), len(set(listed.groups or ())), skipped)

    def _cut(
        self, scenes: Sequence[Scene], starts: Mapping[str, Starts], skipped: list[Skipped]
    ) -> dict[str, list[Cut]]:
        """Return the cuts of each scene that can be read to its end, and add the others to ``skipped``."""
        cuts = {}
        for scene in scenes:
            try:
                with open_scene(scene.source, scene.bands) as raster:
                    cuts[scene.name] = self.cutter.cut(raster, scene, *starts[scene.name])
            except Unreadable as reason:
                skipped.append(Skipped(path=scene.source, reason=str(reason)))
        outcomes = _outcomes(cuts)
        if not outcomes["kept"]:
            raise _no_tiles(skipped, outcomes["blank"], outcomes["no data"])
        if skipped:
            notify(
                f"{counted(len(skipped), 'raster')} left out",
                kind="rasters left out",
                examples=_reasons(skipped),
            )
        return cuts

    def _result(
        self,
        scenes: Sequence[Scene],
        starts: Mapping[str, Starts],
        cuts: Mapping[str, list[Cut]],
        tiles: int,
        groups: int,
        skipped: list[Skipped],
        painted: Collection[TileLabels] = (),
    ) -> TileResult:
        size = self.cutter.size
        outcomes = _outcomes(cuts)
        pixels = sum(scene.height * scene.width for scene in scenes)
        covered = [[_covered(along, size) for along in starts[scene.name]] for scene in scenes]
        uncovered = pixels - sum(rows * columns for rows, columns in covered)
        if uncovered:
            notify(
                f"{uncovered:,} pixels at the edges ({uncovered / pixels:.1%}) are in no tile. --edges cover "
                "reaches them.",
                kind="pixels in no tile",
                count=uncovered,
            )
        masks = sum(bool(each.mask) for each in painted)
        with_masks = f" {masks:,} of the tiles {'has' if masks == 1 else 'have'} a mask." if masks else ""
        is_labelled = self._inherits_labels or any(each.mask or each.label for each in painted)
        to_label = "" if is_labelled else f", and write any labels in its {TABLE}"
        return TileResult(
            out=self.folder,
            table=self.table,
            tiles=tiles,
            groups=groups,
            masks=masks,
            blank=outcomes["blank"],
            no_data=outcomes["no data"],
            uncovered_pixels=uncovered,
            skipped=skipped,
            summary=f"Cut {counted(len(scenes), 'raster')} into {counted(tiles, 'tile')} of {size} px, in "
            f"{counted(groups, 'group')}. Dropped: {outcomes['blank']:,} blank and {outcomes['no data']:,} "
            f"with too little data.{with_masks} Use {self.folder} as DATA{to_label}.",
        )


def _outcomes(cuts: Mapping[str, list[Cut]]) -> Counter[str]:
    return Counter(cut.outcome for own in cuts.values() for cut in own)


def _covered(starts: Sequence[int], size: int) -> int:
    """Return how many pixels along one axis lie in a tile."""
    return sum(min(size, later - start) for start, later in pairwise(starts)) + (size if starts else 0)


def _reasons(skipped: Sequence[Skipped]) -> list[str]:
    return [f"{Path(skip.path).name} ({skip.reason})" for skip in rarest_first(skipped)]


def _no_tiles(skipped: Sequence[Skipped], blank: int, no_data: int) -> FewsightError:
    causes = [f"Left out: {examples(_reasons(skipped), separator='; ')}."] if skipped else []
    if blank or no_data:
        causes.append(
            f"{blank:,} were blank and {no_data:,} had too little data; use --keep-blank, a higher "
            "--max-no-data or a smaller --size, with a new --out."
        )
    return FewsightError(f"No tile was made. {' '.join(causes) or 'Name raster files, or a folder of them.'}")


def _groups_by_path(
    site: Site, cuts: Mapping[str, list[Cut]], inherited: Mapping[str, Inherited]
) -> dict[str, str | None]:
    kept = {scene.name: [cut for cut in cuts.get(scene.name, ()) if cut.path] for scene in site.scenes}
    groups = site.groups({name: [(cut.top, cut.left) for cut in own] for name, own in kept.items()})
    if subjects := [inherited[name][SUBJECT] for name in kept if SUBJECT in inherited[name]]:
        groups = [subjects[0]] * len(groups)
    return dict(zip((cut.path for own in kept.values() for cut in own), groups, strict=True))


def _table(
    tiling: Tiling,
    cuts: Mapping[str, list[Cut]],
    groups: Mapping[str, str | None],
    inherited: Mapping[str, Inherited],
    painted: Mapping[str, TileLabels],
) -> tuple[list[str], list[tuple[object, ...]]]:
    """Return the header and the rows of the table of tiles."""
    further = list(
        dict.fromkeys(title for cells in inherited.values() for title in cells if title != "label")
    )
    has_masks = any(each.mask for each in painted.values())
    rows: list[tuple[object, ...]] = []
    for scene in tiling.scenes:
        source = scene.name if scene.bands else as_unicode(Path(scene.source).name)
        label, *cells = (inherited[scene.name].get(title, "") for title in ("label", *further))
        for cut in cuts[scene.name]:
            if group := groups.get(cut.path):
                middle = cut.top + tiling.size / 2, cut.left + tiling.size / 2
                centre = scene.place.position(*middle) if scene.place and scene.place.transform else ("", "")
                own = painted.get(cut.path, TileLabels(cut.path))
                row = (cut.path, label or own.label, group, source, cut.top, cut.left, *centre, *cells)
                rows.append((*row, own.mask) if has_masks else row)
    return [*_COLUMNS, *further, *["mask"] * has_masks], rows


def _notify_of_groups(
    sites: Sequence[Site], groups: int, border_tiles: Sequence[str], are_whole: bool
) -> None:
    if shared := [site for site in sites if len(site.scenes) > 1]:
        notify(
            "Scenes that overlap on the ground share their groups, so that no place is in two",
            kind="overlapping scenes share groups",
            examples=[examples([scene.name for scene in site.scenes], 2, " and ") for site in shared],
        )
    if border_tiles:
        notify(
            f"Left out of {TABLE}, because they share ground with tiles of two groups: "
            f"{counted(len(border_tiles), 'tile')}. `predict --map` still puts them on the maps. A larger "
            "--block leaves out fewer.",
            kind="tiles across two groups",
            count=len(border_tiles),
        )
    if groups < _FEW_GROUPS:
        fix = (
            "More slides or scenes give more"
            if are_whole
            else "More scenes, or a smaller --size or --block, give more"
        )
        notify(
            f"The tiles are in only {counted(groups, 'group')}, which is enough to predict on, but too few "
            f"for a precise score. {fix}.",
            kind="few groups",
            count=groups,
        )
