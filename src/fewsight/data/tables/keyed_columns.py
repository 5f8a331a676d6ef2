"""Columns with one cell for each image: of Python items, shards, long tables and files of features."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import examples, notify
from fewsight.data.dataset import Dataset
from fewsight.data.findings import Findings
from fewsight.data.io.listing import Listing
from fewsight.data.names import as_text, unify_labels
from fewsight.data.stored_features import KNOWN_ARRAYS
from fewsight.data.tables.columns import Column, channel_titled, columns_by_role, is_view_title
from fewsight.data.tables.meaning import ColumnRoles, holds_images, read_columns

SetT = TypeVar("SetT", bound=Dataset)


def with_columns(
    items: SetT, name: str, columns: Sequence[Column], numbers: Sequence[int], findings: Findings
) -> SetT:
    """Give the items the labels, splits and subjects that these columns hold, as a table's would."""
    if not columns:
        return items
    roles, labels = _read(name, items.paths, columns, numbers, findings, not items.is_labelled.any())
    return replace(
        items,
        label_type=roles.label_type or items.label_type,
        labels=items.labels if labels is None else labels,
        splits=roles.splits or items.splits,
        groups=[None] * len(items),  # They are settled from the findings.
    )


def listing_with_columns(
    listing: Listing, name: str, columns: Sequence[Column], findings: Findings, may_infer: bool = True
) -> Listing:
    """Do as :func:`with_columns` for a listing, of which nothing else is known."""
    if not columns or not listing.paths:
        return listing
    roles, labels = _read(name, listing.paths, columns, range(1, len(listing.paths) + 1), findings, may_infer)
    if labels is not None:
        findings.label_source = " and ".join(f"the column '{each.title}'" for each in roles.target_columns)
    return replace(listing, labels=labels, splits=roles.splits)


def _read(
    name: str,
    paths: Sequence[str],
    columns: Sequence[Column],
    numbers: Sequence[int],
    findings: Findings,
    may_infer: bool,
) -> tuple[ColumnRoles, list[str | None] | None]:
    """Give the columns their roles and record them in ``findings``. Return the roles, and any labels."""
    roles = read_columns(name, columns, numbers, findings.structure, may_infer=may_infer)
    findings.titles += [column.title for column in columns]
    findings.add_possible_labels(name, roles.possible_labels)
    findings.add_subjects(roles, paths)
    further = [each.title for each in roles.unused if holds_images(each)]
    if roles.labels and (
        further := [title for title in further if is_view_title(title) or channel_titled(title)]
    ):
        findings.is_read_in_part = True
        findings.add_unread_labels(
            f"In {name}, the images under {examples(further)} are not read. Save the table as CSV beside the "
            "images, and name that file."
        )
    if roles.unused or roles.masks:
        numbered = list(enumerate(paths))
        findings.add_columns(roles.unused, numbered)
        findings.add_masks(roles, numbered)
    labels = unify_labels(roles.labels) if roles.labels else None
    findings.add_labels(name, roles, labels or [None] * len(paths), numbers)
    findings.add_ticked(roles, paths)
    return roles, labels


def further_arrays(path: Path, items: Dataset) -> list[Column]:
    """Return as columns the arrays of an ``.npz`` beyond the usual ones."""
    columns = []
    unused = []
    with np.load(path, allow_pickle=False) as saved:
        for title in saved.files:
            if title in KNOWN_ARRAYS or title.startswith("fewsight_"):
                continue
            try:
                values = np.asarray(saved[title])
            except ValueError:
                if columns_by_role([title]).keys() - {"path"}:
                    raise FewsightError(
                        f"In {path}, '{title}' holds pickled objects, which can run code when loaded. Save "
                        "text as np.array(values, dtype=str)."
                    ) from None
                values = np.zeros(0)
            if values.shape in ((len(items),), (len(items), 1)):
                columns.append(Column(title, [as_text(value) for value in values.ravel().tolist()]))
            else:
                unused.append(title)
    if unused:
        notify(
            f"In {path.name}, these arrays have no single value for each row, and are not read",
            kind="columns not used",
            examples=unused,
        )
    return columns


def with_usual_columns(items: Dataset, columns: Sequence[Column]) -> list[Column]:
    """Return all the columns of stored features that have further ``columns``, and else none."""
    if not columns:
        return []
    usual = {"labels": items.labels, "groups": items.groups, "splits": items.splits}
    return [*(Column(title, cells) for title, cells in usual.items() if any(cells)), *columns]
