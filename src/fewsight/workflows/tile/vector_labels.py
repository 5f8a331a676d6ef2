"""Labels from polygons and points: their classes, and their places in each scene's pixels."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, examples, notify
from fewsight.core.threads import ignoring_warnings
from fewsight.data.rasters.class_attribute import MOST_CLASSES, class_attribute, class_names
from fewsight.data.rasters.placing import Placement, extent_in_words, placements, raster_in_words
from fewsight.data.rasters.scenes import Scene
from fewsight.data.rasters.vectors import POINT, POLYGON, VectorLayer, single_shapes
from fewsight.workflows.tile.labels import (
    BACKGROUND,
    UNSAID,
    LabelsElsewhere,
    Painter,
    SceneLabels,
    add_to,
    blank_canvas,
)
from fewsight.workflows.tile.pairing import Pairing, name_without_role
from fewsight.workflows.tile.survey import SurveyedGround

_NO_COLUMN = "none"
_BY_FILE = "file"
_UNNAMED_CLASS = "object"
_HINT = f"Name it with --column, or give --column {_NO_COLUMN} if all are one class."
_SEGMENTS_A_SIDE = 200


def vector_labels(
    layers: Sequence[VectorLayer], scenes: Sequence[Scene], column: str | None, outside: str | None
) -> SceneLabels:
    """Place the shapes of all layers on the scenes. ``column`` and ``outside`` are the user's options."""
    pairing = Pairing(scenes)
    classes = _classes(layers, pairing, column)
    known = sorted({name for own in classes for name in own if name})
    has_polygons = not all(layer.are_points.all() for layer in layers)
    is_surveyed = outside is None and has_polygons and len(known) == 1 and known[0].lower() != BACKGROUND
    names = _values(known, has_background=is_surveyed or outside == BACKGROUND)
    value_of: dict[str | None, int] = {name: value for value, name in names.items()}
    values = [np.array([value_of.get(name, UNSAID) for name in own]) for own in classes]
    placed = _placed(layers, values, pairing)

    painters, shares = {}, {}
    for scene in scenes:
        shapes, own = placed.get(scene.name, (np.empty(0, object), np.empty(0, int)))
        polygons = shapes[_are(shapes, POLYGON)]
        survey = None
        if outside == BACKGROUND:
            survey = SurveyedGround(np.ones((1, 1), bool), max(scene.height, scene.width))
        elif is_surveyed and len(polygons):
            survey = SurveyedGround.of(polygons, scene.height, scene.width)
            shares[scene.name] = float(survey.cells.mean())
        if len(shapes) or survey:
            painters[scene.name] = _Shapes(shapes, own, survey).painter()
    if outside is None:
        _notify_of_outside(shares, has_polygons)
    digests = [(layer.name, _digest(layer, own)) for layer, own in zip(layers, classes, strict=True)]
    return SceneLabels(names, painters, digests, has_polygons)


def _digest(layer: VectorLayer, classes: Sequence[str | None]) -> str:
    """Hash what was read, since a GIS changes a GeoPackage's bytes by opening it."""
    import shapely

    content = b"".join(shapely.to_wkb(layer.shapes, byte_order=1))
    return hashlib.sha256(content + json.dumps([layer.crs, classes]).encode()).hexdigest()


def _classes(layers: Sequence[VectorLayer], pairing: Pairing, column: str | None) -> list[list[str | None]]:
    """Return the class of each shape of each layer."""
    is_an_attribute = any(column in layer.attributes for layer in layers)
    keyword = column if column in (_NO_COLUMN, _BY_FILE) and not is_an_attribute else None
    titles = [
        None if keyword else class_attribute(layer.name, layer.attributes, column, _HINT) for layer in layers
    ]
    cells: list[str | None] = []
    if any(titles):
        read = examples(sorted({repr(title) for title in titles if title}))
        notify(
            f"The classes are read from the attribute {read}.{'' if column else ' --column names another.'}",
            kind="the attribute of the classes",
        )
        for layer, title in zip(layers, titles, strict=True):
            cells += [layer.attributes[title][row] if title else None for row in layer.features]
    elif keyword == _BY_FILE:
        cells = [layer.title for layer in layers for _ in layer.shapes]
    else:
        name = _name_of_one_class(layers, pairing)
        cells = [name for layer in layers for _ in layer.shapes]
        if keyword is None:
            by_file = f", and --column {_BY_FILE} takes each file or layer as a class" * (len(layers) > 1)
            notify(
                f"No attribute holds a class, so all shapes are of one, '{name}'. --column names an "
                f"attribute{by_file}.",
                kind="shapes taken as one class",
            )
    names = class_names(cells)
    if not any(names):
        raise FewsightError(f"No shape in {examples([layer.name for layer in layers])} has a class. {_HINT}")
    if missing := names.count(None):
        notify(
            f"{counted(missing, 'shape')} without a class give no labels, and are not background either.",
            kind="shapes without a class",
            count=missing,
        )
    remaining = iter(names)
    return [list(islice(remaining, len(layer.shapes))) for layer in layers]


def _name_of_one_class(layers: Sequence[VectorLayer], pairing: Pairing) -> str:
    """Return ``building`` for OpenStreetMap's ``building=yes``, and ``roofs`` for ``roofs_labels.shp``."""
    flags = [{title for title, cells in each.attributes.items() if set(cells) == {"yes"}} for each in layers]
    if len(shared := set.intersection(*flags)) == 1:
        return shared.pop()
    first, *others = (
        () if pairing.namesakes(each.path) else name_without_role(each.title) for each in layers
    )
    words = [word for word in first if not word.isdecimal() and all(word in other for other in others)]
    return " ".join(words) or _UNNAMED_CLASS


def _values(classes: Sequence[str], has_background: bool) -> dict[int, str]:
    """Number the classes. 0 is kept for the background, as other tools expect."""
    own = next((name for name in classes if name.lower() == BACKGROUND), None)
    names = dict(enumerate((name for name in classes if name != own), start=1))
    if len(names) >= MOST_CLASSES:
        raise FewsightError(f"There are {len(classes):,} classes, which a mask cannot hold. {_HINT}")
    return {0: own or BACKGROUND, **names} if own or has_background else names


def _placed(
    layers: Sequence[VectorLayer], values: Sequence[np.ndarray], pairing: Pairing
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return the shapes on each scene, in its pixels, with their values."""
    import shapely

    parts: dict[str, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)
    assumed: dict[str, dict[str, None]] = defaultdict(dict)
    strays = {}
    for layer, own in zip(layers, values, strict=True):
        tree, extent = shapely.STRtree(layer.shapes), shapely.total_bounds(layer.shapes)
        is_used = np.zeros(len(own), bool)
        for scene in pairing.scenes_for(layer.path, has_place=True):
            for way in placements(layer.crs, extent, scene.place):
                shapes, rows = _in_pixels(tree, way, scene)
                if len(shapes):
                    parts[scene.name].append((shapes, own[rows]))
                    is_used[rows] = True
                    assumed[way.assumption][layer.name] = None
                    break
        if not is_used.all():
            strays[layer.name] = int((~is_used).sum())
    if not parts:
        raise _elsewhere(layers[0], pairing)
    for assumption in filter(None, assumed):
        notify(
            f"The labels or their scenes state no coordinate system, so x and y are taken to be {assumption}",
            kind="coordinate system assumed",
            examples=assumed[assumption],
        )
    if strays:
        notify(
            "Some shapes lie on no scene",
            kind="shapes on no scene",
            count=sum(strays.values()),
            examples=[f"{count:,} of {name}" for name, count in strays.items()],
        )
    return {
        name: (np.concatenate([part[0] for part in own]), np.concatenate([part[1] for part in own]))
        for name, own in parts.items()
    }


def _in_pixels(tree: Any, way: Placement, scene: Scene) -> tuple[np.ndarray, np.ndarray]:
    """Return the shapes that lie on a scene, in its pixels, and their rows in the tree."""
    import shapely

    around = way.surroundings(scene.height, scene.width)
    box = shapely.box(*np.nan_to_num(around))
    rows = np.sort(tree.query(box))
    shapes = tree.geometries[rows]
    # Far from the scene, its projection may be undefined.
    leaves = ~shapely.covered_by(shapes, box)
    shapes[leaves] = shapely.intersection(shapes[leaves], box)
    is_point = _are(tree.geometries[rows], POINT)
    shapes, kept = single_shapes(shapes)
    # Clipping leaves a point of a polygon that only touches the box.
    is_kept = _are(shapes, POINT) == is_point[kept]
    shapes, rows = shapes[is_kept], rows[kept][is_kept]
    if not len(shapes):
        return shapes, rows
    if way.crs:
        # An edge that is straight in one system is curved in another.
        shapes = shapely.segmentize(shapes, (around[2:] - around[:2]).min() / _SEGMENTS_A_SIDE)
    shapes = shapely.transform(shapes, way.pixels)
    left, top, right, bottom = shapely.bounds(shapes).T
    is_on = (right >= 0) & (bottom >= 0) & (left < scene.width) & (top < scene.height)
    return shapes[is_on], rows[is_on]


def _elsewhere(layer: VectorLayer, pairing: Pairing) -> LabelsElsewhere:
    import shapely

    scenes = pairing.scenes_for(layer.path, has_place=True)
    if not scenes:
        return LabelsElsewhere(
            f"It cannot be told which scene {layer.name} is for, as they have no georeferencing. Name each "
            "file of labels after its scene."
        )
    scene = scenes[0]
    return LabelsElsewhere(
        f"No label lies on a scene. {layer.name} spans "
        f"{extent_in_words(shapely.total_bounds(layer.shapes), layer.crs)}, and {scene.name} spans "
        f"{raster_in_words(scene.place, scene.height, scene.width, layer.crs)}. Check that they belong "
        "together, that each states its coordinate system, and that x and y are not swapped."
    )


def _are(shapes: np.ndarray, kind: int) -> np.ndarray:
    import shapely

    return shapely.get_type_id(shapes) == kind


def _notify_of_outside(surveyed_shares: dict[str, float], has_polygons: bool) -> None:
    parts = [f"{share:.0%} of {name}" for name, share in surveyed_shares.items() if share < 1]
    if parts:
        notify(
            f"The ground among the polygons is '{BACKGROUND}'. Further out it is unlabelled, as nobody may "
            f"have looked there; if somebody did, give --outside {BACKGROUND}. Labelled",
            kind="background among the polygons",
            examples=parts,
        )
    elif surveyed_shares:
        notify(
            f"The polygons are spread all over their scenes, so all outside them is '{BACKGROUND}'. If some "
            "are missing, give --outside unlabelled.",
            kind="background outside the polygons",
        )
    else:
        what = "Ground outside the polygons is" if has_polygons else "Tiles without a point are"
        notify(
            f"{what} unlabelled. If all of that is '{BACKGROUND}', give --outside {BACKGROUND}.",
            kind="unlabelled outside the shapes",
        )


@dataclass(frozen=True)
class _Shapes:
    """Polygons and points in a scene's pixels."""

    shapes: np.ndarray
    values: np.ndarray
    survey: SurveyedGround | None

    @cached_property
    def _tree(self) -> Any:
        import shapely

        return shapely.STRtree(np.where(_are(self.shapes, POLYGON), self.shapes, np.array(None)))

    @cached_property
    def _points(self) -> np.ndarray:
        import shapely

        are_points = _are(self.shapes, POINT) & (self.values >= 0)
        pixels = np.floor(shapely.get_coordinates(self.shapes[are_points])[:, ::-1]).astype(int)
        return np.column_stack([pixels, self.values[are_points]])

    def painter(self) -> Painter:
        return Painter(lambda: nullcontext(self._paint), self._points)

    def _paint(self, top: int, left: int, height: int, width: int) -> np.ndarray:
        import shapely
        from rasterio import Affine
        from rasterio.errors import NotGeoreferencedWarning
        from rasterio.features import rasterize

        canvas = blank_canvas(height, width)
        is_drawn_on = np.zeros(canvas.shape, bool)
        near = self._tree.query(shapely.box(left, top, left + width, top + height))
        for value in np.unique(self.values[near]).tolist():
            polygons = self.shapes[near[self.values[near] == value]]
            grid = Affine(1, 0, left, 0, 1, top)
            # rasterio takes the grid of a scene's first window for a lack of georeferencing.
            with ignoring_warnings(NotGeoreferencedWarning):
                inside = rasterize(polygons, canvas.shape, transform=grid, dtype="uint8").view(bool)
            is_drawn_on |= inside
            if value >= 0:
                add_to(canvas, inside, value)
        rows, columns, values = (self._points - (top, left, 0)).T
        is_here = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        for value in np.unique(values[is_here]).tolist():
            own = is_here & (values == value)
            add_to(canvas, (rows[own], columns[own]), value)
        if self.survey:
            canvas[(canvas == UNSAID) & ~is_drawn_on & self.survey.window(top, left, height, width)] = 0
        return canvas
