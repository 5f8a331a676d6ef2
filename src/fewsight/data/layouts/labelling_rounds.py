"""The tables of ``curate --to-label`` that lie in DATA. Each adds its labels to what DATA already says."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import TypeAlias

from fewsight.core.errors import FewsightError, MachineFault
from fewsight.core.messages import counted, examples, notify
from fewsight.data.findings import Findings
from fewsight.data.io.file_names import as_unicode
from fewsight.data.io.listing import Listing
from fewsight.data.layouts.own_outputs import holds_guesses, is_subset
from fewsight.data.layouts.walk import children, walk
from fewsight.data.tables.columns import columns_by_role
from fewsight.data.tables.file_index import FileIndex, with_slashes
from fewsight.data.tables.label_table import LabelTable, is_table_name, read_tables
from fewsight.data.tables.matching import match_entries
from fewsight.data.tables.merging import Statement, agreed_labels, stated

Round: TypeAlias = tuple[str, LabelTable]
"""A file's name, and its table."""
_FOLDERS_OF_TILE = {"tiles", "journal", "replaced"}


def tables_beside(main: Path) -> list[str]:
    """Name the other tables in the folder of tiles that the table ``main`` lists, at any depth."""
    subfolders, names = children(main.parent)
    for subfolder in set(subfolders) - _FOLDERS_OF_TILE:
        names += [f"{subfolder}/{name}" for name in walk(main.parent / subfolder)[0]]
    return sorted(name for name in names if name != main.name and is_table_name(Path(name)))


def rounds_beside(main: Path, findings: Findings) -> list[Round]:
    """Find the tables that add labels, in a folder whose images are all listed in the table ``main``."""
    rounds = []
    for name in tables_beside(main):
        path = main.parent / name
        try:
            tables = read_tables(path, findings.encoding)
        except MachineFault:
            raise
        except FewsightError as error:
            findings.add_unread_labels(f"{as_unicode(name)} is not used for labels. {error}")
            continue
        for table in tables:
            if table.is_to_label:
                rounds.append((as_unicode(name), table))
            elif holds_guesses(path, table) or is_subset(path, table):
                continue
            elif "label" in columns_by_role(table.titles):
                findings.add_unread_labels(
                    f"{table.name} is not used for labels. They belong in {main.name}."
                )
    return rounds


def apply_rounds(listing: Listing, rounds: Sequence[Round], findings: Findings) -> Listing:
    if not rounds:
        return listing
    index = FileIndex(listing.paths)
    names = [name for name, _ in rounds]
    own_files = {*names, *(str(PurePosixPath(name).with_suffix(".html")) for name in names)}
    skipped = [skip for skip in listing.skipped if skip.path not in own_files]
    answers: list[Statement] = []
    for _, table in rounds:
        matched = match_entries(table, lambda row: index.find(with_slashes(row.path), (), True), findings)
        skipped += matched.skipped
        answers += stated(matched, "label")
    notify(
        f"Read {counted(len(answers), 'label')} from {examples(names)}.",
        kind="labels read from a labelling round",
        count=len(answers),
    )
    given = zip(listing.paths, listing.labels or [], strict=False)
    earlier = [Statement(path, label, "before") for path, label in given if label]
    # One folder that holds every image, such as photos, was never meant as a class.
    is_one_folder = len(earlier) == len(listing.paths) and len({each.value for each in earlier}) == 1
    if is_one_folder and any(answer.value != earlier[0].value for answer in answers):
        earlier = []
    labels = agreed_labels([*earlier, *answers])
    return replace(listing, labels=[labels.get(path) for path in listing.paths], skipped=skipped)
