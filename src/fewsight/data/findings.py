"""What the readers of one data set share: the user's options, and what they find beside the images."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from fewsight.core.errors import FewsightError, unknown_name
from fewsight.core.messages import examples, notify
from fewsight.core.text import check_encoding
from fewsight.data.dataset import Dataset
from fewsight.data.io.listing import Listing
from fewsight.data.masks.found import FoundMasks
from fewsight.data.samples.naming import Planes
from fewsight.data.structure import Structure
from fewsight.data.subjects import Mention, SubjectColumn, join_subjects
from fewsight.data.tables.columns import Column, column_key, columns_by_role
from fewsight.data.tables.meaning import ColumnRoles, are_zero_one, holds_images
from fewsight.targets.label_sets import EMPTY, SEPARATOR


@dataclass
class Findings:
    """The options for reading one DATA, and what the readers found in it.

    Subjects and unread labels are gathered here because they can be settled only once a command has read all
    its sets: one patient may be in DATA and in ``--test``.
    """

    asked: Structure = field(default_factory=Structure)
    """The user's options, each of which must find something."""
    usual: Structure = field(default_factory=Structure)
    """Those of a stored model, which apply where they can."""
    ignore_labels: bool = False
    """Whether only the images are wanted, so that a fault in a table beside them does not matter."""
    encoding: str | None = None
    """The user's ``--encoding`` for tables and a zip's names. If it is ``None``, each one's is detected."""
    titles: list[str] = field(default_factory=list)
    """The column titles of every table that describes the images."""
    tables: list[str] = field(default_factory=list)
    """The names of those tables."""
    subjects: dict[SubjectColumn, list[tuple[str, str]]] = field(default_factory=lambda: defaultdict(list))
    """For each column, the paths of images with the names of their subjects."""
    unread_labels: list[str] = field(default_factory=list)
    """For each place that holds labels which cannot be read: what it is, and what to do."""
    is_read_in_part: bool = False
    """Whether some unread labels belong with the labels that were read, so that a run would lack them."""
    columns: dict[str, dict[str, str]] = field(default_factory=lambda: defaultdict(dict))
    """For each column that has no role, the cell of each image by its path."""
    has_table_labels: bool = False
    has_label_sets: bool = False
    """Whether the labels are texts of ``label_set_text``, as those from annotations and 0/1 columns are."""
    layout: str = ""
    """How DATA is laid out, in words, such as "COCO annotations in instances.json"."""
    label_source: str = ""
    """What in it gives the labels, in words, such as "boxes and polygons"."""
    has_named_labels: bool = False
    """Whether each of those labels' names is known to be whole, even if it has several words."""
    has_folder_classes: bool = False
    """Whether folders or annotations give labels, so that a table's target is not to be guessed."""
    label_places: dict[str, str] = field(default_factory=dict)
    """For each label from a table or from Python, the first row that has it."""
    only_passes_labels_on: bool = False
    """Whether the command learns nothing from the labels, so that their task may stay unclear."""
    has_wells: Callable[[], bool] = bool
    """Tells whether a table beside the images has a column of wells."""
    planes: Planes | None = None
    """Which files are named as the channels of one sample, once that has been looked at."""
    listed_planes: Planes = field(default_factory=Planes)
    """Which files a table lists as such."""
    inferred_columns: dict[str, str] = field(default_factory=dict)
    """Each single column of labels whose title does not say so, with its table."""
    units: dict[str, str] = field(default_factory=dict)
    """Each unit that numbers are written with, with its table."""
    ticked: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For each image in a table of 0/1 columns, by its path: their titles."""
    possible_labels: list[Column] = field(default_factory=list)
    sample_level: str = ""
    """What a sample of several files is made of."""
    takes_patch_tasks: bool = False
    """Whether the command can do segmentation and anomaly detection. No other infers them."""
    masks: FoundMasks = field(default_factory=FoundMasks)
    home: Path | None = None
    """The folder that DATA is, or that it lies in."""
    from_rounds: set[str] = field(default_factory=set)
    """The paths of the images that a round of ``curate --to-label`` labels."""
    how_asked: dict[str, str] = field(default_factory=dict)
    """By an image's path, its cell under ``asked`` in a table of ``label`` that is read as any other."""
    given_labels: list[str | None] | None = None
    """The labels that the usable images had, before any saved ones took their place."""

    def __post_init__(self) -> None:
        check_encoding(self.encoding)

    @cached_property
    def structure(self) -> Structure:
        """The options in force."""
        return self.asked.over(self.usual)

    @property
    def group_columns(self) -> Sequence[str]:
        """The titles that the user gave as ``--group``."""
        return self.structure.group

    @property
    def needs_labels(self) -> bool:
        """Whether the command learns from the labels, so that a fault in them has to stop it."""
        return not (self.ignore_labels or self.only_passes_labels_on)

    def add_subjects(self, roles: ColumnRoles, paths: Sequence[str]) -> None:
        """Record the subjects of a table that has one row for each of these images."""
        for column, cells in roles.subjects.items():
            self.subjects[column] += [(path, cell) for path, cell in zip(paths, cells, strict=True) if cell]

    def add_columns(self, columns: Sequence[Column], images: Sequence[tuple[int, str]]) -> None:
        """Record some columns of a table, for these pairs of a row and an image's path."""
        for title, cells, _ in columns:
            if not holds_images(Column(title, cells)):
                self.columns[title] |= {path: cell for row, path in images if (cell := cells[row])}

    def add_masks(self, roles: ColumnRoles, images: Sequence[tuple[int, str]]) -> None:
        """Record the masks that a table names, for these pairs of a row and an image's path."""
        if roles.masks is not None:
            self.masks.cells |= {path: cell for row, path in images if (cell := roles.masks.cells[row])}

    def add_labels(
        self, table: str, roles: ColumnRoles, labels: Sequence[str | None], rows: Sequence[int]
    ) -> None:
        """Record where a table's ``labels`` stand, for each of its ``rows``, and what form they have."""
        if roles.target is None:
            return
        for label, row in zip(labels, rows, strict=True):
            if label and label not in self.label_places:
                self.label_places[label] = f"row {row} of {table}"
        first, *others = roles.target_columns
        if (
            not others
            and "label" not in columns_by_role([first.title])
            and column_key(first.title) != "value"
        ):
            self.inferred_columns.setdefault(first.title, table)
        if roles.target.unit:
            self.units.setdefault(roles.target.unit, table)
        # JSON has lists of its own, so their items need no guessing.
        has_lists = table.lower().endswith((".jsonl", ".parquet")) and any(
            label and (SEPARATOR in label or label == EMPTY) for label in labels
        )
        self.has_label_sets |= roles.target.are_sets or has_lists
        self.has_named_labels |= roles.target.are_named or has_lists

    def add_ticked(self, roles: ColumnRoles, paths: Iterable[str]) -> None:
        """Record which labels a table of 0/1 columns speaks of, for the images in it."""
        if roles.target is not None and roles.target.are_named:
            self.ticked |= dict.fromkeys(paths, tuple(column.title for column in roles.target_columns))

    def move(self, moves: Sequence[tuple[str, str]]) -> None:
        """Give what is known of each file to the sample, or the frames, that it is paired with."""
        samples = defaultdict(list)
        for file, sample in moves:
            samples[file].append(sample)
        for column, mentions in self.subjects.items():
            moved = ((sample, name) for file, name in mentions for sample in samples[file])
            self.subjects[column] = list(dict.fromkeys(moved))
        self.how_asked = {sample: how for file, how in self.how_asked.items() for sample in samples[file]}
        self.from_rounds = {sample for file in self.from_rounds for sample in samples[file]}
        self.ticked = {sample: titles for file, titles in self.ticked.items() for sample in samples[file]}
        self.masks.cells = {
            sample: cell for file, cell in self.masks.cells.items() for sample in samples[file]
        }
        for title, cells in self.columns.items():
            self.columns[title] = {sample: cell for file, cell in cells.items() for sample in samples[file]}

    def add_unread_labels(self, text: str) -> None:
        """Record, and say, that there are labels which are not read."""
        self.unread_labels.append(text)
        notify(text, kind="labels not read")

    def add_possible_labels(self, table: str, columns: Sequence[Column]) -> None:
        """Record that a table has no label column, though some of its columns may hold the labels."""
        titles = examples([column.title for column in columns], 8)
        if are_zero_one(columns):
            self.add_unread_labels(
                f"{table} has 0/1 columns, which are not read as labels ({titles}). To learn those, name "
                "each with --column."
            )
        elif columns and all(map(holds_images, columns)):
            self.add_unread_labels(
                f"{table} has further images or arrays ({titles}), which are not read. If they are masks, "
                "call the column 'mask', or in Python give (images, masks)."
            )
        elif columns:
            self.possible_labels += columns
            self.unread_labels.append(
                f"{table} has no label column. If one of these is, name it with --column: {titles}."
            )


def groups_of(
    sets: Sequence[tuple[Dataset | Listing, Findings]],
) -> tuple[list[list[str | None]], list[SubjectColumn]]:
    """Give the groups of each set's images, and the columns that they come from.

    A subject that several sets know has one name in them all.
    """
    columns: dict[SubjectColumn, list[Mention]] = defaultdict(list)
    labels: list[str | None] = []
    starts = []
    for items, findings in sets:
        starts.append(len(labels))
        rows = {path: row for row, path in enumerate(items.paths, len(labels))}
        for column, mentions in findings.subjects.items():
            columns[column] += [(rows[path], name) for path, name in mentions if path in rows]
        given = [(row, name) for row, name in enumerate(items.groups or [], len(labels)) if name]
        if given:
            columns[SubjectColumn("", "group", "group", is_named=True)] += given
        labels += items.labels or [None] * len(items.paths)
    groups, used = join_subjects(columns, labels)
    ends = [*starts[1:], len(labels)]
    return [groups[start:end] for start, end in zip(starts, ends, strict=True)], used


def with_groups(listing: Listing, findings: Findings) -> Listing:
    """Settle the groups of a set that is used alone."""
    return replace(listing, groups=groups_of([(listing, findings)])[0][0]) if findings.subjects else listing


def check_named_columns(option: str, named: Sequence[str], findings: Sequence[Findings]) -> None:
    """Refuse a column of ``--group`` or ``--column`` that no table of any set has."""
    titles = list(dict.fromkeys(title for each in findings for title in each.titles))
    known = {column_key(title) for title in titles}
    for name in named:
        if not titles:
            raise FewsightError(
                f"{option} names the column '{name}', but no table describes these images. Put one beside "
                f"them, with the columns path and {name}."
                + " The attributes of annotations are not read."
                * any(each.layout for each in findings)
            )
        if column_key(name) not in known:
            raise unknown_name("--group column" if option == "--group" else "--column", name, titles)


def refuse_unread_labels(sets: Sequence[tuple[Dataset, Findings]]) -> None:
    """Stop if labels lie unread, unless those that were read are whole and can train a classifier."""
    unread = list(dict.fromkeys(text for _, findings in sets for text in findings.unread_labels))
    classes = {
        label
        for items, _ in sets
        for label, split in zip(items.labels, items.splits, strict=True)
        if label and split in (None, "train")
    }
    if unread and (len(classes) < 2 or any(findings.is_read_in_part for _, findings in sets)):
        raise FewsightError(
            f"This run would ignore your labels. {' '.join(unread[:3])} To learn from the images alone, "
            "use `fewsight pretrain`."
        )
