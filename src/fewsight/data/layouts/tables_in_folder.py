"""Label tables that lie among a folder's images, and add to what the folder names say."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path, PurePosixPath

from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify
from fewsight.core.results import Skipped
from fewsight.data.layouts.labelling_rounds import apply_rounds
from fewsight.data.listing import Listing
from fewsight.data.names import split_in, unify_labels, words_of
from fewsight.data.tables.columns import column_key
from fewsight.data.tables.file_index import FileIndex, with_slashes
from fewsight.data.tables.label_table import Entry, LabelTable, NoHeader, is_table_name, read_table
from fewsight.data.tables.matching import match_entries
from fewsight.data.wording import counted, examples

_MOST_TABLES = 20
_GUESSES = {"submission", "prediction", "predictions", "preds"}


@dataclass(frozen=True)
class _Candidate:
    name: PurePosixPath
    table: LabelTable
    index: FileIndex

    def find(self, written: str, *hints: str | None) -> list[str]:
        return self.index.find(with_slashes(written), (self.name.parent.name, self.name.stem, *hints), True)

    def files(self) -> set[str]:
        found = (self.find(self.table.cell(row, "path") or "") for row in self.table.rows)
        return {file for files in found for file in files}


def apply_tables(root: Path, listing: Listing) -> Listing | None:
    """``listing`` with what its tables say, or ``None`` if there is none to use."""
    candidates = _candidates(root, listing)
    rounds = {str(each.name): each.table for each in candidates if each.table.is_to_label}
    if len(candidates) == 1 or not rounds:
        return _apply(root, listing, candidates)
    others = [each for each in candidates if not each.table.is_to_label]
    return apply_rounds(_apply(root, listing, others) or listing, rounds)


def _apply(root: Path, listing: Listing, candidates: list[_Candidate]) -> Listing | None:
    covered = [candidate.files() for candidate in candidates]
    candidates = [candidate for candidate, files in zip(candidates, covered, strict=True) if files]
    names = [str(candidate.name) for candidate in candidates]
    if not names:
        return None
    if len(set().union(*covered)) < sum(map(len, covered)):
        notify(
            f"Several tables describe the same images ({examples(names)}), so none is used. Name one as DATA."
        )
        return None
    roles = dict.fromkeys(role for each in candidates for role in each.table.columns if role != "path")
    notify(f"The {' and '.join(roles)} of each image comes from {examples(names)}.")

    entries: dict[str, Entry] = {}
    pages = [str(each.name.with_suffix(".html")) for each in candidates if each.table.is_to_label]
    skipped = [skip for skip in listing.skipped if skip.path not in (*names, *pages)]
    for candidate in candidates:
        try:
            matched, missing = _match(candidate, by_name=len(candidates) > 1)
        except FewsightError as error:
            raise FewsightError(f"{error} If it is not a label table, move it out of {root.name}.") from None
        entries |= matched
        skipped += missing
    if not pages and (unlisted := [path for path in listing.paths if path not in entries]):
        notify(f"{counted(len(unlisted), 'image')} not in {examples(names)}: {examples(unlisted)}.")
    rows = [entries.get(path, Entry(0, path, None, None, None)) for path in listing.paths]
    return replace(
        listing,
        labels=_labels(rows, listing.labels or []),
        groups=[row.group for row in rows],
        splits=[row.split or split for row, split in zip(rows, listing.splits or [], strict=True)],
        skipped=skipped,
    )


def _candidates(root: Path, listing: Listing) -> list[_Candidate]:
    names = [PurePosixPath(skip.path) for skip in listing.skipped if is_table_name(Path(skip.path))]
    if len(names) > _MOST_TABLES:
        notify(
            f"The {len(names):,} tables among the images are not read. If one holds labels, name it as DATA."
        )
        return []
    index = cache(lambda: FileIndex(listing.paths))
    candidates = []
    for name in names:
        try:
            table = read_table(root / name)
        except NoHeader:
            continue
        except FewsightError as error:
            notify(f"{name} is not used for labels. {error}")
            continue
        # What `predict` wrote, or a competition's sample answer, must never pass for the truth.
        guessed = "probability" in map(column_key, table.header.cells) or _GUESSES & {*words_of(name.stem)}
        if guessed:
            continue
        candidate = _Candidate(name, table, index())
        if len(table.columns) > 1:
            candidates.append(candidate)
        elif table.notices and candidate.files():
            # Its labels may be there under a title that we do not know, and the notices say so.
            for notice in table.notices:
                notify(notice)
    return candidates


def _match(candidate: _Candidate, by_name: bool) -> tuple[dict[str, Entry], list[Skipped]]:
    """With ``by_name``, the rows of ``test.csv`` are in the test split."""
    matched, missing = match_entries(
        candidate.table, lambda row: candidate.find(row.path, row.split, row.label)
    )
    if by_name and (mention := split_in(candidate.name.stem)):
        matched = {file: row._replace(split=row.split or mention[0]) for file, row in matched.items()}
    return matched, missing


def _labels(rows: Sequence[Entry], by_folder: Sequence[str | None]) -> Sequence[str | None]:
    both = unify_labels([*(row.label for row in rows), *by_folder])
    by_table, by_folder = both[: len(rows)], both[len(rows) :]
    if not any(by_table):
        return by_folder
    pairs = list(zip(rows, by_table, by_folder, strict=True))
    if clashes := [row.path for row, ours, theirs in pairs if ours and theirs and ours != theirs]:
        # One folder that holds every image, such as photos, was never meant as a class.
        if len(set(by_folder)) > 1:
            notify(
                f"The table and the folder names give other labels to {counted(len(clashes), 'image')} "
                f"({examples(clashes)}). Only the table's are used."
            )
        return by_table
    return [ours if row.row else theirs for row, ours, theirs in pairs]
