"""Scenes that share ground, and the blocks of that ground which become groups."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from fewsight.data.rasters.georeference import Georeference, bounds, in_pixels_of, pixel_side
from fewsight.data.rasters.scenes import Scene
from fewsight.workflows.tile.grid import LARGEST_SIDE, default_side, even_borders, fixed_borders, tile_starts

SITES_ENOUGH = 10
"""With this many sites, each can be one group."""
_SLACK = 0.49
"""A tile's edge is drawn in by this much of a pixel, as borders fall on whole pixels of each scene."""
_SQUARE = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])


@dataclass(frozen=True)
class Site:
    """Scenes that overlap, even through a chain. Points are (column, row) in the coarsest scene's pixels."""

    scenes: Sequence[Scene]
    size: int
    borders: tuple[Sequence[int], Sequence[int]] = ((), ())
    """The columns, and the rows, at which one block ends and the next begins."""

    @cached_property
    def reference(self) -> Scene:
        """The scene with the coarsest pixels."""
        if len(self.scenes) == 1:
            return self.scenes[0]
        # Rounding lets the first of nearly equal scenes win, whatever its coordinate system.
        return max(self.scenes, key=lambda scene: float(f"{pixel_side(_place(scene)):.2g}"))

    def _points(self, scene: Scene, points: np.ndarray) -> np.ndarray:
        if scene is self.reference:
            return points.astype(float)
        return in_pixels_of(_place(self.reference), _place(scene), points)

    @cached_property
    def _outlines(self) -> dict[str, np.ndarray]:
        """Each scene's corners [4, 2], clockwise from its first pixel."""
        return {
            scene.name: self._points(scene, _SQUARE * (scene.width, scene.height)) for scene in self.scenes
        }

    def _axes(self, scene: Scene) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the origin and pixel size of a scene, if its rows and columns run along the borders."""
        outline = self._outlines[scene.name]
        extent = outline[2] - outline[0]
        step = extent / (scene.width, scene.height)
        is_aligned = (np.abs(outline - (outline[0] + _SQUARE * extent)) < np.abs(step) * _SLACK).all()
        return (outline[0], step) if is_aligned else None

    def tile_count(self, usable: Mapping[str, float]) -> float:
        """Estimate how many tiles the site holds, given the share of each scene that is worth cutting."""
        areas = [abs(np.linalg.det(corners[[1, 3]] - corners[0])) for corners in self._outlines.values()]
        box = np.ptp(np.concatenate(list(self._outlines.values())), axis=0).prod()
        share = np.average([usable.get(name, 1.0) for name in self._outlines], weights=areas)
        return float(min(sum(areas), box) * share / self.size**2)

    def divided(self, stride: int, block: int | None, side: float) -> "Site":
        """Divide the site into blocks of ``block`` tiles a side, or else of about ``side`` tile sizes."""
        corners = np.concatenate(list(self._outlines.values()))
        borders = []
        for axis in range(2):
            # Whole tiles before the reference scene, so that its own tiles stay on their grid.
            first = math.floor(round(corners[:, axis].min()) / self.size) * self.size
            length = round(corners[:, axis].max()) - first
            if block is None:
                offsets = even_borders(length, self.size, stride, side)
            else:
                offsets = fixed_borders(length, self.size, stride, block)
            borders.append(self._without_slivers([first + offset for offset in offsets], axis))
        return replace(self, borders=(borders[0], borders[1]))

    def _without_slivers(self, borders: list[int], axis: int) -> list[int]:
        """Move or drop the borders that would cut less than a tile off a scene, unless few would be left."""
        choices = np.array(borders, int)[:, None] + [0, self.size, -self.size]
        is_clear = np.ones(choices.shape, bool)
        for scene in self.scenes:
            own = self._in_scene(scene, choices, axis)
            if own is not None:
                inset = np.minimum(own, (scene.width, scene.height)[axis] - own)
                is_clear &= (inset <= 0) | (inset >= self.size)
        kept: list[int] = []
        for places, are_clear in zip(choices, is_clear, strict=True):
            free = [
                place for place in places[are_clear].tolist() if not kept or place >= kept[-1] + self.size
            ]
            kept += free[:1]
        return kept if 2 * len(kept) >= len(borders) else borders

    def _in_scene(self, scene: Scene, borders: ArrayLike, axis: int) -> np.ndarray | None:
        """Return borders in a scene's own pixels, or ``None`` if the scene is askew."""
        axes = self._axes(scene)
        if axes is None:
            return None
        origin, step = axes
        return ((np.array(borders) - origin[axis]) / step[axis]).round().astype(int)

    def starts(self, scene: Scene, stride: int, covers_edges: bool) -> tuple[list[int], list[int]]:
        """Return the tops and lefts of a scene's tiles. They keep within blocks, unless it is askew."""

        def along(axis: int, length: int) -> list[int]:
            own = self._in_scene(scene, self.borders[axis], axis)
            return tile_starts(length, self.size, stride, () if own is None else own.tolist(), covers_edges)

        return along(1, scene.height), along(0, scene.width)

    def groups(self, corners: Mapping[str, Sequence[tuple[int, int]]]) -> list[str | None]:
        """Return each tile's group, given each scene's tops and lefts. Two groups share no ground.

        A tile across a border joins the tiles that it overlaps. If those are of two groups, it gets none.
        """
        squares = _SQUARE * (self.size - 2 * _SLACK) + _SLACK
        quads = [
            self._points(scene, np.array(corners[scene.name])[:, None, ::-1] + squares)
            for scene in self.scenes
            if corners.get(scene.name)
        ]
        if not quads:
            return []
        outlines = np.concatenate(quads)
        blocks = self._blocks_at(outlines.mean(axis=1))
        is_placed = (self._blocks_at(outlines) == blocks[:, None]).all(axis=1)
        _place_crossing_tiles(outlines, blocks, is_placed)
        return [
            self._name(block) if placed else None for block, placed in zip(blocks, is_placed, strict=True)
        ]

    def _blocks_at(self, points: np.ndarray) -> np.ndarray:
        across, down = (np.searchsorted(self.borders[axis], points[..., axis]) for axis in range(2))
        return down * (len(self.borders[0]) + 1) + across

    def _name(self, block: int) -> str:
        down, across = divmod(int(block), len(self.borders[0]) + 1)
        return f"{self.scenes[0].name} block {down}-{across}" if any(self.borders) else self.scenes[0].name


def _place_crossing_tiles(outlines: np.ndarray, blocks: np.ndarray, is_placed: np.ndarray) -> None:
    """Update ``blocks`` and ``is_placed`` for those of ``outlines`` [n, 4, 2] that meet one block or none."""
    if is_placed.all():
        return
    from scipy.spatial import KDTree

    centres = outlines.mean(axis=1)
    tree = KDTree(centres)
    radii = np.abs(outlines - centres[:, None]).max(axis=(1, 2))
    largest = radii.max()
    for row in np.flatnonzero(~is_placed):
        near = np.array(tree.query_ball_point(centres[row], radii[row] + largest, p=np.inf))
        near = near[is_placed[near]]
        touched = set(blocks[near[_overlaps(outlines[row], outlines[near])]].tolist())
        if len(touched) <= 1:
            blocks[row] = touched.pop() if touched else blocks[row]
            is_placed[row] = True


def _overlaps(one: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return whether the parallelogram ``one`` [4, 2] meets each of ``others`` [m, 4, 2].

    Two convex shapes are apart exactly if their shadows are, on the normal of some edge.
    """
    pairs = np.stack([np.broadcast_to(one, others.shape), others], axis=1)
    edges = (pairs[:, :, [1, 3]] - pairs[:, :, :1]).reshape(len(others), 4, 2)
    shadows = np.einsum("mscx,mex->msec", pairs, edges[..., ::-1] * (1, -1))
    return (shadows.min(axis=3).max(axis=1) < shadows.max(axis=3).min(axis=1)).all(axis=1)


def find_sites(scenes: Sequence[Scene], size: int) -> list[Site]:
    """Join the scenes whose bounds overlap. One that has no place is a site by itself."""
    placed = [scene for scene in scenes if scene.place and scene.place.has_extent]
    site_of = {scene.name: scene.name for scene in scenes}
    # A place in an unstated system can be compared only with others of its kind.
    for family in ([s for s in placed if _place(s).system], [s for s in placed if not _place(s).system]):
        if len(family) > 1:
            for scene, first in zip(family, _first_overlapping(family), strict=True):
                site_of[scene.name] = family[first].name
    members = defaultdict(list)
    for scene in scenes:
        members[site_of[scene.name]].append(scene)
    return [Site(own, size) for own in members.values()]


def _first_overlapping(scenes: Sequence[Scene]) -> np.ndarray:
    """Return, for each scene, the first that a chain of overlaps joins it to."""
    numbers: dict[object, int] = {}
    systems = np.array([numbers.setdefault(_place(scene).system, len(numbers)) for scene in scenes])
    own = np.array([bounds(_place(scene), scene.height, scene.width) for scene in scenes])
    if len(numbers) > 1:
        degrees = np.array([bounds(_place(s), s.height, s.width, in_degrees=True) for s in scenes])
    firsts = np.arange(len(scenes))
    for row in range(len(scenes)):
        meets = _boxes_meet(own[row], own)
        if len(numbers) > 1:
            turns = [_boxes_meet(degrees[row] + (turn, 0, turn, 0), degrees) for turn in (-360, 0, 360)]
            meets = np.where(systems == systems[row], meets, np.any(turns, axis=0))
        joined = np.append(firsts[meets], firsts[row])
        firsts[np.isin(firsts, joined)] = joined.min()
    return firsts


def _boxes_meet(box: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return which ``boxes`` overlap ``box``. Those that only touch it, to within rounding, do not."""
    shared = np.minimum(box[2:], boxes[:, 2:]) - np.maximum(box[:2], boxes[:, :2])
    smaller = np.minimum(box[2:] - box[:2], boxes[:, 2:] - boxes[:, :2])
    return (shared > 1e-6 * smaller).all(axis=1)


def divide_sites(
    sites: Sequence[Site],
    stride: int,
    block: int | None,
    usable: Mapping[str, float],
    whole: Collection[str] = (),
) -> list[Site]:
    """Divide sites into blocks of ``block`` tiles a side. By default, many small sites stay whole.

    So does any site with a scene whose name is in ``whole``.
    """
    counts = [site.tile_count(usable) for site in sites]
    side = default_side(sum(counts))
    return [
        site
        if (block is None and len(sites) >= SITES_ENOUGH and count <= LARGEST_SIDE**2)
        or any(scene.name in whole for scene in site.scenes)
        else site.divided(stride, block, side)
        for site, count in zip(sites, counts, strict=True)
    ]


def _place(scene: Scene) -> Georeference:
    assert scene.place is not None
    return scene.place
