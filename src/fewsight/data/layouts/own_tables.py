"""Tables that fewsight wrote into DATA: predictions, subsets and labelling rounds.

Predictions and subsets are recognised even where no ledger records them, so that they are never taken as the
user's labels. A round, from ``curate --to-label``, adds its labels to what DATA already says.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import TypeAlias

from fewsight.core.errors import FewsightError, MachineFault
from fewsight.core.messages import counted, examples, notify
from fewsight.core.outputs import written_by
from fewsight.data.findings import Findings
from fewsight.data.io.file_names import as_unicode
from fewsight.data.io.listing import Listing
from fewsight.data.layouts.walk import children, walk
from fewsight.data.names import words_of
from fewsight.data.tables.columns import are_of_predictions, column_key, columns_by_role
from fewsight.data.tables.file_index import FileIndex, is_absolute, with_slashes
from fewsight.data.tables.label_table import LabelTable, read_tables
from fewsight.data.tables.matching import Statement, agreed_labels, match_entries, statements_of
from fewsight.data.tables.sheets import is_table_name

_NAMES_OF_PREDICTIONS = {"submission", "prediction", "predictions", "preds"}
_SUBSET_HEADERS = (["path"], ["path", "label"], ["path", "group"], ["path", "label", "group"])
_PAGE_TITLE_END = "· fewsight</title>".encode()

Round: TypeAlias = tuple[str, LabelTable]
"""A file's name, and its table."""
_FOLDERS_OF_TILE = {"tiles", "masks", "journal", "replaced"}


def holds_predictions(path: Path, table: LabelTable) -> bool:
    """Tell whether a table is a model's output or a competition's sample answer, which are not the truth."""
    keys = set(map(column_key, table.titles))
    if are_of_predictions(table.titles) or {"encoder", "protocol", "predicted"} <= keys:
        return True
    # Whoever also records subjects or splits has made a table of their own.
    is_users = bool({"group", "split"} & columns_by_role(table.titles).keys())
    return not is_users and ("probability" in keys or bool(_NAMES_OF_PREDICTIONS & {*words_of(path.stem)}))


def has_subset_form(table: LabelTable) -> bool:
    """Tell whether a table has the header and whole paths of ``curate``'s subsets. A user's may have too."""
    return table.titles in _SUBSET_HEADERS and all(is_absolute(with_slashes(path)) for path in table.paths())


def is_subset(path: Path, table: LabelTable) -> bool:
    """Tell whether ``curate`` is known to have written a table, by its ledger or by the page beside it."""
    if written_by(path) == "curate":
        return table.titles in _SUBSET_HEADERS
    # Several sizes give subset-10.csv and subset-50.csv one page, subset.html.
    stems = (path.stem, path.stem.rpartition("-")[0])
    return has_subset_form(table) and any(is_our_page(path.with_name(f"{stem}.html")) for stem in stems)


def is_our_page(path: Path) -> bool:
    """Tell whether a file is an HTML page that fewsight wrote."""
    with suppress(OSError):
        if path.suffix == ".html" and path.is_file():
            with path.open("rb") as file:
                return _PAGE_TITLE_END in file.read(2000)
    return False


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
            elif holds_predictions(path, table) or is_subset(path, table):
                continue
            elif "label" in columns_by_role(table.titles):
                findings.add_unread_labels(
                    f"{table.name} is not used for labels. They belong in {main.name}."
                )
    return rounds


def apply_rounds(listing: Listing, rounds: Sequence[Round], findings: Findings) -> Listing:
    """Add the labels of labelling rounds to a listing. Stop if one contradicts an earlier label."""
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
        answers += statements_of(matched, "label")
    notify(
        f"Read {counted(len(answers), 'label')} from {examples(names)}.",
        kind="labels read from a labelling round",
        count=len(answers),
    )
    findings.from_rounds |= {answer.file for answer in answers}
    given = zip(listing.paths, listing.labels or [], strict=False)
    earlier = [Statement(path, label, "before") for path, label in given if label]
    # One folder that holds every image, such as photos, was never meant as a class.
    is_one_folder = len(earlier) == len(listing.paths) and len({each.value for each in earlier}) == 1
    if is_one_folder and any(answer.value != earlier[0].value for answer in answers):
        earlier = []
    labels = agreed_labels([*earlier, *answers])
    return replace(listing, labels=[labels.get(path) for path in listing.paths], skipped=skipped)
