"""The area of each class on a map, corrected by reference points, and the points to label for that."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from fewsight.core.csv_text import write_csv
from fewsight.core.errors import FewsightError
from fewsight.core.extras import has_extra, require_extra
from fewsight.core.messages import counted, notify
from fewsight.core.seeds import numpy_generator
from fewsight.data.rasters.class_map import ClassMap, open_class_map
from fewsight.data.rasters.georeference import LONGITUDE_AND_LATITUDE, to_positions
from fewsight.data.rasters.placing import extent_in_words, placements, raster_in_words
from fewsight.data.rasters.reference_points import OTHER, ReferencePoints
from fewsight.predictor.result import ClassArea
from fewsight.reporting.tables import TextTable, number, percent
from fewsight.stats.areas import FEWEST_POINTS, AreaEstimates, estimate_areas, undersampled_strata

__all__ = ["ClassArea", "ReferencePoints", "area_table", "class_areas", "write_points_to_label"]

_SQUARE_METRES_IN_A_HECTARE = 10_000
_POINTS_FOR_EACH_CLASS = 50
_POINTS_BY_AREA = 300
"""A class gets its share of these, if that is more."""
_INSET = 0.02
"""A point keeps this much of a pixel from its edges, so that rounding leaves it in its stratum."""


def class_areas(
    map_file: Path,
    legend: Mapping[int, str],
    reference: ReferencePoints | None,
) -> list[ClassArea]:
    """Measure each class of a map. Pixels whose value is not in the ``legend`` are no area.

    A name in brackets, such as ``(unfamiliar)``, is no class of the ground. It is a stratum like any other,
    but its area goes to the classes that its points have.
    """
    names = list(legend.values())
    with open_class_map(map_file, list(legend)) as class_map:
        truth, rows, columns = _usable_points(class_map, map_file.name, names, reference)
        pixels, mapped, strata = np.zeros(len(names), int), np.zeros(len(names)), np.zeros_like(truth)
        for top in class_map.tops:
            classes = class_map.classes(top)
            own_pixels, own_areas = class_map.totals(top, classes)
            pixels += own_pixels
            mapped += own_areas
            is_here = (rows >= top) & (rows < top + len(classes))
            strata[is_here] = classes[rows[is_here] - top, columns[is_here]]
        is_ground = class_map.pixel_areas is not None
    if on_nothing := int((strata == len(names)).sum()):
        _notify_of_left_out(on_nothing, f"where {map_file.name} has no data")
    truth, strata = truth[strata < len(names)], strata[strata < len(names)]
    if (truth == len(names)).any():
        names, pixels, mapped = [*names, OTHER], np.append(pixels, 0), np.append(mapped, 0)
    mapped /= _SQUARE_METRES_IN_A_HECTARE if is_ground else 1
    counts = np.zeros((len(names), len(names)), int)
    np.add.at(counts, (strata, truth), 1)
    estimates = _estimates(map_file.name, names, mapped, counts, reference)
    areas = []
    for index, name in enumerate(names):
        is_class = not (name.startswith("(") and name.endswith(")"))
        area, low, high = estimates.areas[index] if estimates and is_class else (None, None, None)
        if is_class or pixels[index]:
            areas.append(
                ClassArea(
                    map=map_file.name,
                    label=name,
                    pixels=int(pixels[index]),
                    mapped=float(mapped[index]),
                    area=area,
                    low=low,
                    high=high,
                    unit="ha" if is_ground else "pixels",
                    n=len(truth) if estimates else 0,
                )
            )
    return areas


def _usable_points(
    class_map: ClassMap,
    name: str,
    classes: Sequence[str],
    reference: ReferencePoints | None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the true class, the row and the column of each point that can judge the map."""
    if reference is None:
        return np.empty(0, int), np.empty(0, int), np.empty(0, int)
    kept, rows, columns = _points_on(class_map, name, reference)
    return reference.classes_among(classes)[kept], rows, columns


def _points_on(
    class_map: ClassMap, name: str, reference: ReferencePoints
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the indices of the points that lie on the map, with their rows and columns."""
    positions = reference.positions
    extent = np.concatenate([positions.min(axis=0), positions.max(axis=0)])
    for way in placements(reference.crs, extent, class_map.place):
        if way.crs:
            require_extra("geo", f"Placing the points of {reference.name} on the map")
        pixels = np.floor(way.pixels(positions))[:, ::-1]
        kept = np.flatnonzero(((pixels >= 0) & (pixels < class_map.shape)).all(axis=1))
        if not len(kept):
            continue
        if way.assumption:
            notify(
                f"The x and y of {reference.name} are taken to be {way.assumption}.",
                kind="coordinate system assumed",
            )
        if len(kept) < len(positions):
            _notify_of_left_out(len(positions) - len(kept), f"off {name}")
        rows, columns = pixels[kept].astype(int).T
        return kept, rows, columns
    shown_in = reference.crs if has_extra("geo") else None
    notify(
        f"No point of {reference.name} lies on {name}. They span {extent_in_words(extent, reference.crs)}, "
        f"and it spans {raster_in_words(class_map.place, *class_map.shape, shown_in)}.",
        kind="reference points off the map",
        count=len(positions),
    )
    return np.empty(0, int), np.empty(0, int), np.empty(0, int)


def _notify_of_left_out(count: int, where: str) -> None:
    notify(
        f"Left out, for lying {where}: {counted(count, 'reference point')}.",
        kind="reference points left out",
        count=count,
    )


def _estimates(
    name: str,
    classes: Sequence[str],
    mapped: np.ndarray,
    counts: np.ndarray,
    reference: ReferencePoints | None,
) -> AreaEstimates | None:
    """Return the corrected areas, and say what they rest on or why there are none."""
    if reference is None:
        notify(
            "The areas are counts of pixels, which the map's errors bias, most of all for rare classes. To "
            "correct them, label the sample of --points-to-label and give it as --reference.",
            kind="areas not corrected",
        )
        return None
    estimates = estimate_areas(mapped, counts)
    if estimates is None:
        lacking = undersampled_strata(mapped, counts)
        notify(
            f"The areas of {name} are not corrected, and so are biased by its errors. Each class on it needs "
            f"at least {FEWEST_POINTS} reference points, which --points-to-label draws. Too few lie on",
            kind="too few reference points",
            examples=[f"'{classes[index]}' ({counts[index].sum()})" for index in lacking],
        )
        return None
    notify(
        f"The points of {reference.name} are taken to be a random sample, simple or stratified by the map's "
        "classes. If they were picked, the corrected areas and their intervals do not hold.",
        kind="reference points taken as a random sample",
    )
    value, low, high = map(percent, estimates.accuracy)
    notify(
        f"By {counted(int(counts.sum()), 'reference point')}, {name} is right on {value} of its area "
        f"({low} to {high}).",
        kind="the map's accuracy",
    )
    return estimates


def area_table(areas: Sequence[ClassArea]) -> TextTable:
    """Return the areas as text, with the map's name if there are several."""
    has_maps = len({each.map for each in areas}) > 1
    is_corrected = any(each.area is not None for each in areas)
    rows = []
    for each in areas:
        row = [*[each.map] * has_maps, each.label, f"{_amount(each.mapped, each)} {each.unit}"]
        if each.area is not None and each.low is not None and each.high is not None:
            limits = f"{_amount(each.low, each)} to {_amount(each.high, each)}"
            row += [f"{_amount(each.area, each)} {each.unit}", limits]
        elif is_corrected:
            row += ["", ""]
        rows.append(row)
    corrected = ["corrected area", "95% interval"] * is_corrected
    return TextTable([*["map"] * has_maps, "class", "mapped area", *corrected], rows)


def _amount(value: float, row: ClassArea) -> str:
    return f"{value:,.0f}" if row.unit == "pixels" or not value else number(value)


def write_points_to_label(map_file: Path, legend: Mapping[int, str], out: Path, seed: int = 0) -> None:
    """Write a random sample of the map's ground, stratified by its classes, as a table to fill in.

    The rows are shuffled and do not show the map's class, so that it cannot sway whoever labels them.
    """
    generator = numpy_generator(seed, "points to label")
    with open_class_map(map_file, list(legend)) as class_map:
        points = generator.permutation(_sample(class_map, map_file.name, generator))
        place = class_map.place
    if place and place.system and has_extra("geo"):
        titles, decimals = ("lon", "lat"), 9
        points = to_positions(place, points, LONGITUDE_AND_LATITUDE)
    else:
        titles, decimals = ("x", "y"), 9 if place and place.is_geographic else 4
        points = to_positions(place, points) if place else points
    rows = [(row, x, y, "") for row, (x, y) in enumerate(points.round(decimals).tolist(), start=1)]
    write_csv(out, ("point", *titles, "label"), rows)


def _sample(class_map: ClassMap, name: str, generator: np.random.Generator) -> np.ndarray:
    """Return [n, 2] columns and rows. Within a class, all ground is equally likely, and so not all pixels."""
    by_block = np.array([class_map.totals(top, class_map.classes(top))[1] for top in class_map.tops])
    mapped = by_block.sum(axis=0)
    if not mapped.any():
        raise FewsightError(f"{name} has no classes to draw points from. Predict on tiles that have data.")
    wanted = np.zeros(by_block.shape, int)
    for index in np.flatnonzero(mapped):
        size = max(_POINTS_FOR_EACH_CLASS, round(_POINTS_BY_AREA * mapped[index] / mapped.sum()))
        wanted[:, index] = generator.multinomial(size, by_block[:, index] / mapped[index])
    corners = []
    for top, sizes in zip(class_map.tops, wanted, strict=True):
        if not sizes.any():
            continue
        classes = class_map.classes(top)
        areas = class_map.areas(top, len(classes)).ravel()
        for index in np.flatnonzero(sizes):
            own = np.flatnonzero(classes == index)
            drawn = generator.choice(own, sizes[index], p=areas[own] / areas[own].sum())
            rows, columns = np.divmod(drawn, class_map.shape[1])
            corners.append(np.column_stack([columns, top + rows]))
    # A pixel of the map may be a whole tile, whose middle does not stand for all of it.
    return np.concatenate(corners) + generator.uniform(_INSET, 1 - _INSET, (wanted.sum(), 2))
