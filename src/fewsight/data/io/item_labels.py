"""The labels and further columns that come with images from Python, as the columns of a table."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
from PIL import Image

from fewsight.core.errors import FewsightError
from fewsight.data.io.containers import (
    Unpacked,
    as_array,
    check_lengths,
    is_column,
)
from fewsight.data.limits import MOST_LABELS
from fewsight.data.names import as_text, is_missing_id
from fewsight.data.structure import Structure
from fewsight.data.tables.columns import Column, columns_by_role
from fewsight.data.tables.meaning import SEVERAL_VALUES
from fewsight.targets.base import LabelType
from fewsight.targets.multilabel import Multilabel
from fewsight.targets.registry import TARGETS

_LABEL_TYPES: dict[frozenset[type], LabelType] = {
    frozenset([bool]): "bool",
    frozenset([int]): "int",
    frozenset([float]): "float",
    frozenset([int, float]): "float",
}

Cells: TypeAlias = dict[str, list[Any]]
"""What is known of the items besides their images: for each title, a plain value for each row."""


class TargetValues(NamedTuple):
    """Labels that are not classes, as they were given."""

    kind: str
    labels: list[Any]


class Annotations(NamedTuple):
    """What a container says of its items."""

    cells: Cells
    target_values: TargetValues | None = None


def annotations_of(unpacked: Unpacked, count: int, structure: Structure) -> Annotations:
    """Return the labels and further columns of so many items."""
    labels = unpacked.labels
    check_lengths(count, {**unpacked.columns, **({} if labels is None else {"label": labels})})
    cells = {title: [*map(plain_cell, column)] for title, column in unpacked.columns.items()}
    target_values = None if labels is None else _recognised(labels)
    if labels is not None and target_values is None:
        cells["label"] = [*map(plain_cell, _labels_as_a_column(labels, structure))]
    return Annotations(cells, target_values)


def _recognised(labels: Any) -> TargetValues | None:
    """Ask each registered target whether it takes these labels as they are."""
    # A target that was added later knows its own arrays better.
    kinds = [kind for kind, target in reversed(TARGETS.items()) if target.takes_arrays]
    values = as_array(labels) if hasattr(labels, "shape") else [*map(_from_tensor, labels)]
    for kind in kinds:
        if TARGETS[kind].recognises(cast(Sequence[Any], values)):
            return TargetValues(kind, [_raw_label(value) for value in values])
    return None


def _from_tensor(value: Any) -> Any:
    """Return a tensor as an array, and anything else as it is."""
    return as_array(value) if hasattr(value, "detach") else value


def _raw_label(value: Any) -> Any:
    """Return an array as a copy, which later edits cannot change, a number as Python's, and NaN as None."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.copy() if value.ndim else value.item()
    return None if isinstance(value, float) and math.isnan(value) else value


def columns_of(cells: Cells, rows: Sequence[int], structure: Structure) -> list[Column]:
    """Return these rows of the cells as the columns of a table."""
    columns = []
    for title, values in cells.items():
        kept = [values[row] for row in rows]
        if "label" in columns_by_role([title]) or title == "y" or title in structure.column:
            kept = _as_lists(kept)
        kept = [SEVERAL_VALUES if isinstance(value, tuple) else value for value in kept]
        texts = [*map(as_text, kept)]
        types = {type(value) for value, text in zip(kept, texts, strict=True) if text}
        # Among numbers, a text such as NA only marks a gap.
        if all(map(is_missing_id, {value for value in kept if isinstance(value, str) and value})):
            types.discard(str)
        columns.append(Column(title, texts, _LABEL_TYPES.get(frozenset(types), "text")))
    return columns


def _labels_as_a_column(labels: Any, structure: Structure) -> Any:
    """Return a value for each item. One-hot rows give their class, unless several labels were asked for."""
    if is_column(labels):
        return labels
    rows = as_array(labels)
    if rows.dtype.kind in "US":
        return rows
    if rows.ndim != 2 or not _are_ticks(rows):
        raise FewsightError(
            f"The labels have the shape {list(rows.shape)}, and are not 0 or 1. Give each image one class or "
            "number, a list of names, or a 0 or 1 for each label."
        )
    if structure.task == Multilabel.kind or not np.isin(rows.sum(axis=1), (0, 1)).all():
        return rows
    return [int(row.argmax()) if row.any() else None for row in rows]


def _are_ticks(rows: np.ndarray) -> bool:
    return rows.dtype.kind in "buif" and bool(np.isin(np.nan_to_num(rows), (0, 1)).all())


def _as_lists(values: Sequence[Any]) -> list[Any]:
    """Write each item's several labels as a list in a cell. Rows of 0 and 1 name a label by its place."""
    rows = [value for value in values if isinstance(value, tuple)]
    if not rows:
        return list(values)
    lengths = {len(value) if isinstance(value, tuple) else 1 for value in values if value is not None}
    is_table = len(lengths) == 1 and len(rows[0]) > 1 and _are_ticks(np.array(rows))
    if not is_table and not all(isinstance(each, str | int) for row in rows for each in row):
        return list(values)

    def names(value: Any) -> list[str]:
        if is_table and isinstance(value, tuple):
            return [f"{place}" if tick == 1 else f"?{place}" for place, tick in enumerate(value) if tick != 0]
        return list(map(str, value if isinstance(value, tuple) else [value]))

    return [None if value is None else json.dumps(names(value), ensure_ascii=False) for value in values]


def plain_cell(value: Any, class_names: Mapping[int, str] | None = None) -> Any:
    """Return a value as a number, a truth value or a text, or a short list as a tuple of those."""
    if isinstance(value, Mapping | Image.Image):
        return SEVERAL_VALUES
    if hasattr(value, "shape"):
        size = np.prod(tuple(value.shape))
        if size != 1 and (len(value.shape) > 1 or size > MOST_LABELS):
            return SEVERAL_VALUES
        value = value.item() if size == 1 else value.tolist()
    if isinstance(value, list | tuple | set | frozenset):
        if len(value) > MOST_LABELS:
            return SEVERAL_VALUES
        members = tuple(plain_cell(each, class_names if len(value) == 1 else None) for each in value)
        return members[0] if len(members) == 1 else SEVERAL_VALUES if SEVERAL_VALUES in members else members
    if class_names and isinstance(value, int):
        if value in class_names:
            return class_names[value] or None
        if value < 0:
            return None
    return value if type(value) in (bool, int, float) else as_text(value)
