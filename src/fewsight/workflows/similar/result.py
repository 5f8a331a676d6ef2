"""What ``similar`` and ``Gallery.similar`` return."""

from pathlib import Path
from typing import Any

from fewsight.core.results import Result, RowRecord, Skipped
from fewsight.reporting.tables import TextTable


class Match(RowRecord):
    """One of the gallery's images that are nearest to a query."""

    query: str
    rank: int
    """From 1, for the nearest."""
    match: str
    similarity: float
    """The cosine of the two images' features."""
    match_label: Any = None
    identical: bool
    """Whether the two have the same pixels."""


class SimilarResult(Result):
    """The matches of every query, one query after another."""

    main_table = "matches"

    summary: str
    matches: list[Match]
    encoder: str
    gallery: int
    """How many images were searched."""
    skipped: list[Skipped]
    out: Path | None = None
    report: Path | None = None


def match_table(result: SimilarResult) -> TextTable:
    """Tabulate the matches for the terminal, without the columns that have nothing to say."""
    columns = {
        "query": [row.query if row.rank == 1 else "" for row in result.matches],
        "match": [row.match for row in result.matches],
        "similarity": ["identical" if row.identical else f"{row.similarity:.3f}" for row in result.matches],
        "label": ["" if row.match_label is None else str(row.match_label) for row in result.matches],
    }
    kept = {title: cells for title, cells in columns.items() if any(cells)}
    return TextTable(list(kept), [list(line) for line in zip(*kept.values(), strict=True)])
