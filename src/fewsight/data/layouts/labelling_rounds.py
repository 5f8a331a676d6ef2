"""The tables of ``curate --to-label`` that lie in DATA. Each adds its labels to what DATA already says."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify
from fewsight.data.layouts.walk import children
from fewsight.data.listing import Listing
from fewsight.data.names import unify_labels
from fewsight.data.tables.file_index import FileIndex, with_slashes
from fewsight.data.tables.label_table import LabelTable, is_table_name, read_table
from fewsight.data.tables.matching import match_entries
from fewsight.data.wording import counted, examples


def rounds_beside(main: Path) -> dict[str, LabelTable]:
    """By file name, in a folder whose images are all listed in the table ``main``."""
    rounds = {}
    for name in children(main.parent)[1]:
        if name != main.name and is_table_name(Path(name)):
            try:
                if (table := read_table(main.parent / name)).is_to_label:
                    rounds[name] = table
                else:
                    notify(f"{name} is not used for labels. They belong in {main.name}.")
            except FewsightError as error:
                notify(f"{name} is not used for labels. {error}")
    return rounds


def apply_rounds(listing: Listing, rounds: dict[str, LabelTable]) -> Listing:
    if not rounds:
        return listing
    index, blank = FileIndex(listing.paths), [None] * len(listing.paths)
    groups = dict(zip(listing.paths, listing.groups or blank, strict=True))
    given = zip(listing.paths, listing.labels or blank, strict=True)
    answers = [(path, label, "before") for path, label in given if label]
    earlier = len(answers)
    own_files = {*rounds, *(str(PurePosixPath(name).with_suffix(".html")) for name in rounds)}
    skipped = [skip for skip in listing.skipped if skip.path not in own_files]
    for name, table in rounds.items():
        matched, missing = match_entries(table, lambda row: index.find(with_slashes(row.path), (), True))
        skipped += missing
        for path, entry in matched.items():
            groups[path] = groups[path] or entry.group
            if entry.label:
                answers.append((path, entry.label, f"in row {entry.row} of {name}"))
    notify(f"Read {counted(len(answers) - earlier, 'label')} from {examples(list(rounds))}.")
    labels = _agreed(answers)
    return replace(
        listing,
        labels=[labels.get(path) for path in listing.paths],
        groups=[groups[path] for path in listing.paths],
        skipped=skipped,
    )


def _agreed(answers: Sequence[tuple[str, str, str]]) -> dict[str, str | None]:
    first: dict[str, tuple[str | None, str]] = {}
    for (path, _, where), label in zip(answers, unify_labels([each[1] for each in answers]), strict=True):
        known, known_where = first.setdefault(path, (label, where))
        if known != label:
            raise FewsightError(
                f"{path} has the label '{known}' {known_where} and '{label}' {where}. Keep one of them."
            )
    return {path: label for path, (label, _) in first.items()}
