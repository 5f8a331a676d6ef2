"""The index files that published data sets come with."""

import csv
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fewsight.core.errors import FewsightError
from fewsight.data import limits


@contextmanager
def reading_index(path: Path) -> Iterator[None]:
    """Turn whatever a damaged index makes its reader raise into an error that names the file."""
    try:
        yield
    except FewsightError:
        raise
    except Exception as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error) or type(error).__name__
        raise FewsightError(f"Cannot read {path}: {cause}. Download or unpack the data set again.") from error


def lines_of(path: Path) -> list[str]:
    if path.stat().st_size > limits.TABLE_BYTES:
        raise ValueError(f"it is larger than {limits.TABLE_BYTES // 2**20} MiB")
    return [line.strip() for line in path.read_text(encoding="utf-8-sig").split("\n") if line.strip()]


def records_of(path: Path) -> Iterator[dict[str, str]]:
    header, *lines = lines_of(path)
    titles = next(csv.reader([header]))
    return (dict(zip(titles, cells, strict=True)) for cells in csv.reader(lines))
