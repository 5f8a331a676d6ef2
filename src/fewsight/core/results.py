"""The result row that terminal tables, JSON, CSV, figures and reports are all views of."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from fewsight.core.csv_text import write_csv
from fewsight.core.display import as_html, one_line


class Record(BaseModel):
    """Frozen output. An undefined number is ``None``, never NaN."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class ResultRow(Record):
    """One score with its 95% interval, as fractions."""

    encoder: str
    dataset: str
    protocol: str
    metric: str
    value: float | None
    low: float | None
    high: float | None
    p: float | None = None
    p_adjusted: float | None = None
    baseline: float | None = None
    """What knowing nothing about the images scores: for accuracy, the majority rate."""
    n: int | None = None
    """How many images were scored."""
    label_fraction: float = 1.0
    note: str = ""
    deviation: float | None = None
    """The standard deviation of ``value`` over bootstrap samples of the test set, if asked for."""


class Difference(ResultRow):
    """``encoder`` minus ``reference``, paired on the same images."""

    reference: str


class Skipped(Record):
    """A file that was left out, and why."""

    path: str
    reason: str


class Result(Record):
    """What a public function returns; ``--json`` prints it."""

    notices: list[str] = []

    def __repr__(self) -> str:
        return one_line(self)

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return as_html(self)


class ScoredResult(Result):
    summary: str = ""
    """The finding, in plain words."""
    results: list[ResultRow] = []
    differences: list[Difference] = []
    skipped: list[Skipped] = []


def write_rows(path: Path, rows: Sequence[Record], kind: type[Record] = ResultRow) -> None:
    columns = list(kind.model_fields)
    write_csv(path, columns, ([getattr(row, column) for column in columns] for row in rows))
