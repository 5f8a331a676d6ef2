"""Points whose true class is known, from a vector file or a table."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, examples, notify, repeat_notice
from fewsight.core.text import check_encoding
from fewsight.data.rasters.class_attribute import class_attribute, class_names
from fewsight.data.rasters.georeference import LONGITUDE_AND_LATITUDE
from fewsight.data.rasters.vectors import read_layers
from fewsight.data.tables.columns import LABEL_TITLES, column_key, find_header
from fewsight.data.tables.number_table import NumberTable
from fewsight.data.tables.numeric_cells import grade_key
from fewsight.data.tables.sheets import is_table_name, read_sheets

OTHER = "other"
"""The label of a point whose true class the map does not have."""
_DEGREES = (("lon", "long", "lng", "longitude"), ("lat", "latitude"))
_MAP_UNITS = (("x", "easting", "xcoord", "pointx"), ("y", "northing", "ycoord", "pointy"))
_HINT = "Keep only one of them, under the title 'label'."


class _Rows(NamedTuple):
    """The points of a file, with or without labels."""

    positions: np.ndarray
    crs: str | None
    labels: list[str | None]


@dataclass(frozen=True, eq=False)
class ReferencePoints:
    """A sample of points, each with the class that is truly there."""

    name: str
    positions: np.ndarray
    """[n, 2], x and y."""
    crs: str | None
    """If it is not stated, the points are in the map's own system."""
    labels: Sequence[str]

    @classmethod
    def read(
        cls, path: str | Path, column: str | None = None, encoding: str | None = None
    ) -> "ReferencePoints":
        """Read and check a vector file, or a table with lon and lat or x and y, and labels in ``column``."""
        file = Path(path).expanduser()
        if not file.exists():
            raise FewsightError(f"'{path}' does not exist. Give --reference a file of labelled points.")
        rows = _of_table(file, column, encoding) if is_table_name(file) else _of_vectors(file, column)
        labels = class_names(rows.labels)
        if not any(labels):
            raise FewsightError(f"No point in {file.name} has a class. Fill in its column 'label'.")
        if empty := labels.count(None):
            notify(
                f"Left out of {file.name}, for having no label: {counted(empty, 'point')}. The areas are "
                "biased if those were the hard ones.",
                kind="reference points without a label",
                count=empty,
            )
        kept = [row for row, label in enumerate(labels) if label]
        firsts: dict[tuple[float, ...], int] = {}
        for row in kept:
            first = firsts.setdefault(tuple(rows.positions[row].tolist()), row)
            if labels[first] != labels[row]:
                raise FewsightError(
                    f"In {file.name}, the point at {rows.positions[row].tolist()} is both '{labels[first]}' "
                    f"and '{labels[row]}'. Keep one, or if the coordinates were rounded, restore them."
                )
        if repeated := len(kept) - len(firsts):
            notify(
                f"In {file.name}, a repeated point counts once. Left out: {counted(repeated, 'row')}.",
                kind="reference points repeated",
                count=repeated,
            )
        kept = list(firsts.values())
        return cls(file.name, rows.positions[kept], rows.crs, [str(labels[row]) for row in kept])

    def check_classes(self, names: Collection[str]) -> None:
        """Refuse a label that is none of the map's classes, and is not ``other``."""
        self.classes_among(list(names))

    def classes_among(self, names: Sequence[str]) -> np.ndarray:
        """Return the index of each point's class in ``names``. For ``other`` it is the one after the last."""
        by_key = {OTHER: len(names)} | {grade_key(name): index for index, name in enumerate(names)}
        exact = {name: index for index, name in enumerate(names)}
        indices = {label: exact.get(label, by_key.get(grade_key(label))) for label in set(self.labels)}
        if unknown := sorted(label for label, index in indices.items() if index is None):
            nearest = get_close_matches(unknown[0], names, n=1)
            hint = f"Did you mean '{nearest[0]}'?" if nearest else f"Its classes are {examples(names, 12)}."
            raise FewsightError(
                f"{self.name} has {examples(unknown, show=repr)}, which the map does not. {hint} Write "
                f"'{OTHER}' for ground that is of none of its classes."
            )
        return np.array([indices[label] for label in self.labels])


def _of_vectors(file: Path, column: str | None) -> _Rows:
    layers = read_layers(file)
    if not layers:
        raise FewsightError(f"{file.name} holds no points. Give --reference a file of labelled points.")
    if not all(layer.are_points.all() for layer in layers):
        raise FewsightError(
            f"{file.name} holds polygons, which are no random sample of the map, and so cannot correct its "
            "areas. Draw a sample with `predict --points-to-label FILE`, and label that."
        )
    if len({layer.crs for layer in layers}) > 1:
        raise FewsightError(f"The layers of {file.name} are in several coordinate systems. Merge them.")
    import shapely

    labels: list[str | None] = []
    for layer in layers:
        title = class_attribute(layer.name, layer.attributes, column, _HINT)
        labels += [layer.attributes[title][row] if title else None for row in layer.features]
    positions = np.concatenate([shapely.get_coordinates(layer.shapes) for layer in layers])
    return _Rows(positions, layers[0].crs, labels)


def _of_table(file: Path, column: str | None, encoding: str | None) -> _Rows:
    table = _table(file, encoding)
    # Degrees say what they are, and x and y do not.
    in_degrees = _axes(table.titles, _DEGREES)
    axes = in_degrees or _axes(table.titles, _MAP_UNITS)
    assert axes is not None
    others = [title for title in table.titles if title and title not in axes]
    attributes = {title: [cell or None for cell in table.texts(title)] for title in others}
    # An empty column of labels is one that is still to be filled in, and no reason to take another.
    title = "label" if column is None and "label" in attributes else None
    title = title or class_attribute(file.name, attributes, column, _HINT)
    labels: list[str | None] = attributes[title] if title else [None for _ in table.rows]
    labelled = [row for row, label in zip(table.rows, labels, strict=True) if label]
    positions = np.full((len(labels), 2), np.nan)
    for axis, limit in enumerate((360, 90) if in_degrees else (np.inf, np.inf)):
        numbers = NumberTable(table.name, table.titles, labelled).numbers(axes[axis], is_count=False)
        for row in np.flatnonzero(~(np.abs(numbers) <= limit)):
            raise FewsightError(
                f"In row {labelled[row].number} of {file.name}, {axes[axis]} is "
                f"{'missing' if np.isnan(numbers[row]) else f'{numbers[row]}, which is no such angle'}. "
                "Correct it, or remove the row."
            )
        positions[list(map(bool, labels)), axis] = numbers
    return _Rows(positions, LONGITUDE_AND_LATITUDE if in_degrees else None, labels)


def _table(file: Path, encoding: str | None) -> NumberTable:
    """Return the rows under the header of the one sheet that has coordinates."""
    check_encoding(encoding)
    known = [*LABEL_TITLES, *(title for axes in (_DEGREES, _MAP_UNITS) for own in axes for title in own)]
    notices: list[str] = []
    tables = []
    for rows in read_sheets(file, encoding, notices, known).values():
        header = find_header(rows, known)
        titles = [*map(column_key, header.cells)] if header else []
        if header and (_axes(titles, _DEGREES) or _axes(titles, _MAP_UNITS)):
            below = [row for row in rows if row.number > header.number and row.cells != header.cells]
            tables.append(NumberTable(file.name, titles, below))
    if len(tables) != 1:
        raise FewsightError(
            f"{file.name} has {'several sheets' if tables else 'no header'} with the columns lon and lat, or "
            "x and y. Give it one table with those, and a column 'label'."
        )
    for notice in notices:
        repeat_notice(notice)
    for row in tables[0].rows:
        if any(row.cells[len(tables[0].titles) :]):
            raise FewsightError(
                f"Row {row.number} of {file.name} has more cells than the header. Put quotation marks around "
                "any cell that holds the separator."
            )
    return tables[0]


def _axes(titles: Sequence[str], spellings: Sequence[Sequence[str]]) -> list[str] | None:
    found = [next((title for title in titles if title in own), "") for own in spellings]
    return found if all(found) else None
