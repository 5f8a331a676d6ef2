"""What ``sensitivity`` returns and stores, and its finding in words and in tables."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import Field

from fewsight.core.results import LEVEL, Difference, ResultRow, RowRecord, ScoredResult, Skipped
from fewsight.reporting.tables import TextTable, p_value
from fewsight.workflows.compare.result import EncoderFacts

RESULT_FILE = "results.json"
VERSIONS = ("original", "edited", "sham")
TITLES = {"edited": "Your edits", "spots": "Dark spots", "background": "Backdrop from another class"}
SHAMS = {
    "edited": "noise of the same strength",
    "spots": "noise of the same strength",
    "background": "another backdrop from the same class",
}


class PairMargins(RowRecord):
    """One image's margin for its own class in its three versions. Positive means classified rightly."""

    encoder: str
    edit: str
    path: str
    label: str
    original: float
    edited: float
    sham: float


class SensitivityResult(ScoredResult):
    """How far each edit lowers each encoder's margins, beside a sham edit."""

    dataset: str
    margins: list[PairMargins]
    encoders: list[EncoderFacts] = Field(default_factory=list)
    unavailable: list[Skipped]
    """Encoders that could not be used."""
    examples: dict[str, list[str]]
    """For each edit, the images whose versions are stored as pictures."""
    out: Path | None = None
    report: Path | None = None


def picture_name(edit: str, example: int, version: str) -> str:
    """Return the name under which one version of an example image is stored."""
    return f"{edit}-{example}-{version}"


def edits_of(rows: Sequence[ResultRow]) -> list[str]:
    """Return the edits that ``rows`` are about, in order."""
    return list(dict.fromkeys(row.protocol for row in rows))


def edit_table(result: SensitivityResult, edit: str) -> TextTable:
    """Tabulate one edit's effects, with a line for each encoder."""
    rows = {(row.encoder, row.metric): row for row in result.results if row.protocol == edit}
    lines = []
    for beyond_sham in result.differences:
        if beyond_sham.protocol != edit:
            continue
        encoder = beyond_sham.encoder
        rate = rows[encoder, "reclassification_rate"]
        lines.append(
            [
                encoder,
                _with_interval(rows[encoder, "margin_drop"]),
                _with_interval(rows[encoder, "scaled_margin_drop"]),
                _with_interval(beyond_sham),
                p_value(beyond_sham.p_adjusted),
                f"{_with_interval(rate)} of {rate.n}",
                "" if rate.baseline is None else f"{rate.baseline:.0%}",
            ]
        )
    header = ["encoder", "margin drop", "scaled drop", "beyond sham", "adjusted p", "reclassified", "by sham"]
    return TextTable(header, lines)


def summarise(differences: Sequence[Difference]) -> str:
    """Say, for each edit, which encoders it moves more than its sham does."""
    findings = []
    for edit in edits_of(differences):
        findings.append(_finding(edit, [row for row in differences if row.protocol == edit]))
    return " ".join(findings)


def _finding(edit: str, rows: Sequence[Difference]) -> str:
    if all(row.p_adjusted is None for row in rows):
        return f"{TITLES[edit]}: too few separate images were edited to say anything."
    moved = [row for row in rows if _is_clear_drop(row)]
    if not moved:
        return f"{TITLES[edit]}: no encoder's margin clearly drops more than with {SHAMS[edit]}."
    moved.sort(key=lambda row: -(row.value or 0))
    drops = ", ".join(f"{row.encoder} by {_with_interval(row)}" for row in moved)
    finding = f"{TITLES[edit]}: the scaled margin drops more than with {SHAMS[edit]} for {drops}."
    if edit == "background":
        finding += " So the backdrop carries part of the label: photograph every class on the same backdrops."
    if len(moved) < len(rows):
        finding += " The other encoders show no clear drop."
    return finding


def _is_clear_drop(row: Difference) -> bool:
    return row.p_adjusted is not None and row.p_adjusted < LEVEL and (row.value or 0) > 0


def _with_interval(row: ResultRow) -> str:
    if row.value is None:
        return "undefined"
    form = ".0%" if row.metric == "reclassification_rate" else "z.2f"
    if row.low is None:
        return f"{row.value:{form}} (no interval)"
    return f"{row.value:{form}} ({row.low:{form}} to {row.high:{form}})"
