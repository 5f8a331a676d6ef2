"""What ``sensitivity`` returns and stores; the report is drawn from these alone.

The tables and the plain-words finding of ``sensitivity``.
"""

from collections.abc import Sequence
from pathlib import Path

from fewsight.core.results import Difference, Record, ResultRow, ScoredResult, Skipped
from fewsight.reporting.tables import TextTable, p_value

RESULT_FILE = "results.json"
VERSIONS = ("original", "edited", "sham")


class PairMargins(Record):
    """One image's margin for its own class in its three versions. Positive means classified rightly."""

    encoder: str
    edit: str
    path: str
    label: str
    original: float
    edited: float
    sham: float


class SensitivityResult(ScoredResult):
    dataset: str
    margins: list[PairMargins]
    unavailable: list[Skipped]
    """Encoders that could not be used."""
    examples: dict[str, list[str]]
    """For each edit, the images whose versions are stored as pictures."""
    out: Path | None = None
    report: Path | None = None


def picture_name(edit: str, example: int, version: str) -> str:
    return f"{edit}-{example}-{version}"


TITLES = {"edited": "Your edits", "spots": "Dark spots", "background": "Backdrop from another class"}
_NOISE = "noise of the same strength"
SHAMS = {"edited": _NOISE, "spots": _NOISE, "background": "another backdrop from the same class"}
_LEVEL = 0.05


def edits_of(rows: Sequence[ResultRow]) -> list[str]:
    return list(dict.fromkeys(row.protocol for row in rows))


def _cell(row: ResultRow) -> str:
    show = "{:.0%}".format if row.metric == "reclassification_rate" else "{:z.2f}".format
    if row.value is None or row.low is None:
        return "undefined" if row.value is None else f"{show(row.value)} (no interval)"
    return f"{show(row.value)} ({show(row.low)} to {show(row.high)})"


def edit_table(result: SensitivityResult, edit: str) -> TextTable:
    cells = {(row.encoder, row.metric): row for row in result.results if row.protocol == edit}
    lines = []
    for beyond in (row for row in result.differences if row.protocol == edit):
        drop, scaled, rate = (
            cells[beyond.encoder, m] for m in ("margin_drop", "scaled_margin_drop", "reclassification_rate")
        )
        flips = f"{_cell(rate)} of {rate.n}"
        lines.append(
            [
                beyond.encoder,
                _cell(drop),
                _cell(scaled),
                _cell(beyond),
                p_value(beyond.p_adjusted),
                flips,
                "" if rate.baseline is None else f"{rate.baseline:.0%}",
            ]
        )
    header = ["encoder", "margin drop", "scaled drop", "beyond sham", "adjusted p", "reclassified", "by sham"]
    return TextTable(header, lines)


def summarise(differences: Sequence[Difference]) -> str:
    return " ".join(
        _finding(edit, [row for row in differences if row.protocol == edit]) for edit in edits_of(differences)
    )


def _finding(edit: str, rows: Sequence[Difference]) -> str:
    if all(row.p_adjusted is None for row in rows):
        return f"{TITLES[edit]}: too few separate images were edited to say anything."
    moved = [
        row for row in rows if row.p_adjusted is not None and row.p_adjusted < _LEVEL and (row.value or 0) > 0
    ]
    if not moved:
        return f"{TITLES[edit]}: no encoder's margin clearly drops more than with {SHAMS[edit]}."
    names = ", ".join(
        f"{row.encoder} by {_cell(row)}" for row in sorted(moved, key=lambda row: -(row.value or 0))
    )
    finding = f"{TITLES[edit]}: the scaled margin drops more than with {SHAMS[edit]} for {names}."
    if edit == "background":
        finding += " So the backdrop carries part of the label: photograph every class on the same backdrops."
    return finding + (" The other encoders show no clear drop." if len(moved) < len(rows) else "")
