"""What the table and its history are called."""

import re
from pathlib import Path

_STEM = "fewsight-labels"
_HISTORY_SUFFIX = ".history.jsonl"
_TABLE = re.compile(rf"{_STEM}(\.[\w+]+)?\.csv")
_TABLE_OR_HISTORY = re.compile(rf"{_STEM}(\.[\w+]+)?(\.csv|{re.escape(_HISTORY_SUFFIX)})")


def table_name(target: str) -> str:
    """Name the table that holds a ``target``, which is empty for the usual labels."""
    return f"{_STEM}.{target}.csv" if target else f"{_STEM}.csv"


def history_of(table: Path) -> Path:
    """Return the file that holds a table's history."""
    return table.with_suffix(_HISTORY_SUFFIX)


def is_saved_labels(name: str) -> bool:
    """Tell whether a file is one of these tables, or a history."""
    return name.startswith(_STEM) and bool(_TABLE_OR_HISTORY.fullmatch(name))


def tables_in(folder: Path) -> list[Path]:
    """Find the tables of every target in a folder."""
    return sorted(path for path in folder.glob(f"{_STEM}*.csv") if _TABLE.fullmatch(path.name))
