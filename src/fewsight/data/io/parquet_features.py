"""Features in Parquet: a column of vectors, beside one for each of the other arrays of an ``.npz``."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute

from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify, progress
from fewsight.core.parquet import write_parquet
from fewsight.data.io import large_arrays
from fewsight.data.io.cache import Lease, file_stamp, locked, version_folder, writing_entry
from fewsight.data.io.room import make_room
from fewsight.data.layouts.shard_files import notify_of_missing_parts, splits_by_name
from fewsight.data.structure import Structure
from fewsight.data.tables.columns import Column, columns_by_role
from fewsight.data.tables.long_tables import gathered, titles_worth_reading
from fewsight.data.tables.parquet import ParquetTable

_METADATA = "fewsight"
_TITLES = {"paths": "path", "labels": "label", "groups": "group", "splits": "split"}


class ParquetFeatures(NamedTuple):
    """What one or more Parquet files of features hold."""

    arrays: dict[str, np.ndarray]
    """Under the names that they have in an ``.npz``."""
    texts: dict[str, Sequence[Any]]
    """The paths, and any labels, groups and splits."""
    further: list[Column]


def write_parquet_features(
    path: Path, by_row: Mapping[str, np.ndarray], texts: Mapping[str, Sequence[Any]], about: Mapping[str, Any]
) -> None:
    """Write the arrays that have a value for each row as columns, and what is ``about`` all as metadata."""
    columns = {_TITLES[name]: cells for name, cells in texts.items()} | dict(by_row)
    write_parquet(path, columns, {_METADATA: json.dumps(about)})


def read_parquet_features(
    files: Sequence[Path], own_arrays: Sequence[str], structure: Structure
) -> ParquetFeatures:
    """Read these files as one table. ``own_arrays`` are the names of the arrays that fewsight writes."""
    tables = [ParquetTable(file) for file in files]
    first = tables[0]
    about = _about(first)
    for table in tables:
        if table.titles != first.titles or _about(table) != about or not table.features_title:
            raise FewsightError(
                f"{table.path} has other columns than {first.path.name}, or comes from another command. Keep "
                "only the parts of one table in the folder, or name one file."
            )
    assert first.features_title is not None
    rows = sum(table.rows for table in tables)
    if not rows:
        raise FewsightError(f"{first.path} has no rows. Write one for each image.")
    arrays = {name: np.array(value) for name, value in about.items()}
    numbers = [title for title in first.titles if title in own_arrays and title not in (*_TITLES, "features")]
    for title in numbers if about else ():
        dtype = next(_numbers(tables, title)).dtype
        arrays[title] = large_arrays.stacked(_numbers(tables, title), rows, dtype)
    arrays["features"] = _matrix(tables, first.features_title, rows)

    titles = [title for title in first.titles if title != first.features_title and title not in arrays]
    path_title = next((titles[place] for place in columns_by_role(titles).get("path", [])), None)
    others = [title for title in titles if title != path_title]
    others = titles_worth_reading(first.path.name, others, rows, structure)
    wanted = [*filter(None, [path_title]), *others]
    paths: Sequence[str | None] = [None] * rows
    columns: list[Column] = []
    if wanted:
        texts = (piece for table in tables for piece in table.pieces(wanted))
        paths, columns = gathered(first.path.name, texts, path_title, others, rows)
    if "split" not in columns_by_role(titles):
        columns += _splits_from_names(tables)
    usual = {title: name for name, title in _TITLES.items()}
    return ParquetFeatures(
        arrays,
        {"paths": paths} | {usual[each.title]: each.cells for each in columns if each.title in usual},
        [each for each in columns if each.title not in usual],
    )


def _splits_from_names(tables: Sequence[ParquetTable]) -> list[Column]:
    names = [table.path.name for table in tables]
    notify_of_missing_parts(names)
    splits = [*map(splits_by_name(names).get, names)]
    if len(set(splits)) < 2:
        return []
    notify("The files' names give the splits.", kind="splits from names")
    cells = (repeat(split, table.rows) for split, table in zip(splits, tables, strict=True))
    return [Column("split", list(chain.from_iterable(cells)))]


def _about(table: ParquetTable) -> dict[str, Any]:
    with suppress(KeyError, TypeError, ValueError):
        return dict(json.loads(table.schema.metadata[_METADATA.encode()]))
    return {}


def _numbers(tables: Sequence[ParquetTable], title: str) -> Iterator[np.ndarray]:
    """Yield a column of numbers as [n], or one of lists as [n, D], a few rows at a time."""
    width = None
    for table in tables:
        done = 0
        for batch in table.batches([title]):
            cells = batch[title]
            if not len(cells):
                continue
            if not pa.types.is_nested(cells.type):
                yield cells.to_numpy(zero_copy_only=False)
                continue
            lengths = compute.list_value_length(cells).fill_null(0).to_numpy()
            width = width or int(np.median(lengths))
            if len(odd := np.flatnonzero((lengths != width) | (lengths == 0))):
                raise FewsightError(
                    f"In {table.path}, row {done + odd[0]} (counted from 0) has {lengths[odd[0]]} values "
                    f"under '{title}', and others have {width}. Fix or remove it."
                )
            yield cells.flatten().to_numpy(zero_copy_only=False).reshape(-1, width)
            done += len(cells)


def _matrix(tables: Sequence[ParquetTable], title: str, rows: int) -> np.ndarray:
    """Return the features. Parquet cannot be mapped, so a large matrix is copied into the cache, once."""
    shape = (rows, next(_numbers(tables, title)).shape[1])
    size = 4 * shape[0] * shape[1]
    pieces = (piece.astype(np.float32, copy=False) for piece in _numbers(tables, title))
    if size <= large_arrays.MOST_BYTES_IN_MEMORY:
        return np.concatenate(list(pieces))
    stamps = b"".join(file_stamp(table.path) for table in tables).decode()
    folder = version_folder("features", f"rows of {tables[0].path}, one of {len(tables)}", stamps)
    with locked(folder):
        lease = Lease.shared(folder)
        if not (folder / "rows").exists() or (folder / "rows").stat().st_size != size:
            # It is copied even if that is too little, as an archive is unpacked.
            make_room(size)
            with writing_entry(folder / "rows") as file, progress("Copying features", rows) as advance:
                for piece in pieces:
                    file.write(piece.data)
                    advance(len(piece))
        with (folder / "rows").open("rb") as file:
            return large_arrays.mapped(file, shape, np.float32, lease=lease)
