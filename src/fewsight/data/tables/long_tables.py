"""Reading the columns of a table that has too many rows to hold as text, through Arrow.

Its paths stay on disk, and equal cells share one text. Nothing is guessed of its form.
"""

import csv
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from fewsight.core.csv_text import unguard
from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify, progress
from fewsight.core.parquet import is_parquet
from fewsight.data import limits
from fewsight.data.decoding.files import raise_if_system_fault
from fewsight.data.io.text_column import TextColumn
from fewsight.data.masks.found import is_mask_title
from fewsight.data.saved_labels.table import FINGERPRINT
from fewsight.data.structure import Structure
from fewsight.data.tables.columns import Column, batch_word, column_key, columns_by_role
from fewsight.data.tables.sheets import SEPARATORS, trimmed

_MOST_CELLS_WITHOUT_A_ROLE = 500_000
_BYTES_COUNTED_AT_ONCE = 2**24

Pieces: TypeAlias = Iterator[Mapping[str, Sequence[str]]]
"""The cells of some columns by their titles, a few rows at a time."""


class LongTable(NamedTuple):
    """A table's paths, and those of its other columns that were read."""

    paths: Sequence[str]
    columns: list[Column]


def is_long(path: Path) -> bool:
    """Tell whether a Parquet or text table is past the limits within which any form of it is understood."""
    if is_parquet(path):
        from fewsight.data.tables.parquet import ParquetTable

        return ParquetTable(path).rows > limits.TABLE_ROWS
    if path.suffix.lower() not in (".csv", ".tsv"):
        return False
    return path.stat().st_size > limits.TABLE_BYTES or _count_lines(path) > limits.TABLE_ROWS


def _count_lines(path: Path) -> int:
    with path.open("rb") as file:
        blocks = iter(lambda: file.read(_BYTES_COUNTED_AT_ONCE), b"")
        return sum(max(block.count(b"\n"), block.count(b"\r")) for block in blocks)


def read_long_table(path: Path, structure: Structure) -> LongTable:
    """Read a table of images that :func:`is_long`."""
    titles, rows, pieces_of = _open_parquet(path) if is_parquet(path) else _open_text(path)
    if "path" not in columns_by_role(titles):
        raise _not_plain(path, "its first row has no column called path, file or image")
    path_title = titles[columns_by_role(titles)["path"][0]]
    others = titles_worth_reading(path.name, [each for each in titles if each != path_title], rows, structure)
    return gathered(path.name, pieces_of([path_title, *others]), path_title, others, rows)


def _open_parquet(path: Path) -> tuple[list[str], int, Callable[[Sequence[str]], Pieces]]:
    from fewsight.data.tables.parquet import ParquetTable

    table = ParquetTable(path)
    return table.titles, table.rows, table.pieces


def _open_text(path: Path) -> tuple[list[str], int, Callable[[Sequence[str]], Pieces]]:
    import pyarrow as pa
    from pyarrow import csv as arrow_csv

    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        first_line = file.readline(csv.field_size_limit()).replace("\0", "")
    separator = max(SEPARATORS, key=first_line.count)
    titles = [*map(trimmed, next(csv.reader([first_line], delimiter=separator), []))]

    def pieces_of(wanted: Sequence[str]) -> Pieces:
        try:
            with path.open("rb") as file:
                for batch in arrow_csv.open_csv(
                    file,
                    arrow_csv.ReadOptions(column_names=titles, skip_rows=1, use_threads=False),
                    arrow_csv.ParseOptions(
                        delimiter=separator,
                        newlines_in_values=True,
                        invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
                    ),
                    arrow_csv.ConvertOptions(
                        column_types=dict.fromkeys(wanted, pa.string()), include_columns=wanted
                    ),
                ):
                    yield {
                        title: [unguard(trimmed(cell).rstrip("\0")) for cell in batch[title].to_pylist()]
                        for title in wanted
                    }
        except (pa.ArrowInvalid, OSError) as error:
            raise_if_system_fault(error, path)
            raise _not_plain(path, str(error)[:200]) from None

    return titles, _count_lines(path) if "path" in columns_by_role(titles) else 0, pieces_of


def _not_plain(path: Path, fault: str) -> FewsightError:
    return FewsightError(
        f"Cannot read {path.name}: {fault}. A table of over {limits.TABLE_ROWS:,} rows or "
        f"{limits.TABLE_BYTES // 2**20} MiB has to be Parquet, or UTF-8 text that starts with its header."
    )


def titles_worth_reading(name: str, titles: Sequence[str], rows: int, structure: Structure) -> list[str]:
    """Return the columns that have a role or that an option names, and the others too if they are small."""
    roles = columns_by_role(titles)
    with_role = {titles[place] for role in ("label", "group", "split") for place in roles.get(role, [])}
    with_role.add(FINGERPRINT)
    named = {column_key(title) for title in (*structure.column, *structure.group, structure.batch or "")}
    others = [
        title
        for title in titles
        if not (title in with_role or column_key(title) in named or batch_word(title) or is_mask_title(title))
    ]
    if rows * len(others) <= _MOST_CELLS_WITHOUT_A_ROLE:
        return list(titles)
    notify(
        f"With as many rows as {name} has, these columns are read only if --column, --group or --batch "
        "names them",
        kind="columns not used",
        examples=others,
    )
    return [title for title in titles if title not in others]


def gathered(
    name: str, pieces: Pieces, path_title: str | None, titles: Sequence[str], rows: int
) -> LongTable:
    """Join the pieces of a table of about so many ``rows``. Without a column of paths, rows are numbered."""
    cells: dict[str, list[str | None]] = {title: [] for title in titles}
    shared: dict[str, str | None] = {"": None}

    def paths() -> Iterator[str]:
        done = 0
        with progress(f"Reading {name}", rows) as advance:
            for piece in pieces:
                for title in titles:
                    cells[title] += shared_texts(piece[title], shared)
                count = len(next(iter(piece.values())))
                yield from piece[path_title] if path_title else map(str, range(done, done + count))
                done += count
                advance(count)

    return LongTable(TextColumn.of(paths()), [Column(title, own) for title, own in cells.items()])


def shared_texts(cells: Iterable[str], shared: dict[str, str | None]) -> list[str | None]:
    """Return the cells with one object for each text, which ``shared`` keeps."""
    return [shared.setdefault(cell, cell) for cell in cells]
