"""Recognising the tables that fewsight wrote into DATA, whether or not a ledger records them."""

from contextlib import suppress
from pathlib import Path

from fewsight.core.outputs import written_by
from fewsight.data.names import words_of
from fewsight.data.tables.columns import column_key, columns_by_role
from fewsight.data.tables.file_index import is_absolute, with_slashes
from fewsight.data.tables.label_table import LabelTable

_NAMES_OF_GUESSES = {"submission", "prediction", "predictions", "preds"}
_SUBSET_HEADERS = (["path"], ["path", "label"], ["path", "group"], ["path", "label", "group"])
_PAGE_TITLE_END = "· fewsight</title>".encode()


def holds_guesses(path: Path, table: LabelTable) -> bool:
    """Whether a table is a model's output or a competition's sample answer, which are not the truth."""
    keys = set(map(column_key, table.titles))
    if {"probability", "unfamiliar"} <= keys or {"encoder", "protocol", "predicted"} <= keys:
        return True
    # Whoever also records subjects or splits has made a table of their own.
    is_users = bool({"group", "split"} & columns_by_role(table.titles).keys())
    return not is_users and ("probability" in keys or bool(_NAMES_OF_GUESSES & {*words_of(path.stem)}))


def has_subset_form(table: LabelTable) -> bool:
    """Whether a table has the header and the whole paths of ``curate``'s subsets. A user's may have too."""
    return table.titles in _SUBSET_HEADERS and all(is_absolute(with_slashes(path)) for path in table.paths())


def is_subset(path: Path, table: LabelTable) -> bool:
    """Whether ``curate`` is known to have written a table, by its ledger or by the page beside it."""
    if written_by(path) == "curate":
        return table.titles in _SUBSET_HEADERS
    # Several sizes give subset-10.csv and subset-50.csv one page, subset.html.
    stems = (path.stem, path.stem.rpartition("-")[0])
    return has_subset_form(table) and any(is_our_page(path.with_name(f"{stem}.html")) for stem in stems)


def is_our_page(path: Path) -> bool:
    with suppress(OSError):
        if path.suffix == ".html" and path.is_file():
            with path.open("rb") as file:
                return _PAGE_TITLE_END in file.read(2000)
    return False
