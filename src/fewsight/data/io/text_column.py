"""A column of texts that stays on disk, in Arrow, for data sets of very many rows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, TypeVar, cast, overload

import numpy as np

from fewsight.data.io.cache import scratch_file

T = TypeVar("T")

_ROWS_AT_ONCE = 2**14


@dataclass(frozen=True, eq=False, repr=False)
class TextColumn(Sequence[str]):
    """Arrow arrays of texts, end to end. It is equal to the list of the same texts."""

    chunks: Sequence[Any]
    prefixes: Sequence[str]
    """What stands before every text of each chunk."""
    rows: np.ndarray | None = None
    """The rows that it has, if not all in order."""

    @classmethod
    def of(cls, texts: Iterable[str]) -> "TextColumn":
        """Write the texts to a nameless file, and map it."""
        import pyarrow as pa

        schema = pa.schema({"text": pa.string()})
        left = iter(texts)
        with scratch_file() as file:
            with pa.ipc.new_stream(file, schema) as writer:
                while piece := list(islice(left, 4 * _ROWS_AT_ONCE)):
                    writer.write(pa.record_batch([piece], schema))
            file.flush()
            chunks = pa.ipc.open_stream(pa.py_buffer(np.memmap(file, mode="r"))).read_all()["text"].chunks
        return cls(chunks, [""] * len(chunks))

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.cumsum([0, *map(len, self.chunks)])

    def __len__(self) -> int:
        return int(self._starts[-1]) if self.rows is None else len(self.rows)

    @overload
    def __getitem__(self, index: int) -> str: ...

    @overload
    def __getitem__(self, index: slice) -> list[str]: ...

    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return self._texts(np.arange(*index.indices(len(self))))
        row = range(len(self))[index] if self.rows is None else int(self.rows[index])
        chunk = int(self._starts.searchsorted(row, side="right")) - 1
        return self.prefixes[chunk] + self.chunks[chunk][row - int(self._starts[chunk])].as_py()

    def __iter__(self) -> Iterator[str]:
        for start in range(0, len(self), _ROWS_AT_ONCE):
            yield from self[start : start + _ROWS_AT_ONCE]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | TextColumn):
            return NotImplemented
        return len(self) == len(other) and all(own == theirs for own, theirs in zip(self, other, strict=True))

    def take(self, rows: np.ndarray) -> "TextColumn":
        """Return these rows, without reading them."""
        return replace(
            self, rows=np.asarray(rows % max(1, len(self)) if self.rows is None else self.rows[rows])
        )

    def _texts(self, places: np.ndarray) -> list[str]:
        rows = places if self.rows is None else self.rows[places]
        order = np.argsort(rows, kind="stable")
        bounds = rows[order].searchsorted(self._starts)
        texts = np.empty(len(rows), object)
        for chunk in np.flatnonzero(np.diff(bounds)).tolist():
            own = order[bounds[chunk] : bounds[chunk + 1]]
            prefix = self.prefixes[chunk]
            found = self.chunks[chunk].take(rows[own] - self._starts[chunk]).to_pylist()
            texts[own] = [prefix + text for text in found]
        return texts.tolist()


def taken(column: Sequence[T], rows: np.ndarray) -> Sequence[T]:
    """Return these rows of a column. One that is on disk stays there."""
    if isinstance(column, TextColumn):
        return cast(Sequence[T], column.take(rows))
    return list(map(column.__getitem__, rows))


def repeated_rows(texts: Sequence[str]) -> list[int]:
    """Return the rows whose text an earlier row has, without holding the texts."""
    hashes = np.fromiter(map(hash, texts), np.int64, len(texts))
    ranked = np.sort(hashes)
    suspects = np.flatnonzero(np.isin(hashes, ranked[1:][ranked[1:] == ranked[:-1]])).tolist()
    first: dict[str, int] = {}
    return [row for row in suspects if first.setdefault(texts[row], row) != row]
