"""Several tables, or sheets, as one: what they agree on is merged, and a disagreement stops."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify
from fewsight.data.missing import names_nobody
from fewsight.data.names import group_key, split_in, unify_labels
from fewsight.data.tables.columns import column_key
from fewsight.data.tables.matching import Matched
from fewsight.data.wording import examples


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
    by_name = [statement for statement in _splits_by_name(tables) if statement.file not in splits]
    return Merged(labels, _agreed("split", by_name) | splits)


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


def _splits_by_name(tables: Sequence[Matched]) -> list[Statement]:
    """Beside other tables, the rows of ``test.csv``, or of a sheet called test, are the test split."""
    everything = {file for matched in tables for file in matched.entries}
    statements = []
    read_as = []
    for matched in tables:
        table = matched.table
        mention = split_in(table.sheet) or split_in(table.stem)
        # A table of all the images divides nothing, whatever it is called.
        if mention and len(matched.entries) < len(everything):
            statements += [
                Statement(file, mention[0], f"by being in {table.name}") for file in matched.entries
            ]
            read_as.append(f"{table.name} as {mention[0]}")
    if read_as:
        notify(
            f"Tables are read as splits: {examples(read_as, separator='; ')}.",
            kind="tables read as splits",
            count=len(read_as),
        )
    return statements
