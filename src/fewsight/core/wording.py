"""Counts and examples in messages about data."""

from collections.abc import Sequence


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def examples(items: Sequence[object], limit: int = 3, separator: str = ", ") -> str:
    shown = separator.join(map(str, items[:limit]))
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"
