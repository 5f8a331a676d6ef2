"""Writing columns as Parquet, a few rows at a time."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from fewsight.core.outputs import output_path

SUFFIX = ".parquet"
_ROWS_IN_A_GROUP = 2**14

Columns: TypeAlias = Mapping[str, Sequence[Any] | np.ndarray]


def is_parquet(path: Path) -> bool:
    """Tell whether a file is named as Parquet is."""
    return path.suffix.lower() == SUFFIX


def write_parquet(path: Path, columns: Columns, metadata: Mapping[str, str] | None = None) -> None:
    """Write a table. An array [n, D] becomes a column of lists that all have the length D."""
    import pyarrow as pa
    from pyarrow import parquet

    def as_arrow(values: Sequence[Any] | np.ndarray, kind: Any = None) -> Any:
        if isinstance(values, np.ndarray) and values.ndim == 2:
            return pa.FixedSizeListArray.from_arrays(pa.array(values.ravel()), values.shape[1])
        return pa.array(values, kind)

    def type_of(values: Sequence[Any] | np.ndarray) -> Any:
        if isinstance(values, np.ndarray):
            return as_arrow(values[:1]).type
        return as_arrow([next((value for value in values if value is not None), "")]).type

    schema = pa.schema({title: type_of(values) for title, values in columns.items()}, metadata)
    texts = [field.name for field in schema if pa.types.is_string(field.type)]
    with (
        output_path(path) as scratch,
        scratch.open("wb") as file,
        # Features have no repeated values, and seeking them takes most of the time.
        parquet.ParquetWriter(file, schema, use_dictionary=texts) as writer,
    ):
        for start in range(0, len(next(iter(columns.values()))), _ROWS_IN_A_GROUP):
            rows = slice(start, start + _ROWS_IN_A_GROUP)
            arrays = [as_arrow(columns[field.name][rows], field.type) for field in schema]
            writer.write_batch(pa.record_batch(arrays, schema))
