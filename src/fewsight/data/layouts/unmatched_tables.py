"""Tables in a folder whose rows cannot be matched to image files, such as a table of specimens."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from fewsight.core.errors import FewsightError
from fewsight.data.decoding.files import has_image_suffix
from fewsight.data.names import group_key, is_serial
from fewsight.data.tables.columns import (
    KEY_TITLES,
    LABEL_TITLES,
    Row,
    columns_by_role,
    find_header,
    is_well_title,
    subject_titled,
)
from fewsight.data.tables.sheets import is_table_name, read_sheets

_ROWS_SAMPLED = 500


class UnmatchedSheet(NamedTuple):
    """What can be told of a sheet whose rows are not matched to images."""

    labels: set[str]
    """The values of its label column or, if no title says which that is, of the first that could be."""
    has_label_title: bool
    link: str | None
    """The title of a column whose values are the images' folders, or parts of their names."""
    linked: dict[str, str]
    """The values of that column, by their ``group_key``."""
    names_files: bool
    has_subjects: bool

    def contradicts(self, classes: Collection[str]) -> bool:
        """Tell whether the table shows that folders with these names are not the classes."""
        agrees = {name.casefold() for name in classes} & {label.casefold() for label in self.labels}
        if self.link is None or not self.labels or agrees:
            return False
        if 2 * sum(group_key(name) in self.linked for name in classes) > len(classes):
            # It has a row for each folder: for each specimen, or for each class with its broader kind.
            return bool(subject_titled(self.link)) or is_serial(classes) or self._labels_numbers(classes)
        return self.has_label_title

    def subjects_of(self, images: Sequence[str]) -> list[tuple[str, str]]:
        """Pair images with the row that their folder or name points to, where it points to just one."""
        pairs = []
        for image in images:
            keys = names_in([image]) & self.linked.keys()
            if len(keys) == 1:
                pairs.append((image, self.linked[keys.pop()]))
        return pairs

    def _labels_numbers(self, classes: Collection[str]) -> bool:
        return self.has_label_title and all(name.isdecimal() for name in classes)


def names_in(images: Sequence[str]) -> set[str]:
    """Give each folder's name, each file's name, and each word and first few words of a file's name."""
    names = {part for image in images for part in image.split("/")}
    for stem in {image.rpartition("/")[2].rpartition(".")[0] for image in images}:
        names.update(stem[: gap.start()] for gap in re.finditer(r"[\W_]|$", stem))
        names.update(word for word in re.split(r"[\W_]", stem) if not word.isdecimal())
    return {group_key(name) for name in names if name}


def examine(path: Path, names: set[str], encoding: str | None) -> list[UnmatchedSheet]:
    """Find out what each sheet could have said about the images, whose :func:`names_in` are given."""
    try:
        sheets = read_sheets(path, encoding, [], LABEL_TITLES)
    except FewsightError:
        return []
    return [_examine_sheet(rows, names) for rows in sheets.values() if len(rows) > 1]


def _examine_sheet(rows: Sequence[Row], names: set[str]) -> UnmatchedSheet:
    header = find_header(rows, LABEL_TITLES) or max(rows[:10], key=lambda row: sum(map(bool, row.cells)))
    body = [row for row in rows if row.number > header.number]
    roles = columns_by_role(header.cells)
    label_column = roles["label"][0] if "label" in roles else None

    def cells_of(column: int) -> list[str]:
        return [row.cells[column] for row in body if column < len(row.cells) and row.cells[column]]

    link = None
    names_files = False
    for column in range(len(header.cells)):
        cells = cells_of(column)
        sample = {re.split(r"[/\\]", cell)[-1] for cell in cells[:: len(cells) // _ROWS_SAMPLED + 1]}
        known = [value for value in sample if group_key(value) in names]
        if column != label_column and known and 4 * len(known) >= len(sample):
            link = column if link is None else link
            names_files |= any(map(has_image_suffix, known))

    labels: list[str] = []
    if label_column is not None:
        labels = cells_of(label_column)
    elif link is not None:
        others = (
            cells_of(at) for at in range(len(header.cells)) if at not in (link, *roles.get("group", []))
        )
        labels = next((cells for cells in others if 1 < len(set(cells)) < len(cells)), [])
    # With one row for each label, it is a legend that names the classes.
    is_legend = len(set(labels)) == len(labels) and not names_files and "group" not in roles
    return UnmatchedSheet(
        labels=set() if is_legend else set(labels),
        has_label_title=label_column is not None,
        link=None if link is None else header.cells[link],
        linked={} if link is None else {group_key(cell): cell for cell in cells_of(link)},
        names_files=names_files,
        has_subjects="group" in roles,
    )


def lists_wells(path: Path, encoding: str | None) -> bool:
    """Tell whether a file is a table with a column of wells. Its faults are left to whatever reads it."""
    if not is_table_name(path):
        return False
    try:
        sheets = read_sheets(path, encoding, [], KEY_TITLES)
    except FewsightError:
        return False
    headers = (find_header(rows, KEY_TITLES) for rows in sheets.values())
    return any(is_well_title(title) for header in headers if header for title in header.cells)


def mentions_images(path: Path, images: Sequence[str]) -> bool:
    """Tell whether a text table that cannot be parsed has a known title, or names one of the images."""
    try:
        with path.open("rb") as file:
            start = file.read(2**18).replace(b"\0", b"").decode("utf-8", "replace")
    except OSError:
        return True
    cells = [cell.strip() for cell in re.split(r'[,;\t|"/\\\r\n]', start)]
    files = {image.rpartition("/")[2] for image in images}
    roles = columns_by_role(cells[:200]).keys()
    has_keys = "group" in roles or any(map(is_well_title, cells[:200]))
    return bool(files & {*cells}) or {"path"} < roles or ("label" in roles and has_keys)
