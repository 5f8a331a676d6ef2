"""What ``sensitivity`` returns and stores; the report is drawn from these alone."""

from pathlib import Path

from fewsight.core.results import Record, ScoredResult, Skipped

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
