"""Which columns give labels, splits and subjects. Tables, ``.npz`` arrays and Python items all come here."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, examples, notify
from fewsight.data import splits_0_1
from fewsight.data.decoding.files import has_image_suffix
from fewsight.data.masks.found import is_mask_title
from fewsight.data.names import group_key, is_missing_id, split_in, split_named, words_of
from fewsight.data.samples.wells import WELLS
from fewsight.data.structure import Structure
from fewsight.data.subjects import SubjectColumn
from fewsight.data.tables.columns import (
    Column,
    are_of_predictions,
    batch_word,
    column_key,
    columns_by_role,
    is_well_title,
    subject_titled,
)
from fewsight.data.tables.listed_labels import NO, YES, is_binary
from fewsight.data.tables.target_columns import TableLabels, inferred_columns, labels_of, named_columns
from fewsight.targets.base import LabelType
from fewsight.targets.masks import Masks

SEVERAL_VALUES = "\ufffb"
"""Stands for a cell that holds an array or a list, as an item in Python may."""

_FLAG_WORDS = ("is", "in", "for", "use", "used", "image", "img", "flag", "sample")
_FEWEST_IDS = 5
_NUMBER_OR_LIST = re.compile(r"[-+−]?[\d.,]+([eE][-+]?\d+| ?%| [^\W\d_]{1,4})?|\[.*\]")
_DESCRIPTIVE = re.compile(
    r"id|index|idx|unnamed|no|nr|number|file|filename|path|folder|url|link|source|licen[cs]e|author|credit|"
    r"photographer|camera|date|time|timestamp|datetime|created|modified|year|width|height|size|bytes|format|"
    r"md|sha|hash|checksum|x|y|top|left|row|col|column|lat|latitude|lon|long|longitude|notes?|comments?|"
    r"description|caption|title|fold|site"
)
"""Words in the titles of columns that describe an image and are nobody's target."""


@dataclass(frozen=True)
class ColumnRoles:
    """What a table's columns give for each row, and which of them were used."""

    target: TableLabels | None
    target_columns: list[Column]
    splits: Sequence[str | None] | None
    subjects: dict[SubjectColumn, Sequence[str | None]]
    used: list[str]
    """The titles of the columns that gave all these."""
    possible_labels: list[Column]
    """Where no title says "label": the columns that may hold the labels all the same."""
    unused: list[Column]
    masks: Column | None = None
    """The column that names each image's mask."""

    @property
    def labels(self) -> Sequence[str | None] | None:
        """Each row's label, if the table has any."""
        return None if self.target is None else self.target.cells

    @property
    def label_type(self) -> LabelType | None:
        """What the labels were in Python, if they come from one column."""
        return self.target_columns[0].value_type if len(self.target_columns) == 1 else None

    @property
    def given(self) -> list[str]:
        """Which of ``label``, ``group``, ``split`` and ``mask`` the columns give."""
        given = {"label": self.labels, "group": self.subjects, "split": self.splits, "mask": self.masks}
        return [role for role, values in given.items() if values]


def read_columns(
    name: str,
    columns: Sequence[Column],
    numbers: Sequence[int],
    structure: Structure,
    is_typed: bool = False,
    is_grouped: bool = False,
    may_infer: bool = True,
    has_semicolons: Callable[[], bool] = bool,
) -> ColumnRoles:
    """Give each column its role, and say what is assumed.

    Args:
        name: What to call the table in messages.
        columns: All but the column of images.
        numbers: What to call each row in messages.
        structure: Has the titles that the user gave as ``--group`` and ``--batch``.
        is_typed: Whether a person may have typed a subject once for a block of rows.
        is_grouped: Whether each row is a group already.
        may_infer: Whether to look for the target where no title names it.
        has_semicolons: Tells whether semicolons part the table's cells.
    """
    masks = _mask_column(name, columns, structure)
    columns = [column for column in columns if column is not masks]
    are_masks_learned = structure.task == Masks.kind or (masks is not None and structure.task is None)
    named_keys = {column_key(title) for title in structure.group}
    batch_key = column_key(structure.batch or "")
    free = [column for column in columns if column_key(column.title) not in {*named_keys, batch_key}]
    are_predictions = are_of_predictions([column.title for column in columns])
    target = named_columns(name, free, structure) or _titled_target(name, free, are_predictions)
    if target and structure.column and column_key(target[0].title) not in map(column_key, structure.column):
        notify(
            f"{name} has no column '{structure.column[0]}', so '{target[0].title}' is taken to hold the "
            "same.",
            kind="a column's role inferred",
        )
    others = [column for column in free if column not in target]
    splits, split_titles = _splits(name, others, numbers, has_label=bool(target))
    subjects = _subjects(name, [each for each in columns if each not in target], named_keys)
    if is_typed:
        subjects = {column: _filled_down(column, cells, splits) for column, cells in subjects.items()}

    used = [*split_titles, *(column.title for column in subjects)]
    if (
        not target
        and may_infer
        and not are_masks_learned
        and not structure.column
        and not splits_0_1.in_force()
    ):
        spare = [each for each in others if each.title not in used and not holds_images(each)]
        candidates = [each for each in spare if _may_be_label(each) and not batch_word(each.title)]
        target = inferred_columns(name, spare, candidates, structure)
        for subject, cells in subjects.items():
            if len(target) > 1 and not subject.is_named and is_binary(cells):
                raise FewsightError(
                    f"In {name}, '{subject.title}' could be one of the 0/1 labels, or name two groups. Name "
                    f"each label with --column, or give --group {subject.title}."
                )
    used += [column.title for column in target]
    for column in columns:
        if column.title in used and SEVERAL_VALUES in column.cells:
            raise FewsightError(
                f"In {name}, '{column.title}' holds several values. Give one name or number for each image."
            )
    unused = [column for column in columns if column.title not in used]
    doubtful = {column.title for column in subjects if not column.is_sure}
    candidates = (
        []
        if target or are_masks_learned
        else [each for each in columns if each in unused or each.title in doubtful]
    )
    possible_labels = list(filter(_may_be_label, candidates))
    idle = [title for title, *_ in unused if column_key(title) != batch_key and not batch_word(title)]
    has_label = bool(target) or are_masks_learned
    if idle and not (has_label and (subjects or is_grouped)) and not _are_other_targets(possible_labels):
        _notify_of_unused(name, idle, has_label)
    labels = None
    if target and splits_0_1.in_force():
        labels = TableLabels(target[0].cells)
    elif target:
        are_listed = are_predictions and "probability" not in map(column_key, idle) and "low" not in idle
        labels = labels_of(
            target, structure, lambda place: f"row {numbers[place]} of {name}", has_semicolons, are_listed
        )
    return ColumnRoles(labels, target, splits, subjects, used, possible_labels, unused, masks)


def _mask_column(name: str, columns: Sequence[Column], structure: Structure) -> Column | None:
    """Return the column of mask files: the one that ``--column`` names, or whose title says so."""
    of_files = [each for each in columns if has_image_suffix(next(filter(None, each.cells), ""))]
    named = [each for each in of_files if column_key(each.title) in map(column_key, structure.column)]
    found = named or [each for each in of_files if is_mask_title(each.title)]
    if len(found) > 1 and structure.task in (None, Masks.kind):
        raise FewsightError(
            f"{name} has masks under {examples([each.title for each in found])}. Name one with --column."
        )
    return None if splits_0_1.in_force() else next(iter(found), None)


def _titled_target(name: str, columns: Sequence[Column], are_predictions: bool) -> list[Column]:
    """Return the column whose title says that it holds the labels, if there is one."""
    values = [column for column in columns if are_predictions and column_key(column.title) == "value"]
    if values:
        return values[:1]
    column = _column_for("label", name, columns) or _column_y(name, columns)
    return [] if column is None else [column]


def choose_column(name: str, role: str, titles: Sequence[str]) -> str:
    """Take the first of the titles that could play a role, and say so where that is not obvious."""
    best, *others = titles
    if column_key(best) in map(column_key, others):
        raise FewsightError(f"{name} has two columns called '{best}'. Rename or remove one.")
    if others and column_key(best) != "path":
        notify(
            f"In {name}, the {role} is read from the column '{best}', not from {examples(others)}. "
            "To choose another, "
            + ("name it with --column." if role == "label" else f"call that one '{role}'."),
            kind="one of several columns chosen",
        )
    elif role != "path" and column_key(best) not in (role, f"{role}s", "class"):
        notify(f"In {name}, the {role} is read from the column '{best}'.", kind="a column's role inferred")
    return best


def holds_images(column: Column) -> bool:
    """Tell whether a column names image files, or holds arrays, as a column of masks does."""
    first = next(filter(None, column.cells), "")
    return first == SEVERAL_VALUES or has_image_suffix(first)


def _are_other_targets(columns: Sequence[Column]) -> bool:
    """Tell whether these hold 0/1 columns or masks, so that calling one 'label' would be of no help."""
    return are_zero_one(columns) or (bool(columns) and all(map(holds_images, columns)))


def are_zero_one(columns: Sequence[Column]) -> bool:
    """Tell whether these look like labels with a 0/1 column for each class."""
    return sum(map(_is_binary, columns)) > 1


def _is_binary(column: Column) -> bool:
    return is_binary(column.cells)


def _column_for(role: str, name: str, columns: Sequence[Column]) -> Column | None:
    candidates = [columns[at] for at in columns_by_role([each.title for each in columns]).get(role, [])]
    if not candidates:
        return None
    choose_column(name, role, [column.title for column in candidates])
    return candidates[0]


def _column_y(name: str, columns: Sequence[Column]) -> Column | None:
    """Take ``y`` as the label, unless it is a coordinate beside ``x``."""
    by_key = {column_key(column.title): column for column in columns}
    if "y" not in by_key or "x" in by_key:
        return None
    choose_column(name, "label", [by_key["y"].title])
    return by_key["y"]


def _splits(
    name: str, columns: Sequence[Column], numbers: Sequence[int], has_label: bool
) -> tuple[list[str | None] | None, list[str]]:
    """Give each row's split, and the titles of the columns that say it."""
    column = _column_for("split", name, columns)
    if column is None:
        column = next(filter(_holds_split_names, columns), None)
        if column is not None:
            choose_column(name, "split", [column.title])
    flags = _split_flags(columns, has_label)
    if column is None and not flags:
        return None, []

    splits: list[str | None] = [None] * len(numbers)
    if column is not None:
        meanings: dict[str | None, str | None] = {None: None}
        for row, cell in enumerate(column.cells):
            if cell and cell not in meanings:
                meanings[cell] = split_named(cell, f"Row {numbers[row]} of {name}")
            splits[row] = meanings[cell]
    titles = [column.title] if column else []
    if not flags:
        return splits, titles
    flag_titles = [flag.title for flag in flags.values()]
    for row, number in enumerate(numbers):
        flagged = _flagged_split({split: flag.cells[row] for split, flag in flags.items()})
        if splits[row] == "train" and flagged == "test":
            raise FewsightError(
                f"Row {number} of {name} is in the training split by one column, and in the test split by "
                f"{examples(flag_titles)}. Remove the column that is wrong."
            )
        splits[row] = splits[row] or flagged
    notify(f"In {name}, the split is read from", kind="a column's role inferred", examples=flag_titles)
    return splits, titles + flag_titles


def _holds_split_names(column: Column) -> bool:
    """Tell whether a column says train and test under a title such as ``usage`` or ``phase``."""
    found = set()
    for cell in set(column.cells):
        if cell and not is_missing_id(cell):
            split, rest = split_in(cell) or (None, "")
            if split is None or rest or has_image_suffix(cell):
                return False
            found.add(split)
    return "train" in found and len(found) > 1


def _split_flags(columns: Sequence[Column], has_label: bool) -> dict[str, Column]:
    """Find the yes-or-no columns such as ``is_test``, by the split that each marks."""
    binary = list(filter(_is_binary, columns))
    flags: dict[str, Column] = {}
    for column in binary:
        mention = split_in(column.title)
        if mention and all(word in _FLAG_WORDS for word in mention[1].split()):
            flags.setdefault(mention[0], column)
    if not has_label and len(flags) == 1 and len(binary) > 2:
        # Among 0/1 columns that are the classes, a bare "train" is a vehicle.
        flags = {split: column for split, column in flags.items() if words_of(column.title) != ["train"]}
    if "val" in flags and len(flags) == 1:
        # A validation set is the smaller part. An is_valid that is mostly true is a check of quality.
        marked = sum((cell or "").casefold() in YES for cell in flags["val"].cells)
        if 2 * marked > len(flags["val"].cells):
            return {}
    return flags


def _flagged_split(cells: dict[str, str | None]) -> str | None:
    """Return the split that one row's flags mark. ``cells`` holds the cell of each split's flag."""
    said = {split: (cell or "").casefold() for split, cell in cells.items()}
    for split in ("test", "val", "train"):
        if said.get(split) in YES:
            return split
    if "train" in said:
        return "test" if said["train"] in NO and "test" not in said else None
    return "train" if any(cell in NO for cell in said.values()) else None


def _subjects(
    name: str, columns: Sequence[Column], named_keys: set[str]
) -> dict[SubjectColumn, Sequence[str | None]]:
    """Find the columns that identify subjects, by their titles or by ``--group``."""
    subjects: dict[SubjectColumn, Sequence[str | None]] = {}
    for column in columns:
        key = column_key(column.title)
        title = subject_titled(column.title)
        is_named = key in named_keys
        if is_well_title(column.title) and not is_named:
            subjects[WELLS._replace(table=name, title=column.title)] = _wells(column, columns)
            continue
        if not is_named and not (title and (title.is_sure or _holds_ids(column))):
            continue
        kind = title.kind if title else key
        if any(kind == other.kind for other in subjects):
            kind = f"{key} {len(subjects)}"  # The same number in two columns is not the same subject.
        rank = title.rank if title else 0
        is_sure = is_named or bool(title and title.is_sure)
        subjects[SubjectColumn(name, column.title, kind, rank, is_sure, is_named)] = column.cells
    return subjects


def _wells(wells: Column, columns: Sequence[Column]) -> Sequence[str | None]:
    """Name each well with its plate, as every plate has an A01."""
    plates = next((column.cells for column in columns if batch_word(column.title) == "plate"), None)
    if plates is None:
        return wells.cells
    return [well and f"{plate}/{well}" for plate, well in zip(plates, wells.cells, strict=True)]


def _holds_ids(column: Column) -> bool:
    """Tell whether there are too many values for a category, and yet some of them recur."""
    values = [cell for cell in column.cells if cell and not is_missing_id(cell)]
    return _FEWEST_IDS <= len(set(values)) < len(values)


def _filled_down(
    column: SubjectColumn, cells: Sequence[str | None], splits: Sequence[str | None] | None
) -> Sequence[str | None]:
    """Give a subject that is typed once to the empty cells beneath it."""
    starts = [row for row, cell in enumerate(cells) if cell]
    lengths = [below - above for above, below in pairwise(starts)]
    if not cells[0] or max(lengths, default=0) < 2:
        return cells
    keys = [group_key(cell) for cell in cells if cell and not is_missing_id(cell)]
    if any(above == below for above, below in pairwise(keys)):
        return cells  # Whoever repeats a subject from row to row means an empty cell to be empty.
    # A long run of empty cells at the end is where the typing stopped, not one more block.
    end = len(cells) if len(cells) - starts[-1] <= 4 * max(lengths) else starts[-1]
    filled = list(cells)
    for row in range(1, end):
        if not filled[row] and (splits is None or splits[row] in (None, splits[row - 1])):
            filled[row] = filled[row - 1]
    count = list(cells).count(None) - filled.count(None)
    if count:
        notify(
            f"In {column.table}, '{column.title}' is typed once for a block of rows, so it is carried down "
            f"to {counted(count, 'empty cell')}. Write NA where an image has none.",
            kind="groups carried down to empty cells",
            count=count,
        )
    return filled


def _may_be_label(column: Column) -> bool:
    """Tell whether a column could be the target: it varies, and is neither free text nor metadata."""
    values = [cell for cell in column.cells if cell]
    if len(set(values)) < 2 and SEVERAL_VALUES not in values:
        return len(values) == 1
    is_free_text = len(set(values)) == len(values) >= _FEWEST_IDS and not any(
        _NUMBER_OR_LIST.fullmatch(value) or has_image_suffix(value) for value in values
    )
    if is_free_text:
        return False
    words = [word for word in words_of(column.title) if not word.isdecimal()]
    return not words or not _DESCRIPTIVE.fullmatch(words[-1]) or "mask" in words


def _notify_of_unused(name: str, titles: Sequence[str], has_label: bool) -> None:
    if has_label:
        notify(
            f"In {name}, these columns are not used: {examples(titles, 8)}. If one of them ties images "
            "together, as a patient does, name it with --group.",
            kind="columns not used",
            count=len(titles),
        )
    else:
        notify(
            f"{name} has no label column. If one of these is, name it with --column: {examples(titles, 8)}.",
            kind="no label column",
            count=len(titles),
        )
