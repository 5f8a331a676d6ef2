"""What the table and its history are called."""

import re
from pathlib import Path

_STEM = "fewsight-labels"
_HISTORY_SUFFIX = ".history.jsonl"
_TABLE = re.compile(rf"{_STEM}(\.[\w+]+)?\.csv")
_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xls", ".ods", ".numbers", ".jsonl", ".bak")


def table_name(target: str) -> str:
    """Name the table that holds a ``target``, which is empty for the usual labels."""
    return f"{_STEM}.{target}.csv" if target else f"{_STEM}.csv"


def history_of(table: Path) -> Path:
    """Return the file that holds a table's history."""
    return table.with_suffix(_HISTORY_SUFFIX)


def is_saved_labels(name: str) -> bool:
    """Tell whether a file is one of these tables, a history, or a copy such as "fewsight-labels (2).csv"."""
    return _STEM in name and name.casefold().endswith(_SUFFIXES)


def tables_in(folder: Path) -> list[Path]:
    """Find the tables of every target in a folder."""
    return sorted(path for path in folder.glob(f"{_STEM}*.csv") if _TABLE.fullmatch(path.name))


def histories_in(folder: Path) -> list[Path]:
    """Find the histories of every target in a folder."""
    return sorted(folder.glob(f"{_STEM}*{_HISTORY_SUFFIX}"))


def copies_in(folder: Path) -> list[str]:
    """Name the copies of tables in a folder, which no command reads."""
    names = (path.name for path in folder.glob(f"*{_STEM}*") if is_saved_labels(path.name))
    shown = (name for name in names if not name.startswith((".", "~")) and not name.endswith(".jsonl"))
    return sorted(name for name in shown if not _TABLE.fullmatch(name))
