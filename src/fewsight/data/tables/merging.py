"""Several tables, or sheets, as one: what they agree on is merged, and a disagreement stops."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify
from fewsight.data.missing import names_nobody
from fewsight.data.names import group_key, split_in, unify_labels
from fewsight.data.tables.columns import column_key
from fewsight.data.tables.matching import Matched

_LEAST_HELD_OUT_FIRST = ("train", "val", "test")


class Statement(NamedTuple):
    """That a file has a value, and who says so."""

    file: str
    value: str
    where: str


class Merged(NamedTuple):
    labels: dict[str, str]
    splits: dict[str, str]


def merge_tables(tables: Sequence[Matched]) -> Merged:
    _check_subjects(tables)
    labels = agreed_labels([statement for table in tables for statement in stated(table, "label")])
    splits = _agreed("split", (statement for table in tables for statement in stated(table, "split")))
    return Merged(labels, _splits_by_name(tables) | splits)


def stated(matched: Matched, role: str) -> list[Statement]:
    """Give what a table says of each file's ``label`` or ``split``."""
    return [
        Statement(file, getattr(entry, role), f"in row {entry.row} of {matched.table.name}")
        for file, entry in matched.entries.items()
        if getattr(entry, role)
    ]


def agreed_labels(statements: Sequence[Statement]) -> dict[str, str]:
    spellings = unify_labels([statement.value for statement in statements])
    pairs = zip(statements, spellings, strict=True)
    return _agreed("label", (statement._replace(value=label) for statement, label in pairs if label))


def _agreed(role: str, statements: Iterable[Statement]) -> dict[str, str]:
    first: dict[str, Statement] = {}
    for statement in statements:
        known = first.setdefault(statement.file, statement)
        if known.value != statement.value:
            raise _disagreement(role, known, statement)
    return {file: statement.value for file, statement in first.items()}


def _disagreement(role: str, first: Statement, second: Statement) -> FewsightError:
    return FewsightError(
        f"{first.file} has the {role} '{first.value}' {first.where} and '{second.value}' {second.where}. "
        "Keep one of them: correct the row, or remove the table that is out of date."
    )


def _check_subjects(tables: Sequence[Matched]) -> None:
    """Columns of one title must agree. Other columns add to each other, as a lesion does to a patient."""
    if len(tables) < 2:
        return
    first: dict[tuple[str, str], Statement] = {}
    for matched in tables:
        for at, column in enumerate(matched.meaning.subjects):
            key = column_key(column.title)
            for file, entry in matched.entries.items():
                name = entry.subjects[at]
                if name and not names_nobody(name):
                    statement = Statement(file, name, f"in row {entry.row} of {matched.table.name}")
                    known = first.setdefault((file, key), statement)
                    if group_key(known.value) != group_key(name):
                        raise _disagreement(column.title, known, statement)


def _splits_by_name(tables: Sequence[Matched]) -> dict[str, str]:
    """Beside other tables, the rows of ``test.csv``, or of a sheet called test, are the test split."""
    listings = Counter(file for matched in tables for file in matched.entries)
    mentions = [split_in(matched.table.sheet) or split_in(matched.table.stem) for matched in tables]
    has_several = len({mention[0] for mention in mentions if mention}) > 1
    named: list[tuple[str, Matched]] = []
    for matched, mention in zip(tables, mentions, strict=True):
        # A table of all the images divides nothing, whatever it is called.
        if not mention or len(matched.entries) == len(listings):
            continue
        split, rest_of_name = mention
        stands_apart = all(listings[file] == 1 for file in matched.entries)
        if has_several or stands_apart or not rest_of_name:
            named.append((split, matched))
    if named:
        read_as = [f"{matched.table.name} as {split}" for split, matched in named]
        notify("Tables are read as splits", kind="tables read as splits", examples=read_as)

    splits: dict[str, str] = {}
    twice = []
    for split, matched in sorted(named, key=lambda pair: _LEAST_HELD_OUT_FIRST.index(pair[0])):
        twice += [file for file in matched.entries if splits.get(file, split) != split]
        splits |= dict.fromkeys(matched.entries, split)
    if twice:
        notify(
            "Images in the tables of two splits are held out, and not trained on",
            kind="images in two splits held out",
            examples=twice,
        )
    return splits
