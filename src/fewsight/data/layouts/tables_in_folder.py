"""Label tables that lie among a folder's images, and add to what the folder names say."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path, PurePosixPath

from fewsight.core.errors import FewsightError, MachineFault
from fewsight.core.messages import counted, examples, in_a_series, notify
from fewsight.core.outputs import written_by
from fewsight.core.parquet import is_parquet
from fewsight.core.results import Skipped
from fewsight.data import limits
from fewsight.data.findings import Findings
from fewsight.data.io.file_names import as_unicode, on_disk
from fewsight.data.io.listing import Listing
from fewsight.data.layouts import own_tables, unmatched_tables
from fewsight.data.names import group_key, is_serial, split_in, unify_labels
from fewsight.data.samples.gathering import files_by_sample, planes_in
from fewsight.data.subjects import SubjectColumn
from fewsight.data.tables.columns import batch_word, column_key, columns_by_role, subject_titled
from fewsight.data.tables.file_index import FileIndex, with_slashes
from fewsight.data.tables.keys import AmbiguousKey, Samples
from fewsight.data.tables.label_table import LabelTable, NoHeader, NoPathColumn
from fewsight.data.tables.matching import MatchedTable, match_entries, merge_tables
from fewsight.data.tables.reading import read_tables_of_files
from fewsight.data.tables.sheets import is_table_name

_TABLES_NAMED = 3
_OUR_OUTPUT = "written by fewsight or another model, so not taken as labels"
_UNUSED = "a table from which no labels were taken"


@dataclass(frozen=True)
class _FolderTable:
    """A table that lies among the images, with the means to find the files that it names."""

    name: PurePosixPath
    table: LabelTable
    index: FileIndex

    def find(self, written: str, *hints: str | None) -> list[str]:
        """Find the files that a cell could mean. The table's own folder, name and sheet may settle a tie."""
        places = (self.name.parent.name, self.name.stem, self.table.sheet)
        return self.index.find(with_slashes(written), (*places, *hints), True)

    def match(self, findings: Findings) -> MatchedTable:
        """Match the table's rows to the folder's images."""
        return match_entries(self.table, lambda row: self.find(row.path, row.split, row.label), findings)

    @cached_property
    def files(self) -> set[str]:
        if self.table.is_keyed:
            return set(self.table.paths())
        return {file for path in self.table.paths() if path for file in self.find(path)}


@dataclass
class _Tables:
    """A folder's tables, by what they are."""

    users: list[_FolderTable] = field(default_factory=list)
    """The user's own label tables."""
    rounds: list[_FolderTable] = field(default_factory=list)
    subsets: list[_FolderTable] = field(default_factory=list)
    predictions: list[str] = field(default_factory=list)
    unmatched: dict[str, str] = field(default_factory=dict)
    """Each with the reason why its rows name no image, if one is known."""


def apply_tables(root: Path, listing: Listing, findings: Findings) -> Listing:
    """Add what the tables in a folder say to what its subfolders' names do."""
    tables = _sorted_tables(root, listing, findings)
    if tables.unmatched:
        listing = _account_for_unmatched(root, listing, tables.unmatched, findings)
    if tables.users:
        listing = _apply_users_tables(root, listing, tables.users, findings)
    listing = own_tables.apply_rounds(
        listing, [(str(each.name), each.table) for each in tables.rounds], findings
    )
    for subset in tables.subsets:
        listed = {
            file for table in (*tables.users, *tables.rounds) if _has_labels(table) for file in table.files
        }
        listing = _fill_gaps_from_subset(listing, subset, listed, findings)
    ours = {*tables.predictions, *(str(subset.name) for subset in tables.subsets)}
    reasons = {str(each.name): _UNUSED for each in tables.users} | dict.fromkeys(tables.unmatched, _UNUSED)
    reasons |= dict.fromkeys(ours, _OUR_OUTPUT)
    skipped = [
        Skipped(path=skip.path, reason=reasons.get(skip.path, skip.reason))
        for skip in listing.skipped
        if not (skip.path.endswith(".html") and own_tables.is_our_page(root / on_disk(skip.path)))
    ]
    return replace(listing, skipped=skipped)


def _table_names(root: Path, listing: Listing, findings: Findings) -> list[PurePosixPath]:
    """Name the tables among the files that are not images, unless there are too many to read."""
    names = [PurePosixPath(skip.path) for skip in listing.skipped if is_table_name(Path(skip.path))]
    # Beside another table, Parquet is as a rule the same one again, or a program's working file.
    if not any(written_by(root / on_disk(str(name))) is None for name in names):
        names += [PurePosixPath(skip.path) for skip in listing.skipped if is_parquet(Path(skip.path))]
    if len(names) > limits.TABLES_IN_A_FOLDER:
        # So many are each about one image. Any that is not named after one may still be about them all.
        stems = {PurePosixPath(path).stem for path in listing.paths}
        few = [name for name in names if name.stem not in stems]
        kept = few if len(few) <= limits.TABLES_IN_A_FOLDER else []
        findings.add_unread_labels(
            f"{len(names) - len(kept):,} tables among the images are too many to be read. If one holds "
            "labels, name it as DATA."
        )
        return kept
    return names


def _sorted_tables(root: Path, listing: Listing, findings: Findings) -> _Tables:
    """Read each table in a folder, and tell the user's from those that fewsight or a model wrote."""
    tables = _Tables()
    names = _table_names(root, listing, findings)
    index = FileIndex(listing.paths if names else [])
    for name in names:
        path = root / on_disk(str(name))
        if written_by(path) == "similar":
            tables.predictions.append(str(name))
            continue
        try:
            sheets = read_tables_of_files(
                path,
                findings,
                partial(_samples_beside, name, listing, findings),
                lambda written: len(index.find(with_slashes(written), (), True)) > 0,
                as_unicode(root.name),
            )
        except (NoHeader, NoPathColumn) as error:
            if written_by(path) == "predict":
                tables.predictions.append(str(name))
                continue
            tables.unmatched[str(name)] = str(error) if isinstance(error, NoPathColumn) else ""
            continue
        except (MachineFault, AmbiguousKey):
            raise
        except FewsightError as error:
            is_text = name.suffix.lower() in (".csv", ".tsv")
            if is_text and not unmatched_tables.mentions_images(path, listing.paths):
                continue
            raise FewsightError(
                f"{name} may hold labels or groups, and cannot be read. {error} If it is not about these "
                f"images, move it out of {root.name}."
            ) from None
        folder_tables = [_FolderTable(name, sheet, index) for sheet in sheets]
        matching = [folder_table for folder_table in folder_tables if folder_table.files]
        if all(own_tables.holds_predictions(path, sheet) for sheet in sheets):
            tables.predictions.append(str(name))
        elif written_by(path) == "predict":
            tables.predictions.append(str(name))
            findings.add_unread_labels(
                f"{name} was written by `fewsight predict`, so it is not taken as labels. If you have "
                "checked its rows, save it under another name."
            )
        elif not matching:
            tables.unmatched[str(name)] = ""
        else:
            for folder_table in matching:
                if folder_table.table.is_to_label:
                    tables.rounds.append(folder_table)
                elif own_tables.is_subset(path, folder_table.table):
                    tables.subsets.append(folder_table)
                elif not own_tables.holds_predictions(path, folder_table.table):
                    tables.users.append(folder_table)
    _move_unmarked_subsets(tables)
    return tables


def _samples_beside(table: PurePosixPath, listing: Listing, findings: Findings) -> Samples:
    """Return the samples that a table's keys may mean: those under its own folder, if there are any."""
    samples = files_by_sample(listing, findings)
    own = {name: files for name, files in samples.items() if files[0].startswith(f"{table.parent}/")}
    return own or samples


def _move_unmarked_subsets(tables: _Tables) -> None:
    """Recognise a subset that has lost its page, by its form and by lying within another table."""
    for folder_table in list(tables.users):
        is_within = any(folder_table.files < other.files for other in tables.users)
        if (
            is_within
            and own_tables.has_subset_form(folder_table.table)
            and not split_in(folder_table.name.stem)
        ):
            tables.users.remove(folder_table)
            tables.subsets.append(folder_table)


def _account_for_unmatched(
    root: Path, listing: Listing, unmatched: dict[str, str], findings: Findings
) -> Listing:
    """Record the labels that lie unread. Where they contradict the folders, those are no classes."""
    names = unmatched_tables.names_in(listing.paths)
    unread = []
    for name, reason in unmatched.items():
        for sheet in unmatched_tables.examine(root / on_disk(name), names, findings.encoding):
            classes = {label for label in listing.labels or [] if label}
            if sheet.contradicts(classes):
                listing = _without_folder_labels(listing, name)
            elif sheet.names_files and sheet.has_subjects and classes:
                # The folders' classes would be scored with one subject on both sides of the split.
                raise FewsightError(
                    f"{name} says which images belong together, and cannot be used. "
                    f"{reason or 'Give it a column called path, with the whole path of each image.'}"
                )
            _add_subjects(name, sheet, listing.paths, findings)
            if sheet.labels or sheet.names_files:
                unread.append(f"{name} is not used for labels. {reason or _why_unmatched(sheet)}")
    for text in unread[:_TABLES_NAMED]:
        findings.add_unread_labels(text)
    return listing


def _add_subjects(
    name: str, sheet: unmatched_tables.UnmatchedSheet, images: Sequence[str], findings: Findings
) -> None:
    """Take groups from a table of specimens, which gives no labels but shows which images belong together."""
    if sheet.link is None or sheet.names_files:
        return
    title = subject_titled(sheet.link)
    is_named = column_key(sheet.link) in map(column_key, findings.group_columns)
    if title or is_named:
        kind = title.kind if title else column_key(sheet.link)
        column = SubjectColumn(name, sheet.link, kind, is_sure=is_named, is_named=is_named)
        findings.subjects[column] += sheet.subjects_of(images)
        findings.titles.append(sheet.link)


def _why_unmatched(sheet: unmatched_tables.UnmatchedSheet) -> str:
    if sheet.link and not sheet.names_files:
        cause = f"Each of its rows names a '{sheet.link}', not an image."
    else:
        cause = "Its rows cannot be matched to the images."
    return f"{cause} Give it a row for each image, with the columns path, label and group."


def _are_batches(listing: Listing, labels: Iterable[str], findings: Findings) -> bool:
    """Tell whether a table calls the folders that pass for classes its plates or sites."""
    folders = {group_key(label) for label in set(listing.labels or []) if label}
    batches = (cells for title, cells in findings.columns.items() if batch_word(title))
    are_listed = any(folders <= set(map(group_key, set(cells.values()))) for cells in batches)
    return bool(folders) and are_listed and folders.isdisjoint(map(group_key, set(labels)))


def _without_folder_labels(listing: Listing, table: str) -> Listing:
    folders = sorted({label for label in listing.labels or [] if label})
    if folders:
        notify(
            f"As {table} holds other labels, the folders are not taken as classes",
            kind="folders not taken as classes",
            examples=folders,
        )
    return replace(listing, labels=[None] * len(listing.paths))


def _apply_users_tables(
    root: Path, listing: Listing, folder_tables: Sequence[_FolderTable], findings: Findings
) -> Listing:
    classes = {label for label in listing.labels or [] if label}
    findings.has_folder_classes |= len(classes) > 1 and not is_serial(classes)
    matched = []
    for folder_table in folder_tables:
        try:
            matched.append(folder_table.match(findings))
        except FewsightError as error:
            if _has_roles(folder_table.table, findings):
                raise FewsightError(
                    f"{error} If it is not a label table, move it out of {root.name}."
                ) from None
            findings.add_unread_labels(f"{folder_table.name} is not used. {error}")
    merged = merge_tables(matched)
    for each in matched:
        has_zero_one_labels = len(each.roles.target_columns) > 1
        folders = {label for label in listing.labels or [] if label}
        keys = each.table.column(each.table.path_column) if each.table.is_keyed else []
        are_specimens = not {*map(group_key, filter(None, keys))}.isdisjoint(map(group_key, folders))
        if are_specimens or (has_zero_one_labels and is_serial(folders)):
            listing = _without_folder_labels(listing, each.table.name)
    if _are_batches(listing, merged.labels.values(), findings):
        if not merged.labels:
            findings.add_unread_labels(
                "The folders are not taken as classes, as a table names them as its batches, and it has no "
                "labels. Fill in a column 'label'."
            )
        listing = replace(listing, labels=[None] * len(listing.paths))
    roles = dict.fromkeys(role for each in matched for role in each.roles.given)
    if merged.splits:
        roles["split"] = None
    if any(map(batch_word, findings.columns)) or findings.asked.batch in findings.columns:
        roles["batch"] = None
    if not roles:
        return listing

    names = list(dict.fromkeys(str(folder_table.name) for folder_table in folder_tables))
    notify(f"The {in_a_series(list(roles))} of each image comes from", kind="tables used", examples=names)
    listed = {file for each in matched for file in each.entries}
    left_out = planes_in(listing, findings).left_out
    unlisted = [path for path in listing.paths if path not in listed and path not in left_out]
    if unlisted:
        notify(
            f"{counted(len(unlisted), 'image')} not in {examples(names)}",
            kind="images that no table lists",
            examples=unlisted,
        )
    with_label_cell = {file for each in matched if each.roles.labels for file in each.entries}
    folder_splits = listing.splits or [None] * len(listing.paths)
    return replace(
        listing,
        labels=_labels(listing, merged.labels, with_label_cell),
        splits=[merged.splits.get(path, own) for path, own in zip(listing.paths, folder_splits, strict=True)],
        skipped=[
            *(skip for skip in listing.skipped if skip.path not in names),
            *(skip for each in matched for skip in each.skipped),
        ],
    )


def _has_roles(table: LabelTable, findings: Findings) -> bool:
    """Tell whether a title promises labels, groups or splits, so that ignoring the table would mislead."""
    named = (*findings.group_columns, *findings.structure.column)
    is_named = {*map(column_key, named)} & {*map(column_key, table.titles)}
    return (
        table.is_keyed
        or len(columns_by_role(table.titles)) > 1
        or any(map(split_in, table.titles))
        or bool(is_named)
        or findings.asked.task is not None
    )


def _labels(listing: Listing, labels: dict[str, str], with_label_cell: set[str]) -> Sequence[str | None]:
    """Choose each image's label. The tables' win; the folders' fill the gaps, unless the two contradict."""
    count = len(listing.paths)
    both = unify_labels([*map(labels.get, listing.paths), *(listing.labels or [None] * count)])
    by_table = both[:count]
    by_folder = both[count:]
    if not any(by_table):
        return by_folder
    rows = list(zip(listing.paths, by_table, by_folder, strict=True))
    clashes = [path for path, ours, theirs in rows if ours and theirs and ours != theirs]
    if not clashes:
        return [ours if path in with_label_cell else theirs for path, ours, theirs in rows]
    # One folder that holds every image, such as photos, was never meant as a class.
    if len(set(by_folder)) > 1:
        notify(
            "Only the table's labels are used. The folder names give others to "
            f"{counted(len(clashes), 'image')}",
            kind="a table's labels used in place of the folders'",
            examples=clashes,
        )
    return by_table


def _has_labels(folder_table: _FolderTable) -> bool:
    return "label" in columns_by_role(folder_table.table.titles)


def _fill_gaps_from_subset(
    listing: Listing, subset: _FolderTable, listed: set[str], findings: Findings
) -> Listing:
    """Use a subset only where nothing else gives a label or group, as it copies what DATA once said.

    The files that another table has ``listed`` keep an empty label, which the user may have withdrawn.
    """
    labels = dict(zip(listing.paths, listing.labels or [None] * len(listing.paths), strict=True))
    titles = subset.table.titles
    written = subset.table.column(titles.index("label")) if "label" in titles else []
    adds_labels = any(
        label and not labels[file] and file not in listed
        for path, label in zip(subset.table.paths(), written, strict=False)
        for file in subset.find(path)
    )
    if not adds_labels and ("group" not in titles or findings.subjects):
        return listing
    for file, entry in subset.match(findings).entries.items():
        if file not in listed:
            labels[file] = labels[file] or entry.label
    notify(f"{subset.name} adds what nothing else says of its images.", kind="tables used")
    skipped = [skip for skip in listing.skipped if skip.path != str(subset.name)]
    return replace(listing, labels=list(labels.values()), skipped=skipped)
