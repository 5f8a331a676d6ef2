"""Reading a Parquet file: telling its images and features from its other columns, and those as text."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from fewsight.core.errors import FewsightError
from fewsight.data.decoding.files import raise_if_system_fault, starts_as_an_image
from fewsight.data.tables.columns import column_key, columns_by_role
from fewsight.data.tables.json_lines import cell_text

_TITLES_OF_FEATURES = ("features", "feature", "embedding", "embeddings", "emb", "vector", "vectors")
_ROWS_LOOKED_AT = 16
_ROWS_AT_ONCE = 2**13
_BYTES_READ_AT_ONCE = 2**20


class DamagedParquet(FewsightError):
    """A Parquet file, or a part of it, cannot be read."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn what Arrow raises on a damaged file into an error that names it."""
    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise_if_system_fault(error, path)
        cause = str(error).strip().partition("\n")[0].rpartition("': ")[2].partition(". ")[0].rstrip(".")
        reason = f"damaged or cut off ({cause})"
        raise DamagedParquet(f"{path} is {reason}. Copy or write it again.", reason) from None


class ParquetTable:
    """A Parquet file. It is opened for each read, as there may be more of them than a process can hold."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self.opened() as file:
            self.schema = file.schema_arrow
            self.rows: int = file.metadata.num_rows
            groups = [file.metadata.row_group(group) for group in range(file.num_row_groups)]
            self.rows_by_group: list[int] = [group.num_rows for group in groups]
            self.bytes_by_group: list[int] = [group.total_byte_size for group in groups]
        # pandas stores its index as a column.
        self.titles: list[str] = [
            title for title in self.schema.names if not title.startswith("__index_level")
        ]

    @contextmanager
    def opened(self) -> Iterator[Any]:
        """Open the file, so that it is read a little at a time however large its row groups are."""
        with (
            reading(self.path),
            self.path.open("rb") as stream,
            parquet.ParquetFile(
                stream, buffer_size=_BYTES_READ_AT_ONCE, pre_buffer=False, page_checksum_verification=True
            ) as file,
        ):
            yield file

    def batches(self, titles: Sequence[str]) -> Iterator[Any]:
        """Yield record batches of these columns."""
        with self.opened() as file:
            # One reader for all the groups would hold on to what it has read.
            for group in range(file.num_row_groups):
                yield from file.iter_batches(_ROWS_AT_ONCE, [group], list(titles), use_threads=False)

    @cached_property
    def image_titles(self) -> list[str]:
        """The columns that hold image files' bytes, alone or as Hugging Face stores them; the best first."""
        titles = [title for title in self.titles if self._holds_images(title)]
        titled = [titles[place] for place in columns_by_role(titles).get("path", [])]
        return list(dict.fromkeys([*titled, *titles]))

    def _holds_images(self, title: str) -> bool:
        kind = self.schema.field(title).type
        if not is_stored_image(kind) and not _is_binary(kind):
            return False
        try:
            with self.opened() as file:
                first = next(file.iter_batches(_ROWS_LOOKED_AT, columns=[title], use_threads=False), None)
        except DamagedParquet:
            return True  # Its other row groups may be whole.
        cells = [] if first is None else first[title].to_pylist()
        if is_stored_image(kind):
            # Without its bytes, a cell only names a file.
            return not cells or not all(cell and cell["bytes"] is None for cell in cells)
        return any(starts_as_an_image(cell) for cell in cells if cell)

    @cached_property
    def features_title(self) -> str | None:
        """The column of features: one with such a title or, in a table without paths, the only vectors."""
        vectors = [title for title in self.titles if _is_list_of_floats(self.schema.field(title).type)]
        titled = [title for title in vectors if column_key(title) in _TITLES_OF_FEATURES]
        is_alone = len(vectors) == 1 and "path" not in columns_by_role(self.titles)
        return titled[0] if titled else vectors[0] if is_alone else None

    def texts(self, title: str, array: Any) -> list[str]:
        """Return cells as a text table would have them, with the names of Hugging Face's classes."""
        if pa.types.is_struct(array.type) and array.type.get_field_index("path") >= 0:
            array = array.flatten()[array.type.get_field_index("path")]
        values = array.to_pylist()
        if (names := self._class_names.get(title)) is not None:
            values = [_named(value, names) for value in values]
        return [*map(cell_text, values)]

    def pieces(self, titles: Sequence[str]) -> Iterator[dict[str, list[str]]]:
        """Yield the :meth:`texts` of these columns, a few rows at a time."""
        for batch in self.batches(titles):
            yield {title: self.texts(title, batch[title]) for title in titles}

    def group_texts(self, file: Any, group: int, columns: Sequence[str]) -> dict[str, list[str]]:
        """Return the :meth:`texts` in a row group of the open ``file``. ``a.path`` is a field of ``a``."""
        with reading(self.path):
            table = file.read_row_group(group, list(columns), use_threads=False)
            return {title: self.texts(title, table[title]) for title in table.column_names}

    @cached_property
    def _class_names(self) -> dict[str, list[str]]:
        names = {}
        with suppress(KeyError, TypeError, ValueError, AttributeError):
            for title, feature in json.loads(self.schema.metadata[b"huggingface"])["info"][
                "features"
            ].items():
                # A list of classes has been described in both these ways.
                inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
                if inner.get("_type") == "ClassLabel":
                    names[title] = inner["names"]
        return names


def _named(value: Any, names: Sequence[str]) -> Any:
    if isinstance(value, list):
        return [_named(each, names) for each in value]
    if not isinstance(value, int) or value >= len(names):
        return value
    return names[value] if value >= 0 else None


def is_stored_image(kind: Any) -> bool:
    """Tell whether an Arrow type is Hugging Face's pair of a file's bytes and its path."""
    return pa.types.is_struct(kind) and {field.name for field in kind} == {"bytes", "path"}


def _is_binary(kind: Any) -> bool:
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind)


def _is_list_of_floats(kind: Any) -> bool:
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return is_list and pa.types.is_floating(kind.value_type)
